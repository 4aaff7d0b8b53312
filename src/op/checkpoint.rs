//! Trades time for memory, by running a segment of the model again in backward.

use candle_core::{DType, Result, Tensor, Var};

use crate::base::{Check, has_kernels, replay, require};
use crate::op::{graph, pass};
use crate::primitives::{copy_of, leaf, to_host, widened};

const CHECK: Check = Check("checkpoint");

/// Computes `segment(inputs)` without keeping its intermediate tensors. Backward runs the segment
/// again, and gives the inputs and every variable that the segment uses the same gradients as
/// without the checkpoint.
///
/// The second run reuses the masks of this crate's [`Dropout`](crate::Dropout), leaves
/// [`BatchNorm`](crate::BatchNorm)'s running statistics alone, and fires no forward hook. If it
/// gives another output for any other reason, such as `Tensor::randn` or a variable that has
/// changed, backward fails. On a GPU that comparison waits for the device.
///
/// Pass each tracked tensor that is no variable in `inputs`. If the segment captures one instead,
/// the gradients are still right, but all that led to it is backpropagated once more.
///
/// ```
/// use candle_core::{DType, Device, Tensor};
/// use candle_fused::{Module, VarBuilder, VarMap, checkpoint, gradcheck, linear, ops};
///
/// let vars = VarMap::new();
/// let layer = linear(8, 8, VarBuilder::from_varmap(&vars, DType::F32, &Device::Cpu))?;
/// let x = Tensor::randn(0f32, 1.0, (4, 8), &Device::Cpu)?;
/// let y = checkpoint(move |xs| ops::silu(&layer.forward(&xs[0])?), &[x])?;
/// assert!(gradcheck::audit(&vars, &y.sum_all()?.backward()?)?.passed());
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn checkpoint(
    segment: impl Fn(&[Tensor]) -> Result<Tensor> + Send + Sync + 'static,
    inputs: &[Tensor],
) -> Result<Tensor> {
    if graph::keeps_gradient_graphs() {
        return segment(inputs);
    }
    let detached: Vec<Tensor> = inputs.iter().map(Tensor::detach).collect();
    let (output, draws) = replay::record(|| segment(&detached));
    let output = output?;
    CHECK.float("the output of the segment", &output)?;
    let variables = output.sorted_nodes().into_iter().filter(|node| node.is_variable());
    let arguments: Vec<Tensor> = inputs.iter().chain(variables).cloned().collect();
    for tracked in arguments.iter().filter(|argument| argument.track_op()) {
        CHECK.device("a tracked input or variable", tracked, &output)?;
    }
    let (sources, input_count) = (arguments.clone(), inputs.len());
    graph::attach(
        CHECK.0,
        arguments,
        copy_of(&output)?,
        output.shape().clone(),
        move |result, grad| {
            let mut leaves = sources.clone();
            for input in leaves[..input_count].iter_mut().filter(|input| input.track_op()) {
                *input = match has_kernels(input.device()) {
                    true => leaf(copy_of(input)?, input.shape()),
                    false => Var::from_tensor(&input.detach())?.into_inner(),
                };
            }
            let again = replay::replay(draws.clone(), || segment(&leaves[..input_count]))?;
            require_same(&result.detach(), &again.detach())?;
            let mut store = pass::backward_from(&again, grad.clone())?;
            Ok(leaves.iter().map(|leaf| store.remove(leaf)).collect())
        },
    )
}

/// Allows for the last bits, which sums by atomics change from run to run.
fn require_same(first: &Tensor, second: &Tensor) -> Result<()> {
    CHECK.shape("the output of the second run", second, first.dims())?;
    if first.elem_count() == 0 {
        return Ok(());
    }
    let tolerance = match first.dtype() {
        DType::F64 => 1e-12,
        DType::F32 => 1e-5,
        _ => 1e-2,
    };
    let (first, second) = (widened(first)?, widened(second)?);
    let squared_norm = |of: &Tensor| {
        Ok::<_, candle_core::Error>(to_host(&crate::primitives::update::square_sum(of)?)?[0])
    };
    let gap = squared_norm(&(&first - second)?)?;
    let differs = gap > 0.0 && gap > tolerance * tolerance * squared_norm(&first)?;
    require!(
        CHECK,
        !differs,
        "the segment gave another output when it ran again, expected the same; it may not draw random numbers except through this crate's dropout, and its variables may not change before backward"
    );
    Ok(())
}
