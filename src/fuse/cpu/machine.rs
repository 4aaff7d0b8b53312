//! The interpreter. It takes a *tile* of four vectors through all instructions, and then the next tile.
//!
//! The value that was computed last stays in registers, and the next instruction combines it with a tile in
//! memory. So most steps store nothing, and choosing an instruction is spread over 64 values of f32. AVX-512 has
//! the registers for two tiles at once, which changes no bit of a result.

use std::ops::Range;

use crate::cpu::{Abreast, Real, Simd, Vector, prefetch, vectorized};
use crate::fuse::graph::Elementary;

const VECTORS: usize = 4;
/// The most tiles that go through the instructions together.
pub(super) const TILES_AT_ONCE: usize = 2;

/// The values in a tile.
pub(super) const fn tile_len<A: Real>() -> usize {
    VECTORS * A::LANES
}

/// Each says what becomes of v, the value in the registers. Its operands a and b are tiles in memory, and c is a
/// *number*: the first value of such a tile. One operand fewer to load is what makes the longer forms fast.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Opcode {
    Load,
    Add,
    AddNumber,
    /// v + a c
    AddScaled,
    /// v - a
    Sub,
    SubNumber,
    /// a - v
    SubFrom,
    SubFromNumber,
    Mul,
    MulNumber,
    /// v (a c)
    MulScaled,
    Square,
    /// v / a
    Div,
    /// a / v
    DivInto,
    /// v a + b
    MulAdd,
    /// v c + a
    MulNumberAdd,
    /// v c + c, with two numbers.
    MulNumberAddNumber,
    Max,
    Min,
    Lt,
    Le,
    Gt,
    Ge,
    Eq,
    Ne,
    Abs,
    Sqrt,
    /// a where v is not 0, and otherwise b.
    Choose,
    /// v where a is not 0, and otherwise b.
    KeepIf,
    /// b where a is not 0, and otherwise v.
    KeepUnless,
    Exp,
    Tanh,
    Sigmoid,
    Erf,
    /// Any other function.
    Call,
    /// v to the power of a.
    Pow,

    // These leave v as it is.
    Store,
    /// a becomes a + v.
    AddInto,
    /// The tile's vectors are added to the first of a.
    SumInto,
    /// The same for the largest value of each lane.
    MaxInto,
    /// Starts to fetch what lies b bytes past a.
    Prefetch,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Instruction {
    pub opcode: Opcode,
    /// Positions among the places.
    pub a: u32,
    pub b: u32,
    /// For a call.
    pub function: Elementary,
}

impl Instruction {
    /// Stands for an operand that it lacks.
    pub const NONE: u32 = u32::MAX;

    pub fn new(opcode: Opcode, operands: &[usize]) -> Self {
        let [a, b] = [0, 1].map(|at| operands.get(at).map_or(Self::NONE, |&place| place as u32));
        Self { opcode, a, b, function: Elementary::Exp }
    }
}

/// Where an operand's first tile lies.
#[derive(Clone, Copy)]
pub(super) struct Place<A> {
    first: *mut A,
    /// All ones if each tile has its own values, and 0 if all have the same.
    moves: usize,
}

impl<A> Place<A> {
    pub fn fixed(first: *mut A) -> Self {
        Self { first, moves: 0 }
    }

    pub fn moving(first: *mut A) -> Self {
        Self { first, moves: usize::MAX }
    }
}

/// Runs `code` on `len` values, a whole number of tiles.
///
/// # Safety
/// Each operand is one of `places`. A fixed place is valid for [`TILES_AT_ONCE`] tiles and a moving one for `len` values: for reads
/// unless it is only stored to, and for writes if it is written.
pub(super) unsafe fn run<A: Real>(code: &[Instruction], places: &[Place<A>], len: usize) {
    // SAFETY: the caller's promise.
    vectorized!(|simd| unsafe { interpret_all(simd, code, places, len) })
}

/// # Safety
/// As for [`run`].
#[inline(always)]
unsafe fn interpret_all<S: Simd, A: Real>(
    simd: S,
    code: &[Instruction],
    places: &[Place<A>],
    len: usize,
) {
    let mut done = 0;
    if const { size_of::<S::f32s>() == 64 && !A::IS_DOUBLE } {
        done = len - len % (TILES_AT_ONCE * tile_len::<A>());
        // SAFETY: the caller's promise.
        unsafe { interpret::<S, A, { TILES_AT_ONCE * VECTORS }>(simd, code, places, 0..done) };
    }
    // SAFETY: likewise.
    unsafe { interpret::<S, A, VECTORS>(simd, code, places, done..len) }
}

