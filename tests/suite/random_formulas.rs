//! Seeded random formulas, with random broadcasts, strides and dtypes, against the same steps on f64 tensors.

use anyhow::{Context, Result, ensure};
use candle_core::{D, DType, Device, Tensor};
use candle_fused::gradcheck::GradCheck;
use candle_fused::{Expr, Fused, backward, fuse};

use crate::support::runs_with_gradient_graphs;
use crate::table::results::{comparable, error_above, rounding, views};
use crate::table::{DTYPES, Random, Values, device, upstream, variable};

const INPUTS: usize = 4;
const KINDS: usize = 30;

/// A kind of step, and the earlier values that it reads. Each keeps values of order 1.
#[derive(Clone, Copy, Debug)]
struct Step(usize, [usize; 3]);

/// `share` is one over the longest row.
fn on_expressions(Step(kind, operands): Step, values: &[Expr], share: f64) -> Expr {
    let [a, b, c] = operands.map(|at| values[at]);
    let positive = a.sqr() + 0.5;
    match kind {
        0 => (a + b) * 0.5,
        1 => a - b,
        2 | 3 => a * b * 0.5,
        4 => b / positive,
        5 => 1.0 - a,
        6 => (-a.sqr()).exp(),
        7 => positive.log(),
        8 => positive.sqrt(),
        9 => positive.rsqrt(),
        10 => a.abs(),
        11 => a.sin(),
        12 => a.cos(),
        13 => a.tanh(),
        14 => a.sigmoid(),
        15 => a.erf(),
        16 => positive.powf(-0.75),
        17 => a.maximum(b),
        18 => a.minimum(0.3),
        19 => a.gt(0.2).select(b, c),
        20 => a.le(-0.1) * b,
        21 => a.row_sum() * share,
        22 => a.row_mean(),
        23 => a.row_max(),
        24 => a.softplus(),
        25 => (a - a.row_max()).exp() / (a - a.row_max()).exp().row_sum(),
        26 => 0.25 * a * a * a,
        27 => positive.pow(b.sin()),
        28 => a.gt(0.1).select(a.log(), b),
        _ => a.detach() * b * 0.5,
    }
}

fn on_tensors(
    Step(kind, operands): Step,
    values: &[Tensor],
    share: f64,
) -> candle_core::Result<Tensor> {
    let [a, b, c] = operands.map(|at| &values[at]);
    let positive = (a.sqr()? + 0.5)?;
    let along_rows = |reduce: fn(&Tensor) -> candle_core::Result<Tensor>| {
        if a.rank() == 0 { Ok(a.clone()) } else { reduce(a) }
    };
    let select = |condition: Tensor, yes: &Tensor, no: &Tensor| {
        let shape = condition
            .shape()
            .broadcast_shape_binary_op(yes.shape(), "")?
            .broadcast_shape_binary_op(no.shape(), "")?;
        condition
            .broadcast_as(&shape)?
            .where_cond(&yes.broadcast_as(&shape)?, &no.broadcast_as(&shape)?)
    };
    match kind {
        0 => a.broadcast_add(b)? * 0.5,
        1 => a.broadcast_sub(b),
        2 | 3 => a.broadcast_mul(b)? * 0.5,
        4 => b.broadcast_div(&positive),
        5 => 1.0 - a,
        6 => a.sqr()?.neg()?.exp(),
        7 => positive.log(),
        8 => positive.sqrt(),
        9 => positive.sqrt()?.recip(),
        10 => a.abs(),
        11 => a.sin(),
        12 => a.cos(),
        13 => a.tanh(),
        14 => (a.neg()?.exp()? + 1.0)?.recip(),
        15 => a.erf(),
        16 => positive.powf(-0.75),
        17 => a.broadcast_maximum(b),
        18 => a.minimum(&a.ones_like()?.affine(0.3, 0.0)?),
        19 => select(a.gt(0.2)?, b, c),
        20 => a.le(-0.1)?.to_dtype(DType::F64)?.broadcast_mul(b),
        21 => along_rows(|a| a.sum_keepdim(D::Minus1))? * share,
        22 => along_rows(|a| a.mean_keepdim(D::Minus1)),
        23 => along_rows(|a| a.max_keepdim(D::Minus1)),
        24 => (a.exp()? + 1.0)?.log(),
        25 if a.rank() == 0 => a.affine(0.0, 1.0),
        25 => a.exp()?.broadcast_div(&a.exp()?.sum_keepdim(D::Minus1)?),
        26 => a.powf(3.0)? * 0.25,
        27 => positive.log()?.broadcast_mul(&b.sin()?)?.exp(),
        28 => select(a.gt(0.1)?, &a.gt(0.1)?.where_cond(a, &a.ones_like()?)?.log()?, b),
        _ => a.detach().broadcast_mul(b)? * 0.5,
    }
}

