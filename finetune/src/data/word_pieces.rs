//! BERT's tokenizer. Many of its models have only a `vocab.txt`.

use anyhow::{Context, Result};
use serde_json::{Map, Value, json};

use super::model_files::{ModelFiles, text_of, token_text};
use crate::quoted;

/// It follows `tokenizer_config.json`, also where `tokenizer.json` says otherwise.
pub(super) fn normalizer(files: &ModelFiles) -> Value {
    let settings = &files.tokenizer_config;
    json!({
        "type": "BertNormalizer", "clean_text": true, "lowercase": settings["do_lower_case"] != false,
        "handle_chinese_chars": settings["tokenize_chinese_chars"] != false,
        "strip_accents": settings["strip_accents"].as_bool(),
    })
}

/// The `tokenizer.json` of a BERT or a DistilBERT that has a `vocab.txt` in its place.
pub(super) fn of_vocabulary(files: &ModelFiles) -> Result<Option<String>> {
    let class = files.tokenizer_config["tokenizer_class"].as_str().unwrap_or("Bert");
    let is_plain = ["Bert", "DistilBert"]
        .contains(&class.trim_end_matches("Fast").trim_end_matches("Tokenizer"));
    let is_bert = ["bert", "distilbert"].iter().any(|name| files.config["model_type"] == *name);
    let path = files.folder.join("vocab.txt");
    let Some(text) = text_of(&path)?.filter(|_| is_bert && is_plain) else { return Ok(None) };
    let vocabulary: Map<String, Value> =
        text.lines().zip(0..).map(|(piece, id)| (piece.to_owned(), id.into())).collect();

    let mut special = Vec::new();
    for name in ["cls", "sep", "unk", "pad", "mask"] {
        let usual = format!("[{}]", name.to_uppercase());
        let token = token_text(&files.tokenizer_config[format!("{name}_token")]).unwrap_or(&usual);
        let id = vocabulary
            .get(token)
            .with_context(|| format!("{} lacks {}", path.display(), quoted(token)))?;
        special.push((token.to_owned(), id.clone()));
    }
    let added = special.iter().map(|(token, id)| {
        json!({
            "id": id, "content": token, "special": true, "normalized": false, "single_word": false,
            "lstrip": false, "rstrip": false,
        })
    });
    let tokenizer = json!({
        "added_tokens": Vec::from_iter(added),
        "post_processor": { "type": "BertProcessing", "cls": special[0], "sep": special[1] },
        "decoder": { "type": "WordPiece", "prefix": "##", "cleanup": true },
        "model": {
            "type": "WordPiece", "vocab": vocabulary, "unk_token": special[2].0,
            "continuing_subword_prefix": "##", "max_input_chars_per_word": 100,
        },
    });
    Ok(Some(tokenizer.to_string()))
}
