//! A thread's random stream. Each value is a function of the seed, the number of the draw and its
//! own position, so any thread or device can make it, and make it again.

use std::cell::Cell;
use std::hash::{BuildHasher, RandomState};
use std::ops::{BitAnd, BitXor, Mul, Shl, Shr};
use std::sync::atomic::{AtomicU64, Ordering};

use candle_core::{Device, Result};

thread_local! {
    static STREAM: Cell<Option<RngState>> = const { Cell::new(None) };
}

/// A place in a random stream. Save both numbers with a checkpoint, and
/// [restore](set_rng_state) them to go on with the same dropout masks and random tensors, in any later release.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct RngState {
    /// What the stream was seeded with.
    pub seed: u64,
    /// How many masks and tensors have been drawn since.
    pub draws: u64,
}

/// Seeds this thread's random stream. It serves the initial values of the crate's layers, the masks of
/// [`Dropout`](crate::Dropout), and [`rand`](crate::rand), [`randn`](crate::randn), [`randperm`](crate::randperm)
/// and [`multinomial`](crate::multinomial).
///
/// One seed gives the same values on every device and with any number of threads. It does not reach
/// Candle's own generator, which serves `Tensor::rand` and `Tensor::randn`. For parameters of your own, see
/// [`seeded`](crate::seeded).
///
/// On a rayon worker, a task that runs while one of Candle's own ops waits uses the same stream. For
/// masks that repeat, give each model a thread of its own.
///
/// ```
/// use candle_core::{DType, Device, Tensor};
/// use candle_fused::{manual_seed, ops};
///
/// let x = Tensor::ones(100, DType::F32, &Device::Cpu)?;
/// manual_seed(7);
/// let first = ops::dropout(&x, 0.5)?.to_vec1::<f32>()?;
/// manual_seed(7);
/// assert_eq!(ops::dropout(&x, 0.5)?.to_vec1::<f32>()?, first);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn manual_seed(seed: u64) {
    set_rng_state(RngState { seed, draws: 0 });
}

/// Where this thread's random stream stands. If it has no seed yet, it gets a random one.
pub fn rng_state() -> RngState {
    stream_for(&Device::Cpu)
}

/// Moves this thread's random stream to a place that [`rng_state`] gave.
pub fn set_rng_state(state: RngState) {
    STREAM.set(Some(state));
}

/// This thread's stream. One that has no seed takes the device's, so `Device::set_seed` at the start
/// of a program makes it repeatable. The CPU has no seed to give.
pub(crate) fn stream_for(device: &Device) -> RngState {
    static SEEDED_BY_DEVICES: AtomicU64 = AtomicU64::new(0);
    let state = STREAM.get().unwrap_or_else(|| match device.is_cpu() {
        true => RngState { seed: RandomState::new().hash_one(()), draws: 0 },
        // Threads that share a device must not share their masks.
        false => RngState {
            seed: device.get_current_seed().unwrap_or_default(),
            draws: SEEDED_BY_DEVICES.fetch_add(1, Ordering::Relaxed) << 40,
        },
    });
    set_rng_state(state);
    state
}

/// This thread's stream, if it has been seeded or used.
pub(crate) fn started_stream() -> Option<RngState> {
    STREAM.get()
}

/// Sets this thread's stream, and returns the one that it had.
pub(super) fn replace_stream(stream: Option<RngState>) -> Option<RngState> {
    STREAM.replace(stream)
}

/// Gives `work` the stream's next draw, and moves the stream on if that succeeds.
pub(crate) fn with_next_draw<T>(
    device: &Device,
    work: impl FnOnce(RngState) -> Result<T>,
) -> Result<T> {
    let draw = stream_for(device);
    let drawn = work(draw)?;
    set_rng_state(draw.next());
    Ok(drawn)
}

impl RngState {
    pub(crate) fn next(self) -> Self {
        Self { draws: self.draws.wrapping_add(1), ..self }
    }

    /// The random words of this draw at the positions from `4 * group` on.
    pub(crate) fn words(self, group: u64) -> [u32; 4] {
        let [first, second] = Self::word_pairs(self.seed, [group, self.draws]);
        [first as u32, (first >> 32) as u32, second as u32, (second >> 32) as u32]
    }

    /// The same words, two to a lane with the earlier one in the low half, for a group in each lane.
    /// This is Philox4x32-10 (Salmon et al., 2011) of the counter (group, draws) under the key `seed`.
    /// philox.cuh has it too.
    #[inline(always)]
    pub(crate) fn word_pairs<W: Words>(seed: u64, [group, draws]: [W; 2]) -> [W; 2] {
        const LOW: u64 = u32::MAX as u64;
        // Only the low half of each of these counts.
        let [mut a, mut b, mut c, mut d] = [group, group >> 32, draws, draws >> 32];
        let mut key = [seed & LOW, seed >> 32];
        for _ in 0..10 {
            let (from_a, from_c) = ((a & LOW) * 0xd251_1f53, (c & LOW) * 0xcd9e_8d57);
            [a, b, c, d] =
                [(from_c >> 32) ^ b ^ key[0], from_c, (from_a >> 32) ^ d ^ key[1], from_a];
            key = [key[0] + 0x9e37_79b9, key[1] + 0xbb67_ae85];
        }
        [(a & LOW) ^ (b << 32), (c & LOW) ^ (d << 32)]
    }
}

/// A u64, or a vector of them.
pub(crate) trait Words:
    Copy
    + BitAnd<u64, Output = Self>
    + BitXor<u64, Output = Self>
    + BitXor<Output = Self>
    + Mul<u64, Output = Self>
    + Shl<u32, Output = Self>
    + Shr<u32, Output = Self>
{
}

impl Words for u64 {}
impl<S: fearless_simd::Simd> Words for fearless_simd::u64x8<S> {}

#[cfg(test)]
mod tests {
    use super::*;

    /// The known answers that the authors of Philox publish with Random123.
    #[test]
    fn the_generator_is_philox() {
        let words = |seed, draws, group| RngState { seed, draws }.words(group);
        assert_eq!(words(0, 0, 0), [0x6627e8d5, 0xe169c58d, 0xbc57ac4c, 0x9b00dbd8]);
        assert_eq!(words(!0, !0, !0), [0x408f276d, 0x41c83b0e, 0xa20bc7c6, 0x6d5451fd]);
        assert_eq!(
            words(0x299f31d0_a4093822, 0x03707344_13198a2e, 0x85a308d3_243f6a88),
            [0xd16cfe09, 0x94fdcceb, 0x5001e420, 0x24126ea1]
        );
    }
}
