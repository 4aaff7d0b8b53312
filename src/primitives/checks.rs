//! Checks that a GPU makes, and when the host hears of them.
//!
//! A kernel counts faults. Only if there are any does the host check again, to make the message.

use std::cell::RefCell;

use candle_core::{Result, Tensor, bail};

use crate::base::modes::{self, Modes};

/// Checks whose results nobody has read yet.
struct Pending {
    /// One i64 on the device.
    faults: Tensor,
    rechecks: Vec<Box<dyn Fn() -> Result<()>>>,
}

thread_local! {
    /// There is a list, though maybe an empty one, only inside [`gather_checks`].
    static GATHERED: RefCell<Option<Option<Pending>>> = const { RefCell::new(None) };
}

/// Runs `work` without stalling a GPU's stream for checks: those of indices and of checkpoints are
/// gathered, and read once.
///
/// A failed check is still an error with its usual message, and no optimizer changes a weight or
/// accumulates a gradient after it. But it comes from the optimizer's call, or from this one, and not from
/// the op, which takes a bad index as one to skip. With [`with_max_norm`](crate::optim::Driver::with_max_norm)
/// the device itself clips or refuses the step, so the one wait comes after all of the step is queued.
///
/// On the CPU every check is made at once. The mode reaches as far as [`no_grad`](crate::no_grad) does.
///
/// ```
/// use candle_core::{Device, Tensor, Var};
/// use candle_fused::{AdamW, Embedding, Module, Optimizer, gather_checks};
///
/// let table = Var::new(&[[1f32], [2.0]], &Device::Cpu)?;
/// let layer = Embedding::new(table.as_tensor().clone(), 1);
/// let mut optimizer = AdamW::new_lr(vec![table], 0.1)?.with_max_norm(1.0)?;
/// let ids = Tensor::new(&[1u32, 2], &Device::Cpu)?;
/// assert!(gather_checks(|| optimizer.backward_step(&layer.forward(&ids)?)).is_err());
/// assert_eq!(optimizer.steps(), 0);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn gather_checks<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    /// Puts back the list of a task that rayon has suspended on this thread.
    struct Restore(Option<Option<Pending>>);

    impl Drop for Restore {
        fn drop(&mut self) {
            drop(GATHERED.replace(self.0.take()));
        }
    }

    let _restore = with_list(|_| ()).is_none().then(|| Restore(GATHERED.replace(Some(None))));
    modes::scoped(Modes { gathers_checks: true, ..modes::current() }, || {
        let result = work();
        // A failed check may be why the work failed.
        settle().and(result)
    })
}

fn with_list<T>(visit: impl FnOnce(&mut Option<Pending>) -> T) -> Option<T> {
    GATHERED.with_borrow_mut(|list| {
        list.as_mut().filter(|_| modes::current().gathers_checks).map(visit)
    })
}

/// Fails if a gathered check has. If there are any, this waits for the device.
pub(crate) fn settle() -> Result<()> {
    with_list(Option::take).flatten().map_or(Ok(()), Pending::read)
}

/// Forgets the gathered checks, which the caller has seen to pass.
pub(super) fn passed() {
    with_list(Option::take);
}

/// The count of the gathered checks' faults, if it is on this device.
#[cfg(feature = "cuda")]
pub(super) fn faults_on(device: &candle_core::Device) -> Option<Tensor> {
    let faults = with_list(|pending| pending.as_ref().map(|pending| pending.faults.clone()));
    faults.flatten().filter(|faults| faults.device().same_device(device))
}

/// Has `launch` add its faults to a count. `recheck` makes the same check on the host.
#[cfg(feature = "cuda")]
pub(super) fn on_gpu(
    device: &candle_core::Device,
    launch: impl FnOnce(&Tensor) -> Result<()>,
    recheck: impl Fn() -> Result<()> + 'static,
) -> Result<()> {
    let faults = match faults_on(device) {
        Some(faults) => faults,
        // The list is for one device at a time.
        None => settle().and_then(|()| super::zeros(&[], candle_core::DType::I64, device))?,
    };
    launch(&faults)?;
    let mut pending =
        with_list(Option::take).flatten().unwrap_or(Pending { faults, rechecks: Vec::new() });
    pending.rechecks.push(Box::new(recheck));
    if with_list(|_| ()).is_none() {
        return pending.read();
    }
    with_list(|list| *list = Some(pending));
    Ok(())
}

impl Pending {
    fn read(self) -> Result<()> {
        if self.faults.to_scalar::<i64>()? == 0 {
            return Ok(());
        }
        self.rechecks.iter().try_for_each(|recheck| recheck())?;
        bail!(
            "gather_checks: an index was out of range, and has been overwritten since; expected valid indices"
        )
    }
}
