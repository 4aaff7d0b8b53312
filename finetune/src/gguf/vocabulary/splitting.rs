//! The ways in which a BPE tokenizer cuts a text into words. A file has only the name of its way.

use anyhow::{Context, Result};
use serde_json::{Value, json};

use crate::gguf::container::quoted;

pub struct Splitting {
    /// The first is the one to write.
    pub names: &'static [&'static str],
    /// Each cuts the pieces of the one before.
    patterns: &'static [&'static str],
    /// Whether a word that is in the vocabulary is taken as it is.
    pub ignores_merges: bool,
    /// Whether llama.cpp puts the start token before a text, where the file does not say.
    pub adds_start: bool,
}

const GPT2: &str = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+";
const LLAMA3: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
const QWEN2: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
const TEKKEN: &str = r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+";
const GPT4O: &str = r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+(?i:'s|'t|'re|'ve|'m|'ll|'d)?|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*(?i:'s|'t|'re|'ve|'m|'ll|'d)?|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+";

const fn plain(names: &'static [&'static str], patterns: &'static [&'static str]) -> Splitting {
    Splitting { names, patterns, ignores_merges: false, adds_start: false }
}

const fn by_words(names: &'static [&'static str], patterns: &'static [&'static str]) -> Splitting {
    Splitting { names, patterns, ignores_merges: true, adds_start: true }
}

pub static ALL: [Splitting; 7] = [
    plain(&["gpt-2", "phi-2", "olmo", "mpt"], &[GPT2]),
    plain(&["smollm", "starcoder", "refact"], &[r"\p{N}", GPT2]),
    plain(&["qwen2", "deepseek-r1-qwen"], &[QWEN2]),
    plain(&["dbrx", "smaug-bpe"], &[LLAMA3]),
    plain(&["gpt-4o"], &[GPT4O]),
    by_words(&["llama-bpe", "llama3", "llama-v3", "falcon3"], &[LLAMA3]),
    by_words(&["tekken"], &[TEKKEN]),
];

impl Splitting {
    pub fn named(name: &str) -> Result<&'static Self> {
        ALL.iter().find(|splitting| splitting.names.contains(&name)).with_context(|| {
            format!("{} is {}, expected one of {}", super::SPLITTING, quoted(name), names())
        })
    }

    /// As it is in a `tokenizer.json`.
    pub fn pre_tokenizer(&self) -> Value {
        let split = |pattern: &&str| json!({ "type": "Split", "pattern": { "Regex": pattern }, "behavior": "Isolated", "invert": false });
        let steps = self.patterns.iter().map(split).chain([byte_level()]);
        json!({ "type": "Sequence", "pretokenizers": Vec::from_iter(steps) })
    }
}

pub fn names() -> String {
    Vec::from_iter(ALL.iter().map(|splitting| splitting.names[0])).join(", ")
}

/// The step that turns bytes into letters, and back.
pub fn byte_level() -> Value {
    json!({ "type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": false })
}
