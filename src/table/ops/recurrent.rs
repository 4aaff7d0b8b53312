use candle_core::{DType, Device, Result, Shape, Tensor, bail};
use candle_fused::rnn::{GRUState, LSTMState};
use candle_fused::var_builder::SimpleBackend;
use candle_fused::{Init, RNN, Recurrent, VarBuilder};

use super::super::{Input, Role, Row, Values};
use super::{data, python, titled};

#[derive(Clone, Copy, Default)]
pub struct Rnn {
    pub is_gru: bool,
    /// Sequence b then has (3 b + 2) mod time + 1 steps.
    pub has_lengths: bool,
    /// Both directions use the same weights.
    pub is_bidirectional: bool,
    /// It then also returns the last states.
    pub has_state: bool,
}

/// Hands out the weights as they are, where `from_tensors` would convert them.
struct Parameters(Vec<Tensor>);

impl SimpleBackend for Parameters {
    fn get(&self, shape: Shape, name: &str, _: Init, _: DType, _: &Device) -> Result<Tensor> {
        let names = ["weight_ih", "weight_hh", "bias_ih", "bias_hh"];
        match names.iter().position(|start| name.starts_with(start)).map(|at| &self.0[at]) {
            Some(tensor) if *tensor.shape() == shape => Ok(tensor.clone()),
            _ => bail!("there is no {name} of shape {shape:?}"),
        }
    }

    fn get_unchecked(&self, name: &str, _: DType, _: &Device) -> Result<Tensor> {
        bail!("{name} has a shape")
    }

    fn contains_tensor(&self, _: &str) -> bool {
        true
    }
}

fn builder(xs: &[Tensor]) -> VarBuilder<'static> {
    VarBuilder::from_backend(
        Box::new(Parameters(xs[1..5].to_vec())),
        xs[0].dtype(),
        xs[0].device().clone(),
    )
}

/// The outputs, and with a state the last states as further steps.
fn run(xs: &[Tensor], [features, hidden]: [usize; 2], options: Rnn) -> Result<Tensor> {
    let (x, vb) = (&xs[0], builder(xs));
    let lengths =
        Vec::from_iter((0..x.dim(0)?).map(|at| (3 * at + 2) % x.dim(1).unwrap_or(1).max(1) + 1));
    let lengths = options.has_lengths.then_some(&lengths[..]);
    let of_gru = xs.get(5).map(|h| GRUState { h: h.clone() });
    let of_lstm = xs.get(6).map(|c| LSTMState::new(xs[5].clone(), c.clone()));
    let (outputs, last) = match (options.is_gru, options.is_bidirectional) {
        (true, false) => {
            let layer = candle_fused::gru(features, hidden, Default::default(), vb)?;
            layer.run(x, of_gru.as_ref(), lengths).map(|(y, last)| (y, vec![last.h]))?
        }
        (false, false) => {
            let layer = candle_fused::lstm(features, hidden, Default::default(), vb)?;
            layer.run(x, of_lstm.as_ref(), lengths).map(|(y, last)| (y, vec![last.h, last.c]))?
        }
        (true, true) => {
            let layer =
                candle_fused::bidirectional_gru(features, hidden, Default::default(), 0, vb)?;
            let (y, [a, b]) =
                layer.run(x, of_gru.map(|state| [state.clone(), state]).as_ref(), lengths)?;
            (y, vec![Tensor::cat(&[a.h, b.h], 1)?])
        }
        (false, true) => {
            let layer = candle_fused::bidirectional_lstm(features, hidden, Default::default(), vb)?;
            let (y, [a, b]) =
                layer.run(x, of_lstm.map(|state| [state.clone(), state]).as_ref(), lengths)?;
            (y, vec![Tensor::cat(&[a.h, b.h], 1)?, Tensor::cat(&[a.c, b.c], 1)?])
        }
    };
    if !options.has_state {
        return Ok(outputs);
    }
    Tensor::cat(&[outputs, Tensor::stack(&last, 1)?], 1)
}

pub fn rnn(dims @ [batch, _, features]: [usize; 3], hidden: usize, options: Rnn) -> Row {
    let Rnn { is_gru, has_lengths, is_bidirectional, has_state } = options;
    let (op, width) = if is_gru { ("gru", 3 * hidden) } else { ("lstm", 4 * hidden) };
    let bound = 1.0 / (hidden as f64).sqrt();
    let parameter = |name, dims: &[usize]| {
        Input::new(name, Role::Parameter, dims).with(Values::Between(-bound, bound))
    };
    let mut inputs = vec![
        data("x", &dims),
        parameter("w", &[width, features]),
        parameter("u", &[width, hidden]),
        parameter("a", &[width]),
        parameter("b", &[width]),
    ];
    let state: &[&'static str] = if !has_state {
        &[]
    } else if is_gru {
        &["h"]
    } else {
        &["h", "c"]
    };
    inputs.extend(state.iter().map(|name| data(name, &[batch, hidden])));
    let torch = format!(
        "rnn(x, [w, u, a, b], [{}], {}, {})",
        state.join(", "),
        python(has_lengths),
        python(is_bidirectional)
    );
    let title = titled(
        op,
        &[(has_lengths, "lengths"), (is_bidirectional, "both ways"), (has_state, "state")],
    );
    let row = Row::new(title, inputs, torch, move |xs| run(xs, [features, hidden], options));
    let row = Row { multiplies: true, ..row };
    if has_lengths || is_bidirectional || has_state {
        return row;
    }
    row.stock(move |xs| {
        let outputs: Vec<Tensor> = match is_gru {
            true => candle_nn::gru(features, hidden, Default::default(), builder(xs))?
                .seq(&xs[0])?
                .into_iter()
                .map(|state| state.h)
                .collect(),
            false => candle_nn::lstm(features, hidden, Default::default(), builder(xs))?
                .seq(&xs[0])?
                .into_iter()
                .map(|state| state.h)
                .collect(),
        };
        Tensor::stack(&outputs, 1)
    })
}
