//! Recurrent layers. The states, the configs and the trait [`RNN`] are candle-nn's own.

use candle_core::{D, DType, Device, Result, Tensor};
pub use candle_nn::rnn::*;
use candle_nn::{Init, VarBuilder};

use super::initial_values::seeded;
use crate::base::require;
use crate::ops::recurrence::{Cell, Recurrence};
use crate::primitives::zeros;

/// What an [`LSTM`], a [`GRU`] and their [`Bidirectional`] pairs do with a whole batch of sequences.
pub trait Recurrent {
    /// What is carried from step to step.
    type Carried;

    /// Runs `[batch, time, features]`, as PyTorch's layer does with `batch_first`. It returns the output of every step as
    /// `[batch, time, hidden]`, and the state of each sequence after its last step.
    ///
    /// Without an `initial` state, it starts from zeros. With `lengths`, each sequence ends after so many steps: its
    /// padding is not read, costs no time, and has outputs of 0. A layer whose direction is `Backward` goes from each
    /// sequence's last step to its first.
    ///
    /// ```
    /// use candle_core::{DType, Device};
    /// use candle_fused::{Recurrent, VarBuilder, VarMap, lstm, randn};
    ///
    /// let vb = VarBuilder::from_varmap(&VarMap::new(), DType::F32, &Device::Cpu);
    /// let layer = lstm(8, 16, Default::default(), vb)?;
    /// let padded = randn((2, 5, 8), DType::F32, &Device::Cpu)?;
    /// let (outputs, last) = layer.run(&padded, None, Some(&[5, 3]))?;
    /// assert_eq!((outputs.dims(), last.h.dims()), (&[2, 5, 16][..], &[2, 16][..]));
    /// # Ok::<(), candle_core::Error>(())
    /// ```
    fn run(
        &self,
        input: &Tensor,
        initial: Option<&Self::Carried>,
        lengths: Option<&[usize]>,
    ) -> Result<(Tensor, Self::Carried)>;
}

/// The parameters of a layer, and where it stands in a stack.
#[derive(Clone, Debug)]
struct Layer {
    recurrence: Recurrence,
    direction: Direction,
    dtype: DType,
    device: Device,
}

impl Layer {
    fn new(
        cell: Cell,
        [in_dim, hidden_dim]: [usize; 2],
        (weights, biases): ([Init; 2], [Option<Init>; 2]),
        (layer_idx, direction): (usize, Direction),
        vb: VarBuilder,
    ) -> Result<Self> {
        let check = cell.check();
        for (name, size) in [("in_dim", in_dim), ("hidden_dim", hidden_dim)] {
            require!(check, size > 0, "{name} is 0, expected 1 or more");
        }
        check.size("a weight", &[cell.gates(), hidden_dim, in_dim.max(hidden_dim)])?;
        let (vb, width) = (seeded(vb), cell.gates() * hidden_dim);
        let suffix = if matches!(direction, Direction::Backward) { "_reverse" } else { "" };
        let get = |name: &str, dims: &[usize], init| {
            vb.get_with_hints(dims, &format!("{name}_l{layer_idx}{suffix}"), init)
        };
        let bias =
            |name, init: Option<Init>| init.map(|init| get(name, &[width], init)).transpose();
        let weights = [
            get("weight_ih", &[width, in_dim], weights[0])?,
            get("weight_hh", &[width, hidden_dim], weights[1])?,
        ];
        let recurrence = Recurrence {
            cell,
            weights,
            biases: [bias("bias_ih", biases[0])?, bias("bias_hh", biases[1])?],
        };
        Ok(Self { recurrence, direction, dtype: vb.dtype(), device: vb.device().clone() })
    }

    fn zeros(&self, batch: usize) -> Result<Tensor> {
        let dims = [batch, self.recurrence.hidden_size()];
        self.recurrence.cell.check().size("the state", &dims)?;
        zeros(&dims, self.dtype, &self.device)
    }
}

/// The traits of a layer whose state has these tensors.
macro_rules! recurrent {
    ($layer:ident, $state:ident { $($part:ident: $place:literal),+ }, $join:path) => {
        impl $layer {
            fn state_from(parts: Vec<Tensor>) -> $state {
                $state { $($part: parts[$place].clone()),+ }
            }
        }

        impl RNN for $layer {
            type State = $state;

            fn zero_state(&self, batch_dim: usize) -> Result<$state> {
                Ok($state { $($part: self.layer.zeros(batch_dim)?),+ })
            }

            fn step(&self, input: &Tensor, state: &$state) -> Result<$state> {
                self.layer.recurrence.step(input, &[$(&state.$part),+]).map(Self::state_from)
            }

            fn seq_init(&self, input: &Tensor, initial: &$state) -> Result<Vec<$state>> {
                let trajectory = self.layer.recurrence.run(input, &[$(&initial.$part),+], None, false)?;
                Ok(trajectory.each_step(input.dim(1)?)?.into_iter().map(Self::state_from).collect())
            }

            fn states_to_tensor(&self, states: &[$state]) -> Result<Tensor> {
                $join(&Vec::from_iter(states.iter().map(|state| &state.h)), 1)
            }
        }

        impl Recurrent for $layer {
            type Carried = $state;

            fn run(&self, input: &Tensor, initial: Option<&$state>, lengths: Option<&[usize]>) -> Result<(Tensor, $state)> {
                let batch = input.dims().first().copied().unwrap_or(0);
                let initial = initial.cloned().map_or_else(|| self.zero_state(batch), Ok)?;
                let is_reversed = matches!(self.layer.direction, Direction::Backward);
                let trajectory = self.layer.recurrence.run(input, &[$(&initial.$part),+], lengths, is_reversed)?;
                Ok((trajectory.outputs()?, Self::state_from(trajectory.last()?)))
            }
        }
    };
}

