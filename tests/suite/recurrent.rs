//! LSTM and GRU beside candle-nn's, and their padding. The table of ops compares them with PyTorch's.

use candle_core::DType::{BF16, F32, F64};
use candle_core::{Result, Tensor};
use candle_fused::rnn::{Direction, GRUState, LSTMState};
use candle_fused::{
    GRUConfig, LSTMConfig, RNN, Recurrent, VarBuilder, VarMap, backward, gru, lstm,
};

use crate::support::{assert_error, random, tracked, values};
use crate::table::results::error;
use crate::table::{device, upstream};

/// Every part of every state, and the gradient of each variable, from the whole sequence or from single steps.
fn results<L: RNN>(
    layer: &L,
    vars: &VarMap,
    parts: fn(&L::State) -> Vec<Tensor>,
    steps_singly: bool,
) -> Result<Vec<Vec<f64>>> {
    let x = tracked(random(0, &[3, 5, 4], F64));
    let mut states = layer.seq(&x)?;
    if steps_singly {
        for time in 0..5 {
            let before = if time == 0 { layer.zero_state(3)? } else { states[time - 1].clone() };
            states[time] = layer.step(&x.get_on_dim(1, time)?.contiguous()?, &before)?;
        }
    }
    let all = Tensor::stack(&states.iter().flat_map(parts).collect::<Vec<_>>(), 0)?;
    let grads = backward(&(&all * upstream(&all)?)?)?;
    let mut variables = Vec::from_iter(vars.data().lock().unwrap().clone());
    variables.sort_by(|a, b| a.0.cmp(&b.0));
    let gradients = variables
        .iter()
        .map(|(_, var)| var.as_tensor())
        .chain([&x])
        .map(|leaf| values(grads.get(leaf).unwrap()));
    let joined = layer.states_to_tensor(&states)?;
    Ok([values(&all), values(&joined), joined.dims().iter().map(|&size| size as f64).collect()]
        .into_iter()
        .chain(gradients)
        .collect())
}

fn assert_alike<A: RNN, B: RNN<State = A::State>>(
    ours: A,
    stock: B,
    vars: &VarMap,
    parts: fn(&A::State) -> Vec<Tensor>,
) -> Result<()> {
    let expected = results(&stock, vars, parts, false)?;
    for steps_singly in [false, true] {
        for (actual, expected) in results(&ours, vars, parts, steps_singly)?.iter().zip(&expected) {
            assert!(error(actual, expected) < 1e-12);
        }
    }
    Ok(())
}

#[test]
fn they_have_the_keys_the_states_and_the_gradients_of_candles() -> Result<()> {
    let bias = Some(candle_fused::Init::Uniform { lo: -1.0, up: 1.0 });
    let biased = LSTMConfig {
        b_ih_init: bias,
        b_hh_init: bias,
        layer_idx: 2,
        direction: Direction::Backward,
        ..Default::default()
    };
    for (config, count) in [(biased, 4), (LSTMConfig::default_no_bias(), 2)] {
        let vars = VarMap::new();
        let vb = VarBuilder::from_varmap(&vars, F64, &device()).pp("rnn");
        let (ours, stock) = (lstm(4, 6, config, vb.clone())?, candle_nn::lstm(4, 6, config, vb)?);
        assert_eq!(vars.all_vars().len(), count);
        assert_alike(ours, stock, &vars, |state: &LSTMState| {
            vec![state.h.clone(), state.c.clone()]
        })?;
    }
    for (config, count) in [
        (GRUConfig { b_hh_init: bias, ..Default::default() }, 4),
        (GRUConfig::default_no_bias(), 2),
    ] {
        let vars = VarMap::new();
        let vb = VarBuilder::from_varmap(&vars, F64, &device());
        let (ours, stock) = (gru(4, 6, config, vb.clone())?, candle_nn::gru(4, 6, config, vb)?);
        assert_eq!(vars.all_vars().len(), count);
        assert_alike(ours, stock, &vars, |state: &GRUState| vec![state.h.clone()])?;
    }
    Ok(())
}

#[test]
fn padding_is_never_read_and_an_empty_sequence_keeps_its_state() -> Result<()> {
    let vars = VarMap::new();
    let layer = candle_fused::bidirectional_gru(
        2,
        3,
        Default::default(),
        1,
        VarBuilder::from_varmap(&vars, F32, &device()),
    )?;
    assert!(vars.data().lock().unwrap().contains_key("weight_hh_l1_reverse"));
    let (real, h) = (random(0, &[2, 2, 2], F32), tracked(random(1, &[2, 3], F32)));
    let x = tracked(Tensor::cat(&[&real, &(&real * f64::NAN)?], 1)?);
    let initial = [(); 2].map(|()| GRUState { h: h.clone() });
    let (y, [_, last]) = layer.run(&x, Some(&initial), Some(&[0, 2]))?;

    let alone = initial.map(|state| GRUState { h: state.h.narrow(0, 1, 1).unwrap() });
    let (expected, _) = layer.run(&real.narrow(0, 1, 1)?, Some(&alone), None)?;
    let (y_values, expected) = (values(&y), values(&expected));
    assert!(error(&y_values[24..36], &expected) < 1e-6);
    assert!(y_values[..24].iter().chain(&y_values[36..]).all(|&value| value == 0.0));
    assert_eq!(values(&last.h)[..3], values(&h)[..3]);
    let grads = backward(&(y.sum_all()? + last.h.sum_all()?)?)?;
    assert_eq!(values(grads.get(&h).unwrap())[..3], [1.0; 3]);
    for var in vars.all_vars().iter().map(|var| var.as_tensor()).chain([&x]) {
        assert!(values(grads.get(var).unwrap()).iter().all(|value| value.is_finite()));
    }
    Ok(())
}

#[test]
fn no_steps_give_the_initial_state_and_bad_arguments_an_error() -> Result<()> {
    let vb = VarBuilder::from_varmap(&VarMap::new(), F32, &device());
    let layer = lstm(2, 3, Default::default(), vb.clone())?;
    for dtype in [F32, BF16] {
        let nothing = Tensor::zeros((4, 0, 2), dtype, &device())?;
        let (y, last) = layer.run(&nothing, None, None)?;
        assert_eq!((y.dims(), y.dtype(), values(&last.c)), (&[4, 0, 3][..], dtype, vec![0.0; 12]));
        assert!(layer.seq(&nothing)?.is_empty());
    }
    let x = random(0, &[2, 5, 2], F32);
    assert_error(
        layer.run(&x, None, Some(&[5, 6])),
        "lstm: a length is 6, expected at most the input's 5 steps",
    );
    assert_error(
        layer.run(&x, None, Some(&[5])),
        "there are 1 lengths, expected one for each of 2 sequences",
    );
    assert_error(
        layer.seq_init(&x, &layer.zero_state(3)?),
        "the state's h has shape [3, 3], expected [2, 3]",
    );
    assert_error(layer.seq(&x.t()?), "input has shape [2, 2, 5], expected [batch, time, 2]");
    assert_error(layer.step(&x, &layer.zero_state(2)?), "expected [batch, 2]");
    assert_error(gru(2, 0, Default::default(), vb), "gru: hidden_dim is 0");
    Ok(())
}
