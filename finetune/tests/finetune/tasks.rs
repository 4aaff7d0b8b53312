//! Preferences, classification and embeddings against TRL, transformers and sentence-transformers, from
//! tools/pytorch/make_task_fixtures.py.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use candle_core::{DType, Tensor};
use candle_finetune::data::TextTokenizer;
use candle_finetune::text_encoder::{
    Classifier, Config, Embedder, SentenceConfig, TextEncoder, Texts,
};
use candle_fused::pretrained::Weights;
use candle_fused::{VarBuilder, manual_seed, training};
use reference_fixtures::device;
use serde_json::{Value, json};

use crate::support::*;

const FAMILIES: [&str; 5] = ["bert", "roberta", "xlm-roberta", "distilbert", "mpnet"];
const FLAGS: &str = "--steps 20 --lr 0.003 --batch-size 6 --held-out 0";
/// Each task, with a model for it.
pub const TASKS: [[&str; 2]; 3] =
    [["classes", "tasks/mpnet"], ["pairs", "tasks/bert"], ["preferences", "model"]];

fn expected() -> Value {
    json_at(fixture("tasks/expected.json"))
}

pub fn records(task: &str) -> PathBuf {
    fixture(&format!("tasks/{task}.jsonl"))
}

pub fn train(task: &str, model: &Path, output: &Path, flags: &str) -> Result<String> {
    run(command_on(&records(task), output, &format!("--model {} {flags}", model.display())))
}

pub fn subcommand(name: &str, paths: [&Path; 2], flags: &str) -> Result<String> {
    let mut command = program();
    command.arg(name).args(paths).args(flags.split_whitespace()).env("CANDLE_NUM_THREADS", "1");
    run(command)
}

pub fn evaluate(model: &Path, data: &Path) -> Result<Value> {
    Ok(serde_json::from_str(&subcommand("eval", [model, data], "--json --device cpu")?)?)
}

#[track_caller]
pub fn assert_near(actual: &[f64], expected: &[f64], tolerance: f64) {
    let is_near = actual.iter().zip(expected).all(|(a, b)| (a - b).abs() <= tolerance);
    assert!(
        !actual.is_empty() && actual.len() == expected.len() && is_near,
        "{actual:?}\n{expected:?}"
    );
}

fn numbers(list: &Value) -> Vec<f64> {
    serde_json::from_value(list.clone()).unwrap()
}

fn values(tensor: &Tensor) -> Result<Vec<f64>> {
    Ok(tensor.to_dtype(DType::F64)?.flatten_all()?.to_vec1()?)
}

fn builder(folder: &Path) -> Result<VarBuilder<'static>> {
    Ok(Weights::open(folder, DType::F32, &device())?.var_builder())
}

#[test]
fn every_encoder_has_the_tokens_and_the_embeddings_of_sentence_transformers() -> Result<()> {
    let expected = expected();
    for family in FAMILIES {
        let folder = fixture("tasks").join(family);
        let (config, tokenizer) = (Config::read(&folder)?, TextTokenizer::read(&folder, 1024)?);
        let texts = expected["texts"].as_array().unwrap().iter();
        let ids =
            texts.map(|text| tokenizer.ids(text.as_str().unwrap())).collect::<Result<Vec<_>>>()?;
        assert_eq!(json!(ids), expected[family]["tokens"], "{family}");
        let model = Embedder::new(&config, &SentenceConfig::read(&folder)?, builder(&folder)?)?;
        let embeddings = model.embed(&Texts::from_iter(ids), false)?;
        assert_near(&values(&embeddings)?, &numbers(&expected[family]["embeddings"]), 2e-5);
    }
    Ok(())
}

#[test]
fn every_encoder_drops_what_transformers_drops() -> Result<()> {
    let texts = Texts::from_iter([Vec::from_iter(5..14), Vec::from_iter(14..23)]);
    for family in FAMILIES {
        let folder = fixture("tasks").join(family);
        for (output, case) in expected()[family]["dropout"].as_object().unwrap() {
            let mut json = json_at(folder.join("config.json"));
            json.as_object_mut().unwrap().extend(case["rates"].as_object().unwrap().clone());
            let config = Config::from_json(&json)?;
            manual_seed(7);
            let actual = training(|| match output.as_str() {
                "states" => TextEncoder::new(&config, builder(&folder).unwrap())?
                    .hidden_states(&texts, false),
                _ => Classifier::new(&config, 3, builder(&folder).unwrap())?.logits(&texts, false),
            })?;
            assert_near(&values(&actual.narrow(1, 0, 3)?)?, &numbers(&case["values"]), 2e-5);
        }
    }
    Ok(())
}

