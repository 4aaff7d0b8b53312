//! A model's tokenizer as transformers 5 builds it, which is not always what `tokenizer.json` says.

use anyhow::{Context, Result, anyhow};
use serde::Deserialize;
use serde_json::{Value, json};
use tokenizers::{AddedToken, ModelWrapper, NormalizerWrapper, PreTokenizerWrapper, Tokenizer};

use super::model_files::{ModelFiles, text_of, token_text};
use super::word_pieces;

/// Also says whether it differs from the file's.
pub(super) fn read(files: &ModelFiles) -> Result<(Tokenizer, bool)> {
    let path = files.folder.join("tokenizer.json");
    let json = match text_of(&path)? {
        Some(json) => json,
        None => word_pieces::of_vocabulary(files)?
            .with_context(|| format!("{} has no tokenizer.json", files.folder.display()))?,
    };
    let build = || -> tokenizers::Result<_> {
        let mut tokenizer = Tokenizer::from_bytes(json)?;
        // Some files ask for these, which would cut the text short or train on padding.
        tokenizer.with_truncation(None)?.with_padding(None);
        let outline = |tokenizer: &Tokenizer| {
            json!([
                tokenizer.get_normalizer(),
                tokenizer.get_pre_tokenizer(),
                tokenizer.get_added_vocabulary()
            ])
        };
        let of_file = outline(&tokenizer);
        follow_class(&mut tokenizer, files)?;
        follow_encoder_class(&mut tokenizer, files)?;
        add_tokens(&mut tokenizer, files)?;
        let differs = outline(&tokenizer) != of_file;
        Ok((tokenizer, differs))
    };
    build().map_err(|error| anyhow!("cannot use {}: {error}", path.display()))
}

/// The class that `AutoTokenizer` picks, without its suffix. It is empty where that takes the file as it is.
fn class_of(files: &ModelFiles) -> &str {
    let named =
        [&files.tokenizer_config, &files.config].map(|file| file["tokenizer_class"].as_str());
    let named = named[0]
        .or(named[1])
        .map(|name| name.trim_end_matches("Fast").trim_end_matches("Tokenizer"));
    match files.config["model_type"].as_str().unwrap_or_default() {
        "mistral" | "mixtral" | "olmo2" | "phi3" => "",
        "qwen2" => "Qwen2",
        "qwen3" | "qwen3_moe" => named.unwrap_or("Qwen2"),
        "gemma" | "gemma2" | "gemma3" | "gemma3_text" => named.unwrap_or("Gemma"),
        "bert" | "distilbert" | "mpnet" => named.unwrap_or("Bert"),
        "roberta" => named.unwrap_or("Roberta"),
        "xlm-roberta" => named.unwrap_or("XLMRoberta"),
        _ => named.unwrap_or_default(),
    }
}

/// These classes keep the file's vocabulary and merges, and have their own way of splitting a text.
fn follow_class(tokenizer: &mut Tokenizer, files: &ModelFiles) -> tokenizers::Result<()> {
    const QWEN_WORDS: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
    let ModelWrapper::BPE(model) = tokenizer.get_model() else { return Ok(()) };
    let (settings, class) = (&files.tokenizer_config, class_of(files));
    let adds_space = settings["add_prefix_space"].as_bool().unwrap_or(class == "Llama");
    let bytes = |use_regex: bool| json!({ "type": "ByteLevel", "add_prefix_space": adds_space, "trim_offsets": true, "use_regex": use_regex });
    let split = |pattern: Value, behavior: &str| json!({ "type": "Split", "pattern": pattern, "behavior": behavior, "invert": false });
    let is_of_bytes = json!([tokenizer.get_pre_tokenizer(), tokenizer.get_decoder()])
        .to_string()
        .contains("ByteLevel");
    let (normalizer, pre_tokenizer) = match class {
        "Llama" if !is_of_bytes => {
            let scheme = match (adds_space, settings["legacy"] == true) {
                (false, _) => "never",
                (true, true) => "always",
                (true, false) => "first",
            };
            (
                Value::Null,
                json!({ "type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": false }),
            )
        }
        "Gemma" => (
            json!({ "type": "Replace", "pattern": { "String": " " }, "content": "▁" }),
            split(json!({ "String": " " }), "MergedWithPrevious"),
        ),
        "Qwen2" => {
            let steps = [split(json!({ "Regex": QWEN_WORDS }), "Isolated"), bytes(false)];
            (json!({ "type": "NFC" }), json!({ "type": "Sequence", "pretokenizers": steps }))
        }
        "GPT2" | "Roberta" => (Value::Null, bytes(true)),
        _ => return Ok(()),
    };
    let options = (None, false, class == "Llama" || class == "Gemma");
    if (model.dropout, model.ignore_merges, model.byte_fallback) != options {
        let mut model = model.clone();
        (model.dropout, model.ignore_merges, model.byte_fallback) = options;
        tokenizer.with_model(model);
    }
    tokenizer.with_normalizer(Option::<NormalizerWrapper>::deserialize(normalizer)?)?;
    tokenizer.with_pre_tokenizer(Some(PreTokenizerWrapper::deserialize(pre_tokenizer)?));
    Ok(())
}

