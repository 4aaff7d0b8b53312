//! Records of a prompt with a chosen and a rejected reply. Each reply is read as a record of language modelling.

use anyhow::{Context, Result, bail, ensure};
use minijinja::Value;
use minijinja::value::ValueKind;

use super::chat::shared_start;
use super::encoder::Marked;
use super::fields::{field, keys_of, message_list, required, string};
use super::records::{Record, require_not_printed_by_python};
use super::refusal::refused;
use super::table::Parsed;
use super::{Encoder, Files, Findings, Table};
use crate::quoted;

/// Where a prompt may be. Some data sets also have the chosen chat under one of these.
const PROMPT_KEYS: [&str; 3] = ["prompt", "conversations", "messages"];
const REPLY_KEYS: [&str; 2] = ["chosen", "rejected"];

impl Table {
    /// Reads records with `prompt`, `chosen` and `rejected`, as strings or as messages. Without a prompt, the two
    /// begin with it. Alpaca's `instruction` and ShareGPT's `conversations` are prompts too.
    pub fn read_preferences(
        files: &Files,
        encoder: &Encoder,
        max_length: usize,
        skips_refused: bool,
    ) -> Result<Self> {
        Self::read(files, skips_refused, |object, findings| {
            let (mut sides, mut format) = (Vec::new(), "preferences");
            for record in records_of(object, findings).map_err(refused)? {
                sides.push(match record {
                    Record::Completion { prompt, completion } => {
                        vec![encoder.completion(&prompt, &completion, max_length)?]
                    }
                    Record::Chat(chat) => {
                        format = "chats with preferences";
                        encoder.chat(&chat, max_length, &mut findings.ignored_keys)?
                    }
                    Record::Text(_) => bail!("it has no prompt"),
                });
            }
            let mut texts: Vec<Marked> = sides.iter_mut().filter_map(Vec::pop).collect();
            // Earlier examples that are the same on both sides add nothing to the loss.
            if sides[0] != sides[1] {
                return Err(refused(anyhow::anyhow!(
                    "its replies have several turns, and the chat template rewrites earlier turns, so they cannot be scored as one sequence; keep one turn in each reply"
                )));
            }
            let is_cut = texts.iter().any(|tokens| tokens.len() > max_length);
            texts.iter_mut().for_each(|tokens| tokens.truncate(max_length));
            texts.retain(|tokens| tokens.iter().skip(1).any(|&(_, counts)| counts));
            if texts.len() < 2 || texts[0] == texts[1] {
                texts.clear();
            }
            Ok(Parsed { texts, label: 0, is_cut, format })
        })
    }
}

/// The chosen record, and the rejected one.
fn records_of(object: &Value, findings: &mut Findings) -> Result<Vec<Record>> {
    for key in PROMPT_KEYS.into_iter().chain(REPLY_KEYS) {
        require_not_printed_by_python(key, &object.get_attr(key)?)?;
    }
    let reply = |key: &str| required(object, key, "chosen and rejected");
    let replies = [reply("chosen")?, reply("rejected")?];
    let prompt = PROMPT_KEYS.iter().find_map(|key| field(object, key));
    let has_turns = replies.iter().chain(&prompt).any(|value| turns_in(value).is_some());
    let is_alpaca = prompt.is_none() && !has_turns && field(object, "instruction").is_some();
    let (prompt, replies) = match (has_turns, is_alpaca) {
        (true, _) => as_chats(prompt, &replies)?,
        (_, true) => (Value::from(()), replies),
        _ => match prompt {
            Some(prompt) => (prompt, replies),
            None => cut_at_prompt(object, &replies)?,
        },
    };

    let mut entries = vec![("prompt".to_owned(), prompt)];
    for key in keys_of(object) {
        if ["completion", "output", "text"].contains(&&*key) {
            findings.ignored_keys.insert(key);
        } else if !PROMPT_KEYS.contains(&&*key) && !REPLY_KEYS.contains(&&*key) {
            entries.push((key.clone(), object.get_attr(&key)?));
        }
    }
    let mut records = Vec::new();
    for (name, reply) in REPLY_KEYS.into_iter().zip(replies) {
        let own = (if is_alpaca { "output" } else { "completion" }.to_owned(), reply);
        let object = Value::from_pairs(entries.iter().cloned().chain([own]));
        records.push(Record::new(&object, &mut findings.ignored_keys).context(name)?.0);
    }
    Ok(records)
}

