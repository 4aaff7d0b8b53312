//! Users' own ops with a backward that is derived by hand.

use candle_core::{DType, Device, Result, Shape, Tensor, bail};

use super::adoption::nodes_of;
use super::gradient::{Gradient, Gradients, keeps_gradient_graphs};
use super::recording::Recording;
use super::tensors::{Tensors, rebuilt};
use crate::base::{Check, require};
use crate::primitives::{converted, zeros};

/// An op whose backward you write yourself, as with `torch.autograd.Function`.
///
/// Both methods get detached tensors, so nothing that they compute is recorded. They may use `Tensor`'s
/// methods, the crate's ops, [`fuse`](crate::fuse) or kernels of your own. They must not change in place what they are given.
/// The outputs are not copied.
/// The op obeys [`no_grad`](crate::no_grad), works inside a [`checkpoint`](crate::checkpoint), and its
/// backward is an error if a saved tensor has changed since forward. It has no second derivative:
/// asking for one is an error.
///
/// ```
/// use candle_core::{Device, Result, Tensor};
/// use candle_fused::{FunctionContext, Function, gradcheck::gradient_check};
///
/// struct Cube;
///
/// impl Function for Cube {
///     type Input = Tensor;
///     type Output = Tensor;
///
///     fn forward(&mut self, context: &mut FunctionContext, x: Tensor) -> Result<Tensor> {
///         context.save(&[&x]);
///         x.sqr()? * x
///     }
///
///     fn backward(&self, context: &FunctionContext, dy: Tensor) -> Result<Vec<Option<Tensor>>> {
///         let [x] = context.saved()?;
///         Ok(vec![Some((dy * (x.sqr()? * 3.0)?)?)])
///     }
/// }
///
/// let x = Tensor::new(&[0.5, -2.0], &Device::Cpu)?;
/// assert!(gradient_check(|x| Cube.apply(&[x]), &x)?.passed());
/// # Ok::<(), candle_core::Error>(())
/// ```
pub trait Function: Sized + Send + Sync + 'static {
    /// The inputs, such as `Tensor`, `[Tensor; 3]` or `Vec<Tensor>`. They may be of any dtype.
    type Input: Tensors;
    /// The outputs, in one of the same forms. Those of an integer type get no gradient.
    type Output: Tensors;

    /// Computes the outputs. Give `context` the tensors that backward needs, and keep anything else, such
    /// as a shape, in `self`. Every tensor that needs a gradient must be an input.
    fn forward(
        &mut self,
        context: &mut FunctionContext,
        input: Self::Input,
    ) -> Result<Self::Output>;

    /// Turns the gradient of each output into a gradient for each input, in that input's shape. An output
    /// that the loss does not depend on has zeros. Return `None` for an input only if it is not
    /// [wanted](FunctionContext::is_wanted).
    fn backward(
        &self,
        context: &FunctionContext,
        gradient: Self::Output,
    ) -> Result<Vec<Option<Tensor>>>;

    /// What errors and profiles call the op.
    fn name(&self) -> &'static str {
        std::any::type_name::<Self>()
    }

    /// Runs forward, and records backward.
    fn apply(mut self, inputs: &[&Tensor]) -> Result<Self::Output> {
        let name = self.name();
        let recording = Recording::begin(name, inputs)?;
        let mut context =
            FunctionContext { name, saved: Vec::new(), wanted: recording.wanted.clone() };
        let input = rebuilt(name, inputs.iter().map(|input| input.detach()).collect())?;
        let outputs = recording.forward(|| self.forward(&mut context, input))?.into_tensors();
        let backward = move |context: &FunctionContext, gradients| {
            self.backward(context, rebuilt(name, gradients)?)
        };
        rebuilt(name, record(recording, context, inputs, outputs, Box::new(backward))?)
    }
}

/// What the forward of a [`Function`] leaves for its backward.
#[derive(Debug)]
pub struct FunctionContext {
    name: &'static str,
    saved: Vec<Tensor>,
    wanted: Vec<bool>,
}

impl FunctionContext {
    /// Keeps `tensors` for backward, after any that were saved before.
    pub fn save(&mut self, tensors: &[&Tensor]) {
        self.saved.extend(tensors.iter().map(|tensor| tensor.detach()));
    }

    /// The saved tensors, as in `let [x, w] = context.saved()?`, or in a `Vec`.
    pub fn saved<T: Tensors>(&self) -> Result<T> {
        rebuilt(self.name, self.saved.clone())
    }