/// The same for the classes whose vocabularies have no merges.
fn follow_encoder_class(tokenizer: &mut Tokenizer, files: &ModelFiles) -> tokenizers::Result<()> {
    let pre_tokenizer = match (class_of(files), tokenizer.get_model()) {
        ("Bert" | "DistilBert" | "MPNet", ModelWrapper::WordPiece(_)) => {
            tokenizer.with_normalizer(Some(NormalizerWrapper::deserialize(
                word_pieces::normalizer(files),
            )?))?;
            json!({ "type": "BertPreTokenizer" })
        }
        ("XLMRoberta", ModelWrapper::Unigram(_)) => {
            let scheme = if files.tokenizer_config["add_prefix_space"] == false {
                "never"
            } else {
                "always"
            };
            let spaces =
                json!({ "type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme });
            json!({ "type": "Sequence", "pretokenizers": [{ "type": "WhitespaceSplit" }, spaces] })
        }
        _ => return Ok(()),
    };
    tokenizer.with_pre_tokenizer(Some(PreTokenizerWrapper::deserialize(pre_tokenizer)?));
    Ok(())
}

/// Adds the tokens that only the other files name, in the order of their ids.
fn add_tokens(tokenizer: &mut Tokenizer, files: &ModelFiles) -> tokenizers::Result<()> {
    let settings = &files.tokenizer_config;
    let token = |given: &Value, is_special: bool| {
        let flag = |key: &str| given[key].as_bool();
        let is_special = flag("special").unwrap_or(is_special);
        let token = AddedToken::from(token_text(given)?, is_special)
            .normalized(flag("normalized").unwrap_or(!is_special))
            .lstrip(flag("lstrip") == Some(true))
            .rstrip(flag("rstrip") == Some(true))
            .single_word(flag("single_word") == Some(true));
        Some(token)
    };
    let decoder = settings["added_tokens_decoder"].as_object().into_iter().flatten();
    let mut numbered: Vec<(u64, AddedToken)> =
        decoder.filter_map(|(id, given)| Some((id.parse().ok()?, token(given, false)?))).collect();
    let is_new = |tokenizer: &Tokenizer, text: &str| {
        !tokenizer.get_added_vocabulary().get_vocab().contains_key(text)
    };
    for (text, id) in files.added_tokens.as_object().into_iter().flatten() {
        numbered.extend(
            id.as_u64()
                .filter(|_| is_new(tokenizer, text))
                .map(|id| (id, AddedToken::from(text, false))),
        );
    }
    numbered.sort_by_key(|(id, _)| *id);
    tokenizer.add_tokens(numbered.into_iter().map(|(_, token)| token))?;

    let named = ["bos", "eos", "unk", "sep", "pad", "cls", "mask"]
        .map(|name| &settings[format!("{name}_token")]);
    let lists =
        ["extra_special_tokens", "additional_special_tokens"].map(|key| settings[key].as_array());
    let special = named.into_iter().chain(lists.into_iter().flatten().flatten());
    let special: Vec<AddedToken> = special
        .filter_map(|given| token(given, true))
        .filter(|token| is_new(tokenizer, &token.content))
        .collect();
    tokenizer.add_tokens(special).map(drop)
}
