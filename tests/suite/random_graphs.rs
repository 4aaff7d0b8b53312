//! Seeded random graphs of the crate's ops, Candle's, checkpoints and hooks, against the same maths in
//! those of Candle's calls whose own backward is right.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use candle_core::DType::F64;
use candle_core::backprop::GradStore;
use candle_core::{D, DType, IndexOp, Module, Result, Tensor, bail};
use candle_fused::{BackwardHooked, Linear, backward, checkpoint, manual_seed, no_grad, ops};

use crate::support::*;
use crate::table::results::error_above;
use crate::table::{Random, device};

const DIMS: [usize; 3] = [2, 3, 4];
const WEIGHTS: usize = 3;

/// Makes one more value. Each number is the position of an earlier one.
#[derive(Clone, Debug)]
enum Step {
    Op(Op, [usize; 3]),
    Hook {
        id: usize,
        of: usize,
    },
    /// The body sees every earlier value, and so captures those that are not passed.
    Checkpoint {
        passed: Vec<usize>,
        body: Vec<Step>,
    },
}

#[derive(Clone, Copy, Debug)]
enum Op {
    Linear(usize),
    LayerNorm,
    Gate,
    Softmax,
    Add,
    Attention,
    Dropout,
    NoGrad,
    CandleAdd,
    CandleProduct(usize),
    CandleGate,
    CandleView,
    CandleCut,
    /// Candle's own backward is wrong or missing for these, so the reference spells them otherwise.
    CandleSlices,
    CandleKinks,
    CandleTies,
    CandlePools,
    CandleWindows,
    CandleScatter,
    CandleNoGrad,
}

fn random_steps(random: &mut Random, earlier: usize, depth: usize, hooks: &mut usize) -> Vec<Step> {
    let step = |made: usize, random: &mut Random, hooks: &mut usize| {
        // Mostly recent values, so that the graph is deep as well as wide.
        let mut value = || match random.flip() {
            true => made - 1 - random.below(2),
            false => random.below(made),
        };
        let (values, weight) = ([value(), value(), value()], random.below(WEIGHTS));
        match random.below(10) {
            0 => {
                *hooks += 1;
                Step::Hook { id: *hooks, of: values[0] }
            }
            1 | 2 if depth < 2 => Step::Checkpoint {
                passed: values[..random.below(4)].to_vec(),
                body: random_steps(random, made, depth + 1, hooks),
            },
            _ => {
                use Op::*;
                let ours = [
                    Linear(weight),
                    LayerNorm,
                    Gate,
                    Softmax,
                    Add,
                    Add,
                    Attention,
                    Dropout,
                    NoGrad,
                ];
                let theirs = [
                    CandleAdd,
                    CandleProduct(weight),
                    CandleGate,
                    CandleView,
                    CandleCut,
                    CandleSlices,
                    CandleKinks,
                    CandleTies,
                    CandlePools,
                    CandleWindows,
                    CandleScatter,
                    CandleNoGrad,
                ];
                Step::Op(random.pick(&[&ours[..], &theirs].concat()), values)
            }
        }
    };
    let count = 1 + random.below(if depth == 0 { 24 } else { 5 });
    (earlier..earlier + count).map(|made| step(made, random, hooks)).collect()
}

struct Model {
    is_reference: bool,
    weights: Vec<Tensor>,
    norm: [Tensor; 2],
    /// In the reference, a variable of zeros stands in for each hook.
    probes: Mutex<BTreeMap<usize, Tensor>>,
    seen: Mutex<Vec<(usize, Vec<f64>)>>,
    hooks_fail: AtomicBool,
}

impl Model {
    /// The earlier values, followed by those of `steps`.
    fn run(self: &Arc<Self>, steps: &[Step], mut values: Vec<Tensor>) -> Result<Vec<Tensor>> {
        for step in steps {
            values.push(match step {
                Step::Op(op, at) if self.is_reference => {
                    self.compose(*op, at.map(|at| &values[at]))?
                }
                Step::Op(op, at) => self.fuse(*op, at.map(|at| &values[at]))?,
                Step::Hook { id, of } => self.hook(*id, &values[*of])?,
                Step::Checkpoint { body, .. } if self.is_reference => {
                    self.run(body, values.clone())?.pop().unwrap()
                }
                Step::Checkpoint { passed, body } => {
                    let inputs: Vec<Tensor> = passed.iter().map(|&at| values[at].clone()).collect();
                    let (model, passed, body, earlier) =
                        (self.clone(), passed.clone(), body.clone(), values.clone());
                    let segment = move |xs: &[Tensor]| {
                        let mut values = earlier.clone();
                        passed.iter().zip(xs).for_each(|(&at, x)| values[at] = x.clone());
                        Ok(model.run(&body, values)?.pop().unwrap())
                    };
                    checkpoint(segment, &inputs)?
                }
            });
        }
        Ok(values)
    }

