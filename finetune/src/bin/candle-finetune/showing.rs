//! Shows the user what will be learnt.

use std::collections::HashMap;
use std::hash::{BuildHasher, RandomState};
use std::io::{IsTerminal, Write};

use anyhow::{Context, Result};
use candle_finetune::data::{Encoder, Example, Files};
use candle_finetune::quoted;
use candle_finetune::source::Source;
use candle_fused::pretrained::Checkpoints;

use crate::examples::{Examples, Item};
use crate::job::Job;
use crate::kinds::{Kind, Lesson};

const LEGEND: &str = ", with what is learnt between ⟦ and ⟧";
/// The example at the start shows so many stretches, and so many characters at each end of one.
const MOST_STRETCHES: usize = 10;
const MOST_CHARACTERS: usize = 300;
const MOST_LISTED: usize = 20;

/// What the files hold, and one example.
pub fn introduction<K: Kind>(job: &Job, lesson: &Lesson<K>) -> Result<String> {
    let example = lesson.training.items().next().context("there is no example")?;
    let shown = lesson.kind.shown(&example, true)?;
    Ok(format!("{}\nthe first example{}:\n{shown}", summary(job, lesson), legend_of(&shown)))
}

/// On a terminal as text, and otherwise as a line of JSON for each step.
pub fn print_batches<K: Kind>(job: &Job, lesson: &Lesson<K>) -> Result<()> {
    let (mut batch, accumulate) =
        (lesson.training.batches(job.batch_size, job.setup.seed), job.recipe.accumulate);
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
    let mut text = format!("training {count} weights on {place}");
    if setup.group.size() > 1 {
        text += &format!(", in {} processes", setup.group.size());
    }
    if let Some(checkpoint) = about_checkpoint(&setup.source) {
        text += &format!("\nit goes on from an earlier run: {}", as_text(&checkpoint));
    }
    if setup.quantize.is_some() && setup.source.base.is_quantized() {
        text += "\nthe file's quantized matrices keep their types, whatever --quantize says";
    }
    if !new_tokens.is_empty() {
        text += &format!(
            "\nthe model has not learnt to end a turn, so the embeddings of {new_tokens:?} train too"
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
        text += &format!("; {} did best on the held-out data, so try that too", best.display());
    }
    Some(text)
}

fn legend_of(shown: &str) -> &'static str {
    if shown.contains('⟦') { LEGEND } else { "" }
}

/// The first few, with commas.
pub fn listed(mut items: impl Iterator<Item = String>) -> String {
    let first = Vec::from_iter(items.by_ref().take(MOST_LISTED)).join(", ");
    if items.next().is_some() { first + ", and more" } else { first }
}

/// Spells out the characters that would steer a terminal, or turn its text around.
pub fn as_text(text: &str) -> String {
    let steers = |letter: char| {
        letter.is_control() || matches!(letter, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
    };
    let spelt = |letter: char| match steers(letter) && letter != '\n' && letter != '\t' {
        true => letter.escape_default().to_string(),
        false => letter.to_string(),
    };
    text.chars().map(spelt).collect()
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
        "the task is {}, at a learning rate of {:e}",
        job.profile.name, job.recipe.learning_rate
    ));
    lines
        .push(format!("{training} examples to train on in {steps} steps, and {held_out} held out"));
    let leaked = leaked(&lesson.training, &lesson.held_out);
    lines.extend((leaked > 0).then(|| {
        format!("held-out examples that are also trained on, and so flatter the result: {leaked}")
    }));
    lines.extend(K::remarks(lesson, setup));
    if setup.group.size() > job.batch_size.get() {
        lines.push(
            "there are more ranks than examples in a batch, so some are idle; see --batch-size"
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
        _ => format!("{name}: {count}"),
    };
    let formats: Vec<_> = findings.formats.iter().map(format).collect();
    let mut lines = vec![format!("{file} has {}", formats.join("; "))];
    if !findings.ignored_keys.is_empty() {
        let keys = findings.ignored_keys.iter().map(quoted);
        lines.push(format!("these keys are ignored: {}", listed(keys)));
    }
    for (count, what) in [
        (findings.skipped, "records that were refused and skipped".to_owned()),
        (too_long, format!("records that were longer than {max_length} tokens, and were cut")),
        (
            left_out,
            format!(
                "records that were left out, with nothing to learn in their first {max_length} tokens"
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
        findings.first_refusal.iter().map(|refusal| format!("the first refusal is at {refusal}")),
    );
    lines
}

/// The example's text, with marks around what is learnt.
pub fn marked(encoder: &Encoder, example: Example, is_shortened: bool) -> Result<String> {
    let (tokens, labels) = (example.tokens(), example.labels());
    let (mut shown, mut start) = (String::new(), 0);
    for (number, stretch) in labels.chunk_by(|a, b| (*a >= 0) == (*b >= 0)).enumerate() {
        if is_shortened && number == MOST_STRETCHES {
            shown += " …";
            break;
        }
        // With the token before it, since a decoder may drop the space that a text starts with.
        let (from, end) = (usize::saturating_sub(start, 1), start + stretch.len());
        let (lead, text) =
            (encoder.decode(&tokens[from..start])?, encoder.decode(&tokens[from..end])?);
        if !text.starts_with(&lead) {
            // A character lies across the edge, and is shown after it.
            shown.truncate(shown.trim_end_matches(char::REPLACEMENT_CHARACTER).len());
        }
        let text = text.strip_prefix(&lead).unwrap_or(&text);
        let text = without_marks(text, is_shortened);
        if stretch[0] >= 0 {
            let lines: Vec<_> =
                text.split('\n').map(|line| console::style(line).green().to_string()).collect();
            shown += &format!("⟦{}⟧", lines.join("\n"));
        } else {
            shown += &text;
        }
        start = end;
    }
    Ok(behind_margin(&shown))
}

/// A text of which no part is marked.
pub fn in_margin(text: &str, is_shortened: bool) -> String {
    behind_margin(&without_marks(text, is_shortened))
}

fn without_marks(text: &str, is_shortened: bool) -> String {
    let text = as_text(&if is_shortened { shortened(text) } else { text.to_owned() });
    text.replace('⟦', "\\u{27e6}").replace('⟧', "\\u{27e7}")
}

/// The margin keeps an example's lines apart from the command's own.
fn behind_margin(text: &str) -> String {
    text.lines().map(|line| format!("  │ {line}")).collect::<Vec<_>>().join("\n")
}

fn shortened(text: &str) -> String {
    let letters: Vec<char> = text.chars().collect();
    if letters.len() <= 3 * MOST_CHARACTERS {
        return text.to_owned();
    }
    let [first, last] = [&letters[..MOST_CHARACTERS], &letters[letters.len() - MOST_CHARACTERS..]]
        .map(String::from_iter);
    format!("{first} … {last}")
}
