//! Ten times the steps of a loop take ten times the work, counted in the bytes that it allocates.

use candle_core::{DType, Device, IndexOp, Result, Tensor, Var};
use candle_fused::{backward, ops};

use crate::allocator::{all_bytes, bytes};
use crate::random;

pub const CHECKS: &[crate::Check] =
    &[loops_allocate_in_proportion_to_their_steps, a_history_that_was_kept_is_freed_by_the_next_op];

/// Backward through one slice of the input for each step.
fn slicing(steps: usize) -> Result<()> {
    let (x, weight) = (random(&[steps, 4, 32])?, random(&[32, 32])?);
    let step = |state: Tensor, at: usize| {
        let input = x.transpose(0, 1)?.i((1..3, at))?;
        (input + state.matmul(&weight)?)?.tanh()
    };
    let start = Tensor::zeros((2, 32), x.dtype(), x.device())?;
    backward(&(0..steps).try_fold(start, step)?).map(drop)
}

/// Candle's own backward through every state of an LSTM.
fn stepping(steps: usize) -> Result<()> {
    use candle_fused::{RNN, VarBuilder, VarMap, lstm};

    let layer = lstm(
        4,
        32,
        Default::default(),
        VarBuilder::from_varmap(&VarMap::new(), DType::F32, &Device::Cpu),
    )?;
    let states = layer.seq(&*random(&[2, steps, 4])?)?;
    layer.states_to_tensor(&states)?.sqr()?.mean_all()?.backward().map(drop)
}

/// The same with one row of a half table.
fn looking_up(steps: usize) -> Result<()> {
    let table = Var::zeros((steps, 64), DType::BF16, &Device::Cpu)?;
    let row = |at: u32| table.index_select(&Tensor::new(&[at], &Device::Cpu)?, 0);
    backward(&Tensor::cat(&(0..steps as u32).map(row).collect::<Result<Vec<_>>>()?, 0)?).map(drop)
}

/// The state is in Candle's ops, and the output of the crate's is dropped at each step.
fn sampling(steps: usize) -> Result<()> {
    let weight = random(&[32, 32])?;
    let [mut hidden, mut cell] = [(); 2].map(|()| weight.detach());
    for _ in 0..steps {
        cell = (cell + hidden.matmul(&weight)?)?.sin()?;
        hidden = cell.tanh()?;
        ops::softmax_last_dim(&hidden.matmul(&weight)?)?;
    }
    Ok(())
}

/// Candle tracks the mask, which is a constant.
fn masking(steps: usize) -> Result<()> {
    let mut state = random(&[8])?.into_inner();
    let mut alive = state.ones_like()?;
    for _ in 0..steps {
        state = ops::silu(&(state * alive.unsqueeze(0)?.squeeze(0)?)?)?;
        alive = (alive * state.lt(2.0)?.to_dtype(state.dtype())?)?;
    }
    backward(&state).map(drop)
}

fn loops_allocate_in_proportion_to_their_steps() -> Result<()> {
    for (which, run) in [slicing, looking_up, sampling, masking, stepping].into_iter().enumerate() {
        // A run of one step frees any history that was kept, and lets Candle's product make its buffer.
        let in_all = |steps| run(1).and_then(|()| all_bytes(|| run(steps)));
        let peak = |steps| run(1).and_then(|()| Ok(bytes(|| run(steps))?.0));
        for [short, long] in [[in_all(100)?, in_all(1000)?], [peak(100)?, peak(1000)?]] {
            assert!(long < 11 * short, "loop {which} takes {short} and {long} bytes");
        }
    }
    Ok(())
}

fn a_history_that_was_kept_is_freed_by_the_next_op() -> Result<()> {
    let next_op = || ops::silu(random(&[1])?.as_tensor());
    next_op()?;
    let (peak, held) = bytes(|| sampling(300).and_then(|()| next_op()))?;
    assert!(held < peak / 100, "{peak} and {held} bytes");
    Ok(())
}
