use candle_core::{CudaDevice, Result};

use super::{Formula, Limit, Moment, Update};
use crate::cuda::{Batch, Gpu, InPlace, Input, Module, Parameter, args, module};

static KERNELS: Module = module!("step");

/// The arrays of one update.
struct Arrays<'a> {
    var: Input<'a>,
    remainders: Option<Input<'a>>,
    gradient: Input<'a>,
    /// The [`parts`](Moment::parts) of each moment in turn.
    moments: Vec<Option<Input<'a>>>,
}

impl<'a> Arrays<'a> {
    fn new(gpu: &Gpu, update: &'a Update) -> Result<Self> {
        let parts = update.moments().iter().flat_map(Moment::parts);
        Ok(Self {
            var: gpu.input(&update.var)?,
            remainders: gpu.optional(update.state.remainders.as_ref())?,
            gradient: gpu.input(&update.gradient)?,
            moments: parts.map(|part| gpu.optional(part)).collect::<Result<_>>()?,
        })
    }

    fn moment(&self, which: usize) -> [InPlace<Option<&Input<'a>>>; 3] {
        [0, 1, 2].map(|part| InPlace(self.moments.get(3 * which + part).and_then(Option::as_ref)))
    }
}

pub(super) fn apply(
    device: &CudaDevice,
    updates: &[&Update],
    factor: f64,
    limit: Option<Limit>,
) -> Result<()> {
    let gpu = &Gpu::new(device)?;
    let arrays =
        updates.iter().map(|update| Arrays::new(gpu, update)).collect::<Result<Vec<_>>>()?;
    let squares = gpu.optional(limit.map(|limit| limit.squares))?;
    let (max_norm, mut batch) = (limit.map_or(0.0, |limit| limit.max_norm), Batch::default());
    for (update, arrays) in updates.iter().zip(&arrays) {
        let seed = |which| i64::from(update.seed(which));
        let args = args![gpu;
            InPlace(&arrays.var), InPlace(arrays.remainders.as_ref()),
            Parameter(&arrays.gradient), factor, squares.as_ref(), max_norm,
            arrays.moment(0), seed(0),
        ];
        let (name, args) = match update.formula {
            Formula::Adam { blend1, blend2, decay, rate, unbias, eps } => {
                let numbers = [blend1, blend2, decay, rate, unbias, eps];
                ("adamw", args.with(arrays.moment(1)).with(seed(1)).with(numbers))
            }
            Formula::Momentum { weight_decay, momentum, rate_of_g, rate_of_m } => {
                ("sgd", args.with([weight_decay, momentum, rate_of_g, rate_of_m]))
            }
            Formula::Descent { weight_decay, rate } => {
                ("sgd", args.with([weight_decay, 0.0, rate, 0.0]))
            }
        };
        batch.push(KERNELS.kernel(name, update.var.dtype()), update.var.elem_count(), args)?;
    }
    gpu.over_batch(batch)
}
