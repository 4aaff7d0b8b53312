//! Hands a model's [`Architecture`] to the weights that it is built from.

use candle_nn::VarBuilder;

use super::Architecture;
use super::source::Source;
use crate::base::lock;

impl Architecture {
    /// Tells the `Weights` or `Lora` behind `vb`, before the model is built. Other builders need not know.
    /// Below a prefix the model is part of another, and only its lack of dropout counts.
    pub fn declare(self, vb: &VarBuilder) {
        let Some((source, prefix)) = Source::of(vb, "") else { return };
        let is_whole_model = prefix.is_empty() && self.name.is_some();
        if let (Source::Lora(state), true) = (&source, is_whole_model) {
            lock(state).declare(self.clone());
        }
        let Some(weights) = source.weights() else { return };
        let known = &mut lock(&weights.state).architecture;
        let lacks_dropout = known.lacks_dropout || self.lacks_dropout;
        if is_whole_model {
            *known = self;
        }
        known.lacks_dropout = lacks_dropout;
    }
}
