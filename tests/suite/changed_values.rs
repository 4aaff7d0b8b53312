//! A variable that changes between forward and backward gives an error, or changes no gradient.

use anyhow::{Context, Result, ensure};
use candle_core::DType::{F32, F64};
use candle_core::{Device, Module, Tensor, Var};
use candle_fused::{Linear, Optimizer, SGD, VarBuilder, VarMap, backward, ops};

use crate::support::*;
use crate::table::results::{comparable, for_each};
use crate::table::{Row, device, methods, rows, upstream};

/// Makes `change` to each input in turn. `is_adopted` puts one of the crate's ops on top before that.
fn check(
    row: &Row,
    device: &Device,
    is_adopted: bool,
    change: fn(&Var) -> Result<()>,
) -> Result<usize> {
    let mut refused = 0;
    for changed in (0..row.inputs.len()).filter(|&at| row.inputs[at].has_gradient()) {
        let leaves = row.tracked(&row.tensors(F64, device)?)?;
        let loss = || {
            let output = (row.call)(&leaves)?;
            let loss = (&output * upstream(&output)?)?;
            if is_adopted { ops::add(&loss, &loss) } else { Ok(loss) }
        };
        let (before, waiting) = (backward(&loss()?)?, loss()?);
        change(&Var::from_tensor(&leaves[changed])?)?;
        match backward(&waiting) {
            Err(error) => {
                ensure!(error.to_string().contains("changed"), "{error}");
                refused += 1;
            }
            Ok(after) => {
                for leaf in leaves.iter().filter(|leaf| leaf.is_variable()) {
                    let [before, after] = [&before, &after].map(|grads| grads.get(leaf));
                    let [before, after] = [before.context("missing")?, after.context("missing")?];
                    ensure!(comparable(before)? == comparable(after)?, "input {changed}");
                }
            }
        }
    }
    Ok(refused)
}

fn set(var: &Var) -> Result<()> {
    Ok(var.set(&(var.detach().affine(-0.7, 0.3)? + upstream(var)?)?)?)
}

fn step(var: &Var) -> Result<()> {
    Ok(SGD::new(vec![var.clone()], 0.5)?.backward_step(&(var.as_tensor() * upstream(var)?)?)?)
}

#[test]
fn var_set_is_noticed_on_the_cpu() {
    let refused = std::cell::Cell::new(0);
    for_each(rows().into_iter().chain(methods()).filter(Row::is_small), |row| {
        for is_adopted in [false, true] {
            refused.set(refused.get() + check(row, &Device::Cpu, is_adopted, set)?);
        }
        Ok(())
    });
    assert!(refused.get() > 100);
}

#[test]
fn a_step_is_noticed_by_candles_ops_too() {
    let reads_its_input = |row: &Row| row.is_small() && !row.op.contains("1d");
    for_each(methods().into_iter().filter(reads_its_input), |row| {
        check(row, &device(), false, step).map(drop)
    });
}

#[test]
fn loading_weights_before_backward_is_an_error() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let (path, x) = (folder.path().join("weights"), Tensor::ones((5, 300), F32, &Device::Cpu)?);
    let model = |vars: &VarMap| -> Result<[Linear; 2]> {
        let vb = VarBuilder::from_varmap(vars, F32, &Device::Cpu);
        Ok([candle_fused::linear(300, 200, vb.pp(0))?, candle_fused::linear(200, 100, vb.pp(1))?])
    };
    let saved = VarMap::new();
    model(&saved)?;
    saved.save(&path)?;
    let mut vars = VarMap::new();
    let [first, second] = model(&vars)?;
    let fused = second.forward(&first.forward(&x)?)?;
    let by_hand = x.matmul(&first.weight().t()?)?.matmul(&second.weight().t()?)?;
    vars.load(&path)?;
    assert_error(fused.backward(), "linear: a tensor of shape [100, 200] that backward needs");
    assert_error(backward(&fused), "Var::set or VarMap::load");
    assert_error(backward(&by_hand), "matmul: a tensor of shape [200, 100] that backward needs");
    backward(&second.forward(&first.forward(&x)?)?)?;
    Ok(())
}

#[test]
fn filling_an_input_buffer_again_before_backward_is_an_error() -> Result<()> {
    let w = Var::new(&[[1f64], [2.0]], &Device::Cpu)?;
    let (buffer, ids) =
        (Tensor::new(&[[3f64, 4.0]], &Device::Cpu)?, Tensor::new(&[0u32], &Device::Cpu)?);
    let (product, picked) = (buffer.matmul(&w)?, ops::silu(&w.index_select(&ids, 0)?)?);
    buffer.slice_set(&(&buffer * 10.0)?, 0, 0)?;
    ids.slice_set(&ids.ones_like()?, 0, 0)?;
    assert_error(backward(&product), "matmul: a tensor of shape [1, 2] that backward needs");
    assert_error(backward(&picked), "index_select: a tensor of shape [1] that backward needs");
    Ok(())
}
