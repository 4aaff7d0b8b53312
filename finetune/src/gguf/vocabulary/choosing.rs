//! Finds the vocabulary with which llama.cpp makes a tokenizer's tokens, by trying it on texts.

use std::collections::HashMap;

use anyhow::{Context, Result, anyhow, ensure};
use serde::Deserialize;
use tokenizers::{
    AddedToken, Model, NormalizerWrapper, OffsetReferential, OffsetType, PreTokenizedString,
    PreTokenizer, PreTokenizerWrapper, Tokenizer,
};

use super::splitting::{self, Splitting};
use super::{Method, UNSTRIPPED_IN_PHI3, Vocabulary, kind};
use crate::data::Description;

/// It tells all known ways of splitting apart, and each normalizer but NFC from none.
const PROBE: &str = "Hello, World! I'm sure they'LL've camelCase HTTPServer  1234567 3.14159 ½ ２ ﬁ a/b\n\n  indented\r\n\tTab...\n/ (x+=1);\n\n\n     é Ñandú Привет 你好，世界 こんにちは สวัสดี नमस्ते 🦙 $5 end ";
/// So many of its own tokens make a second text.
const PROBE_TOKENS: usize = 2000;

/// The `model` of a `tokenizer.json`.
#[derive(Deserialize)]
struct Bpe {
    vocab: HashMap<String, usize>,
    merges: Vec<[String; 2]>,
    byte_fallback: bool,
    ignore_merges: bool,
    unk_token: Option<String>,
}

/// `rows` is how many tokens the model has embeddings for.
pub(super) fn choose(
    text: &Description,
    rows: usize,
    notes: &mut Vec<String>,
) -> Result<Vocabulary> {
    let tokenizer = &text.tokenizer;
    let bpe = Bpe::deserialize(serde_json::to_value(tokenizer.get_model())?).ok();
    let bpe = bpe.context("it is not a BPE tokenizer, expected byte-level or SentencePiece BPE")?;
    let (tokens, kinds) = tokens_and_kinds(tokenizer, &bpe, rows)?;
    let strips = tokenizer.get_added_tokens_decoder().values().any(|token| token.rstrip);
    let has = |token: &&str| tokens.iter().any(|own| own == token);
    let is_of_phi3 = strips && UNSTRIPPED_IN_PHI3.iter().chain(&["</s>"]).all(has);
    let methods = match bpe.byte_fallback {
        true => Vec::from(
            [true, false]
                .map(|adds_space| Method::Pieces { scores: scores(&bpe, rows), adds_space }),
        ),
        false => vec![Method::Bytes {
            splitting: splitting_of(tokenizer, &bpe)?,
            merges: bpe.merges.iter().map(|halves| halves.join(" ")).collect(),
        }],
    };

    let texts = [PROBE.to_owned(), text_of_own_tokens(tokenizer, &kinds)?];
    let mut tried = Vec::new();
    for method in methods {
        let vocabulary =
            Vocabulary { tokens: tokens.clone(), kinds: kinds.clone(), method, is_of_phi3 };
        let there: Tokenizer = vocabulary
            .tokenizer_json(None)?
            .to_string()
            .parse()
            .map_err(|error| anyhow!("{error}"))?;
        let agree =
            |text: &String| ids(tokenizer, text).is_some_and(|own| Some(own) == ids(&there, text));
        let (fits_chats, fits_texts) =
            (text.sample_chat.iter().all(agree), texts.iter().all(agree));
        if fits_chats && fits_texts {
            notes.extend(otherwise_found(tokenizer, &there).map(|token| {
                format!("llama.cpp treats the white space beside {token:?} differently from transformers, which matters only if a message has white space there")
            }));
            let end = text.end.and_then(|id| tokenizer.id_to_token(id)).unwrap_or_default();
            if ![" a".to_owned(), format!("a{end}a")].iter().all(agree) {
                notes.push("llama.cpp puts a space before every text and after every special token, and transformers does not always".to_owned());
            }
            return Ok(vocabulary);
        }
        tried.push((fits_chats, fits_texts, vocabulary));
    }
    ensure!(
        tried.iter().any(|(_, fits_texts, _)| *fits_texts),
        "it changes or splits a text in a way that llama.cpp would not"
    );
    // What is left is the white space beside added tokens, where the chat that a model is tuned on matters most.
    let best =
        tried.into_iter().max_by_key(|(fits_chats, fits_texts, _)| (*fits_chats, *fits_texts));
    let (fits_chats, _, vocabulary) = best.context("GGUF cannot store it")?;
    notes.push(String::from(match fits_chats {
        true => "llama.cpp makes the same tokens of a chat, but puts no space before a plain prompt, as transformers does; start such a prompt with one",
        false => "llama.cpp treats the white space beside this model's special tokens differently from transformers, so a few tokens of each chat differ",
    }));
    Ok(vocabulary)
}

fn ids(tokenizer: &Tokenizer, text: &str) -> Option<Vec<u32>> {
    Some(tokenizer.encode_fast(text, false).ok()?.get_ids().to_vec())
}

