//! Puts a tokenizer, its templates and its start and end tokens into a file's keys.

use anyhow::{Context, Result, ensure};

use super::choosing::choose;
use super::{
    ADDS_SPACE, ADDS_START, END, END_OF_MESSAGE, END_OF_TURN, KINDS, KNOWN_STOPS, MERGES, MODEL,
    Method, NAME, PADDING, SCORES, SPLITTING, START, TEMPLATE, TOKENS, TOOL_TEMPLATE, UNKNOWN,
    Vocabulary,
};
use crate::data::Description;
use crate::gguf::container::{Metadata, Value};

/// `rows` is how many tokens the model has embeddings for. What the user should know is added to `notes`.
pub fn pack(
    text: &Description,
    rows: usize,
    metadata: &mut Metadata,
    notes: &mut Vec<String>,
) -> Result<()> {
    let vocabulary = choose(text, rows, notes)?;
    let start = text.id_named("bos_token").filter(|_| text.start.is_none()).or(text.start);
    for (key, id) in [
        (START, start),
        (UNKNOWN, text.id_named("unk_token")),
        (PADDING, text.id_named("pad_token")),
    ] {
        if let Some(id) = id.filter(|&id| (id as usize) < rows) {
            metadata.set(key, id as usize);
        }
    }
    pack_stops(text, &vocabulary.tokens, metadata)?;

    // llama.cpp adds the start token to chats as well, unless they have it.
    let adds_start = text.start.is_some() && starts_chats(text);
    if text.start.is_some() && !adds_start {
        notes.push("the chat template prints no start token, so llama.cpp adds none to a plain prompt either".to_owned());
    }
    metadata.set(ADDS_START, adds_start);
    metadata.set("tokenizer.ggml.add_eos_token", false);
    let start = start.and_then(|id| text.tokenizer.id_to_token(id));
    for (key, source) in [(TEMPLATE, &text.template), (TOOL_TEMPLATE, &text.tool_template)] {
        if let Some(source) = source {
            metadata.set(key, with_named_tokens(source, text, start.as_deref()).as_str());
        }
    }
    if text.tool_template.is_some() {
        metadata.set("tokenizer.chat_templates", Value::Texts(vec!["tool_use".to_owned()]));
    }
    pack_tokens(vocabulary, metadata);
    Ok(())
}

/// An adapter's file has no tokenizer, so llama.cpp goes by that of the base.
pub fn notes_for_adapter(base: &Description, adapted: &Description) -> Vec<String> {
    let mut notes = Vec::new();
    if adapted.template != base.template {
        notes.push("the adapter was trained with another chat template than its base has; give llama.cpp its chat_template.jinja with --chat-template-file".to_owned());
    }
    if adapted.start.is_some() && !starts_chats(adapted) {
        notes.push("the adapter's chats had no start token; if llama.cpp adds one with this base, pass --override-kv tokenizer.ggml.add_bos_token=bool:false".to_owned());
    }
    let new_stops = adapted.stops.iter().filter(|stop| !base.stops.contains(stop));
    let texts = new_stops.filter_map(|&stop| adapted.tokenizer.id_to_token(stop));
    notes.extend(texts.filter(|text| !KNOWN_STOPS.contains(&text.as_str())).map(|text| {
        format!("a reply ends with {text:?}, at which llama.cpp does not stop with this base; a merged model would")
    }));
    notes
}

fn pack_tokens(
    Vocabulary { tokens, kinds, method, is_of_phi3 }: Vocabulary,
    metadata: &mut Metadata,
) {
    metadata.set(TOKENS, Value::Texts(tokens));
    metadata.set(KINDS, Value::Integers(kinds));
    // No other model gets a name, since some names change llama.cpp's tokens.
    if is_of_phi3 {
        metadata.set(NAME, "Phi-3");
    }
    match method {
        Method::Bytes { splitting, merges } => {
            metadata.set(MODEL, "gpt2");
            metadata.set(SPLITTING, splitting.names[0]);
            metadata.set(MERGES, Value::Texts(merges));
        }
        Method::Pieces { scores, adds_space } => {
            metadata.set(MODEL, "llama");
            metadata.set(SPLITTING, "default");
            metadata.set(SCORES, Value::Numbers(scores));
            metadata.set(ADDS_SPACE, adds_space);
        }
    }
}

fn pack_stops(text: &Description, tokens: &[String], metadata: &mut Metadata) -> Result<()> {
    let exists = |id: &u32| (*id as usize) < tokens.len();
    let end = text.end.or(text.end_of_turn).filter(exists);
    let end = end.context("it has no eos_token, expected one at which llama.cpp can stop")?;
    let end_of_turn = text.end_of_turn.filter(exists).unwrap_or(end);
    let is_known = |id: &u32| KNOWN_STOPS.contains(&tokens[*id as usize].as_str());
    let mut others = Vec::from_iter(text.stops.iter().copied().filter(exists));
    others.retain(|id| ![end, end_of_turn].contains(id));
    others.sort_by_key(is_known);
    let mut others = others.into_iter();
    let second =
        if end_of_turn == end && others.len() > 1 { others.next() } else { Some(end_of_turn) };
    for (key, id) in [(END, Some(end)), (END_OF_TURN, second), (END_OF_MESSAGE, others.next())] {
        if let Some(id) = id {
            metadata.set(key, id as usize);
        }
    }
    ensure!(
        others.all(|id| is_known(&id)),
        "it has {} end tokens, expected at most 3",
        text.stops.len()
    );
    Ok(())
}

fn starts_chats(text: &Description) -> bool {
    let start = text.start.and_then(|id| text.tokenizer.id_to_token(id));
    text.sample_chat.as_ref().zip(start).is_none_or(|(chat, start)| chat.starts_with(&start))
}

/// llama.cpp gives a template only `eos_token`, and as `bos_token` the text of `start`, or of an arbitrary token.
fn with_named_tokens(source: &str, text: &Description, start: Option<&str>) -> String {
    let mut tokens = text.named_tokens.clone();
    if tokens.iter().all(|(name, _)| name != "bos_token") {
        tokens.push(("bos_token".to_owned(), String::new()));
    }
    let is_given = |name: &str, token: &str| {
        name == "eos_token" || name == "bos_token" && start == Some(token)
    };
    let is_variable =
        |name: &str| name.chars().all(|letter| letter.is_ascii_alphanumeric() || letter == '_');
    let mut lines = String::new();
    for (name, token) in tokens {
        let line = format!("{{% set {name} = {} %}}\n", serde_json::Value::from(token.as_str()));
        if source.contains(&name)
            && is_variable(&name)
            && !is_given(&name, &token)
            && !source.contains(&format!("set {name} "))
        {
            lines += &line;
        }
    }
    lines + source
}
