//! Comparing what a template has printed with what it was given.

use std::ops::Range;

/// Templates drop these, or print the reasoning between them in their own way.
pub const THINK_TAGS: [&str; 2] = ["<think>", "</think>"];
const MAX_TAG_BYTES: usize = 64;

fn is_tag(text: &str) -> bool {
    let inside = text.strip_prefix('<').and_then(|rest| rest.strip_suffix('>'));
    let inside = inside.or(text.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')));
    inside.is_some_and(|inside| {
        !inside.contains(|letter: char| letter.is_whitespace() || "<>[]".contains(letter))
    })
}

/// The tag, such as `<think>` or `[INST]`, that `text` starts with.
pub fn first_tag(text: &str) -> Option<&str> {
    let near = &text[..text.floor_char_boundary(MAX_TAG_BYTES)];
    Some(&near[..=near.find(['>', ']'])?]).filter(|tag| is_tag(tag))
}

pub fn last_tag(text: &str) -> Option<&str> {
    let near = &text[text.ceil_char_boundary(text.len().saturating_sub(MAX_TAG_BYTES))..];
    Some(&near[near.rfind(['<', '['])?..]).filter(|tag| is_tag(tag))
}

/// What is left of `text` without the white space and the tags at its ends, which templates look for or
/// strip. If nothing is, the tags stay.
pub fn core_of(text: &str) -> Range<usize> {
    let mut rest = text.trim_start();
    while let Some(tag) = first_tag(rest) {
        rest = rest[tag.len()..].trim_start();
    }
    if rest.is_empty() {
        rest = text.trim_start();
        return text.len() - rest.len()..text.len() - rest.len() + rest.trim_end().len();
    }
    let (start, mut rest) = (text.len() - rest.len(), rest.trim_end());
    while let Some(tag) = last_tag(rest) {
        rest = rest[..rest.len() - tag.len()].trim_end();
    }
    start..start + rest.len()
}

/// Whether `printed` has the letters of `given` that `count`, in order.
pub fn has_letters_of(printed: &str, given: &str, counts: impl Fn(&char) -> bool) -> bool {
    let mut printed = printed.chars();
    let mut pieces = given.split(THINK_TAGS[0]).flat_map(|piece| piece.split(THINK_TAGS[1]));
    pieces.all(|piece| {
        piece.chars().filter(&counts).all(|letter| printed.any(|other| other == letter))
    })
}

/// How many bytes `text` starts with that `other` does too. It does not end within a tag of `text`, since
/// `<think>` and `<tool_call>` have nothing in common.
pub fn shared_start(text: &str, other: &str) -> usize {
    let len = text
        .floor_char_boundary(text.bytes().zip(other.bytes()).take_while(|(a, b)| a == b).count());
    let is_cut =
        |&opening: &usize| first_tag(&text[opening..]).is_some_and(|tag| opening + tag.len() > len);
    text[..len].rfind(['<', '[']).filter(|_| len < other.len()).filter(is_cut).unwrap_or(len)
}