/// Takes `N` vectors at a time.
///
/// # Safety
/// As for [`run`].
#[inline(always)]
unsafe fn interpret<S: Simd, A: Real, const N: usize>(
    simd: S,
    code: &[Instruction],
    places: &[Place<A>],
    Range { mut start, end }: Range<usize>,
) {
    let mut tile = [Vector::<S, A>::splat(simd, 0.0); N];
    while start < end {
        for instruction in code {
            macro_rules! address {
                ($operand:ident) => {{
                    // SAFETY: the caller's promise.
                    let place = unsafe { places.get_unchecked(instruction.$operand as usize) };
                    place.first.wrapping_add(start & place.moves)
                }};
            }
            macro_rules! number {
                ($operand:ident) => {
                    // SAFETY: the caller's promise.
                    Vector::<S, A>::repeat(simd, unsafe {
                        *places.get_unchecked(instruction.$operand as usize).first
                    })
                };
            }
            // `each!(|v, a| v + a)` replaces each vector of the tile, and so does `each!(c = b, |v, a| v + a * c)`.
            macro_rules! each {
                ($($number:ident = $place:ident,)* |$v:ident $(, $operand:ident)*| $value:expr) => {{
                    $(let $number = number!($place);)*
                    $(let $operand = address!($operand);)*
                    for vector in 0..N {
                        #[allow(unused_variables)]
                        let $v = tile[vector];
                        // SAFETY: the caller's promise.
                        $(let $operand = unsafe { load(simd, $operand, vector) };)*
                        tile[vector] = $value;
                    }
                }};
            }
            macro_rules! abreast {
                ($function:ident) => {{
                    abreast!($function, 0, 2);
                    if const { N > VECTORS } {
                        abreast!($function, N - 4, N - 2);
                    }
                }};
                ($function:ident, $($at:expr),+) => {
                    $([tile[$at], tile[$at + 1]] = Abreast([tile[$at], tile[$at + 1]]).$function().0;)+
                };
            }
            // Joins each tile in turn to the first vector of a.
            macro_rules! reduce {
                (|$total:ident, $vectors:pat_param| $value:expr) => {{
                    let to = address!(a);
                    // SAFETY: the caller's promise.
                    let mut $total = unsafe { load(simd, to, 0) };
                    for &$vectors in tile.as_chunks::<VECTORS>().0 {
                        $total = $value;
                    }
                    // SAFETY: likewise.
                    unsafe { A::write($total, to) };
                }};
            }
            match instruction.opcode {
                Opcode::Load => each!(|v, a| a),
                Opcode::Add => each!(|v, a| v + a),
                Opcode::Sub => each!(|v, a| v - a),
                Opcode::SubFrom => each!(|v, a| a - v),
                Opcode::Mul => each!(|v, a| v * a),
                Opcode::Square => each!(|v| v * v),
                Opcode::Div => each!(|v, a| v / a),
                Opcode::DivInto => each!(|v, a| a / v),
                Opcode::MulAdd => each!(|v, a, b| v * a + b),
                Opcode::AddNumber => each!(c = a, |v| v + c),
                Opcode::SubNumber => each!(c = a, |v| v - c),
                Opcode::SubFromNumber => each!(c = a, |v| c - v),
                Opcode::MulNumber => each!(c = a, |v| v * c),
                Opcode::AddScaled => each!(c = b, |v, a| v + a * c),
                Opcode::MulScaled => each!(c = b, |v, a| v * (a * c)),
                Opcode::MulNumberAdd => each!(c = a, |v, b| v * c + b),
                Opcode::MulNumberAddNumber => each!(c = a, d = b, |v| v * c + d),
                Opcode::Max => each!(|v, a| v.larger(a)),
                Opcode::Min => each!(|v, a| v.smaller(a)),
                Opcode::Lt => each!(|v, a| v.lt(a).select(1.0, 0.0)),
                Opcode::Le => each!(|v, a| v.le(a).select(1.0, 0.0)),
                Opcode::Gt => each!(|v, a| a.lt(v).select(1.0, 0.0)),
                Opcode::Ge => each!(|v, a| a.le(v).select(1.0, 0.0)),
                Opcode::Eq => each!(|v, a| v.eq(a).select(1.0, 0.0)),
                Opcode::Ne => each!(|v, a| v.eq(a).select(0.0, 1.0)),
                Opcode::Abs => each!(|v| v.abs()),
                Opcode::Sqrt => each!(|v| v.sqrt()),
                Opcode::Choose => each!(|v, a, b| v.eq(0.0).select(b, a)),
                Opcode::KeepIf => each!(|v, a, b| a.eq(0.0).select(b, v)),
                Opcode::KeepUnless => each!(|v, a, b| a.eq(0.0).select(v, b)),
                Opcode::Exp => abreast!(exp),
                Opcode::Tanh => abreast!(tanh),
                Opcode::Sigmoid => abreast!(sigmoid),
                Opcode::Erf if const { !A::IS_DOUBLE } => abreast!(erf),
                Opcode::Erf | Opcode::Call => {
                    let mut copy = tile;
                    call(simd, instruction.function, &mut copy);
                    tile = copy;
                }
                Opcode::Pow => {
                    let mut copy = tile;
                    each!(|v, a| a);
                    let exponents = tile;
                    power(simd, &mut copy, &exponents);
                    tile = copy;
                }
                Opcode::Store => {
                    let to = address!(a);
                    for (vector, &v) in tile.iter().enumerate() {
                        // SAFETY: the caller's promise.
                        unsafe { A::write(v, to.add(vector * A::LANES)) };
                    }
                }
                Opcode::AddInto => {
                    let to = address!(a);
                    for (vector, &v) in tile.iter().enumerate() {
                        // SAFETY: the caller's promise.
                        unsafe { A::write(load(simd, to, vector) + v, to.add(vector * A::LANES)) };
                    }
                }
                Opcode::SumInto => reduce!(|old, [v, w, x, y]| old + ((v + w) + (x + y))),
                Opcode::MaxInto => reduce!(|old, [v, w, x, y]| {
                    let are_numbers = (v.eq(v) & w.eq(w)) & (x.eq(x) & y.eq(y));
                    are_numbers.select(old.at_least(v.max(w).max(x.max(y))), f64::NAN)
                }),
                Opcode::Prefetch => {
                    let ahead = address!(a).wrapping_byte_add(instruction.b as usize);
                    for vector in 0..N {
                        prefetch(ahead.wrapping_add(vector * A::LANES));
                    }
                }
            }
        }
        start += N * A::LANES;
    }
}

