//! A 512-bit vector of `f32` or `f64`, whatever the instruction set.
//!
//! The width is fixed so that sums have the same shape on AVX-512, AVX2 and NEON. Scalars are
//! always `f64`, and are rounded to the lane type where they meet a vector.

use std::ops::{Add, BitAnd, BitOr, Div, Mul, Neg, Not, Sub};

use candle_core::WithDType;
use fearless_simd::{Select, Simd, SimdBase, SimdFloat, SimdFloatElement, SimdMask, f32x16, f64x8};

/// A compute type, or bf16, which is cheap enough to convert in registers.
pub(crate) trait Stored: WithDType {
    type Real: Real;
    /// The values in a vector.
    const LANES: usize = 64 / size_of::<Self::Real>();
    /// Whether half types are converted to and from this type.
    const IS_SINGLE: bool = size_of::<Self>() == 4;

    fn from_f32(value: f32) -> Self;
    fn to_f32(self) -> f32;

    /// The first `LANES` values, which must exist.
    fn load<S: Simd>(simd: S, values: &[Self]) -> Vector<S, Self::Real>;

    /// Fewer values than a vector holds; the other lanes are zero.
    fn load_prefix<S: Simd>(simd: S, values: &[Self]) -> Vector<S, Self::Real>;

    /// # Safety
    /// `to` is valid for `LANES` writes.
    unsafe fn write<S: Simd>(vector: Vector<S, Self::Real>, to: *mut Self);

    /// # Safety
    /// `count` is below `LANES`, and `to` is valid for that many writes.
    unsafe fn write_prefix<S: Simd>(vector: Vector<S, Self::Real>, to: *mut Self, count: usize);

    /// Overwrites the first `LANES` values, which must exist.
    #[inline(always)]
    fn store<S: Simd>(vector: Vector<S, Self::Real>, to: &mut [Self]) {
        // SAFETY: the slice has that many.
        unsafe { Self::write(vector, to[..Self::LANES].as_mut_ptr()) }
    }
}

/// A type that kernels compute in.
pub(crate) trait Real: Stored<Real = Self> + SimdFloatElement {
    type Register<S: Simd>: SimdFloat<S, Element = Self>;
    /// The narrowest stored type that is computed in this one.
    type Narrow: Stored<Real = Self>;
    const IS_DOUBLE: bool = size_of::<Self>() == 8;
}

impl Real for f32 {
    type Register<S: Simd> = f32x16<S>;
    type Narrow = half::bf16;
}

impl Real for f64 {
    type Register<S: Simd> = f64x8<S>;
    type Narrow = Self;
}

#[derive(Clone, Copy)]
pub(crate) struct Vector<S: Simd, A: Real>(pub(super) A::Register<S>);

#[derive(Clone, Copy)]
pub(crate) struct Mask<S: Simd, A: Real>(<A::Register<S> as SimdBase<S>>::Mask);

/// A vector, or a scalar that stands for the same value in every lane.
pub(crate) trait Lanes<S: Simd, A: Real>: Copy {
    fn native(self, simd: S) -> A::Register<S>;
}

