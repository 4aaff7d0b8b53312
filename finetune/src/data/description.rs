//! All that another program needs to read text and print chats as an [`Encoder`] does.

use std::path::Path;

use anyhow::Result;
use tokenizers::Tokenizer;

use super::Encoder;
use super::chat::Chat;
use super::model_files::ModelFiles;
use super::template::on_large_stack;

pub(crate) struct Description {
    pub tokenizer: Tokenizer,
    /// The likes of `eos_token`, each with its text.
    pub named_tokens: Vec<(String, String)>,
    /// What the tokenizer puts before a text, and what ends one.
    pub start: Option<u32>,
    pub end: Option<u32>,
    pub end_of_turn: Option<u32>,
    pub stops: Vec<u32>,
    pub template: Option<String>,
    pub tool_template: Option<String>,
    /// A short chat as the template prints it, if it can.
    pub sample_chat: Option<String>,
}

impl Description {
    /// Of the model in `base`, or of an adapter for it that has a tokenizer of its own.
    pub fn read(base: &Path, adapter: Option<&Path>) -> Result<Self> {
        let files = ModelFiles::of_adapted(base, adapter)?;
        let encoder = Encoder::of_files(&files, None, jiff::ZonedDateTime::now().date())?;
        let chat =
            Chat::of_turns(&["Hello!", "Hello! How can I help?", "What is 12 + 345?", "357."]);
        let (end_of_turn, sample_chat) = on_large_stack(|| {
            let printed = encoder.template.as_ref().ok().and_then(|own| chat.print(own).ok());
            Ok((encoder.find_end_of_turn(), printed))
        })?;
        Ok(Self {
            named_tokens: files.named_tokens(),
            start: encoder.start,
            end: encoder.end,
            end_of_turn,
            stops: encoder.stops().to_vec(),
            template: files.chat_template("default")?,
            tool_template: files.chat_template("tool_use")?,
            sample_chat,
            tokenizer: encoder.tokenizer,
        })
    }

    /// The id of the likes of `bos_token`.
    pub fn id_named(&self, name: &str) -> Option<u32> {
        let (_, text) = self.named_tokens.iter().find(|(own, _)| own == name)?;
        self.tokenizer.token_to_id(text)
    }
}
