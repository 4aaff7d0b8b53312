//! A kernel's arguments, as the 8-byte fields of a struct.

use candle_core::backend::BackendStorage;
use candle_core::cuda::CudaStorageSlice;
use candle_core::cuda::cudarc::driver::{CudaStream, DevicePtr, DevicePtrMut, SyncOnDrop};
use candle_core::{CudaStorage, DType};

use super::{Gpu, Input};

/// One argument, with its type.
#[derive(Clone, Copy, Debug)]
pub(super) enum Field {
    Integer(i64),
    Float(f64),
    Null,
    Array { address: u64, dtype: DType, writable: bool },
}

impl Field {
    pub fn word(self) -> u64 {
        match self {
            Self::Integer(value) => value as u64,
            Self::Float(value) => value.to_bits(),
            Self::Null => 0,
            Self::Array { address, .. } => address,
        }
    }

    /// Whether this can fill a field that signature.cuh describes by `code`.
    pub fn fits(self, code: char) -> bool {
        match self {
            Self::Integer(_) => code == '#',
            Self::Float(_) => code == '.',
            Self::Null => code.is_ascii_alphabetic(),
            Self::Array { dtype, writable, .. } => {
                let letter = match dtype {
                    DType::F16 => 'h',
                    DType::BF16 => 'b',
                    DType::F32 => 's',
                    DType::F64 => 'd',
                    DType::I64 => 'l',
                    DType::I16 => 'i',
                    // The second holds the blocks of a quantized weight.
                    DType::U8 | DType::F8E8M0 => 'c',
                    _ => 'v',
                };
                code == 'v' || code == letter || writable && code == letter.to_ascii_uppercase()
            }
        }
    }
}

pub(crate) struct Args<'a> {
    stream: &'a CudaStream,
    pub(super) fields: Vec<Field>,
    /// Whether every array that is read in packs starts on a multiple of 16 bytes.
    pub(super) aligned: bool,
    /// When dropped after the launch, these tell cudarc's other streams what to wait for.
    uses: Vec<SyncOnDrop<'a>>,
}

/// `args![gpu; &input, &mut output, len, eps]`. An absent `Option` is a null pointer.
macro_rules! args {
    ($gpu:expr; $($argument:expr),* $(,)?) => { $crate::cuda::Args::new($gpu)$(.with($argument))* };
}
pub(crate) use args;

impl<'a> Args<'a> {
    pub fn new(gpu: &'a Gpu) -> Self {
        Self { stream: &gpu.stream, fields: Vec::new(), aligned: true, uses: Vec::new() }
    }

    pub fn with(mut self, argument: impl Arg<'a>) -> Self {
        argument.push(&mut self);
        self
    }

    fn pointer(
        &mut self,
        (base, used): (u64, SyncOnDrop<'a>),
        offset: usize,
        dtype: DType,
        writable: bool,
    ) {
        let address = base + (offset * dtype.size_in_bytes()) as u64;
        self.aligned &= address.is_multiple_of(16);
        self.fields.push(Field::Array { address, dtype, writable });
        self.uses.push(used);
    }
}

macro_rules! with_slice {
    ($slice:expr, |$data:ident| $body:expr) => {
        match $slice {
            CudaStorageSlice::U8($data) | CudaStorageSlice::F8E8M0($data) => $body,
            CudaStorageSlice::U32($data) => $body,
            CudaStorageSlice::I16($data) => $body,
            CudaStorageSlice::I32($data) => $body,
            CudaStorageSlice::I64($data) => $body,
            CudaStorageSlice::BF16($data) => $body,
            CudaStorageSlice::F16($data) => $body,
            CudaStorageSlice::F32($data) => $body,
            CudaStorageSlice::F64($data) => $body,
            _ => unreachable!("the op has checked its dtypes"),
        }
    };
}

/// How many elements a storage has.
pub(super) fn storage_len(storage: &CudaStorage) -> usize {
    with_slice!(&storage.slice, |data| data.len())
}

pub(crate) trait Arg<'a> {
    fn push(self, args: &mut Args<'a>);
}

pub(crate) trait Array<'a>: Arg<'a> {
    /// `None` for a null pointer.
    fn dtype(&self) -> Option<DType>;
}

macro_rules! scalars {
    ($($type:ty: |$value:ident| $field:expr),*) => { $(
        impl Arg<'_> for $type {
            fn push(self, args: &mut Args) {
                let $value = self;
                args.fields.push($field);
            }
        }
    )* };
}
scalars! {
    usize: |value| Field::Integer(value as i64),
    i64: |value| Field::Integer(value),
    bool: |value| Field::Integer(value.into()),
    f64: |value| Field::Float(value)
}

