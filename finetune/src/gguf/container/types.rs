//! The types of tensors, under llama.cpp's names and codes.

use anyhow::{Result, anyhow};
use candle_core::quantized::GgmlDType::{self, *};

/// Each with its name, its code, and the `general.file_type` of a model that is mostly of it.
const SUPPORTED: [(GgmlDType, &str, u32, usize); 13] = [
    (F32, "f32", 0, 0),
    (F16, "f16", 1, 1),
    (BF16, "bf16", 30, 32),
    (Q8_0, "q8_0", 8, 7),
    (Q5_1, "q5_1", 7, 9),
    (Q5_0, "q5_0", 6, 8),
    (Q4_1, "q4_1", 3, 3),
    (Q4_0, "q4_0", 2, 2),
    (Q6K, "q6_k", 14, 18),
    (Q5K, "q5_k", 13, 16),
    (Q4K, "q4_k", 12, 14),
    (Q3K, "q3_k", 11, 11),
    (Q2K, "q2_k", 10, 10),
];

/// Those that published files have besides, so that an error can name them.
const OTHERS: [(u32, &str); 13] = [
    (16, "iq2_xxs"),
    (17, "iq2_xs"),
    (18, "iq3_xxs"),
    (19, "iq1_s"),
    (20, "iq4_nl"),
    (21, "iq3_s"),
    (22, "iq2_s"),
    (23, "iq4_xs"),
    (29, "iq1_m"),
    (34, "tq1_0"),
    (35, "tq2_0"),
    (39, "mxfp4"),
    (40, "nvfp4"),
];

/// The type that llama.cpp calls `name`, such as `q4_k` or `F16`.
pub fn type_named(name: &str) -> Result<GgmlDType> {
    let found = SUPPORTED.iter().find(|(_, own, ..)| own.eq_ignore_ascii_case(name));
    found.map(|(kind, ..)| *kind).ok_or_else(|| unsupported(name))
}

pub(super) fn type_with_code(code: u32) -> Result<GgmlDType> {
    let found = SUPPORTED.iter().find(|(_, _, own, _)| *own == code);
    found.map(|(kind, ..)| *kind).ok_or_else(|| match OTHERS.iter().find(|(own, _)| *own == code) {
        Some((_, name)) => unsupported(name),
        None => unsupported(&code.to_string()),
    })
}

pub(super) fn code_of(kind: GgmlDType) -> Result<u32> {
    entry(kind).map(|(_, _, code, _)| code)
}

/// llama.cpp's name for a type.
pub fn name_of(kind: GgmlDType) -> Result<&'static str> {
    entry(kind).map(|(_, name, ..)| name)
}

pub fn file_type_of(kind: GgmlDType) -> Result<usize> {
    entry(kind).map(|(.., file_type)| file_type)
}

/// The size of a tensor. It is `None` unless its rows are whole blocks, and the size is above 0 and countable.
pub(super) fn bytes_of(kind: GgmlDType, dims: &[usize]) -> Option<usize> {
    let values = dims.iter().try_fold(1usize, |values, &size| values.checked_mul(size))?;
    let is_whole = values > 0 && dims.last()?.is_multiple_of(kind.block_size());
    (values / kind.block_size()).checked_mul(kind.type_size()).filter(|_| is_whole)
}

fn entry(kind: GgmlDType) -> Result<(GgmlDType, &'static str, u32, usize)> {
    let found = SUPPORTED.into_iter().find(|(own, ..)| *own == kind);
    found.ok_or_else(|| unsupported(&format!("{kind:?}")))
}

fn unsupported(name: &str) -> anyhow::Error {
    let names = SUPPORTED.map(|(_, name, ..)| name).join(", ");
    anyhow!("the type is {name}, expected one of {names}")
}
