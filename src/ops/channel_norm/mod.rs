//! GroupNorm and BatchNorm, on `[N, C, S]`. A plane is the S values of one sample and channel, and
//! a set is the m values that share statistics: some planes of one sample, or one channel of all.
//! With r = 1 / √(variance + eps), d = x - mean, and sums over the set:
//!
//! ```text
//! y  = d r w + b
//! dx = r (dy w - Σ(dy w) / m - d r² Σ(dy w d) / m)      dw = Σ dy d r      db = Σ dy
//! ```
//!
//! With running statistics, which are constants, only r dy w is left of dx. A fused ReLU makes y
//! again in backward, and takes dy as 0 where y ≤ 0.

mod cpu;
#[cfg(feature = "cuda")]
mod cuda;
mod shared;

use candle_core::{Result, Storage, Tensor, Var};
pub(crate) use shared::batch_norm_across;

use super::activation::Function;
use crate::autograd::{self, Operator};
use crate::base::{Check, Fibers, Operand, modes, note_change, require};
use crate::cpu::Walk;
use crate::cpu::pool::BYTES_PER_JOB;
use crate::primitives::{copy_of, untracked, widened};

/// BatchNorm's running statistics, and how a pass treats them.
pub(crate) struct Running {
    pub mean: Var,
    pub variance: Var,
    pub momentum: f64,
    pub training: bool,
    /// If not, training takes the mean as zero and leaves the running mean alone, as candle-nn does.
    pub centred: bool,
    /// Whether a ReLU follows.
    pub rectifies: bool,
}

enum Sets {
    Groups(usize),
    Channels(Running),
}

struct ChannelNorm {
    name: &'static str,
    x: Operand,
    /// Weight and bias.
    affine: Option<[Operand; 2]>,
    sets: Sets,
    eps: f64,
}

pub(crate) fn group_norm(
    x: &Tensor,
    affine: [&Tensor; 2],
    channels: usize,
    groups: usize,
    eps: f64,
) -> Result<Tensor> {
    ChannelNorm::checked(Check("group_norm"), x, channels, Some(affine), Sets::Groups(groups), eps)
}

pub(crate) fn batch_norm(
    x: &Tensor,
    affine: Option<[&Tensor; 2]>,
    running: Running,
    eps: f64,
) -> Result<Tensor> {
    ChannelNorm::checked(
        Check("batch_norm"),
        x,
        running.mean.elem_count(),
        affine,
        Sets::Channels(running),
        eps,
    )
}

impl ChannelNorm {
    fn checked(
        check: Check,
        x: &Tensor,
        channels: usize,
        affine: Option<[&Tensor; 2]>,
        sets: Sets,
        eps: f64,
    ) -> Result<Tensor> {
        check.float("input", x)?;
        require!(
            check,
            x.dims().get(1) == Some(&channels),
            "input has shape {:?}, expected [N, {channels}, ...]",
            x.dims()
        );
        check.nonnegative("eps", eps)?;
        for (name, parameter) in ["weight", "bias"].iter().zip(affine.iter().flatten()) {
            check.parameter(name, parameter, x)?;
            require!(
                check,
                parameter.elem_count() == channels,
                "{name} has shape {:?}, expected [{channels}]",
                parameter.dims()
            );
        }
        if let Sets::Channels(running) = &sets {
            check.parameter("running_mean", &running.mean, x)?;
            check.parameter("running_var", &running.variance, x)?;
            check.fraction("momentum", running.momentum)?;
            require!(
                check,
                !running.training || channels == 0 || x.elem_count() != channels,
                "input has shape {:?}, expected more than one value per channel when training",
                x.dims()
            );
        }
        let affine = affine.map(|parameters| parameters.map(Operand::new));
        autograd::apply(Self { name: check.0, x: Operand::new(x), affine, sets, eps })
    }

    /// N, C and S as `outer`, `len` and `inner`.
    fn extent(&self) -> Fibers {
        Fibers::along(self.x.dims(), 1)
    }

    fn set_count(&self) -> usize {
        match self.sets {
            Sets::Groups(groups) => self.extent().outer * groups,
            Sets::Channels(_) => self.extent().len,
        }
    }

    fn set_size(&self) -> usize {
        self.x.elem_count() / self.set_count()
    }