    fn fuse(&self, op: Op, [a, b, c]: [&Tensor; 3]) -> Result<Tensor> {
        let heads = |x| ops::split_heads(x, 2);
        match op {
            Op::Linear(at) => {
                Linear::new(self.weights[at].clone(), Some(self.norm[1].clone())).forward(a)
            }
            Op::LayerNorm => ops::layer_norm(a, &self.norm[0], &self.norm[1], 0.25),
            Op::Gate => ops::silu_mul(a, &ops::softmax(b, 1)?),
            Op::Softmax => ops::softmax(a, 2),
            Op::Add => ops::add(a, b),
            Op::Attention => ops::merge_heads(&ops::sdpa(
                &heads(a)?,
                &heads(b)?,
                &heads(c)?,
                None,
                false,
                0.5,
                1.0,
            )?),
            Op::Dropout => ops::dropout(a, 0.25),
            Op::NoGrad => ops::add(&no_grad(|| ops::silu(a))?, b),
            Op::CandleCut => a.detach() + (b * 0.0)? + c,
            Op::CandleSlices => {
                let steps = [a.i((.., 2))?, b.t()?.i((.., .., 0))?, a.i((.., 1))?];
                Tensor::stack(&steps, 1)
            }
            Op::CandleKinks => (a - b)?.relu()?.abs()? + a.maximum(b)?,
            Op::CandleTies => Tensor::stack(&[a, b, a], 0)?.max(0),
            Op::CandlePools => {
                let pooled = a.unsqueeze(0)?.avg_pool2d_with_stride((2, 2), (2, 2))?;
                pooled.upsample_nearest2d(3, 4)?.squeeze(0)? + a
            }
            Op::CandleWindows => a.pad_with_zeros(2, 0, 1)?.unfold(2, 2, 1)?.sum(3),
            Op::CandleScatter => {
                let first = Tensor::zeros((2, 3, 1), DType::U32, a.device())?;
                a.scatter(&first, &b.narrow(2, 3, 1)?.contiguous()?, 2)
            }
            Op::CandleNoGrad => no_grad(|| [a.sin()])[0].as_ref().unwrap() + b,
            _ => self.compose(op, [a, b, c]),
        }
    }

    fn compose(&self, op: Op, [a, b, c]: [&Tensor; 3]) -> Result<Tensor> {
        let softmax = candle_nn::ops::softmax::<D>;
        let share = |mask: Tensor| mask.to_dtype(F64);
        let heads = |x: &Tensor| x.reshape((2, 3, 2, 2))?.transpose(1, 2)?.contiguous();
        match op {
            Op::Linear(at) => {
                a.broadcast_matmul(&self.weights[at].t()?)?.broadcast_add(&self.norm[1])
            }
            Op::LayerNorm => candle_nn::ops::layer_norm_slow(a, &self.norm[0], &self.norm[1], 0.25),
            Op::Gate => a.silu()? * softmax(b, D::Minus2)?,
            Op::Softmax => softmax(a, D::Minus1),
            Op::Add | Op::CandleAdd => a + b,
            Op::Attention => {
                let scores = (heads(a)?.matmul(&heads(b)?.t()?)? * 0.5)?;
                softmax(&scores, D::Minus1)?.matmul(&heads(c)?)?.transpose(1, 2)?.reshape(&DIMS)
            }
            Op::Dropout => a * ops::dropout(&a.ones_like()?, 0.25)?,
            Op::NoGrad => a.detach().silu()? + b,
            Op::CandleProduct(at) if device().is_cpu() => a.broadcast_matmul(&self.weights[at]),
            // On CUDA, Candle's forward refuses the strides that `stack` leaves.
            Op::CandleProduct(at) => a.contiguous()?.broadcast_matmul(&self.weights[at]),
            Op::CandleGate => a * b.tanh()?,
            Op::CandleView => a.reshape((2, 4, 3))?.t()?.contiguous(),
            Op::CandleCut => a.detach() + (b * b.zeros_like()?)? + c,
            Op::CandleSlices => {
                Tensor::cat(&[a.narrow(1, 2, 1)?, b.narrow(1, 0, 1)?, a.narrow(1, 1, 1)?], 1)
            }
            Op::CandleKinks => {
                let (above, tied) = (share(a.gt(b)?)?, (share(a.eq(b)?)? * 0.5)?);
                let of_a = (&above + tied)?;
                ((a - b)? * above)? + (a * &of_a)? + (b * (1.0 - of_a)?)?
            }
            Op::CandleTies => {
                let of_a = (share(a.gt(b)?)? + (share(a.eq(b)?)? * (2.0 / 3.0))?)?;
                b + ((a - b)? * of_a)?
            }
            Op::CandlePools => {
                let pairs = a.reshape((2, 3, 2, 2))?;
                pairs.broadcast_add(&pairs.narrow(1, 0, 2)?.mean_keepdim((1, 3))?)?.reshape(&DIMS)
            }
            Op::CandleWindows => a + a.narrow(2, 1, 3)?.pad_with_zeros(2, 0, 1)?,
            Op::CandleScatter => Tensor::cat(&[b.narrow(2, 3, 1)?, a.narrow(2, 1, 3)?], 2),
            Op::CandleNoGrad => a.detach().sin()? + b,
        }
    }