impl<'a, T: Arg<'a>, const N: usize> Arg<'a> for [T; N] {
    fn push(self, args: &mut Args<'a>) {
        self.into_iter().for_each(|argument| argument.push(args));
    }
}

macro_rules! arrays {
    ($($type:ty: |$array:ident, $args:ident| $push:expr, $dtype:expr;)*) => { $(
        impl<'a> Arg<'a> for $type {
            fn push(self, $args: &mut Args<'a>) {
                let $array = self;
                $push
            }
        }

        impl<'a> Array<'a> for $type {
            fn dtype(&self) -> Option<DType> {
                let $array = self;
                $dtype
            }
        }
    )* };
}
arrays! {
    (&'a CudaStorage, usize): |at, args| args.pointer(with_slice!(&at.0.slice, |data| data.device_ptr(args.stream)), at.1, BackendStorage::dtype(at.0), false), Some(BackendStorage::dtype(at.0));
    &'a CudaStorage: |storage, args| (storage, 0).push(args), Some(BackendStorage::dtype(*storage));
    &'a Input<'_>: |input, args| input.data().push(args), Some(BackendStorage::dtype(input.data().0));
    &'a mut CudaStorage: |storage, args| {
        let dtype = BackendStorage::dtype(storage);
        args.pointer(with_slice!(&mut storage.slice, |data| data.device_ptr_mut(args.stream)), 0, dtype, true)
    }, Some(BackendStorage::dtype(&**storage));
}

impl<'a, T: Array<'a>> Arg<'a> for Option<T> {
    fn push(self, args: &mut Args<'a>) {
        match self {
            Some(array) => array.push(args),
            None => args.fields.push(Field::Null),
        }
    }
}

impl<'a, T: Array<'a>> Array<'a> for Option<T> {
    fn dtype(&self) -> Option<DType> {
        self.as_ref()?.dtype()
    }
}

/// The `Any` of common.cuh: a small array of any dtype, accessed an element at a time.
pub(crate) struct Any<T>(pub T);

impl<'a, T: Array<'a>> Arg<'a> for Any<T> {
    fn push(self, args: &mut Args<'a>) {
        use DType::*;
        let code = [F32, F64, F16, BF16, U8, U32, I32, I64]
            .iter()
            .position(|&dtype| Some(dtype) == self.0.dtype());
        let aligned = args.aligned;
        self.0.push(args);
        args.aligned = aligned;
        code.unwrap_or(0).push(args);
    }
}

/// The `Parameter` of common.cuh: an array that is read in packs, and may be f32 beside half types.
pub(crate) struct Parameter<T>(pub T);

impl<'a, T: Array<'a>> Arg<'a> for Parameter<T> {
    fn push(self, args: &mut Args<'a>) {
        let is_wide = matches!(self.0.dtype(), Some(DType::F32 | DType::F64));
        self.0.push(args);
        is_wide.push(args);
    }
}

/// An array that the kernel changes though it is only borrowed, as it must be where one launch takes
/// many tensors. No other argument may overlap it.
pub(crate) struct InPlace<T>(pub T);

impl<'a, T: Array<'a>> Arg<'a> for InPlace<T> {
    fn push(self, args: &mut Args<'a>) {
        self.0.push(args);
        if let Some(Field::Array { writable, .. }) = args.fields.last_mut() {
            *writable = true;
        }
    }
}
