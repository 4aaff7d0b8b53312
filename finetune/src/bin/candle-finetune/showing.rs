//! Shows the user what will be learnt.

use std::io::{IsTerminal, Write};

use anyhow::{Context, Result};
use candle_finetune::data::{Dataset, Encoder, Example};
use serde_json::json;

use crate::job::Job;

const LEGEND: &str = "with what is learnt between ⟦ and ⟧";
/// The example at the start shows so many stretches, and so many characters at each end of one.
const MOST_STRETCHES: usize = 10;
const MOST_CHARACTERS: usize = 300;
const MOST_KEYS: usize = 20;

/// What the files hold, and one example.
pub fn introduction(job: &Job) -> Result<String> {
    let example = job.training.examples().next().context("there is no example")?;
    Ok(format!(
        "{}\nthe first example, {LEGEND}:\n{}",
        summary(job),
        marked(&job.encoder, example, true)?
    ))
}

/// On a terminal as text, and otherwise as a line of JSON for each step.
pub fn print_batches(job: &Job) -> Result<()> {
    let (mut batches, accumulate) = (job.batches(), job.recipe.accumulate);
    drop(writeln!(std::io::stderr(), "{}", summary(job)));
    for step in 1..=job.recipe.steps {
        let examples: Vec<_> =
            ((step - 1) * accumulate..step * accumulate).flat_map(|at| batches.get(at)).collect();
        let text = if std::io::stdout().is_terminal() {
            let texts = examples.iter().map(|&example| marked(&job.encoder, example, false));
            format!("step {step}, {LEGEND}:\n{}\n", texts.collect::<Result<Vec<_>>>()?.join("\n\n"))
        } else {
            let ids: Vec<_> = examples.iter().copied().map(Example::tokens).collect();
            let labels: Vec<_> = examples.iter().copied().map(Example::labels).collect();
            json!({ "step": step, "input_ids": ids, "labels": labels }).to_string()
        };
        // A reader such as `head` may have seen enough.
        if writeln!(std::io::stdout(), "{text}").is_err() {
            break;
        }
    }
    Ok(())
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

fn summary(job: &Job) -> String {
    let mut lines = findings(&job.args.data.display().to_string(), &job.training, job.max_length);
    if let Some(path) = &job.args.held_out_file {
        lines.extend(findings(&path.display().to_string(), &job.held_out, job.max_length));
    }
    let (training, held_out, steps) = (job.training.len(), job.held_out.len(), job.recipe.steps);
    lines
        .push(format!("{training} examples to train on in {steps} steps, and {held_out} held out"));
    if job.group.size() > job.args.batch_size.get() {
        lines.push(
            "there are more ranks than examples in a batch, so some are idle; see --batch-size"
                .to_owned(),
        );
    }
    as_text(&lines.join("\n"))
}

fn findings(file: &str, dataset: &Dataset, max_length: usize) -> Vec<String> {
    let Dataset { findings, too_long, left_out, .. } = dataset;
    let format = |(&name, count): (&&str, &usize)| match name {
        "plain text" => name.to_owned(),
        _ => format!("{name}: {count}"),
    };
    let formats: Vec<_> = findings.formats.iter().map(format).collect();
    let mut lines = vec![format!("{file} has {}", formats.join("; "))];
    if !findings.ignored_keys.is_empty() {
        let keys: Vec<_> = findings
            .ignored_keys
            .iter()
            .take(MOST_KEYS)
            .map(|key| format!("{:.60}", format!("{key:?}")))
            .collect();
        let more = if findings.ignored_keys.len() > MOST_KEYS { ", and more" } else { "" };
        lines.push(format!("these keys are ignored: {}{more}", keys.join(", ")));
    }
    for (count, what) in [
        (findings.skipped, "records that were refused and skipped".to_owned()),
        (
            *too_long,
            format!("records that were longer than --max-length {max_length}, and were cut"),
        ),
        (
            *left_out,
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
    lines.extend(
        findings.first_refusal.iter().map(|refusal| format!("the first refusal is at {refusal}")),
    );
    lines
}

/// The example's text. A margin keeps its lines apart from the command's own.
fn marked(encoder: &Encoder, example: Example, is_shortened: bool) -> Result<String> {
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
        let text = as_text(&if is_shortened { shortened(text) } else { text.to_owned() });
        let text = text.replace('⟦', "\\u{27e6}").replace('⟧', "\\u{27e7}");
        if stretch[0] >= 0 {
            let lines: Vec<_> =
                text.split('\n').map(|line| console::style(line).green().to_string()).collect();
            shown += &format!("⟦{}⟧", lines.join("\n"));
        } else {
            shown += &text;
        }
        start = end;
    }
    Ok(shown.lines().map(|line| format!("  │ {line}")).collect::<Vec<_>>().join("\n"))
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