/// The first added token that takes up white space, or wants a word's edge, in only one of the two.
fn otherwise_found(here: &Tokenizer, there: &Tokenizer) -> Option<String> {
    let options = |token: &AddedToken| (token.lstrip, token.rstrip, token.single_word);
    let theirs = there.get_added_tokens_decoder();
    let differs = |(id, own): &(u32, AddedToken)| {
        theirs.get(id).is_some_and(|other| options(own) != options(other))
    };
    let differing = here.get_added_tokens_decoder().into_iter().filter(differs);
    differing.min_by_key(|(id, _)| *id).map(|(_, token)| token.content)
}

fn tokens_and_kinds(
    tokenizer: &Tokenizer,
    bpe: &Bpe,
    rows: usize,
) -> Result<(Vec<String>, Vec<i32>)> {
    let mut all = Vec::from_iter((0..rows).map(|id| (format!("[PAD{id}]"), kind::UNUSED)));
    for (token, &id) in &bpe.vocab {
        let is_byte = bpe.byte_fallback
            && token.len() == 6
            && token.starts_with("<0x")
            && token.ends_with('>');
        let is_padding = *token == format!("[PAD{id}]");
        let place = all
            .get_mut(id)
            .with_context(|| format!("it has more tokens than the model's {rows} embeddings"))?;
        if !is_padding {
            *place = (token.clone(), if is_byte { kind::BYTE } else { kind::NORMAL });
        }
    }
    for (id, token) in tokenizer.get_added_tokens_decoder() {
        // Gemma 3's text models have no row for the token of an image.
        let Some(place) = all.get_mut(id as usize) else { continue };
        let kind = match &token.content {
            text if Some(text) == bpe.unk_token.as_ref() => kind::UNKNOWN,
            _ if token.special => kind::CONTROL,
            // Gemma's runs of spaces come from merges, and llama.cpp would print the mark of an added one.
            text if bpe.byte_fallback && text.chars().all(|letter| letter == '▁') => kind::NORMAL,
            _ => kind::USER_DEFINED,
        };
        *place = (token.content, kind);
    }
    Ok(all.into_iter().unzip())
}

/// The sooner a merge makes a token, the higher is its score.
fn scores(bpe: &Bpe, rows: usize) -> Vec<f32> {
    let mut scores = vec![-(bpe.merges.len() as f32); rows];
    for (rank, halves) in bpe.merges.iter().enumerate().rev() {
        if let Some(score) = bpe.vocab.get(&halves.concat()).and_then(|&id| scores.get_mut(id)) {
            *score = -(rank as f32);
        }
    }
    scores
}

fn splitting_of(tokenizer: &Tokenizer, bpe: &Bpe) -> Result<&'static Splitting> {
    let own = tokenizer.get_pre_tokenizer().and_then(words);
    let splits_alike = |splitting: &&Splitting| {
        let theirs = PreTokenizerWrapper::deserialize(splitting.pre_tokenizer()).ok();
        own.is_some() && own == theirs.as_ref().and_then(words)
    };
    let alike = Vec::from_iter(splitting::ALL.iter().filter(splits_alike));
    let first = alike.first().with_context(|| {
        format!("it splits a text into words differently from {}", splitting::names())
    })?;
    if let Some(same) = alike.iter().find(|splitting| splitting.ignores_merges == bpe.ignore_merges)
    {
        return Ok(same);
    }
    // The option has no effect if the merges lead to every token.
    let mut merging = serde_json::to_value(tokenizer.get_model())?;
    merging["ignore_merges"] = false.into();
    let merging: tokenizers::ModelWrapper = serde_json::from_str(&merging.to_string())?;
    let is_reached = |token: &String| {
        tokenizer.get_added_vocabulary().get_vocab().contains_key(token)
            || merging.tokenize(token).is_ok_and(|pieces| pieces.len() == 1)
    };
    ensure!(
        bpe.vocab.keys().all(is_reached),
        "its ignore_merges differs from that of {}",
        first.names[0]
    );
    Ok(first)
}

fn words(splitter: &PreTokenizerWrapper) -> Option<Vec<String>> {
    let mut text = PreTokenizedString::from(PROBE);
    splitter.pre_tokenize(&mut text).ok()?;
    let words = text.get_splits(OffsetReferential::Original, OffsetType::Byte);
    Some(words.into_iter().map(|(word, ..)| word.to_owned()).collect())
}

fn text_of_own_tokens(tokenizer: &Tokenizer, kinds: &[i32]) -> Result<String> {
    let ids = (0..kinds.len() as u32).filter(|&id| kinds[id as usize] == kind::NORMAL);
    let ids = Vec::from_iter(ids.step_by(kinds.len().div_ceil(PROBE_TOKENS)));
    let decoded = tokenizer.decode(&ids, false).map_err(|error| anyhow!("{error}"))?;
    // llama.cpp has no normalizers. NFC, which Qwen has, leaves nearly all text as it is.
    let mut text = tokenizers::NormalizedString::from(format!("A{decoded}"));
    if matches!(tokenizer.get_normalizer(), Some(NormalizerWrapper::NFC(_))) {
        text.nfc();
    }
    Ok(text.get().to_owned())
}
