//! What a model tells its weights about the class that it stands for in transformers.

use super::names;

/// A model's class in transformers, so that [`Weights`](super::Weights) and [`Lora`](super::Lora) read and
/// write it as that class does. The supported models declare theirs, and a model of your own may.
///
/// ```
/// # use candle_core::{DType, Device};
/// use candle_fused::pretrained::Architecture;
///
/// # let vb = candle_fused::VarBuilder::zeros(DType::F32, &Device::Cpu);
/// let class = Architecture::new("ElectraForTokenClassification");
/// class.base_prefix("electra").head(&["classifier"], 9).declare(&vb);
/// // Build the model from `vb`.
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Architecture {
    pub(super) name: Option<String>,
    pub(super) base_prefix: Option<String>,
    pub(super) head: Vec<String>,
    pub(super) classes: Option<usize>,
    pub(super) cutoff: Option<f64>,
    renamed: Vec<[String; 2]>,
    pub(super) not_adapted: Vec<String>,
    pub(super) lacks_dropout: bool,
}

impl Architecture {
    /// The class that a saved config will name under `architectures`. The default names none.
    pub fn new(name: &str) -> Self {
        Self { name: Some(name.to_owned()), ..Self::default() }
    }

    /// What the keys of all but the head start with. Files that lack this prefix load too.
    pub fn base_prefix(self, prefix: &str) -> Self {
        Self { base_prefix: Some(format!("{prefix}.")), ..self }
    }

    /// The modules of a head for so many classes. After [`with_labels`](super::Weights::with_labels),
    /// those that the files lack are new.
    pub fn head(self, modules: &[&str], classes: usize) -> Self {
        Self { head: names::owned(modules), classes: Some(classes), ..self }
    }

    /// New normal values are drawn again until they lie within so many standard deviations, at least 0.1.
    pub fn normal_cut_off_at(self, deviations: f64) -> Self {
        Self { cutoff: Some(deviations), ..self }
    }

    /// Pairs of a part of a key in the files, and what transformers calls it in memory. Adapters go by
    /// the second. The pairs apply in order.
    pub fn renamed(self, pairs: &[[&str; 2]]) -> Self {
        Self { renamed: pairs.iter().map(|pair| pair.map(str::to_owned)).collect(), ..self }
    }

    /// Layers that get no new adapter, since PEFT would not apply it.
    pub fn not_adapted(self, layers: &[&str]) -> Self {
        Self { not_adapted: names::owned(layers), ..self }
    }

    /// Says that the model has no dropout, so that it refuses to train if its config asks for some.
    pub fn lacking_dropout(self) -> Self {
        Self { lacks_dropout: true, ..self }
    }

    pub(super) fn name_in_memory(&self, key: &str) -> String {
        self.renamed.iter().fold(key.to_owned(), |key, [file, memory]| key.replace(file, memory))
    }

    pub(super) fn name_in_files(&self, key: &str) -> String {
        self.renamed.iter().fold(key.to_owned(), |key, [file, memory]| key.replace(memory, file))
    }

    /// The module of the head that `key` lies in.
    pub(super) fn head_module(&self, key: &str) -> Option<&String> {
        self.head.iter().find(|module| key.starts_with(&format!("{module}.")))
    }
}
