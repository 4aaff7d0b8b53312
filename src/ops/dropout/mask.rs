//! Which positions one draw of the random stream keeps.

use candle_core::{Device, Result, Tensor};
use fearless_simd::prelude::*;
use fearless_simd::{f32x16, u32x16, u64x8};

use crate::base::random::{self, RngState};
use crate::base::{Check, require};
use crate::cpu::{Real, allocate, vectorized};

/// The positions that a vector of eight groups covers.
const BATCH: usize = 32;

/// Working memory for [`Mask::factors`].
pub(crate) type FactorBuffer<A> = Vec<[A; BATCH]>;

#[derive(Clone, Copy)]
pub(crate) struct Mask {
    share: f64,
    draw: RngState,
}

impl Mask {
    pub fn require_share(check: Check, name: &str, share: f32) -> Result<()> {
        require!(
            check,
            (0.0..1.0).contains(&share),
            "{name} is {share}, expected 0 or more, and less than 1"
        );
        Ok(())
    }

    /// The stream's next mask. The stream stays where it is until [`use_up`](Self::use_up).
    pub fn next(share: f32, device: &Device) -> Self {
        Self { share: share.into(), draw: random::stream_for(device) }
    }

    pub fn use_up(self) {
        random::set_rng_state(self.draw.next());
    }

    /// A position is dropped if its word is below this.
    fn threshold(self) -> u32 {
        (self.share * 2f64.powi(32)).round() as u32
    }

    /// The factor of a position that is kept.
    pub fn scale(self) -> f64 {
        1.0 / (1.0 - self.share)
    }

    /// The fields of `DropMask` in philox.cuh. Without a mask, they keep every position.
    #[cfg(feature = "cuda")]
    pub fn fields(mask: Option<Self>) -> ([i64; 3], f64) {
        mask.map_or(([0; 3], 1.0), |mask| {
            let words = [mask.draw.seed, mask.draw.draws, mask.threshold().into()];
            (words.map(u64::cast_signed), mask.scale())
        })
    }

    /// `x` times the factors, in plain Candle calls.
    pub fn compose(self, x: &Tensor) -> Result<Tensor> {
        let (len, threshold) = (x.elem_count(), self.threshold());
        let (words, mut kept) = ((0..).flat_map(|group| self.draw.words(group)), allocate(len)?);
        kept.extend(words.take(len).map(|word| u8::from(word >= threshold)));
        let kept = Tensor::from_vec(kept, x.shape(), x.device())?.to_dtype(x.dtype())?;
        x * (kept * self.scale())?
    }

    /// The factors of `len` positions from `first` on.
    pub fn factors<A: Real>(self, first: usize, len: usize, buffer: &mut FactorBuffer<A>) -> &[A] {
        let skipped = first % 4;
        buffer.resize((skipped + len).div_ceil(BATCH), [A::default(); BATCH]);
        vectorized!(|simd| {
            // Captured by reference, these would be read again after each store.
            let (draw, threshold, scale) = (self.draw, self.threshold(), A::from_f64(self.scale()));
            let mut groups = u64x8::from_fn(simd, |lane| (first / 4 + lane) as u64);
            for factors in &mut *buffer {
                let [early, late] =
                    RngState::word_pairs(draw.seed, [groups, u64x8::splat(simd, draw.draws)]);
                let (low, high) = early.interleave(late);
                for (factors, pairs) in factors.as_chunks_mut::<16>().0.iter_mut().zip([low, high])
                {
                    let words: u32x16<_> = pairs.bitcast();
                    let kept = words
                        .simd_lt(threshold)
                        .select(f32x16::splat(simd, 0.0), f32x16::splat(simd, 1.0));
                    for (factor, &kept) in factors.iter_mut().zip(kept.as_slice()) {
                        *factor = A::from_f32(kept) * scale;
                    }
                }
                groups += 8;
            }
        });
        &buffer.as_flattened()[skipped..][..len]
    }
}
