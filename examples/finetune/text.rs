//! The training text, as batches of tokens.

use std::path::Path;

use anyhow::{Context, Result, anyhow, ensure};
use candle_core::{Device, Tensor};

const DEFAULT: &str = include_str!("default.txt");

/// The text of a file, without a byte order mark and with Unix line ends.
pub fn read(path: Option<&Path>) -> Result<String> {
    let Some(path) = path else { return decode(DEFAULT.as_bytes()) };
    let bytes = std::fs::read(path).with_context(|| format!("cannot read {}", path.display()))?;
    decode(&bytes).with_context(|| format!("cannot train on {}", path.display()))
}

fn decode(bytes: &[u8]) -> Result<String> {
    let advice = "save it as UTF-8";
    let text = str::from_utf8(bytes).map_err(|error| {
        anyhow!("the file is not UTF-8 text (see byte {}); {advice}", error.valid_up_to())
    })?;
    ensure!(!text.contains('\0'), "the file has zero bytes, so it is not UTF-8 text; {advice}");
    let text = text.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n");
    ensure!(!text.trim().is_empty(), "the file is empty");
    Ok(text)
}

pub fn tokenize(text: String, model_folder: &Path) -> Result<Vec<u32>> {
    let path = model_folder.join("tokenizer.json");
    let encode = || {
        let mut tokenizer = tokenizers::Tokenizer::from_file(&path)?;
        // Some files ask for these, which would cut the text short or train on padding.
        tokenizer.with_truncation(None)?.with_padding(None);
        tokenizer.encode(text, false)
    };
    Ok(encode()
        .map_err(|error| anyhow!("cannot use {}: {error}", path.display()))?
        .get_ids()
        .to_vec())
}

pub struct Batches {
    tokens: Vec<u32>,
    size: usize,
    length: usize,
}

impl Batches {
    pub fn new(tokens: Vec<u32>, size: usize, length: usize) -> Result<Self> {
        ensure!(
            tokens.len() > length,
            "the text is too short: it has {} tokens, and needs more than the --seq-len of {length}",
            tokens.len()
        );
        Ok(Self { tokens, size, length })
    }

    /// Windows that follow one another through the text. They depend on the step alone, so that a
    /// resumed run sees what an unbroken one would.
    pub fn at(&self, step: usize, device: &Device) -> Result<Tensor> {
        let starts = (0..self.size)
            .map(|row| (step * self.size + row) * self.length % (self.tokens.len() - self.length));
        let windows = starts.flat_map(|start| &self.tokens[start..=start + self.length]);
        Ok(Tensor::from_iter(windows.copied(), device)?.reshape((self.size, self.length + 1))?)
    }

    /// FNV-1a of the tokens, to notice a resumed run on another text.
    pub fn fingerprint(&self) -> u64 {
        self.tokens.iter().fold(0xcbf2_9ce4_8422_2325, |hash, &token| {
            (hash ^ u64::from(token)).wrapping_mul(0x100_0000_01b3)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_tokenizer_file_neither_truncates_nor_pads() {
        let folder = tempfile::tempdir().unwrap();
        let file = r#"{
            "truncation": {"max_length": 2, "strategy": "LongestFirst", "stride": 0},
            "padding": {"strategy": {"Fixed": 9}, "direction": "Right", "pad_id": 0, "pad_type_id": 0, "pad_token": "a"},
            "pre_tokenizer": {"type": "Whitespace"},
            "model": {"type": "WordLevel", "vocab": {"a": 0, "b": 1}, "unk_token": "a"}
        }"#;
        std::fs::write(folder.path().join("tokenizer.json"), file).unwrap();
        assert_eq!(tokenize("b a b b".to_owned(), folder.path()).unwrap(), [1, 0, 1, 1]);
    }

    #[test]
    fn usual_variants_of_text_are_read_and_the_rest_explained() {
        assert_eq!(decode("\u{feff}один\r\n二\rthree\n".as_bytes()).unwrap(), "один\n二\nthree\n");
        for (bytes, reason) in [
            (&b""[..], "empty"),
            (b"\xef\xbb\xbf \r\n", "empty"),
            (b"caf\xe9", "not UTF-8"),
            (b"h\0i\0", "not UTF-8"),
        ] {
            assert!(decode(bytes).unwrap_err().to_string().contains(reason));
        }
        assert!(
            Batches::new(vec![1, 2], 1, 2)
                .is_err_and(|error| error.to_string().contains("too short"))
        );
        assert_eq!(
            Batches::new(vec![1, 2, 3], 2, 2)
                .unwrap()
                .at(5, &Device::Cpu)
                .unwrap()
                .to_vec2::<u32>()
                .unwrap(),
            [[1, 2, 3]; 2]
        );
    }
}