    fn running(&self) -> Option<&Running> {
        match &self.sets {
            Sets::Channels(running) => Some(running),
            Sets::Groups(_) => None,
        }
    }

    /// The running statistics, if they stand in for those of the input.
    fn frozen(&self) -> Option<&Running> {
        self.running().filter(|running| !running.training)
    }

    fn rectifies(&self) -> bool {
        self.running().is_some_and(|running| running.rectifies)
    }

    fn is_centred(&self) -> bool {
        self.running().is_none_or(|running| running.centred)
    }
}

impl Running {
    /// Called last in a forward pass, so that a failed pass changes nothing.
    fn replace(&self, mean: Storage, variance: Storage) -> Result<()> {
        if modes::current().replaying {
            return Ok(());
        }
        note_change(&self.mean);
        note_change(&self.variance);
        if self.centred {
            self.mean.set(&untracked(mean, self.mean.shape()))?;
        }
        self.variance.set(&untracked(variance, self.variance.shape()))
    }
}

impl Operator for ChannelNorm {
    fn name(&self) -> &'static str {
        self.name
    }

    fn inputs(&self) -> Vec<&Operand> {
        std::iter::once(&self.x).chain(self.affine.iter().flatten()).collect()
    }

    fn save(&mut self, _: &Tensor) {
        let rectifies = self.rectifies();
        if let Some([_, bias]) = &mut self.affine {
            bias.save_if(rectifies);
        }
    }

    fn working_memory(&self) -> usize {
        let Fibers { outer: samples, len: channels, inner: plane } = self.extent();
        // Moments, standardizers, parameters and sums are a few f64 each, and are gathered from the jobs.
        match self.sets {
            Sets::Groups(_) => {
                96 * self.set_count() + 64 * channels * if self.is_recorded() { samples } else { 1 }
            }
            Sets::Channels(_) if plane >= cpu::MIN_PLANE => BYTES_PER_JOB * channels,
            Sets::Channels(_) => {
                let walk = Walk::new(Fibers::rows(samples, channels * plane)).summing_columns();
                let per_column = (2 * walk.column_sum_len(true) + 20) * self.x.wide_size();
                (128 + plane * per_column) * channels + 3 * walk.copy_memory(self.x.dtype())
            }
        }
    }

    fn compose(&self) -> Result<Tensor> {
        let Fibers { outer: samples, len: channels, inner: plane } = self.extent();
        let per_channel = |values: &Tensor| widened(values)?.reshape((1, channels, 1));
        let (shape, axes) = match self.sets {
            Sets::Groups(groups) => ((samples, groups, self.set_size()), vec![2]),
            Sets::Channels(_) => ((samples, channels, plane), vec![0, 2]),
        };
        let x = widened(&self.x)?.reshape(shape)?;
        let mean = match self.frozen() {
            Some(running) => per_channel(&running.mean.detach().copy()?)?,
            None if self.is_centred() => x.mean_keepdim(axes.clone())?,
            None => Tensor::zeros((1, channels, 1), x.dtype(), x.device())?,
        };
        let centred = x.broadcast_sub(&mean)?;
        let variance = match self.frozen() {
            Some(running) => per_channel(&running.variance.detach())?,
            None => centred.sqr()?.mean_keepdim(axes)?,
        };
        let mut y = centred
            .broadcast_div(&(&variance + self.eps)?.sqrt()?)?
            .reshape((samples, channels, plane))?;
        if let Some([weight, bias]) = &self.affine {
            y = y.broadcast_mul(&per_channel(weight)?)?.broadcast_add(&per_channel(bias)?)?;
        }
        if self.rectifies() {
            y = Function::Relu.compose(&y)?;
        }
        let y = y.reshape(self.x.shape())?.to_dtype(self.x.dtype())?;
        if let Some(running) = self.running().filter(|running| running.training) {
            let blend = |old: &Var, new: &Tensor| {
                let kept = (per_channel(&old.detach())? * (1.0 - running.momentum))?;
                copy_of(&(kept + (new.detach() * running.momentum)?)?.to_dtype(old.dtype())?)
            };
            let unbiased = (variance * (self.set_size() as f64 / (self.set_size() - 1) as f64))?;
            running.replace(blend(&running.mean, &mean)?, blend(&running.variance, &unbiased)?)?;
        }
        Ok(y)
    }
}