    /// Whether the input at this position needs a gradient.
    pub fn is_wanted(&self, input: usize) -> bool {
        self.wanted.get(input) == Some(&true)
    }
}

type UsersBackward =
    Box<dyn Fn(&FunctionContext, Vec<Tensor>) -> Result<Vec<Option<Tensor>>> + Send + Sync>;

/// What is known of a tensor that is not kept.
struct Kind(Shape, DType, Device);

impl Kind {
    fn of(tensor: &Tensor) -> Self {
        Self(tensor.shape().clone(), tensor.dtype(), tensor.device().clone())
    }
}

fn record(
    recording: Recording,
    context: FunctionContext,
    inputs: &[&Tensor],
    outputs: Vec<Tensor>,
    backward: UsersBackward,
) -> Result<Vec<Tensor>> {
    let check = Check(context.name);
    require!(
        check,
        !crate::base::modes::is_grad_enabled() || nodes_of(&outputs)?.iter().all(Option::is_none),
        "forward used a tensor that requires a gradient but is not among its inputs, so it would get none; expected it as an input, or detached"
    );
    let outputs: Vec<Tensor> = outputs.iter().map(Tensor::detach).collect();
    let input_kinds: Vec<Kind> = inputs.iter().map(|input| Kind::of(input)).collect();
    let output_kinds: Vec<Kind> = outputs.iter().map(Kind::of).collect();
    let tracked_inputs: Vec<Tensor> = match keeps_gradient_graphs() {
        true => inputs.iter().copied().cloned().collect(),
        false => Vec::new(),
    };
    recording.finish(outputs, context.saved.clone(), move |_, gradients| {
        let given =
            gradients.into_iter().zip(&output_kinds).map(|(gradient, kind)| match gradient {
                Some(gradient) => gradient.into_tensor(),
                None => zeros(kind.0.dims(), kind.1, &kind.2),
            });
        let given = given.collect::<Result<Vec<Tensor>>>()?;
        let returned = backward(&context, given.iter().map(Tensor::detach).collect())?;
        let sources: Vec<&Tensor> = tracked_inputs.iter().chain(&given).collect();
        let finished = |gradient: Option<Tensor>| -> Result<Option<Gradient>> {
            let Some(gradient) = gradient else { return Ok(None) };
            Ok(Some(Gradient::Shared(without_a_derivative(check, gradient, &sources)?)))
        };
        checked(&context, returned, &input_kinds)?.into_iter().map(finished).collect()
    })
}

/// The gradients that are wanted, each in its input's dtype.
fn checked(
    context: &FunctionContext,
    gradients: Vec<Option<Tensor>>,
    inputs: &[Kind],
) -> Result<Vec<Option<Tensor>>> {
    let check = Check(context.name);
    require!(
        check,
        gradients.len() == inputs.len(),
        "backward returned {} gradients, expected {}, one for each input",
        gradients.len(),
        inputs.len()
    );
    let mut checked = Vec::new();
    for (position, (gradient, Kind(shape, dtype, device))) in
        gradients.iter().zip(inputs).enumerate()
    {
        let name = format!("the gradient of input {position}");
        checked.push(match gradient {
            _ if !context.is_wanted(position) => None,
            None => bail!(
                "{}: {name} is None, but that input requires a gradient; expected a gradient, or the input detached",
                check.0
            ),
            Some(gradient) => {
                check.float(&name, gradient)?;
                check.shape(&name, gradient, shape.dims())?;
                require!(
                    check,
                    gradient.device().same_device(device),
                    "{name} is on {:?}, expected the device of the input, {device:?}",
                    gradient.device()
                );
                Some(converted(&gradient.detach(), *dtype)?)
            }
        });
    }
    Ok(checked)
}

/// Where gradients keep their graphs, makes it an error to differentiate this one. Its saved tensors
/// are constants, so a second derivative would silently lack terms.
fn without_a_derivative(check: Check, gradient: Tensor, sources: &[&Tensor]) -> Result<Tensor> {
    if !keeps_gradient_graphs() {
        return Ok(gradient);
    }
    let refuse = move |_: &[Tensor], _| -> Result<Gradients> {
        bail!(
            "{}: a Function has no second derivative; expected a formula in `fuse`, or Tensor's methods",
            check.0
        )
    };
    Ok(Recording::begin(check.0, sources)?.finish(vec![gradient], Vec::new(), refuse)?.remove(0))
}
