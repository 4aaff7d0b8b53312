//! Means and variances that survive a mean far larger than the spread.

use candle_core::WithDType;

use crate::cpu::{Real, Simd, Stored, Vector, sum};

#[derive(Clone, Copy, Default)]
pub(crate) struct Moments {
    pub count: f64,
    pub mean: f64,
    /// Σ (x - mean)²
    pub squares: f64,
}

impl Moments {
    #[inline(always)]
    pub fn of<S: Simd, T: Stored>(simd: S, x: &[T]) -> Self {
        let [total, squares] = sum!(simd, |x| [x, x * x]);
        let rough = Self::around(0.0, x.len() as f64, total.total(), squares.total());
        // Under a mean of less than half the deviation, nothing has cancelled.
        if 4.0 * rough.count * rough.mean * rough.mean < rough.squares && rough.squares.is_finite()
        {
            return rough;
        }
        let guess = T::Real::from_f64(rough.mean).to_f64();
        let [offsets, squares] = sum!(simd, |x| {
            let offset = x - guess;
            [offset, offset * offset]
        });
        Self::around(guess, x.len() as f64, offsets.total(), squares.total())
    }

    /// From Σ (x - guess) and Σ (x - guess)², for a guess close to the mean.
    #[inline(always)]
    pub fn around(guess: f64, count: f64, offsets: f64, squares: f64) -> Self {
        let correction = offsets / count;
        let squares = squares - offsets * correction;
        Self { count, mean: guess + correction, squares: if squares < 0.0 { 0.0 } else { squares } }
    }

    /// The moments about zero, for norms that do not centre.
    #[inline(always)]
    pub fn uncentred(self) -> Self {
        Self { mean: 0.0, squares: self.squares + self.count * self.mean * self.mean, ..self }
    }

    /// Chan's formula for the union of two samples.
    #[inline(always)]
    pub fn merge(self, other: Self) -> Self {
        let (count, gap) = (self.count + other.count, other.mean - self.mean);
        let shift = gap * (other.count / count);
        Self {
            count,
            mean: self.mean + shift,
            squares: self.squares + other.squares + self.count * gap * shift,
        }
    }

    #[inline(always)]
    pub fn standardizer<A: Real>(self, eps: f64) -> Standardizer {
        Standardizer::new::<A>(self.mean, self.squares / self.count, eps)
    }
}

/// x ↦ (x - mean) · scale. The mean is kept in two parts, since one `f32` cannot hold it closely
/// enough to subtract.
#[derive(Clone, Copy)]
pub(crate) struct Standardizer {
    pub mean_high: f64,
    pub mean_low: f64,
    /// 1 / √(variance + eps)
    pub scale: f64,
}

impl Standardizer {
    #[inline(always)]
    pub fn new<A: Real>(mean: f64, variance: f64, eps: f64) -> Self {
        let mean_high = A::from_f64(mean).to_f64();
        Self { mean_high, mean_low: mean - mean_high, scale: 1.0 / (variance + eps).sqrt() }
    }

    #[inline(always)]
    pub fn centre<S: Simd, A: Real>(self, x: Vector<S, A>) -> Vector<S, A> {
        x - self.mean_high - self.mean_low
    }

    /// (x - mean) · gain + bias
    #[inline(always)]
    pub fn affine<S: Simd, A: Real>(self, x: Vector<S, A>, gain: f64, bias: f64) -> Vector<S, A> {
        (x - self.mean_high).mul_add(gain, bias - self.mean_low * gain)
    }

    #[inline(always)]
    pub fn apply<S: Simd, A: Real>(self, x: Vector<S, A>) -> Vector<S, A> {
        self.affine(x, self.scale, 0.0)
    }
}
