//! A storage's values as a slice of their type.

use candle_core::CpuStorage;

use crate::cpu::simd::Real;

/// The values of a storage that holds the compute type.
pub(crate) fn wide<A: Real>(storage: &mut CpuStorage) -> &mut Vec<A> {
    let values: &mut dyn std::any::Any = match storage {
        CpuStorage::F32(values) => values,
        CpuStorage::F64(values) => values,
        other => other,
    };
    values.downcast_mut::<Vec<A>>().expect("the op has checked its dtypes")
}

pub(super) fn shorts(storage: &mut CpuStorage) -> &mut [i16] {
    let CpuStorage::I16(values) = storage else { unreachable!("the crate made it as i16") };
    values
}

/// Takes up to `len` values off the front of a slice.
pub(super) fn take<'a, T>(values: &mut &'a mut [T], len: usize) -> &'a mut [T] {
    values.split_off_mut(..len.min(values.len())).unwrap_or_default()
}