    fn hook(self: &Arc<Self>, id: usize, x: &Tensor) -> Result<Tensor> {
        if self.is_reference {
            if x.sorted_nodes().is_empty() {
                return Ok(x.clone());
            }
            let probe = tracked(x.zeros_like()?);
            self.probes.lock().unwrap().insert(id, probe.clone());
            return x + probe;
        }
        let model = self.clone();
        let hooked = BackwardHooked::new(
            |x: &Tensor| Ok(x.clone()),
            move |ctx| {
                if model.hooks_fail.load(Ordering::Relaxed) {
                    bail!("planted")
                }
                model.seen.lock().unwrap().push((id, values(ctx.grad_output())));
                Ok(())
            },
        );
        hooked.forward(x)
    }

    /// What each hook saw, in the order of their ids.
    fn take_seen(&self, grads: &GradStore) -> Vec<(usize, Vec<f64>)> {
        let mut seen = std::mem::take(&mut *self.seen.lock().unwrap());
        let probes = self.probes.lock().unwrap();
        seen.extend(probes.iter().filter_map(|(id, probe)| Some((*id, values(grads.get(probe)?)))));
        seen.sort_by_key(|(id, _)| *id);
        seen
    }
}

/// Returns how many gradients were compared.
fn check_graph(seed: u64) -> Result<usize> {
    let steps = random_steps(&mut Random(seed), 3, 0, &mut 0);
    let variable = |seed, dims: &[usize]| tracked(random(seed, dims, F64));
    let weights: Vec<Tensor> = (0..WEIGHTS as u64).map(|seed| variable(seed, &[4, 4])).collect();
    let (norm, inputs) =
        ([4, 5].map(|seed| variable(seed, &[4])), [6, 7].map(|seed| variable(seed, &DIMS)));
    let variables = [&weights[..], &norm, &inputs].concat();
    let build = |is_reference| -> Result<_> {
        let (weights, norm) = (weights.clone(), norm.clone());
        let (probes, seen, hooks_fail) = Default::default();
        let model = Arc::new(Model { is_reference, weights, norm, probes, seen, hooks_fail });
        manual_seed(seed);
        let all = model.run(&steps, [&[random(8, &DIMS, F64)], &inputs[..]].concat())?;
        let loss = ((&all[all.len() - 1] * random(9, &DIMS, F64))? + all[all.len() / 2].sin()?)?;
        Ok((model, if is_reference { loss } else { ops::add(&loss, &loss.zeros_like()?)? }))
    };
    let results = |model: &Model, loss: &Tensor, grads: GradStore| {
        let of_variables = variables
            .iter()
            .enumerate()
            .filter_map(|(at, var)| Some((1000 + at, values(grads.get(var)?))));
        [vec![(0, values(loss))], model.take_seen(&grads), of_variables.collect()].concat()
    };
    let ((reference, reference_loss), (model, loss)) = (build(true)?, build(false)?);
    let expected = results(&reference, &reference_loss, reference_loss.backward()?);
    let has_hooks = expected.iter().any(|(id, _)| (1..1000).contains(id));
    for pass in [Tensor::backward, backward] {
        for fails in [false, true, false] {
            model.hooks_fail.store(fails, Ordering::Relaxed);
            let outcome = pass(&loss);
            if fails && has_hooks {
                assert_error(outcome, "planted");
                continue;
            }
            let actual = results(&model, &loss, outcome?);
            let ids = |all: &[(usize, Vec<f64>)]| all.iter().map(|(id, _)| *id).collect::<Vec<_>>();
            assert_eq!(ids(&actual), ids(&expected), "seed {seed}: {steps:?}");
            for ((id, actual), (_, expected)) in actual.iter().zip(&expected) {
                let gap = error_above(actual, expected, 1.0);
                assert!(gap < 1e-11, "seed {seed}: result {id} is off by {gap:e} in {steps:?}");
            }
        }
    }
    Ok(expected.len() - 1)
}

#[test]
fn random_graphs_agree_with_their_compositions() {
    let per_thread: u64 = if device().is_cpu() { 500 } else { 15 };
    let check_some = |thread| {
        (thread * per_thread..(thread + 1) * per_thread)
            .map(|seed| check_graph(seed).unwrap())
            .sum::<usize>()
    };
    let compared: usize = std::thread::scope(|scope| {
        let threads = [0, 1, 2].map(|thread| scope.spawn(move || check_some(thread)));
        threads.into_iter().map(|thread| thread.join().unwrap()).sum()
    });
    assert!(compared as u64 > 2 * 3 * per_thread, "{compared} gradients");
}
