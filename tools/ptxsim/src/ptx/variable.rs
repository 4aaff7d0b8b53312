//! Variables: their declarations and their addresses.

use super::syntax::parse_number;
use crate::number::Type;

#[derive(Clone, Copy, PartialEq, Debug)]
pub enum Space {
    Global,
    Shared,
    Local,
    Param,
    Const,
    /// An argument or result of a device function. Each thread has its own.
    Call,
}

impl Space {
    pub fn parse(name: &str) -> Option<Self> {
        Some(match name {
            "global" => Self::Global,
            "shared" | "shared::cta" => Self::Shared,
            "local" => Self::Local,
            "param" | "param::entry" | "param::func" => Self::Param,
            "const" => Self::Const,
            _ => return None,
        })
    }

    pub fn is_per_thread(self) -> bool {
        matches!(self, Self::Local | Self::Call)
    }
}

pub struct Variable {
    pub name: &'static str,
    pub space: Space,
    pub alignment: usize,
    /// `None` for dynamic shared memory.
    pub size: Option<usize>,
    /// May be shorter than the variable, whose other bytes are then zero.
    pub initializer: Vec<u8>,
}

/// Each variable sits alone in an address window of this many bits, so an overrun shows.
const WINDOW_BITS: u32 = 20;

impl Variable {
    /// Parses a declaration such as `.shared .align 4 .b8 sums[128]`.
    pub fn parse(declaration: &'static str) -> Option<Self> {
        let (head, values) = declaration.split_once('=').unwrap_or((declaration, ""));
        let words = || head.split_whitespace().map(|word| word.trim_start_matches('.'));
        let ty = words().find_map(Type::parse)?;
        // After `.ptr`, an alignment describes the pointer's target.
        let own_words = words().take_while(|word| *word != "ptr");
        let alignment = own_words.skip_while(|word| *word != "align").nth(1);
        let size = match head.split_once('[') {
            None => Some(ty.bytes()),
            Some((_, length)) => match length.trim_end().strip_suffix(']')? {
                "" => None,
                length => Some(length.parse::<usize>().ok()? * ty.bytes()),
            },
        };
        let mut initializer = vec![];
        for value in values.split(['{', '}', ',', ' ']).filter(|value| !value.is_empty()) {
            initializer.extend(&parse_number(value)?.to_le_bytes()[..ty.bytes()]);
        }
        Some(Self {
            name: Self::declared_name(head)?,
            space: words().find_map(Space::parse)?,
            alignment: alignment.map_or(Some(ty.bytes()), |bytes| bytes.parse().ok())?,
            size,
            initializer,
        })
    }

    pub fn declared_name(declaration: &str) -> Option<&str> {
        declaration.split(['=', '[']).next()?.split_whitespace().next_back()
    }

    /// The address of a kernel's variable number `index`: aligned as declared and no better.
    pub fn address(&self, index: usize) -> u64 {
        ((index as u64 + 1) << WINDOW_BITS) + (1 << (WINDOW_BITS - 2)) + self.alignment as u64
    }

    /// The number of the variable whose window holds `address`.
    pub fn index_at(address: u64) -> usize {
        ((address >> WINDOW_BITS) as usize).wrapping_sub(1)
    }
}
