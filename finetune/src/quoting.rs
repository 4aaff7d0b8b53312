//! A user's text inside a message.

use std::fmt::Debug;

const MOST_CHARACTERS: usize = 300;

/// In quotes, with control characters spelt out, and cut short if it is long. A list of texts works too.
pub fn quoted(text: impl Debug) -> String {
    let mut shown = format!("{text:?}");
    if let Some((end, _)) = shown.char_indices().nth(MOST_CHARACTERS) {
        shown.replace_range(end.., "…");
    }
    shown
}