struct Case {
    steps: Vec<Step>,
    outputs: [usize; 2],
    shapes: [Vec<usize>; INPUTS],
    share: f64,
    op: Fused<INPUTS, [Expr; 2]>,
}

impl Case {
    /// Without `detaches`, its gradients are those of its values.
    fn new(random: &mut Random, whole: &[usize], detaches: bool) -> Result<Self> {
        let mut steps = Vec::new();
        for known in INPUTS..INPUTS + 2 + random.below(12) {
            // Mostly the latest values, so that few steps are dead.
            let operands = [2, known, known].map(|reach| known - 1 - random.below(reach));
            steps.push(Step(random.below(KINDS - usize::from(!detaches)), operands));
        }
        let outputs = [INPUTS + steps.len() - 1, random.below(INPUTS + steps.len())];
        let shapes = [(); INPUTS].map(|()| match random.flip() {
            true => whole.to_vec(),
            false => whole[random.below(whole.len() + 1)..]
                .iter()
                .map(|&size| random.pick(&[1, size, size]))
                .collect(),
        });
        let share = 1.0 / whole[whole.len() - 1] as f64;
        let op = fuse(|inputs: [Expr; INPUTS]| {
            let mut values = inputs.to_vec();
            for &step in &steps {
                values.push(on_expressions(step, &values, share));
            }
            outputs.map(|at| values[at])
        })?;
        Ok(Self { steps, outputs, shapes, share, op })
    }

    fn inputs(&self, dtypes: [DType; INPUTS], device: &Device) -> candle_core::Result<Vec<Tensor>> {
        (0..INPUTS)
            .map(|at| {
                Values::Between(-2.0, 2.0).tensor(&self.shapes[at], at as u64, dtypes[at], device)
            })
            .collect()
    }

    fn fused(&self, inputs: &[Tensor]) -> candle_core::Result<[Tensor; 2]> {
        self.op.apply(std::array::from_fn(|at| &inputs[at]))
    }

    fn composed(&self, inputs: &[Tensor]) -> candle_core::Result<[Tensor; 2]> {
        let mut values = inputs.to_vec();
        for &step in &self.steps {
            values.push(on_tensors(step, &values, self.share)?);
        }
        Ok(self.outputs.map(|at| values[at].clone()))
    }

    fn describe(&self) -> String {
        format!("{:?} to {:?} on {:?}\n{}", self.steps, self.outputs, self.shapes, self.op)
    }
}

/// The outputs, and then the gradient of each variable when the first so many outputs are `used`.
fn results(
    outputs: [Tensor; 2],
    leaves: &[Tensor],
    used: usize,
) -> Result<Vec<(Vec<usize>, Vec<f64>)>> {
    let term = |y: &Tensor| (y * upstream(y)?)?.to_dtype(DType::F64)?.sum_all();
    let grads = backward(&Tensor::stack(
        &outputs[..used].iter().map(term).collect::<Result<Vec<_>, _>>()?,
        0,
    )?)?;
    let gradient = |leaf: &Tensor| grads.get(leaf).cloned().map_or_else(|| leaf.zeros_like(), Ok);
    let gradients = leaves
        .iter()
        .filter(|leaf| leaf.is_variable())
        .map(gradient)
        .collect::<Result<Vec<_>, _>>()?;
    outputs
        .iter()
        .chain(&gradients)
        .map(|tensor| Ok((tensor.dims().to_vec(), comparable(tensor)?)))
        .collect()
}

fn compare(random: &mut Random, case: &Case) -> Result<()> {
    let dtype = random.pick(&DTYPES);
    let beside = if dtype == DType::F64 { dtype } else { DType::F32 };
    let tensors = case.inputs([dtype, dtype, random.pick(&[dtype, beside]), dtype], &device())?;
    let (mut leaves, mut arguments, mut exact) = (Vec::new(), Vec::new(), Vec::new());
    for tensor in tensors {
        let is_tracked = random.below(4) > 0;
        let tracked =
            |tensor: &Tensor| if is_tracked { variable(tensor) } else { Ok(tensor.clone()) };
        let leaf = tracked(&tensor)?;
        arguments.push(views(&leaf)?.get(random.below(6)).unwrap_or(&leaf).clone());
        exact.push(tracked(&tensor.to_device(&Device::Cpu)?.to_dtype(DType::F64)?)?);
        leaves.push(leaf);
    }
    let used = 1 + random.below(2);
    let actual = results(case.fused(&arguments)?, &leaves, used)?;
    let tolerance = 1e-11f64.max(rounding(dtype) * if dtype == DType::F32 { 1000.0 } else { 8.0 });
    for (which, (actual, exact)) in
        actual.iter().zip(results(case.composed(&exact)?, &exact, used)?).enumerate()
    {
        ensure!(
            actual.0 == exact.0,
            "result {which} has shape {:?}, expected {:?}",
            actual.0,
            exact.0
        );
        let gap = error_above(&actual.1, &exact.1, 1.0);
        ensure!(gap <= tolerance, "result {which} in {dtype:?} is off by {gap:e}");
    }
    Ok(())
}