/// # Safety
/// `tile` is valid for reads of a tile.
#[inline(always)]
unsafe fn load<S: Simd, A: Real>(simd: S, tile: *const A, vector: usize) -> Vector<S, A> {
    // SAFETY: the caller's promise.
    Vector::load_whole(simd, unsafe {
        std::slice::from_raw_parts(tile.add(vector * A::LANES), A::LANES)
    })
}

/// Out of line, so that the interpreter keeps its registers.
#[inline(never)]
fn call<S: Simd, A: Real>(simd: S, function: Elementary, tile: &mut [Vector<S, A>]) {
    macro_rules! each {
        (|$v:ident| $value:expr) => {
            for place in tile {
                let $v = *place;
                *place = $value;
            }
        };
    }
    simd.vectorize(
        #[inline(always)]
        || match function {
            Elementary::ExpM1 => each!(|v| v.exp_m1()),
            Elementary::Log => each!(|v| v.log()),
            Elementary::Log1p => each!(|v| v.log1p()),
            Elementary::Sin | Elementary::Cos => each!(|v| v.sine(function == Elementary::Cos)),
            Elementary::Softplus => each!(|v| v.softpluses()[0]),
            Elementary::Erf if const { A::IS_DOUBLE } => each!(|v| v.erf_by_series()),
            Elementary::Floor => each!(|v| v.floor()),
            Elementary::Round => each!(|v| v.round()),
            _ => unreachable!("the rest have opcodes of their own"),
        },
    )
}

#[inline(never)]
fn power<S: Simd, A: Real>(simd: S, bases: &mut [Vector<S, A>], exponents: &[Vector<S, A>]) {
    simd.vectorize(
        #[inline(always)]
        || {
            for vector in 0..bases.len() {
                bases[vector] = bases[vector].pow(exponents[vector]);
            }
        },
    )
}
