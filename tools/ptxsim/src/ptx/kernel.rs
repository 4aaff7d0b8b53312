//! A decoded kernel.

use super::{Space, Variable};
use crate::alu::Operation;
use crate::memory::race::Access;
use crate::number::Type;
use std::fmt;
use std::sync::atomic::AtomicUsize;

/// Constants, variables' addresses and special values all get a register, so that every operand is
/// an index into the register file.
pub type Register = usize;

#[derive(Default)]
pub struct Kernel {
    pub name: &'static str,
    /// Device functions are inlined. The last instruction is an exit.
    pub code: Vec<Instruction>,
    /// The instruction at each label.
    pub labels: Vec<usize>,
    /// The parameters come first, in order.
    pub variables: Vec<Variable>,
    pub register_count: usize,
    pub constants: Vec<(Register, u64)>,
    pub specials: Vec<(Register, Special)>,
    /// From `.maxntid`, which `__launch_bounds__` sets.
    pub max_threads: Option<u32>,
    /// From `.minnctapersm`, which it sets too.
    pub min_blocks: Option<u32>,
    /// The dynamic shared memory that `cuFuncSetAttribute` has allowed.
    pub opted_in_bytes: AtomicUsize,
    /// From `.reqntid`.
    pub required_block: Option<[u32; 3]>,
}

impl Kernel {
    /// The size of each variable in `space`, leaving out dynamic shared memory.
    pub fn sizes(&self, space: Space) -> impl Iterator<Item = usize> {
        let in_space = self.variables.iter().filter(move |variable| variable.space == space);
        in_space.filter_map(|variable| variable.size)
    }
}

/// A value that tells a thread where it is. The numbers are axes.
#[derive(Clone, Copy)]
pub enum Special {
    ThreadIndex(usize),
    BlockSize(usize),
    BlockIndex(usize),
    GridSize(usize),
    Lane,
    LowerLanes,
}

impl Special {
    pub fn parse(name: &str) -> Option<Self> {
        let (vector, axis) = match name {
            "%laneid" => return Some(Self::Lane),
            "%lanemask_lt" => return Some(Self::LowerLanes),
            _ => name.split_once('.')?,
        };
        let axis = ["x", "y", "z"].iter().position(|known| *known == axis)?;
        Some(match vector {
            "%tid" => Self::ThreadIndex(axis),
            "%ntid" => Self::BlockSize(axis),
            "%ctaid" => Self::BlockIndex(axis),
            "%nctaid" => Self::GridSize(axis),
            _ => return None,
        })
    }
}

pub struct Instruction {
    pub op: Op,
    /// A predicate, and the value it must have for a lane to take part.
    pub guard: Option<(Register, bool)>,
    pub outputs: Vec<Register>,
    pub inputs: Vec<Register>,
    pub text: &'static str,
    /// The CUDA file and line, if compiled with `-lineinfo`.
    pub location: Option<(&'static str, &'static str)>,
}

impl fmt::Display for Instruction {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "`{}`", self.text.split_whitespace().collect::<Vec<_>>().join(" "))?;
        self.location.map_or(Ok(()), |(file, line)| write!(formatter, " ({file}:{line})"))
    }
}

pub enum Op {
    /// Has exactly four inputs.
    Compute(Operation),
    /// Like `Compute`, with a second output for the carry flag.
    ComputeWithCarry([Operation; 2]),
    /// Joins the inputs, each of so many bits.
    Pack(usize),
    /// Splits the input into outputs of so many bits.
    Unpack(usize),
    /// The first input is the address, and any others are the values to store or combine.
    Memory(Place),
    /// The last input is the mask of the lanes that must all arrive first.
    Collective(Collective),
    /// `mma.m16n8k16` on pairs of this type. The inputs are four registers of A, two of B and four of C.
    MultiplyMatrices(Type),
    /// `ldmatrix`, of as many matrices as there are outputs. The input is the address of a row.
    LoadMatrices {
        offset: u64,
        transposed: bool,
    },
    /// `cp.async`. The inputs are both addresses, and how many of the bytes are not zeros.
    StartCopy {
        offsets: [u64; 2],
        width: usize,
    },
    CommitCopies,
    /// Finishes all but so many of the newest groups of copies.
    AwaitCopies(u32),
    ActiveMask,
    /// `__syncthreads`, perhaps with a vote on the input.
    Barrier(Option<Vote>),
    Branch(usize),
    /// Branches to the label that the input selects.
    Switch(Vec<usize>),
    Exit,
    Trap(&'static str),
    Unsupported,
}

pub struct Place {
    pub access: Access,
    /// `None` for a generic address.
    pub space: Option<Space>,
    pub offset: u64,
    pub ty: Type,
    /// How an atomic makes the new value from the old one and its operands.
    pub update: Option<Operation>,
}

pub enum Collective {
    Sync,
    Shuffle(Shuffle),
    Vote(Vote),
    Reduce(Operation),
}

#[derive(Clone, Copy, PartialEq)]
pub enum Shuffle {
    Up,
    Down,
    Butterfly,
    Index,
}

#[derive(Clone, Copy)]
pub enum Vote {
    All,
    Any,
    Uniform,
    /// Among a block, this is the number of votes for.
    Ballot,
}
