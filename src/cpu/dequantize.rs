//! Turns llama.cpp's blocks into f32, a *group* of 32 values at a time.
//!
//! A block of the older types is one group, and one of the K types has eight. In each, a value is a small
//! integer times a scale, less an offset.

use std::ops::Range;

use candle_core::quantized::GgmlDType;
use candle_core::{CpuStorage, Result, Storage, bail};

use super::simd::vectorized;
use crate::base::quantized::Quantized;

const GROUP: usize = 32;

/// A quantized matrix, as it is stored.
#[derive(Clone, Copy)]
pub(crate) struct Blocks<'a> {
    pub bytes: &'a [u8],
    pub layout: Quantized,
}

impl<'a> Blocks<'a> {
    /// `storage` is that of the tensor which has this layout.
    pub fn new(storage: &'a Storage, layout: Quantized) -> Result<Self> {
        let Storage::Cpu(CpuStorage::F8E8M0(bytes)) = storage else {
            bail!("a CPU kernel got a quantized weight on another device")
        };
        Ok(Self {
            bytes: &bytes[layout.first_byte..][..layout.shape[0] * layout.row_bytes()],
            layout,
        })
    }

    /// Writes these parts of some rows to `to`, where they start `pitch` apart. The columns and the
    /// pitch are whole groups.
    pub fn read(self, rows: Range<usize>, columns: Range<usize>, to: &mut [f32], pitch: usize) {
        let Self { bytes, layout: Quantized { kind, shape: [_, stride], .. } } = self;
        let in_groups = [rows.start * stride + columns.start, columns.len(), stride, pitch]
            .map(|len| len / GROUP);
        let to = to[..rows.len() * pitch].as_chunks_mut::<GROUP>().0;
        macro_rules! with_groups_of {
            ($group:ident, $bytes:literal, $groups:literal) => {{
                let blocks = bytes.as_chunks::<$bytes>().0;
                vectorized!(|_simd| {
                    // Copies stay in registers, while the stores might change what the closure refers to.
                    let (blocks, [mut first, groups, stride, pitch]) = (blocks, in_groups);
                    for to in to.chunks_exact_mut(pitch) {
                        for (at, to) in (first..).zip(&mut to[..groups]) {
                            *to = $group(&blocks[at / $groups], at.rem_euclid($groups));
                        }
                        first += stride;
                    }
                })
            }};
        }
        match kind {
            GgmlDType::Q4_0 => with_groups_of!(q4_0, 18, 1),
            GgmlDType::Q4_1 => with_groups_of!(q4_1, 20, 1),
            GgmlDType::Q5_0 => with_groups_of!(q5_0, 22, 1),
            GgmlDType::Q5_1 => with_groups_of!(q5_1, 24, 1),
            GgmlDType::Q8_0 => with_groups_of!(q8_0, 34, 1),
            GgmlDType::Q2K => with_groups_of!(q2_k, 84, 8),
            GgmlDType::Q3K => with_groups_of!(q3_k, 110, 8),
            GgmlDType::Q4K => with_groups_of!(q4_k, 144, 8),
            GgmlDType::Q5K => with_groups_of!(q5_k, 176, 8),
            GgmlDType::Q6K => with_groups_of!(q6_k, 210, 8),
            _ => unreachable!("no tensor holds {kind:?}"),
        }
    }
}

/// `scale * code - offset`, with a scale and an offset for each half of the group.
macro_rules! group {
    (|$at:ident| $code:expr, $scales:expr, $offsets:expr) => {{
        let (mut values, scales, offsets): (_, [f32; 2], [f32; 2]) =
            ([0.0; GROUP], $scales, $offsets);
        for half in 0..2 {
            for $at in 16 * half..16 * half + 16 {
                values[$at] = scales[half] * f32::from($code) - offsets[half];
            }
        }
        values
    }};
}

/// The f16 at this place. The `half` crate would test for the instruction each time.
#[inline(always)]
fn f16_at(block: &[u8], at: usize) -> f32 {
    let bits = u32::from(u16::from_le_bytes([block[at], block[at + 1]]));
    let (sign, size) = ((bits & 0x8000) << 16, bits & 0x7fff);
    let size = match size {
        ..0x400 => (size as f32 / (1 << 24) as f32).to_bits(),
        0x400..0x7c00 => (size << 13) + (112 << 23),
        _ => size << 13 | 0x7f80_0000,
    };
    f32::from_bits(sign | size)
}

/// Sixteen bytes hold the first half of a group in their low bits, and the second in their high ones.
#[inline(always)]
fn nibble(bytes: &[u8], at: usize) -> u8 {
    bytes[at % 16] >> (at / 16 * 4) & 15
}

/// The same with a fifth bit from the four bytes before those.
#[inline(always)]
fn five_bits(bytes: &[u8], at: usize) -> i16 {
    let fifths = u32::from_le_bytes([bytes[0], bytes[1], bytes[2], bytes[3]]);
    (u32::from(nibble(&bytes[4..], at)) | (fifths >> at & 1) << 4) as i16
}