/// A long short-term memory layer, whose whole sequence is one op.
///
/// [`Recurrent::run`] takes lengths, and returns what PyTorch's layer does. [`RNN::seq`] returns every state. As in
/// candle-nn, that goes forwards whatever the config's direction.
#[allow(clippy::upper_case_acronyms)]
#[derive(Clone, Debug)]
pub struct LSTM {
    layer: Layer,
    config: LSTMConfig,
}
recurrent!(LSTM, LSTMState { h: 0, c: 1 }, Tensor::stack);

impl LSTM {
    /// Loads or creates a layer. Its keys are PyTorch's, such as `weight_ih_l0` and `bias_hh_l1_reverse`.
    pub fn new(
        in_dim: usize,
        hidden_dim: usize,
        config: LSTMConfig,
        vb: VarBuilder,
    ) -> Result<Self> {
        let inits = ([config.w_ih_init, config.w_hh_init], [config.b_ih_init, config.b_hh_init]);
        let layer = Layer::new(
            Cell::Lstm,
            [in_dim, hidden_dim],
            inits,
            (config.layer_idx, config.direction),
            vb,
        )?;
        Ok(Self { layer, config })
    }

    /// The settings that it was made with.
    pub fn config(&self) -> &LSTMConfig {
        &self.config
    }
}

/// The same as [`LSTM::new`].
pub fn lstm(in_dim: usize, hidden_dim: usize, config: LSTMConfig, vb: VarBuilder) -> Result<LSTM> {
    LSTM::new(in_dim, hidden_dim, config, vb)
}

/// A gated recurrent unit layer, whose whole sequence is one op.
///
/// [`Recurrent::run`] takes lengths, and returns what PyTorch's layer does. [`RNN::seq`] returns every state, and always
/// goes forwards. As in candle-nn, `states_to_tensor` joins those into `[batch, time * hidden]`.
#[allow(clippy::upper_case_acronyms)]
#[derive(Clone, Debug)]
pub struct GRU {
    layer: Layer,
    config: GRUConfig,
}
recurrent!(GRU, GRUState { h: 0 }, Tensor::cat);

impl GRU {
    /// Loads or creates a layer. Its keys are `weight_ih_l0`, `weight_hh_l0`, `bias_ih_l0` and `bias_hh_l0`.
    pub fn new(
        in_dim: usize,
        hidden_dim: usize,
        config: GRUConfig,
        vb: VarBuilder,
    ) -> Result<Self> {
        Self::in_stack(in_dim, hidden_dim, config, 0, Direction::Forward, vb)
    }

    /// The same for any layer and direction of PyTorch's `nn.GRU`, which the config cannot name.
    pub fn in_stack(
        in_dim: usize,
        hidden_dim: usize,
        config: GRUConfig,
        layer_idx: usize,
        direction: Direction,
        vb: VarBuilder,
    ) -> Result<Self> {
        let inits = ([config.w_ih_init, config.w_hh_init], [config.b_ih_init, config.b_hh_init]);
        Ok(Self {
            layer: Layer::new(Cell::Gru, [in_dim, hidden_dim], inits, (layer_idx, direction), vb)?,
            config,
        })
    }

    /// The settings that it was made with.
    pub fn config(&self) -> &GRUConfig {
        &self.config
    }
}

/// The same as [`GRU::new`].
pub fn gru(in_dim: usize, hidden_dim: usize, config: GRUConfig, vb: VarBuilder) -> Result<GRU> {
    GRU::new(in_dim, hidden_dim, config, vb)
}

/// A layer for each direction, as PyTorch's with `bidirectional=True`. Their outputs are joined into
/// `[batch, time, 2 * hidden]`, and a state is that of the forward layer and then that of the backward one.
#[derive(Clone, Debug)]
pub struct Bidirectional<L>([L; 2]);

impl<L: Recurrent> Recurrent for Bidirectional<L> {
    type Carried = [L::Carried; 2];

    fn run(
        &self,
        input: &Tensor,
        initial: Option<&Self::Carried>,
        lengths: Option<&[usize]>,
    ) -> Result<(Tensor, Self::Carried)> {
        let run =
            |side: usize| self.0[side].run(input, initial.map(|states| &states[side]), lengths);
        let ((forwards, forward_state), (backwards, backward_state)) = (run(0)?, run(1)?);
        Ok((Tensor::cat(&[forwards, backwards], D::Minus1)?, [forward_state, backward_state]))
    }
}

/// Loads or creates both directions of the LSTM layer that `config` names. The config's direction has no effect.
pub fn bidirectional_lstm(
    in_dim: usize,
    hidden_dim: usize,
    config: LSTMConfig,
    vb: VarBuilder,
) -> Result<Bidirectional<LSTM>> {
    let going =
        |direction| lstm(in_dim, hidden_dim, LSTMConfig { direction, ..config }, vb.clone());
    Ok(Bidirectional([going(Direction::Forward)?, going(Direction::Backward)?]))
}

/// Loads or creates both directions of a GRU layer. The first of a stack has a `layer_idx` of 0.
pub fn bidirectional_gru(
    in_dim: usize,
    hidden_dim: usize,
    config: GRUConfig,
    layer_idx: usize,
    vb: VarBuilder,
) -> Result<Bidirectional<GRU>> {
    let going =
        |direction| GRU::in_stack(in_dim, hidden_dim, config, layer_idx, direction, vb.clone());
    Ok(Bidirectional([going(Direction::Forward)?, going(Direction::Backward)?]))
}
