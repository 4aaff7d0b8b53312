//! Running statistics of a half type, with what rounding takes from them.
//!
//! At a momentum of 0.01, an update is below half the spacing of bf16 long before the average has
//! arrived. So the layer updates f32 copies, and stores those rounded.

use std::sync::{Arc, Mutex};

use candle_core::{DType, Result, Tensor, Var};

use crate::base::{lock, modes, note_change};

/// Clones of a layer share this, as they do its variables.
#[derive(Clone, Debug, Default)]
pub(super) struct ExactStatistics(Arc<Mutex<Option<[Tensor; 2]>>>);

impl ExactStatistics {
    /// Calls `update` with f32 copies of `stored`, and then stores what it made of them.
    pub fn update<T>(
        &self,
        stored: [Var; 2],
        update: impl FnOnce([Var; 2]) -> Result<T>,
    ) -> Result<T> {
        let earlier = lock(&self.0).clone();
        let exact = |which: usize| {
            let rounded = stored[which].detach();
            let mut values = rounded.to_dtype(DType::F32)?;
            if let Some(earlier) = &earlier {
                // A value that no longer rounds to the stored one has been set from outside.
                let still_holds = earlier[which].to_dtype(rounded.dtype())?.eq(&rounded)?;
                values = still_holds.where_cond(&earlier[which], &values)?;
            }
            Var::from_tensor(&values)
        };
        let copies = [exact(0)?, exact(1)?];
        let result = update(copies.clone())?;
        if !modes::current().replaying {
            let copies = copies.map(|copy| copy.as_detached_tensor());
            for (stored, copy) in stored.iter().zip(&copies) {
                note_change(stored);
                stored.set(&copy.to_dtype(stored.dtype())?)?;
            }
            *lock(&self.0) = Some(copies);
        }
        Ok(result)
    }
}
