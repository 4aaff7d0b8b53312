//! Tokenizers and chat templates, as a file's keys and as transformers' files.

mod building;
mod choosing;
mod reading;
mod splitting;
mod writing;

pub(crate) use reading::{printing_start, size, unpack};
pub(crate) use writing::{notes_for_adapter, pack};

use splitting::Splitting;

const MODEL: &str = "tokenizer.ggml.model";
const SPLITTING: &str = "tokenizer.ggml.pre";
const TOKENS: &str = "tokenizer.ggml.tokens";
const KINDS: &str = "tokenizer.ggml.token_type";
const SCORES: &str = "tokenizer.ggml.scores";
const MERGES: &str = "tokenizer.ggml.merges";
const ADDS_SPACE: &str = "tokenizer.ggml.add_space_prefix";
const ADDS_START: &str = "tokenizer.ggml.add_bos_token";
const TEMPLATE: &str = "tokenizer.chat_template";
const TOOL_TEMPLATE: &str = "tokenizer.chat_template.tool_use";
const NAME: &str = "general.name";

const START: &str = "tokenizer.ggml.bos_token_id";
const END: &str = "tokenizer.ggml.eos_token_id";
const END_OF_TURN: &str = "tokenizer.ggml.eot_token_id";
const END_OF_MESSAGE: &str = "tokenizer.ggml.eom_token_id";
const UNKNOWN: &str = "tokenizer.ggml.unknown_token_id";
const PADDING: &str = "tokenizer.ggml.padding_token_id";

/// The codes of the kinds of token.
mod kind {
    pub const NORMAL: i32 = 1;
    pub const UNKNOWN: i32 = 2;
    pub const CONTROL: i32 = 3;
    pub const USER_DEFINED: i32 = 4;
    pub const UNUSED: i32 = 5;
    pub const BYTE: i32 = 6;
}

/// llama.cpp stops at these, whatever the keys say.
const KNOWN_STOPS: [&str; 7] = [
    "<|eot_id|>",
    "<|eom_id|>",
    "<|im_end|>",
    "<|end|>",
    "<end_of_turn>",
    "<|endoftext|>",
    "<|end_of_text|>",
];

/// In a model with "phi-3" or "phi3" in its name, llama.cpp drops the white space after all added tokens but these.
/// It needs each of them, and `</s>`.
const UNSTRIPPED_IN_PHI3: [&str; 3] = ["<unk>", "<s>", "<|endoftext|>"];

/// What decides llama.cpp's tokens of a text.
struct Vocabulary {
    tokens: Vec<String>,
    kinds: Vec<i32>,
    method: Method,
    is_of_phi3: bool,
}

enum Method {
    /// BPE on the bytes of each word. A merge is two tokens with a space between them.
    Bytes { splitting: &'static Splitting, merges: Vec<String> },
    /// SentencePiece, which joins the neighbours that make the token of the highest score.
    Pieces { scores: Vec<f32>, adds_space: bool },
}

/// Whether a token of this kind is found in a text before that is split.
fn is_added(kind: i32) -> bool {
    matches!(kind, kind::UNKNOWN | kind::CONTROL | kind::USER_DEFINED)
}
