//! What a forward takes besides the ids.

use candle_core::{DType, Result, Tensor, bail};

use super::attention::Past;

/// The keys and values of the positions that a model has seen. It starts empty, and belongs to one model.
#[derive(Clone, Debug, Default)]
pub struct Cache {
    pub(super) layers: Vec<Past>,
    pub(super) len: usize,
}

impl Cache {
    /// How many positions it holds.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether it holds none.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }
}

/// The arguments of [`CausalLm::hidden_states`](super::CausalLm::hidden_states). The default has none.
#[derive(Debug, Default)]
pub struct Pass<'a> {
    /// Hides the keys where it is 0. It is transformers' `attention_mask` of shape `[batch, keys]`, or
    /// broadcasts to `[batch, heads, queries, keys]`. The keys include the cached ones, and attention stays
    /// causal. Padding on the right needs no mask.
    pub mask: Option<&'a Tensor>,
    /// transformers' `position_ids`, as `[positions]` or `[batch, positions]`. By default they count on
    /// from the cache's length.
    pub positions: Option<&'a Tensor>,
    /// The earlier positions. The new ones are added to it, unless the call fails.
    pub cache: Option<&'a mut Cache>,
    /// Gradient checkpointing: keeps only the input of each layer, and runs the layer again in backward.
    /// It cannot be used with a cache.
    pub checkpoint_layers: bool,
}

impl Pass<'_> {
    pub(super) fn cached(&self) -> usize {
        self.cache.as_ref().map_or(0, |cache| cache.len)
    }

    /// The mask as attention takes it.
    pub(super) fn visible_keys(&self, batch: usize, length: usize) -> Result<Option<Tensor>> {
        let (Some(mask), keys) = (self.mask, self.cached() + length) else { return Ok(None) };
        let is_visible = mask.detach().ne(0u8)?;
        if mask.dtype().is_float() && mask.detach().lt(0u8)?.max_all()?.to_scalar::<u8>()? != 0 {
            bail!(
                "CausalLm: the mask has negative values, expected 1 for a visible key and 0 for a hidden one"
            )
        }
        match *mask.dims() {
            [_, _, _, _] => Ok(Some(is_visible)),
            _ if mask.dims() == [batch, keys] => Ok(Some(is_visible.reshape((batch, 1, 1, keys))?)),
            _ => bail!(
                "CausalLm: the mask has shape {:?}, expected [{batch}, {keys}] or four dimensions",
                mask.dims()
            ),
        }
    }

    /// The position of each token, which is below `limit`, and the shape that they have.
    pub(super) fn positions(
        &self,
        batch: usize,
        length: usize,
        limit: usize,
    ) -> Result<(Vec<u32>, Vec<usize>)> {
        let Some(given) = self.positions else {
            let end = self.cached() + length;
            if end > limit {
                bail!("CausalLm: the inputs have {end} positions, expected at most {limit}")
            }
            return Ok(((self.cached() as u32..end as u32).collect(), vec![length]));
        };
        let dims = match *given.dims() {
            [own] | [1, own] if own == length => vec![length],
            [rows, own] if [rows, own] == [batch, length] => vec![batch, length],
            _ => bail!(
                "CausalLm: the positions have shape {:?}, expected [{length}] or [{batch}, {length}]",
                given.dims()
            ),
        };
        let values: Vec<i64> = given.flatten_all()?.to_dtype(DType::I64)?.to_vec1()?;
        if given.dtype().is_float() || values.iter().any(|at| !(0..limit as i64).contains(at)) {
            bail!("CausalLm: a position is out of range, expected integers from 0 to below {limit}")
        }
        Ok((values.into_iter().map(|at| at as u32).collect(), dims))
    }
}