#[test]
fn an_encoder_refuses_what_it_cannot_follow() -> Result<()> {
    let folder = fixture("tasks/roberta");
    let with = |key: &str, value: Value| {
        let mut json = json_at(folder.join("config.json"));
        json[key] = value;
        Config::from_json(&json)
    };
    for (key, value) in [
        ("is_decoder", json!(true)),
        ("position_embedding_type", json!("relative_key")),
        ("num_attention_heads", json!(3)),
        ("hidden_act", json!("new")),
        ("pad_token_id", json!(9999)),
        ("max_position_embeddings", json!(2)),
        ("id2label", json!({ "1": "a", "2": "b" })),
    ] {
        assert_error(with(key, value), key);
    }
    let shallow = with("num_hidden_layers", json!(1))?;
    assert_error(TextEncoder::new(&shallow, builder(&folder)?), "more layers than the 1 in");
    let model = TextEncoder::new(&Config::read(&folder)?, builder(&folder)?)?;
    for texts in [vec![], vec![vec![5], vec![]], vec![vec![5; 71]]] {
        assert_error(
            model.hidden_states(&Texts::from_iter(texts), false),
            "each of 1 to 70 tokens",
        );
    }
    Ok(())
}

#[test]
fn twenty_steps_of_each_task_follow_its_library_however_a_step_is_cut_up() -> Result<()> {
    let expected = expected();
    let mut cases = vec![("preferences", fixture("model"), &expected["preferences"])];
    for (family, task) in
        FAMILIES.into_iter().flat_map(|family| [(family, "classes"), (family, "pairs")])
    {
        cases.push((task, fixture("tasks").join(family), &expected[family]["losses"][task]));
    }
    for (task, model, losses) in cases {
        for more in ["", "--tokens-per-pass 60 --checkpointing"] {
            let output = tempfile::tempdir()?;
            train(task, &model, output.path(), &format!("{FLAGS} {more}")).context(task)?;
            println!("{task} {} {more}", model.display());
            assert_near(&metric(output.path(), "loss"), &numbers(losses), 1e-3);
        }
    }
    Ok(())
}

#[test]
fn eval_has_the_metrics_of_scikit_learn_and_sentence_transformers() -> Result<()> {
    for family in FAMILIES {
        for (task, scores) in expected()[family]["scores"].as_object().unwrap() {
            let actual = evaluate(&fixture("tasks").join(family), &records(task))?;
            for (name, score) in scores.as_object().unwrap() {
                assert_near(&[actual[name].as_f64().unwrap()], &[score.as_f64().unwrap()], 1e-6);
            }
        }
    }
    Ok(())
}

#[test]
fn each_task_learns_resumes_with_the_same_bits_and_is_evaluated_and_exported_as_it_was_saved()
-> Result<()> {
    for ([task, model], more) in TASKS.into_iter().flat_map(|task| [(task, ""), (task, "--lora 4")])
    {
        let folder = tempfile::tempdir()?;
        let [base, whole, resumed, merged] =
            ["base", "whole", "resumed", "merged"].map(|name| folder.path().join(name));
        copy_folder(&fixture(model), &base)?;
        let config =
            fs::read_to_string(base.join("config.json"))?.replace("_prob\": 0.0", "_prob\": 0.05");
        fs::write(base.join("config.json"), config)?;
        // The tiny model's frozen head leaves its log-probabilities little room.
        let beta = if task == "preferences" { "--beta 1" } else { "" };
        let flags = format!(
            "{more} {beta} --lr 0.01 --batch-size 6 --schedule constant --warm-up 0 --evaluate-every 15 --tokens-per-pass 150 --held-out-file {}",
            records(task).display()
        );
        train(task, &base, &whole, &format!("{flags} --steps 30"))?;
        train(task, &base, &resumed, &format!("{flags} --steps 15"))?;
        train(task, &base, &resumed, &format!("{flags} --steps 30 --resume"))?;
        assert_eq!(metric(&whole, "loss"), metric(&resumed, "loss"), "{task} {more}");
        let held_out = metric(&resumed, "held_out_loss");
        assert!(
            held_out.len() == 3 && held_out[2] < 0.9 * held_out[0],
            "{task} {more}: {held_out:?}"
        );

        assert_near(
            &[evaluate(&resumed, &records(task))?["loss"].as_f64().unwrap()],
            &held_out[2..],
            1e-5,
        );
        subcommand("export", [&resumed, &merged], "")?;
        assert!(
            !names_in(&merged)
                .iter()
                .any(|name| name.contains("adapter") || name.contains("optimizer"))
        );
        // A merged model does not know its reference.
        if task != "preferences" {
            let printed = subcommand(
                "eval",
                [&merged, &records(task)],
                "--json --batch-size 6 --device cpu",
            )?;
            assert_near(
                &[serde_json::from_str::<Value>(&printed)?["loss"].as_f64().unwrap()],
                &held_out[2..],
                1e-4,
            );
        }
    }
    Ok(())
}

