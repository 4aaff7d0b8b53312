//! The inputs of a vector loop, as a tuple.

use crate::cpu::simd::{Real, Simd, Stored, Vector, inlined, intrinsics};

/// Slices of equal length, each of its own stored type, that a loop reads side by side.
pub(crate) trait Slices<A: Real, const N: usize>: Copy {
    /// Whether any is of a half type.
    const HAS_HALVES: bool;

    fn lens(self) -> [usize; N];

    /// Starts to fetch what lies `bytes` past the values at `at`.
    fn prefetch(self, at: usize, bytes: usize);

    /// A vector of each from `at` on, or if `ragged`, of the `count` values there.
    ///
    /// # Safety
    /// Each slice has those values.
    unsafe fn load<S: Simd>(
        self,
        simd: S,
        at: usize,
        count: usize,
        ragged: bool,
    ) -> [Vector<S, A>; N];
}

macro_rules! slices {
    ($count:literal: $($slice:tt $stored:ident),*) => {
        #[allow(unused_variables, unused_unsafe, reason = "there may be no slices")]
        impl<A: Real, $($stored: Stored<Real = A>),*> Slices<A, $count> for ($(&[$stored],)*) {
            const HAS_HALVES: bool = false $(|| size_of::<$stored>() == 2)*;

            inlined! {
                fn lens(self) -> [usize; $count] { [$(self.$slice.len()),*] }

                fn prefetch(self, at: usize, bytes: usize) {
                    $(intrinsics::prefetch(self.$slice.as_ptr().wrapping_add(at).wrapping_byte_add(bytes));)*
                }

                unsafe fn load<S: Simd>(self, simd: S, at: usize, count: usize, ragged: bool) -> [Vector<S, A>; $count] {
                    // SAFETY: the caller's promise.
                    unsafe {
                        match ragged {
                            true => [$($stored::load_prefix(simd, self.$slice.get_unchecked(at..at + count))),*],
                            false => [$($stored::load(simd, self.$slice.get_unchecked(at..at + A::LANES))),*],
                        }
                    }
                }
            }
        }
    };
}
slices!(0:);
slices!(1: 0 T0);
slices!(2: 0 T0, 1 T1);
slices!(3: 0 T0, 1 T1, 2 T2);
slices!(4: 0 T0, 1 T1, 2 T2, 3 T3);
slices!(5: 0 T0, 1 T1, 2 T2, 3 T3, 4 T4);
slices!(6: 0 T0, 1 T1, 2 T2, 3 T3, 4 T4, 5 T5);