/// The messages of a value that is one, or is a list of them.
fn turns_in(value: &Value) -> Option<Vec<Value>> {
    match value.kind() {
        ValueKind::Map => Some(vec![value.clone()]),
        _ => Some(message_list(value)?.try_iter().ok()?.collect()),
    }
}

fn as_chats(prompt: Option<Value>, replies: &[Value; 2]) -> Result<(Value, [Value; 2])> {
    let turns = |key: &str, value: &Value, role: &str| match turns_in(value) {
        Some(turns) => Ok(turns),
        None => string(key, value)
            .map(|text| vec![Value::from_pairs([("role", role), ("content", &text)])]),
    };
    let chosen = turns("chosen", &replies[0], "assistant")?;
    let rejected = turns("rejected", &replies[1], "assistant")?;
    let is_whole_chat = chosen.first().is_some_and(|turn| !is_reply(turn));
    let mut context = match prompt {
        Some(prompt) if !is_whole_chat || turns_in(&prompt).is_some() => {
            turns("prompt", &prompt, "user")?
        }
        // Beside whole chats, a string only repeats the question.
        _ => Vec::new(),
    };
    if is_whole_chat && chosen.starts_with(&context) {
        context.clear();
    }
    if let Some(last) = context.pop_if(|last| is_reply(last)) {
        let text_of = |turn: &Value| field(turn, "content").or(field(turn, "value"));
        ensure!(
            Some(text_of(&last)) == chosen.last().map(text_of),
            "its prompt ends with a reply of the assistant, expected the turn that chosen and rejected answer"
        );
    }
    // Each side keeps its last turn.
    let earlier =
        chosen.iter().zip(&rejected).take(chosen.len().min(rejected.len()).saturating_sub(1));
    let shared = earlier.take_while(|(a, b)| a == b).count();
    context.extend_from_slice(&chosen[..shared]);
    ensure!(
        !context.is_empty(),
        "it has no prompt, and chosen and rejected have no common prefix to use as one"
    );
    Ok((context.into(), [chosen, rejected].map(|turns| turns[shared..].to_vec().into())))
}

fn is_reply(turn: &Value) -> bool {
    let speaker = field(turn, "role").or(field(turn, "from"));
    speaker.is_some_and(|speaker| {
        ["assistant", "gpt", "function_call"].contains(&&*speaker.to_string())
    })
}

/// The prompt is the words that both texts begin with. Two replies may begin alike by chance, so there must be no
/// other text that could be their prompt.
fn cut_at_prompt(object: &Value, texts: &[Value; 2]) -> Result<(Value, [Value; 2])> {
    let is_other_text = |key: &String| {
        !REPLY_KEYS.contains(&key.as_str())
            && field(object, key).is_some_and(|value| value.as_str().is_some())
    };
    if let Some(key) = keys_of(object).into_iter().find(is_other_text) {
        bail!(
            "it has no prompt, but has {}; pass --column prompt=NAME, or --column ignore=NAME if chosen and rejected begin with their prompt",
            quoted(key)
        )
    }
    let [chosen, rejected] = [string("chosen", &texts[0])?, string("rejected", &texts[1])?];
    let shared = chosen[..shared_start(&chosen, &rejected)].rfind(char::is_whitespace).unwrap_or(0);
    ensure!(
        shared > 0,
        "it has no prompt, and chosen and rejected have no common prefix to use as one"
    );
    Ok((chosen[..shared].into(), [chosen[shared..].into(), rejected[shared..].into()]))
}
