//! Records of texts that belong together.

use anyhow::{Result, anyhow, ensure};
use minijinja::Value;
use minijinja::value::ValueKind;

use super::fields::{field, is_blank, is_printed_list, keys_of, required_text, string};
use super::refusal::refused;
use super::table::Parsed;
use super::{Files, Findings, Table, TextTokenizer};

impl Table {
    /// Reads records with `anchor`, `positive` and optionally `negative`, which is a text or a list of them. Keys
    /// such as `negative_1` are negatives too.
    pub fn read_pairs(
        files: &Files,
        tokenizer: &TextTokenizer,
        skips_refused: bool,
    ) -> Result<Self> {
        Self::read(files, skips_refused, |object, findings| {
            let (mut texts, mut is_cut) = (Vec::new(), false);
            for text in texts_of(object, findings).map_err(refused)? {
                let (tokens, has_lost_its_end) = tokenizer.marked(&text)?;
                texts.push(tokens);
                is_cut |= has_lost_its_end;
            }
            let format = if texts.len() > 2 { "pairs with negatives" } else { "pairs" };
            Ok(Parsed { texts, label: 0, is_cut, format })
        })
    }
}

fn texts_of(object: &Value, findings: &mut Findings) -> Result<Vec<String>> {
    let required = |key: &str| required_text(object, key, "anchor and positive");
    let mut texts = vec![required("anchor")?, required("positive")?];
    for key in keys_of(object).into_iter().filter(|key| key != "anchor" && key != "positive") {
        let Some(value) = field(object, &key).filter(|value| !is_blank(value)) else { continue };
        let is_numbered =
            key.strip_prefix("negative_").is_some_and(|rest| rest.parse::<u32>().is_ok());
        if key == "negative" || key == "negatives" || is_numbered {
            texts.extend(negatives_in(&key, value)?);
            continue;
        }
        ensure!(
            key != "label" && key != "score",
            "it has the key {key:?}, but every pair is trained on as a positive pair; if all your pairs are positive, pass --column ignore={key}"
        );
        findings.ignored_keys.insert(key);
    }
    Ok(texts)
}

fn negatives_in(key: &str, value: Value) -> Result<Vec<String>> {
    let mut texts = match value.kind() {
        ValueKind::Seq => {
            value.try_iter()?.map(|item| string(key, &item)).collect::<Result<_>>()?
        }
        _ => match string(key, &value)? {
            cell if is_printed_list(cell.trim()) => serde_json::from_str(&cell).map_err(|_| {
                anyhow!("{key} looks like a list, but is not a JSON list of strings; write the cell with json.dumps")
            })?,
            text => vec![text],
        },
    };
    texts.retain(|text: &String| !text.trim().is_empty());
    Ok(texts)
}
