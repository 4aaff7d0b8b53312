//! Caches, modes and options.

use anyhow::{Result, ensure};
use candle::{DType, IndexOp, Tensor};
use candle_fused_transformers::models::qwen2;
use candle_fused_transformers::{Options, evaluating, training};
use candle_nn::loss::CrossEntropy;
use candle_nn::{backward, no_grad};

use crate::fixture::{Fixture, Inputs, Model, WithOptions, for_each, gap};
use crate::ours;

fn built(fixture: &Fixture) -> Result<(Model, Inputs)> {
    Ok((ours::build(fixture, fixture.variables(DType::F32)?.1)?, fixture.inputs(DType::F32)?))
}

#[track_caller]
pub fn assert_error<T>(result: candle::Result<T>, expected: &str) {
    let message = result.err().expect("an error").to_string();
    assert!(message.contains(expected), "{message:?} lacks {expected:?}");
}

#[test]
fn generation_gives_the_logits_of_training_whatever_came_before() {
    // Its angles change once the sequence is long, and the cache keeps the old ones.
    for_each(
        |fixture| fixture.generates() && fixture.name != "phi3-long",
        |fixture| {
            let (mut model, inputs) = built(fixture)?;
            let all = evaluating(|| model(&inputs))?;
            let checkpoints = Options::new().checkpoint_layers(fixture.takes_options());
            for options in [Options::new(), checkpoints] {
                for (offset, len) in [(0, 5), (5, 1), (6, 1), (7, 1)] {
                    let part = Inputs {
                        ids: inputs.ids.narrow(1, offset, len)?.contiguous()?,
                        offset,
                        ..inputs.clone()
                    };
                    let next = no_grad(|| model(&part))?.reshape((2, ()))?;
                    let gap = gap(&next, &all.i((.., offset + len - 1))?)?;
                    ensure!(gap < 1e-5, "off by {gap:e} at {offset}");
                }
                // This must neither read the cache, nor leave it filled for the next round.
                let again = evaluating(|| options.run(|| model(&inputs)))?;
                ensure!(gap(&again, &all)? == 0.0, "the cache was read");
            }
            Ok(())
        },
    );
}

#[test]
fn nothing_is_tracked_under_no_grad() {
    let is_small =
        |fixture: &Fixture| ["convnext-v2-atto", "mobilenetv4-small"].contains(&&*fixture.name);
    for_each(
        |fixture| fixture.takes_options() || is_small(fixture),
        |fixture| {
            let (mut model, inputs) = built(fixture)?;
            ensure!(!no_grad(|| evaluating(|| model(&inputs)))?.track_op());
            Ok(())
        },
    );
}

#[test]
fn a_backward_through_a_cache_that_cuts_the_graph_is_refused() -> Result<()> {
    for name in ["gemma3", "qwen3"] {
        let (mut model, inputs) = built(&Fixture::read(name))?;
        assert_error(backward(&model(&inputs)?), "call the model inside `training`");
    }
    Ok(())
}

#[test]
fn qwen2_stays_causal_under_its_own_mask() -> Result<()> {
    let fixture = Fixture::read("qwen2-window");
    let (inputs, (_, vb)) = (fixture.inputs(DType::F32)?, fixture.variables(DType::F32)?);
    let mut model = qwen2::Model::new(&serde_json::from_value(fixture.config.clone())?, vb)?;
    let own = evaluating(|| model.forward(&inputs.ids, 0, Some(&inputs.mask)))?;
    let by_options =
        evaluating(|| fixture.options(&inputs).run(|| model.forward(&inputs.ids, 0, None)))?;
    assert_eq!(gap(&own, &by_options)?, 0.0);
    Ok(())
}

#[test]
fn an_option_that_would_have_no_effect_is_an_error() -> Result<()> {
    let (mut model, inputs) = built(&Fixture::read("olmo"))?;
    for (name, options) in [
        ("padding_mask", Options::new().padding_mask(&inputs.mask)),
        ("attention_dropout", Options::new().attention_dropout(0.1)),
        ("checkpoint_layers", Options::new().checkpoint_layers(true)),
    ] {
        assert_error(training(|| options.run(|| model(&inputs))), &format!("has not used {name}"));
    }
    Ok(())
}

#[test]
fn misused_options_are_errors_and_leave_nothing_behind() -> Result<()> {
    let fixture = Fixture::read("llama");
    let ((mut model, inputs), targets) = (built(&fixture)?, fixture.targets()?);
    let mut loss_of = |forward: &dyn Fn(&mut Model) -> candle::Result<Tensor>| {
        training(|| Options::new().loss(&CrossEntropy::new(), &targets, || forward(&mut model)))
    };
    assert_error(loss_of(&|model| model(&inputs)? * 2.0), "the logits were changed");
    assert_error(loss_of(&|model| model(&inputs).and_then(|_| model(&inputs))), "made twice");
    assert_error(loss_of(&|model| Options::new().run(|| model(&inputs))), "in progress");
    assert_error(
        Options::new().padding_mask(&inputs.mask.get(0)?).run(|| Ok(())),
        "[batch, positions]",
    );
    fixture.check_loss(&training(|| fixture.loss_of(&mut model, &inputs))?, fixture.loss)
}