/// Vector code must be inlined into the function that enables the instruction set.
macro_rules! inlined {
    ($($item:item)*) => { $(#[cfg_attr(optimized, inline(always))] $item)* };
}
pub(crate) use inlined;

impl<S: Simd, A: Real> Lanes<S, A> for Vector<S, A> {
    inlined! {
        fn native(self, _: S) -> A::Register<S> { self.0 }
    }
}

impl<S: Simd, A: Real> Lanes<S, A> for f64 {
    inlined! {
        fn native(self, simd: S) -> A::Register<S> { SimdBase::splat(simd, A::from_f64(self)) }
    }
}

impl<S: Simd, A: Real> Vector<S, A> {
    inlined! {
        pub fn splat(simd: S, value: f64) -> Self { Self(Lanes::<S, A>::native(value, simd)) }

        /// The bits of `value` in every lane.
        pub fn repeat(simd: S, value: A) -> Self { Self(SimdBase::splat(simd, value)) }

        /// The first `A::LANES` values, which must exist.
        pub fn load_whole(simd: S, values: &[A]) -> Self { Self(SimdBase::from_slice(simd, &values[..A::LANES])) }

        /// Overwrites the first `A::LANES` values, which must exist.
        pub fn store(self, to: &mut [A]) { A::store(self, to) }

        pub fn simd(self) -> S { fearless_simd::ExtractToken::token(&self.0) }
        pub fn lanes(&self) -> &[A] { self.0.as_slice() }
        pub fn total(self) -> f64 { self.0.reduce_sum().to_f64() }
        pub fn largest(self) -> f64 { self.0.reduce_max().to_f64() }
        pub fn sqrt(self) -> Self { Self(self.0.sqrt()) }
        pub fn abs(self) -> Self { Self(self.0.abs()) }

        /// `self * factor + addend`, rounded once where the hardware can.
        pub fn mul_add(self, factor: impl Lanes<S, A>, addend: impl Lanes<S, A>) -> Self {
            Self(self.0.mul_add(factor.native(self.simd()), addend.native(self.simd())))
        }

        /// Unspecified for NaN, so callers must carry NaN along by another route.
        pub fn max(self, other: impl Lanes<S, A>) -> Self {
            Self(self.0.max(other.native(self.simd())))
        }

        pub fn lt(self, other: impl Lanes<S, A>) -> Mask<S, A> {
            Mask(self.0.simd_lt(other.native(self.simd())))
        }

        pub fn le(self, other: impl Lanes<S, A>) -> Mask<S, A> {
            Mask(self.0.simd_le(other.native(self.simd())))
        }

        pub fn gt(self, other: impl Lanes<S, A>) -> Mask<S, A> {
            Mask(self.0.simd_gt(other.native(self.simd())))
        }

        pub fn eq(self, other: impl Lanes<S, A>) -> Mask<S, A> {
            Mask(self.0.simd_eq(other.native(self.simd())))
        }

        /// `self * value`, but zero where `self` is zero, even if `value` is infinite or NaN.
        pub fn weigh(self, value: Self) -> Self { self.eq(0.0).select(0.0, self * value) }

        /// The lanes of both in turn.
        pub fn interleave(self, other: Self) -> [Self; 2] {
            let (low, high) = self.0.interleave(other.0);
            [Self(low), Self(high)]
        }

        /// Exchanges lanes 0 and 1, 2 and 3, and so on.
        pub fn swap_pairs(self) -> Self {
            let (even, odd) = self.0.deinterleave(self.0);
            Self(odd.zip_low(even))
        }
    }
}

impl<S: Simd, A: Real> Mask<S, A> {
    inlined! {
        /// True in the first `count` lanes.
        pub fn prefix(simd: S, count: usize) -> Self { Self::from_bits(simd, (1 << count) - 1) }

        pub fn from_bits(simd: S, bits: u64) -> Self { Self(SimdMask::from_bitmask(simd, bits)) }

        pub fn select(self, yes: impl Lanes<S, A>, no: impl Lanes<S, A>) -> Vector<S, A> {
            let simd = fearless_simd::ExtractToken::token(&self.0);
            Vector(self.0.select(yes.native(simd), no.native(simd)))
        }
    }
}

macro_rules! arithmetic {
    ($($operator:ident $method:ident),*) => { $(
        impl<S: Simd, A: Real, O: Lanes<S, A>> $operator<O> for Vector<S, A> {
            type Output = Self;
            inlined! {
                fn $method(self, other: O) -> Self { Self(self.0.$method(other.native(self.simd()))) }
            }
        }

        impl<S: Simd, A: Real> $operator<Vector<S, A>> for f64 {
            type Output = Vector<S, A>;
            inlined! {
                fn $method(self, other: Vector<S, A>) -> Vector<S, A> {
                    Vector::splat(other.simd(), self).$method(other)
                }
            }
        }
    )* };
}
arithmetic!(Add add, Sub sub, Mul mul, Div div);

impl<S: Simd, A: Real> Neg for Vector<S, A> {
    type Output = Self;
    inlined! {
        fn neg(self) -> Self { Self(-self.0) }
    }
}

impl<S: Simd, A: Real> BitOr for Mask<S, A> {
    type Output = Self;
    inlined! {
        fn bitor(self, other: Self) -> Self { Self(self.0 | other.0) }
    }
}

impl<S: Simd, A: Real> BitAnd for Mask<S, A> {
    type Output = Self;
    inlined! {
        fn bitand(self, other: Self) -> Self { Self(self.0 & other.0) }
    }
}

impl<S: Simd, A: Real> Not for Mask<S, A> {
    type Output = Self;
    inlined! {
        fn not(self) -> Self { Self(!self.0) }
    }
}
