//! Files that are damaged, oversized, or of another kind.

use std::fs;

use anyhow::Result;
use candle_core::quantized::gguf_file::Value::{self, *};
use candle_core::{DType, Device};
use candle_finetune::causal_lm::{CausalLm, Config};
use candle_finetune::gguf::GgufModel;

use super::{Parsed, sample};
use crate::support::assert_error;

fn open(bytes: &[u8]) -> Result<GgufModel> {
    let file = tempfile::NamedTempFile::new()?;
    fs::write(file.path(), bytes)?;
    GgufModel::open(file.path())
}

fn open_edited(edit: impl FnOnce(&mut Parsed)) -> Result<GgufModel> {
    let (mut parsed, file) = (Parsed::read(&sample())?, tempfile::NamedTempFile::new()?);
    edit(&mut parsed);
    parsed.write(file.path())?;
    GgufModel::open(file.path())
}

/// Where a text ends.
fn end_of(text: &str, bytes: &[u8]) -> usize {
    bytes.windows(text.len()).position(|part| part == text.as_bytes()).unwrap() + text.len()
}

#[test]
fn a_file_that_is_cut_short_is_refused() -> Result<()> {
    let bytes = fs::read(sample())?;
    for length in (4..bytes.len() - 32).step_by(397) {
        assert_error(open(&bytes[..length]), "not fully downloaded");
    }
    assert_error(open(b""), "expected a GGUF file");
    assert_error(open(b"version https://git-lfs.github.com/spec/v1"), "expected a GGUF file");
    Ok(())
}

#[test]
fn no_length_in_the_header_is_trusted() -> Result<()> {
    let bytes = fs::read(sample())?;
    let (list, tensor) =
        (end_of("tokenizer.ggml.tokens", &bytes), end_of("blk.1.attn_q.weight", &bytes));
    let huge = &(1u64 << 62).to_le_bytes()[..];
    for (at, patch, cause) in [
        (4, &[0, 0, 0, 3][..], "little-endian"),
        (8, huge, "tensors, expected at most 65536"),
        (16, huge, "keys, expected at most 65536"),
        (24, &[0xff; 8], "ends inside its header"),
        (32, &[0xff], "not UTF-8"),
        (list + 4, &[9], "has the code 9"),
        (list + 8, huge, "entries, expected at most"),
        (list + 16, huge, "ends inside its header"),
        (tensor, &[0xff; 4], "dimensions, expected at most 4"),
        (tensor + 4, huge, "expected a possible one"),
        (tensor + 4, &[31], "rows of whole blocks"),
        (tensor + 12, &[0], "expected a possible one"),
        (tensor + 20, &[23], "the type is iq4_xs, expected one of f32"),
        (tensor + 24, &[0; 8], "overlaps another"),
        (tensor + 24, huge, "ends after the file's"),
    ] {
        let mut damaged = bytes.clone();
        damaged[at..at + patch.len()].copy_from_slice(patch);
        assert_error(open(&damaged), cause);
    }
    Ok(())
}

#[test]
fn an_oversized_header_is_refused_before_it_is_read() -> Result<()> {
    let (file, mut bytes) = (tempfile::NamedTempFile::new()?, fs::read(sample())?);
    bytes[24..32].copy_from_slice(&(65u64 << 20).to_le_bytes());
    fs::write(file.path(), bytes)?;
    file.as_file().set_len(66 << 20)?;
    assert_error(GgufModel::open(file.path()), "more than 64 MiB");
    Ok(())
}

#[test]
fn a_changed_byte_of_the_settings_is_an_error_or_a_model() -> Result<()> {
    let bytes = fs::read(sample())?;
    let (settings, tensors) =
        (end_of("general.architecture", &bytes), end_of("output_norm.weight", &bytes));
    let mut refused = 0;
    for at in (settings..settings + 700).chain(tensors..tensors + 300).step_by(3) {
        let mut damaged = bytes.clone();
        damaged[at] ^= 0x41;
        let build = |file: GgufModel| -> Result<CausalLm> {
            let weights = file.weights(DType::F32, &Device::Cpu)?;
            Ok(CausalLm::new(&Config::read(file.folder())?, weights.var_builder())?)
        };
        refused += usize::from(open(&damaged).and_then(build).is_err());
    }
    assert!(refused > 150, "{refused}");
    Ok(())
}

#[test]
fn a_model_that_the_decoder_would_run_otherwise_is_refused() -> Result<()> {
    let text = |text: &str| String(text.to_owned());
    let tokens = |token: &str| Array(vec![text(token); 704]);
    let cases: [(&[(&str, Value)], &str); 17] = [
        (
            &[("general.architecture", text("\u{1b}[2Jmamba"))],
            r#"is "\u{1b}[2Jmamba", expected one of llama"#,
        ),
        (&[("general.type", text("adapter"))], "expected a whole model"),
        (&[("split.count", U16(3))], "one of 3 parts"),
        (&[("llama.block_count", U32(3))], "lacks the tensor blk.2."),
        (
            &[("llama.block_count", U32(1))],
            "\"blk.1.attn_k.weight\", which the decoder does not use",
        ),
        (&[("llama.block_count", U64(u64::MAX))], "layers, expected at most 512"),
        (
            &[("llama.expert_count", U32(1 << 30)), ("llama.expert_used_count", U32(1))],
            "experts, expected at most",
        ),
        (&[("llama.feed_forward_length", U32(64))], "expected [64, 32]"),
        (&[("llama.attention.head_count", U32(0))], "num_attention_heads is 0"),
        (&[("llama.attention.head_count", text("4"))], "head_count has another type"),
        (&[("llama.rope.freq_base", F32(f32::NAN))], "expected a finite number"),
        (&[("tokenizer.ggml.model", text("t5"))], "is \"t5\", expected gpt2"),
        (&[("tokenizer.ggml.model", text("gpt2"))], "pre is \"default\", expected one of gpt-2"),
        (
            &[
                ("tokenizer.ggml.model", text("gpt2")),
                ("tokenizer.ggml.pre", text("qwen2")),
                ("tokenizer.ggml.merges", tokens("<s> <s>")),
            ],
            "is not two tokens that make a third",
        ),
        (&[("tokenizer.ggml.tokens", tokens("a"))], "the tokens 0 and 1 are both"),
        (&[("tokenizer.ggml.scores", Array(vec![F32(0.0)]))], "has 1 entries"),
        (&[("tokenizer.ggml.eos_token_id", U32(704))], "expected a token's id"),
    ];
    for (changes, cause) in cases {
        let changes = changes.iter().map(|(key, value)| (key.to_string(), value.clone()));
        assert_error(open_edited(|file| file.keys.extend(changes)), cause);
    }
    open_edited(|_| {}).map(drop)
}
