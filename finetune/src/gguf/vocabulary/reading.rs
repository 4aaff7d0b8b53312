//! Turns a file's vocabulary and templates into transformers' files.

use std::fs;
use std::path::Path;

use anyhow::{Result, bail, ensure};
use serde_json::json;

use super::splitting::Splitting;
use super::{
    ADDS_SPACE, ADDS_START, END, END_OF_MESSAGE, END_OF_TURN, KINDS, KNOWN_STOPS, MERGES, MODEL,
    Method, NAME, PADDING, SCORES, SPLITTING, START, TEMPLATE, TOKENS, TOOL_TEMPLATE, UNKNOWN,
    Vocabulary, is_added, kind,
};
use crate::gguf::architecture::Architecture;
use crate::gguf::container::{Metadata, quoted};

pub fn size(metadata: &Metadata) -> Result<usize> {
    Ok(metadata.required::<&[String]>(TOKENS)?.len())
}

pub struct Unpacked {
    /// The keys of `config.json` that name tokens, for which transformers has wrong defaults.
    pub ids: [(&'static str, Option<usize>); 2],
    /// The token that llama.cpp puts before every chat.
    pub start: Option<String>,
}

pub fn unpack(metadata: &Metadata, architecture: Architecture, folder: &Path) -> Result<Unpacked> {
    let mut vocabulary = read(metadata)?;
    let (adds_start, usual_ids) = match &vocabulary.method {
        Method::Bytes { splitting, .. } => (splitting.adds_start, [None; 3]),
        Method::Pieces { .. } => (true, [0, 1, 2].map(Some)),
    };
    // Whatever the files say, transformers gives a Qwen2 model Qwen's way of splitting.
    let is_of_qwen = metadata.optional(SPLITTING)?.is_some_and(|name: &str| name.contains("qwen"));
    ensure!(
        architecture != Architecture::Qwen2 || is_of_qwen,
        "it is a Qwen2 model with another tokenizer, expected qwen2 as {SPLITTING}"
    );
    let id = |key: &str, usual: Option<usize>| match metadata.optional(key)?.or(usual) {
        // Some files write -1 for a token that they lack.
        Some(id) if id == u32::MAX as usize => Ok(usual),
        Some(id) if id >= vocabulary.tokens.len() => bail!("{key} is {id}, expected a token's id"),
        id => Ok(id),
    };
    let [unknown, start, end] =
        [id(UNKNOWN, usual_ids[0])?, id(START, usual_ids[1])?, id(END, usual_ids[2])?];
    let (padding, stops) =
        (id(PADDING, None)?, [end, id(END_OF_TURN, None)?, id(END_OF_MESSAGE, None)?]);
    let added_start =
        if metadata.optional(ADDS_START)?.unwrap_or(adds_start) { start } else { None };
    // Older files have some of these as ordinary tokens, which llama.cpp mends too.
    for (id, token) in vocabulary.tokens.iter().enumerate() {
        let is_mark = added_start == Some(id) || stops.contains(&Some(id));
        if !is_added(vocabulary.kinds[id]) && (is_mark || KNOWN_STOPS.contains(&token.as_str())) {
            vocabulary.kinds[id] = kind::CONTROL;
        }
    }

    let text_of = |id: Option<usize>| id.map(|id| vocabulary.tokens[id].as_str());
    // transformers would make an added token of an ordinary one that is named here.
    let named = |id: Option<usize>| text_of(id.filter(|&id| is_added(vocabulary.kinds[id])));
    let tokenizer_config = json!({
        "tokenizer_class": "PreTrainedTokenizerFast", "clean_up_tokenization_spaces": false,
        "bos_token": named(start), "eos_token": named(end), "unk_token": named(unknown), "pad_token": named(padding),
    });
    let stops = Vec::from_iter(stops.into_iter().flatten());
    let generation_config =
        json!({ "bos_token_id": start, "eos_token_id": stops, "pad_token_id": padding });
    fs::write(folder.join("tokenizer.json"), vocabulary.tokenizer_json(added_start)?.to_string())?;
    fs::write(folder.join("tokenizer_config.json"), format!("{tokenizer_config:#}\n"))?;
    fs::write(folder.join("generation_config.json"), format!("{generation_config:#}\n"))?;
    unpack_templates(metadata, named(added_start), folder)?;
    let ids = [("bos_token_id", start), ("eos_token_id", end)];
    Ok(Unpacked { ids, start: named(added_start).map(str::to_owned) })
}

fn read(metadata: &Metadata) -> Result<Vocabulary> {
    let tokens: &[String] = metadata.required(TOKENS)?;
    let require_one_each = |key: &str, count: usize| {
        ensure!(
            count == tokens.len(),
            "{key} has {count} entries, expected one for each of {} tokens",
            tokens.len()
        );
        Ok(())
    };
    let method = match metadata.required(MODEL)? {
        "gpt2" => Method::Bytes {
            splitting: Splitting::named(metadata.required(SPLITTING)?)?,
            merges: metadata.required::<&[String]>(MERGES)?.to_vec(),
        },
        "llama" => {
            let scores: &[f32] = metadata.required(SCORES)?;
            require_one_each(SCORES, scores.len())?;
            Method::Pieces {
                scores: scores.to_vec(),
                adds_space: metadata.optional(ADDS_SPACE)?.unwrap_or(true),
            }
        }
        other => {
            bail!("{MODEL} is {}, expected gpt2 (BPE) or llama (SentencePiece)", quoted(other))
        }
    };
    let kinds: &[i32] = metadata.required(KINDS)?;
    require_one_each(KINDS, kinds.len())?;
    let name = metadata.optional::<&str>(NAME)?.unwrap_or_default().to_lowercase();
    let or_named = |(id, token): (usize, &String)| match token.is_empty() {
        true => format!("[EMPTY_{id}]"),
        false => token.clone(),
    };
    Ok(Vocabulary {
        tokens: tokens.iter().enumerate().map(or_named).collect(),
        kinds: kinds.to_vec(),
        method,
        is_of_phi3: name.contains("phi-3") || name.contains("phi3"),
    })
}

/// llama.cpp puts `start` before every chat, so a template that does not print it is made to.
pub fn printing_start(source: &str, start: Option<&str>) -> String {
    let lacks_start =
        start.is_some_and(|start| !source.contains("bos_token") && !source.contains(start));
    [if lacks_start { "{{ bos_token }}" } else { "" }, source].concat()
}

fn unpack_templates(metadata: &Metadata, start: Option<&str>, folder: &Path) -> Result<()> {
    for (key, name) in [
        (TEMPLATE, "chat_template.jinja"),
        (TOOL_TEMPLATE, "additional_chat_templates/tool_use.jinja"),
    ] {
        let Some(source) = metadata.optional::<&str>(key)? else { continue };
        fs::create_dir_all(folder.join(name).with_file_name(""))?;
        fs::write(folder.join(name), printing_start(source, start))?;
    }
    Ok(())
}