fn small_shape(random: &mut Random) -> Vec<usize> {
    let mut dims: Vec<usize> = (0..random.below(4)).map(|_| 1 + random.below(4)).collect();
    dims.push(random.pick(&[1, 2, 3, 7, 8, 16, 33, 64, 65, 127, 128, 200]));
    dims
}

/// Several jobs, chunks, pieces and warps.
const LARGE_SHAPES: [&[usize]; 7] = [
    &[3, 37, 1001],
    &[700, 3, 49],
    &[2, 3, 20000],
    &[5, 300, 72],
    &[110001],
    &[3, 4, 9, 1024],
    &[2, 20000, 3],
];

fn for_cases(
    seed: u64,
    count: usize,
    detaches: bool,
    shape: fn(&mut Random) -> Vec<usize>,
    check: impl Fn(&mut Random, &Case) -> Result<()>,
) -> Result<()> {
    let random = &mut Random(seed);
    (0..count).try_for_each(|number| {
        let whole = shape(random);
        let case = Case::new(random, &whole, detaches)?;
        check(random, &case).with_context(|| format!("case {number}: {}", case.describe()))
    })
}

#[test]
fn small_ones_match_their_compositions() -> Result<()> {
    for_cases(1, if device().is_cpu() { 3000 } else { 400 }, true, small_shape, compare)
}

#[test]
fn large_ones_match_their_compositions() -> Result<()> {
    for_cases(
        2,
        if device().is_cpu() { 100 } else { 30 },
        true,
        |random| random.pick(&LARGE_SHAPES).to_vec(),
        compare,
    )
}

fn joined(outputs: [Tensor; 2]) -> candle_core::Result<Tensor> {
    Tensor::cat(&[outputs[0].flatten_all()?, outputs[1].flatten_all()?], 0)
}

#[test]
fn they_pass_the_checker() -> Result<()> {
    let tiny =
        |random: &mut Random| vec![1 + random.below(2), 1 + random.below(3), 1 + random.below(5)];
    for_cases(3, if device().is_cpu() { 300 } else { 40 }, false, tiny, |_, case| {
        let report = GradCheck::new()
            .run(|xs| joined(case.fused(xs)?), &case.inputs([DType::F64; INPUTS], &device())?)?;
        ensure!(report.passed(), "{report}");
        Ok(())
    })
}

#[test]
fn the_number_of_threads_changes_no_bit() -> Result<()> {
    let pools =
        [1, 3].map(|threads| rayon::ThreadPoolBuilder::new().num_threads(threads).build().unwrap());
    for_cases(
        4,
        30,
        true,
        |random| random.pick(&LARGE_SHAPES).to_vec(),
        |_, case| {
            let run = || {
                let leaves = case
                    .inputs([DType::F32; INPUTS], &Device::Cpu)?
                    .iter()
                    .map(variable)
                    .collect::<Result<Vec<_>, _>>()?;
                results(case.fused(&leaves)?, &leaves, 2)
            };
            let expected = run()?;
            for pool in &pools {
                ensure!(pool.install(run)? == expected, "{} threads", pool.current_num_threads());
            }
            Ok(())
        },
    )
}

#[test]
fn second_derivatives_are_those_of_their_compositions() -> Result<()> {
    if !runs_with_gradient_graphs(
        "random_formulas::second_derivatives_are_those_of_their_compositions",
    )? {
        return Ok(());
    }
    for_cases(5, 400, true, small_shape, |_, case| {
        let leaves = case
            .inputs([DType::F64; INPUTS], &Device::Cpu)?
            .iter()
            .map(variable)
            .collect::<Result<Vec<_>, _>>()?;
        let second = |outputs: [Tensor; 2]| {
            let y = joined(outputs)?;
            let grads = backward(&(y.sqr()? * upstream(&y)?)?)?;
            let gradient =
                |leaf: &Tensor| grads.get(leaf).cloned().map_or_else(|| leaf.zeros_like(), Ok);
            results([gradient(&leaves[INPUTS - 1])?, gradient(&leaves[0])?], &leaves, 2)
        };
        for (actual, exact) in
            second(case.fused(&leaves)?)?.iter().zip(second(case.composed(&leaves)?)?)
        {
            let gap = error_above(&actual.1, &exact.1, 1.0);
            ensure!(gap <= 1e-10, "off by {gap:e}");
        }
        Ok(())
    })
}
