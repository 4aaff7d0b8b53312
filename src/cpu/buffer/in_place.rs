//! Changing values that are stored in any form, through slices of the compute type.

use std::mem::MaybeUninit;

use candle_core::CpuStorage;
use half::{bf16, f16};

use super::Input;
use super::compact::{Bytes, Spacing};
use super::slices::{shorts, take, wide};
use crate::cpu::simd::{Half, Real};
use crate::cpu::{BLOCK, JOB, pool};

/// Values that a kernel changes.
pub(crate) enum Values<'a, A> {
    Wide(&'a mut [A]),
    /// With their remainders, or with none if what rounding takes is to be lost.
    F16(&'a mut [f16], &'a mut [i16]),
    BF16(&'a mut [bf16], &'a mut [i16]),
    Bytes(Bytes<'a>),
    Absent,
}

impl<'a, A: Real> Values<'a, A> {
    pub fn new(storage: &'a mut CpuStorage, remainders: Option<&'a mut CpuStorage>) -> Self {
        let remainders = remainders.map_or(&mut [][..], |storage| shorts(storage));
        match storage {
            CpuStorage::F16(halves) => Self::F16(halves, remainders),
            CpuStorage::BF16(halves) => Self::BF16(halves, remainders),
            storage => Self::Wide(wide(storage).as_mut_slice()),
        }
    }

    /// Takes the first `len` values off.
    fn take(&mut self, len: usize) -> Self {
        match self {
            Self::Wide(values) => Self::Wide(take(values, len)),
            Self::F16(halves, remainders) => Self::F16(take(halves, len), take(remainders, len)),
            Self::BF16(halves, remainders) => Self::BF16(take(halves, len), take(remainders, len)),
            Self::Bytes(bytes) => Self::Bytes(bytes.take(len)),
            Self::Absent => Self::Absent,
        }
    }

    /// The values in the compute type, in `room` if they are not stored so.
    fn open<'r>(&'r mut self, room: &'r mut Vec<A>) -> &'r mut [A] {
        match self {
            Self::Wide(values) => return values,
            Self::Absent => {}
            Self::F16(halves, remainders) => widen(halves, remainders, Spacing::F16, room),
            Self::BF16(halves, remainders) => widen(halves, remainders, Spacing::BF16, room),
            Self::Bytes(bytes) => bytes.decode(room),
        }
        room
    }

    /// Stores what [`open`](Self::open) put into `room`.
    fn close(self, room: &[A], spare: &mut Vec<A>) {
        match self {
            Self::Wide(_) | Self::Absent => {}
            Self::F16(halves, remainders) => round(room, halves, remainders, Spacing::F16, spare),
            Self::BF16(halves, remainders) => round(room, halves, remainders, Spacing::BF16, spare),
            Self::Bytes(bytes) => bytes.encode(room),
        }
    }
}

type Kernel<'a, A, const K: usize> = dyn Fn([&mut [A]; K], &[A]) + Sync + 'a;

/// Calls `kernel` on blocks of the first `len` of each of `targets` and of `input`, in parallel.
pub(crate) fn modify<A: Real, const K: usize>(
    len: usize,
    mut targets: [Values<A>; K],
    input: &Input,
    kernel: &Kernel<A, K>,
) {
    let job_len = |start: usize| JOB.min(len - start);
    let jobs = (0..len)
        .step_by(JOB)
        .map(|start| (start, targets.each_mut().map(|target| target.take(job_len(start)))));
    pool::run(len, jobs.collect(), &|_, (first, mut targets)| {
        let (mut rooms, mut spare) = ([(); K].map(|()| Vec::new()), Vec::new());
        let (end, mut input) = (first + job_len(first), input.reader());
        for start in (first..end).step_by(BLOCK) {
            let block_len = BLOCK.min(end - start);
            let mut blocks = targets.each_mut().map(|target| target.take(block_len));
            let mut free = rooms.iter_mut();
            let values = blocks.each_mut().map(|block| block.open(free.next().expect("one each")));
            kernel(values, input.read(start, block_len));
            blocks.into_iter().zip(&rooms).for_each(|(block, room)| block.close(room, &mut spare));
        }
    });
}

fn widen<H: Half, A: Real>(halves: &[H], remainders: &[i16], spacing: Spacing, to: &mut Vec<A>) {
    to.resize(halves.len(), A::default());
    H::widen(halves, to);
    spacing.add_remainders(to, remainders);
}

fn round<H: Half, A: Real>(
    values: &[A],
    halves: &mut [H],
    remainders: &mut [i16],
    spacing: Spacing,
    spare: &mut Vec<A>,
) {
    // SAFETY: the layouts are the same, and `narrow` writes only initialised values.
    H::narrow(values, unsafe { &mut *(std::ptr::from_mut(halves) as *mut [MaybeUninit<H>]) });
    if !remainders.is_empty() {
        widen(halves, &[], spacing, spare);
        spacing.find_remainders(values, spare, remainders);
    }
}
