//! The `tokenizer.json` that makes llama.cpp's tokens.

use std::collections::{HashMap, HashSet};

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Map, Value, json};

use super::splitting::byte_level;
use super::{Method, UNSTRIPPED_IN_PHI3, Vocabulary, is_added, kind};
use crate::gguf::container::quoted;

/// All of these are several times those of the largest published vocabulary.
const MAX_TOKENS: usize = 1 << 20;
const MAX_ADDED_TOKENS: usize = 1 << 15;
const MAX_TOKEN_BYTES: usize = 1 << 10;
const MAX_TEXT_BYTES: usize = 8 << 20;
const MAX_MERGES: usize = 1 << 21;

type Ids<'a> = HashMap<&'a str, usize>;

impl Vocabulary {
    /// `start` is put before each text.
    pub(super) fn tokenizer_json(&self, start: Option<usize>) -> Result<Value> {
        let ids = self.ids()?;
        let mut json = match &self.method {
            Method::Bytes { splitting, merges } => json!({
                "pre_tokenizer": splitting.pre_tokenizer(),
                "decoder": byte_level(),
                "model": { "ignore_merges": splitting.ignores_merges, "merges": listed_merges(merges, &ids)? },
            }),
            Method::Pieces { scores, adds_space } => {
                let mut json = steps_for_pieces(*adds_space);
                let unknown = self.kinds.iter().position(|&kind| kind == kind::UNKNOWN);
                json["model"] = json!({
                    "byte_fallback": true, "fuse_unk": true, "unk_token": unknown.map(|id| &self.tokens[id]),
                    "merges": self.merges_by_score(scores, &ids)?,
                });
                json
            }
        };
        let numbered = self.tokens.iter().enumerate().map(|(id, token)| (token.clone(), id.into()));
        json["model"]["vocab"] = Map::from_iter(numbered).into();
        json["model"]["type"] = "BPE".into();
        json["version"] = "1.0".into();
        json["added_tokens"] = self.added_tokens()?.into();
        json["post_processor"] = start.map(|id| starting_with(&self.tokens[id], id)).into();
        Ok(json)
    }

    fn ids(&self) -> Result<Ids<'_>> {
        let bytes: usize = self.tokens.iter().map(String::len).sum();
        ensure!(
            self.tokens.len() <= MAX_TOKENS && bytes <= MAX_TEXT_BYTES,
            "it has {} tokens of {bytes} bytes, expected at most {MAX_TOKENS} of 8 MiB",
            self.tokens.len()
        );
        let mut ids = Ids::new();
        for (id, token) in self.tokens.iter().enumerate() {
            ensure!(
                token.len() <= MAX_TOKEN_BYTES,
                "the token {id} has more than {MAX_TOKEN_BYTES} bytes"
            );
            if let Some(first) = ids.insert(token, id) {
                bail!("the tokens {first} and {id} are both {}", quoted(token))
            }
        }
        Ok(ids)
    }

    fn added_tokens(&self) -> Result<Vec<Value>> {
        let ids = Vec::from_iter((0..self.tokens.len()).filter(|&id| is_added(self.kinds[id])));
        ensure!(
            ids.len() <= MAX_ADDED_TOKENS,
            "it has {} special tokens, expected at most {MAX_ADDED_TOKENS}",
            ids.len()
        );
        let entry = |id: usize| {
            let token = self.tokens[id].as_str();
            json!({
                "id": id, "content": token, "special": self.kinds[id] != kind::USER_DEFINED,
                "rstrip": self.is_of_phi3 && !UNSTRIPPED_IN_PHI3.contains(&token),
                "lstrip": false, "single_word": false, "normalized": false,
            })
        };
        Ok(ids.into_iter().map(entry).collect())
    }

    /// Every way of cutting a token into two others, the best token first.
    fn merges_by_score<'a>(&'a self, scores: &[f32], ids: &Ids) -> Result<Vec<(&'a str, &'a str)>> {
        let mut merges = Vec::new();
        for (id, token) in
            self.tokens.iter().enumerate().filter(|(id, _)| !is_added(self.kinds[*id]))
        {
            let halves = token.char_indices().skip(1).map(|(at, _)| token.split_at(at));
            let known =
                halves.filter(|(left, right)| ids.contains_key(left) && ids.contains_key(right));
            merges.extend(known.map(|halves| (scores[id], halves)));
            ensure!(merges.len() <= MAX_MERGES, "its tokens make more than {MAX_MERGES} merges");
        }
        // Of equal scores, as those of runs of spaces are, llama.cpp takes the leftmost, which thus keeps growing.
        merges.sort_by(|(a, (a_left, _)), (b, (b_left, _))| {
            b.total_cmp(a).then(b_left.len().cmp(&a_left.len()))
        });
        Ok(merges.into_iter().map(|(_, halves)| halves).collect())
    }
}

fn listed_merges<'a>(merges: &'a [String], ids: &Ids) -> Result<Vec<(&'a str, &'a str)>> {
    let is_known = |(left, right): &(&str, &str)| {
        [*left, *right, &[*left, *right].concat()].iter().all(|token| ids.contains_key(token))
    };
    let halves = |merge: &'a String| {
        let halves = merge.split_once(' ').filter(is_known);
        halves.with_context(|| {
            format!("the merge {} is not two tokens that make a third", quoted(merge))
        })
    };
    // Of a merge that is listed twice, llama.cpp takes the first.
    let mut seen = HashSet::new();
    merges.iter().filter(|merge| seen.insert(*merge)).map(halves).collect()
}

fn steps_for_pieces(adds_space: bool) -> Value {
    let replace = |from: &str, to: &str| json!({ "type": "Replace", "pattern": { "String": from }, "content": to });
    let mut normalizers = vec![replace(" ", "▁")];
    let mut decoders =
        vec![replace("▁", " "), json!({ "type": "ByteFallback" }), json!({ "type": "Fuse" })];
    if adds_space {
        normalizers.insert(0, json!({ "type": "Prepend", "prepend": "▁" }));
        decoders.push(json!({ "type": "Strip", "content": " ", "start": 1, "stop": 0 }));
    }
    json!({
        "normalizer": { "type": "Sequence", "normalizers": normalizers },
        "decoder": { "type": "Sequence", "decoders": decoders },
    })
}

fn starting_with(token: &str, id: usize) -> Value {
    let start = json!({ "SpecialToken": { "id": token, "type_id": 0 } });
    let [first, second] =
        ["A", "B"].map(|text| json!({ "Sequence": { "id": text, "type_id": 0 } }));
    json!({
        "type": "TemplateProcessing", "single": [start, first], "pair": [start, first, start, second],
        "special_tokens": { token: { "id": token, "ids": [id], "tokens": [token] } },
    })
}