#[inline(always)]
fn q4_0(block: &[u8; 18], _: usize) -> [f32; GROUP] {
    group!(|at| nibble(&block[2..], at) as i8 - 8, [f16_at(block, 0); 2], [0.0; 2])
}

#[inline(always)]
fn q4_1(block: &[u8; 20], _: usize) -> [f32; GROUP] {
    group!(|at| nibble(&block[4..], at), [f16_at(block, 0); 2], [-f16_at(block, 2); 2])
}

#[inline(always)]
fn q5_0(block: &[u8; 22], _: usize) -> [f32; GROUP] {
    group!(|at| five_bits(&block[2..], at) - 16, [f16_at(block, 0); 2], [0.0; 2])
}

#[inline(always)]
fn q5_1(block: &[u8; 24], _: usize) -> [f32; GROUP] {
    group!(|at| five_bits(&block[4..], at), [f16_at(block, 0); 2], [-f16_at(block, 2); 2])
}

#[inline(always)]
fn q8_0(block: &[u8; 34], _: usize) -> [f32; GROUP] {
    group!(|at| block[2 + at].cast_signed(), [f16_at(block, 0); 2], [0.0; 2])
}

/// Four groups share 32 bytes, with two bits of each.
#[inline(always)]
fn two_bits(bytes: &[u8], group: usize, at: usize) -> u8 {
    bytes[group / 4 * GROUP + at] >> (group % 4 * 2) & 3
}

#[inline(always)]
fn q2_k(block: &[u8; 84], group: usize) -> [f32; GROUP] {
    let (scale, offset, first, second) =
        (f16_at(block, 80), f16_at(block, 82), block[2 * group], block[2 * group + 1]);
    group!(
        |at| two_bits(&block[16..], group, at),
        [scale * f32::from(first & 15), scale * f32::from(second & 15)],
        [offset * f32::from(first >> 4), offset * f32::from(second >> 4)]
    )
}

#[inline(always)]
fn q3_k(block: &[u8; 110], group: usize) -> [f32; GROUP] {
    let mut scales = [f16_at(block, 108); 2];
    for (half, scale) in (2 * group..).zip(&mut scales) {
        let (low, high) = (
            block[96 + half % 8] >> (half / 8 * 4) & 15,
            block[104 + half % 4] >> (half / 4 * 2) & 3,
        );
        *scale *= f32::from((low | high << 4) as i8 - 32);
    }
    group!(
        |at| (two_bits(&block[32..], group, at) | (block[at] >> group & 1) << 2) as i8 - 4,
        scales,
        [0.0; 2]
    )
}

/// Q4_K and Q5_K pack six bits of scale and six of offset for each group into twelve bytes.
#[inline(always)]
fn scale_and_offset(block: &[u8], group: usize) -> [f32; 2] {
    let packed = &block[4..16];
    let (scale, offset) = match group {
        ..4 => (packed[group] & 63, packed[group + 4] & 63),
        _ => (
            packed[group + 4] & 15 | packed[group - 4] >> 6 << 4,
            packed[group + 4] >> 4 | packed[group] >> 6 << 4,
        ),
    };
    [f16_at(block, 0) * f32::from(scale), f16_at(block, 2) * f32::from(offset)]
}

/// Two groups share 32 bytes.
#[inline(always)]
fn four_bits(bytes: &[u8], group: usize, at: usize) -> u8 {
    bytes[group / 2 * GROUP + at] >> (group % 2 * 4) & 15
}

#[inline(always)]
fn q4_k(block: &[u8; 144], group: usize) -> [f32; GROUP] {
    let [scale, offset] = scale_and_offset(block, group);
    group!(|at| four_bits(&block[16..], group, at), [scale; 2], [offset; 2])
}

#[inline(always)]
fn q5_k(block: &[u8; 176], group: usize) -> [f32; GROUP] {
    let [scale, offset] = scale_and_offset(block, group);
    group!(
        |at| four_bits(&block[48..], group, at) | (block[16 + at] >> group & 1) << 4,
        [scale; 2],
        [offset; 2]
    )
}

#[inline(always)]
fn q6_k(block: &[u8; 210], group: usize) -> [f32; GROUP] {
    let (scale, halves) = (f16_at(block, 208), &block[192 + 2 * group..]);
    let (lows, shift) = (&block[(group / 4 * 2 + group % 2) * GROUP..][..GROUP], group % 4 / 2 * 4);
    group!(
        |at| (lows[at] >> shift & 15 | two_bits(&block[128..], group, at) << 4) as i8 - 32,
        [scale * f32::from(halves[0].cast_signed()), scale * f32::from(halves[1].cast_signed())],
        [0.0; 2]
    )
}
