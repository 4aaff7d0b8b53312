//! Formats the user's text for a terminal.

use anyhow::Result;
use candle_finetune::data::{Encoder, Example};

/// The example at the start shows so many stretches, and so many characters at each end of one.
const MOST_STRETCHES: usize = 10;
const MOST_CHARACTERS: usize = 300;
const MOST_LISTED: usize = 20;

/// As in "1 step" and "2 steps".
pub fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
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
