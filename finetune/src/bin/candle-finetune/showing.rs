//! Shows the user what will be learnt.

use std::collections::HashMap;
use std::hash::{BuildHasher, RandomState};
use std::io::{IsTerminal, Write};

use anyhow::{Context, Result};
use candle_finetune::data::{Example, Files};
use candle_finetune::quoted;
use candle_finetune::source::Source;
use candle_fused::pretrained::Checkpoints;

use crate::examples::{Examples, Item};
use crate::job::Job;
use crate::kinds::{Kind, Lesson};
use crate::text::{as_text, counted, listed};

const LEGEND: &str = ", with the training targets between ⟦ and ⟧";

/// What the files hold, and one example.
pub fn introduction<K: Kind>(job: &Job, lesson: &Lesson<K>) -> Result<String> {
    let example = lesson.training.items().next().context("there is no example")?;
    let shown = lesson.kind.shown(&example, true)?;
    Ok(format!("{}\nthe first example{}:\n{shown}", summary(job, lesson), legend_of(&shown)))
}

/// On a terminal as text, and otherwise as a line of JSON for each step.
pub fn print_batches<K: Kind>(job: &Job, lesson: &Lesson<K>) -> Result<()> {
    let (mut batch, accumulate) =
        (lesson.training.batches(job.batch_size(), job.setup.seed), job.recipe.accumulate);
    drop(writeln!(std::io::stderr(), "{}", summary(job, lesson)));
    for step in 1..=job.recipe.steps {
        let examples: Vec<_> =
            ((step - 1) * accumulate..step * accumulate).flat_map(&mut batch).collect();
        let text = if std::io::stdout().is_terminal() {
            let texts = examples.iter().map(|example| lesson.kind.shown(example, false));
            let shown = texts.collect::<Result<Vec<_>>>()?.join("\n\n");
            format!("step {step}{}:\n{shown}\n", legend_of(&shown))
        } else {
            let mut json = K::as_json(&examples);
            json["step"] = step.into();
            json.to_string()
        };
        // A reader such as `head` may have seen enough.
        if writeln!(std::io::stdout(), "{text}").is_err() {
            break;
        }
    }
    Ok(())
}

/// What trains, and where. `new_tokens` is the text of those whose rows do.
pub fn about_model(job: &Job, parameter_count: usize, new_tokens: &str) -> String {
    let setup = job.setup;
    let place = if setup.device.is_cpu() { "the CPU" } else { "a GPU" };
    let count = match parameter_count {
        ..100_000 => parameter_count.to_string(),
        _ => format!("{:.1} million", parameter_count as f64 / 1e6),
    };
    let mut text = format!("training {count} parameters on {place}");
    if setup.group.size() > 1 {
        text += &format!(", in {} processes", setup.group.size());
    }
    if let Some(checkpoint) = about_checkpoint(&setup.source) {
        text += &format!("\nstarting from an earlier run: {}", as_text(&checkpoint));
    }
    if setup.quantize.is_some() && setup.source.base.is_quantized() {
        text +=
            "\n--quantize does not change the matrices that are already quantized in the GGUF file";
    }
    if !new_tokens.is_empty() {
        text += &format!(
            "\nthe model has not learnt to end a turn, so the embeddings of {new_tokens:?} are trained too"
        );
    }
    text
}

/// For a run: which of its checkpoints this is, and which is the best if that is another.
pub fn about_checkpoint(source: &Source) -> Option<String> {
    let own = source.checkpoint()?;
    let mut text = format!("the checkpoint is {}", own.display());
    let best = source.settings["best"]["step"].as_u64().zip(own.parent());
    let best = best.map(|(step, run)| Checkpoints::new(run).path_of(step as usize));
    if let Some(best) = best.filter(|best| best != own && best.is_dir()) {
        text += &format!("; {} had the lowest validation loss, so try that too", best.display());
    }
    Some(text)
}

fn legend_of(shown: &str) -> &'static str {
    if shown.contains('⟦') { LEGEND } else { "" }
}

fn summary<K: Kind>(job: &Job, lesson: &Lesson<K>) -> String {
    let (setup, max_length) = (job.setup, job.shape.max_length);
    let mut lines = findings(&setup.files, &lesson.training, max_length);
    if let Some(files) = &setup.held_out_files {
        lines.extend(findings(files, &lesson.held_out, max_length));
    }
    let (training, held_out, steps) =
        (lesson.training.count(), lesson.held_out.count(), job.recipe.steps);
    lines.push(format!(
        "the task is {}, with a learning rate of {:e}",
        job.profile.name, job.recipe.learning_rate
    ));
    lines.push(format!(
        "{}, {}, {}",
        counted(training, "training example"),
        counted(held_out, "validation example"),
        counted(steps, "step")
    ));
    let leaked = leaked(&lesson.training, &lesson.held_out);
    lines.extend((leaked > 0).then(|| {
        format!("validation examples that are also in the training set, which makes the metrics look too good: {leaked}")
    }));
    lines.extend(K::remarks(lesson, setup));
    if setup.group.size() > job.batch_size().get() {
        lines.push(
            "there are more processes than examples in a batch, so some are idle; raise --batch-size"
                .to_owned(),
        );
    }
    as_text(&lines.join("\n"))
}

/// How many held-out examples have the very tokens of one to train on.
fn leaked<D: Examples>(training: &D, held_out: &D) -> usize {
    let hasher = RandomState::new();
    let hash =
        |item: Item| hasher.hash_one(Vec::from_iter(item.texts.into_iter().map(Example::tokens)));
    let mut unseen = HashMap::<u64, usize>::new();
    held_out.items().for_each(|item| *unseen.entry(hash(item)).or_default() += 1);
    training.items().filter_map(|item| unseen.remove(&hash(item))).sum()
}

/// What some files hold.
pub fn findings(file: &Files, data: &impl Examples, max_length: usize) -> Vec<String> {
    let (findings, [too_long, left_out]) = data.findings();
    let format = |(&name, count): (&&str, &usize)| match name {
        "plain text" => name.to_owned(),
        _ => format!("{} ({name})", counted(*count, "record")),
    };
    let formats: Vec<_> = findings.formats.iter().map(format).collect();
    let mut lines = vec![format!("{file} has {}", formats.join(", "))];
    if !findings.ignored_keys.is_empty() {
        let keys = findings.ignored_keys.iter().map(quoted);
        lines.push(format!("these keys are ignored: {}", listed(keys)));
    }
    for (count, what) in [
        (findings.skipped, "invalid records that were skipped".to_owned()),
        (too_long, format!("records that were longer than {max_length} tokens, and were cut")),
        (
            left_out,
            format!(
                "records that were left out, since they have no training target in their first {max_length} tokens"
            ),
        ),
        (
            findings.split_chats,
            "chats that became several examples, since the template rewrites earlier turns"
                .to_owned(),
        ),
        (
            findings.endless_chats,
            "chats that cannot teach the model to stop, since the template has no end token"
                .to_owned(),
        ),
    ] {
        lines.extend((count > 0).then(|| format!("{what}: {count}")));
    }
    lines.extend(findings.notes.iter().cloned());
    lines.extend(
        findings
            .first_refusal
            .iter()
            .map(|refusal| format!("the first skipped record is at {refusal}")),
    );
    lines
}