#[test]
fn each_task_in_mixed_precision_stays_near_f32() -> Result<()> {
    for [task, model] in TASKS {
        for more in ["--precision mixed", "--precision bf16 --lora 2", "--precision int8 --lora 2"]
        {
            let [exact, rounded] = [tempfile::tempdir()?, tempfile::tempdir()?];
            let flags = "--steps 3 --lr 1e-5 --held-out 0.2";
            train(task, &fixture(model), exact.path(), flags)?;
            train(task, &fixture(model), rounded.path(), &format!("{flags} {more}"))
                .context(more)?;
            let [exact, rounded] = [&exact, &rounded].map(|output| metric(output.path(), "loss"));
            assert_near(&rounded, &exact, 0.05 * exact[0]);
            assert_ne!(rounded, exact);
        }
    }
    Ok(())
}

#[test]
fn a_second_pass_over_an_embedders_texts_draws_the_same_dropout() -> Result<()> {
    use candle_finetune::data::{Files, RowBatches, Table};
    use candle_finetune::tasks::Embeddings;
    use candle_finetune::trainer::Task;

    let folder = fixture("tasks/roberta");
    let mut json = json_at(folder.join("config.json"));
    json["hidden_dropout_prob"] = json!(0.3);
    let model = Embedder::new(
        &Config::from_json(&json)?,
        &SentenceConfig::read(&folder)?,
        builder(&folder)?,
    )?;
    let table = Table::read_pairs(
        &Files::new(&[records("pairs")])?,
        &TextTokenizer::read(&folder, 70)?,
        false,
    )?;
    let batches = RowBatches::new(&table, 4.try_into()?, 0);
    let mut task = Embeddings::new(&model, batches, &table, &Default::default());
    task.tokens_per_pass = 1;
    let batch = task.batch(0)?;
    manual_seed(1);
    training(|| task.begin(&batch, 0..4))?;
    let after_first_passes = candle_fused::rng_state().draws;
    for (number, row) in (1..).zip(batch) {
        training(|| task.loss(&[row]))?;
        assert_eq!(candle_fused::rng_state().draws, after_first_passes / 4 * number);
    }
    assert!(after_first_passes > 0);
    Ok(())
}

#[cfg(feature = "mpi")]
#[test]
fn each_task_has_the_same_losses_and_scores_on_several_ranks() -> Result<()> {
    for ([task, model], more) in TASKS.into_iter().flat_map(|task| [(task, ""), (task, "--lora 2")])
    {
        // The last batch of an epoch leaves a rank idle.
        let flags = format!(
            "--model {} --steps 12 --lr 0.003 --batch-size 5 --held-out 0.25 {more}",
            fixture(model).display()
        );
        let [alone, parallel] = [tempfile::tempdir()?, tempfile::tempdir()?];
        run(command_on(&records(task), alone.path(), &flags))?;
        let single = command_on(&records(task), parallel.path(), &flags);
        let mut job = crate::mpiexec::mpiexec(3, single.get_program());
        job.args(single.get_args());
        run(job)?;
        let score = if task == "pairs" { "held_out_ndcg@10" } else { "held_out_accuracy" };
        for key in ["loss", "held_out_loss", score] {
            assert_near(&metric(parallel.path(), key), &metric(alone.path(), key), 1e-3);
        }
    }
    Ok(())
}

#[cfg(feature = "cuda")]
#[test]
fn on_cuda_each_task_follows_the_cpu() -> Result<()> {
    for [task, model] in TASKS {
        let [on_cpu, on_gpu] = [tempfile::tempdir()?, tempfile::tempdir()?];
        let flags = "--steps 3 --lr 0.003 --batch-size 2 --held-out 0.06 --evaluate-every 3 --max-length 48";
        train(task, &fixture(model), on_cpu.path(), flags)?;
        train(task, &fixture(model), on_gpu.path(), &format!("{flags} --device cuda"))?;
        for key in ["loss", "gradient_norm", "held_out_loss"] {
            let [actual, expected] = [&on_gpu, &on_cpu].map(|output| metric(output.path(), key));
            assert_near(&actual, &expected, 1e-3 * expected[0].max(1.0));
        }
    }
    Ok(())
}
