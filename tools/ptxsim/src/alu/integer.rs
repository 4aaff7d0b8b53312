//! Integer arithmetic and bit manipulation.

use super::{Operation, lanewise};
use crate::number::{Kind, Type};

pub fn decode(name: &str, modifiers: &[&str], ty: Type) -> Option<Operation> {
    let bits = u64::from(ty.bits);
    let signed = ty.kind == Kind::Signed;
    Some(match (name, modifiers) {
        ("add", []) => lanewise(|[a, b, ..]| a.wrapping_add(b)),
        ("sub", []) => lanewise(|[a, b, ..]| a.wrapping_sub(b)),
        ("neg", []) => lanewise(|[a, ..]| a.wrapping_neg()),
        ("abs", []) => lanewise(move |[a, ..]| (ty.extend(a) as i64).unsigned_abs()),
        ("mul" | "mad", ["lo"]) => lanewise(|[a, b, c, _]| a.wrapping_mul(b).wrapping_add(c)),
        ("mul" | "mad", ["wide"]) => {
            lanewise(move |[a, b, c, _]| ty.extend(a).wrapping_mul(ty.extend(b)).wrapping_add(c))
        }
        ("mul" | "mad", ["hi"]) => {
            lanewise(move |[a, b, c, _]| high_product(ty, a, b).wrapping_add(c))
        }
        // Division by zero does not trap on a GPU, and gives all ones.
        ("div", []) if signed => lanewise(move |[a, b, ..]| match ty.extend(b) as i64 {
            0 => u64::MAX,
            divisor => (ty.extend(a) as i64).wrapping_div(divisor) as u64,
        }),
        ("rem", []) if signed => lanewise(move |[a, b, ..]| match ty.extend(b) as i64 {
            0 => u64::MAX,
            divisor => (ty.extend(a) as i64).wrapping_rem(divisor) as u64,
        }),
        ("div", []) => {
            lanewise(move |[a, b, ..]| ty.extend(a).checked_div(ty.extend(b)).unwrap_or(u64::MAX))
        }
        ("rem", []) => {
            lanewise(move |[a, b, ..]| ty.extend(a).checked_rem(ty.extend(b)).unwrap_or(u64::MAX))
        }
        ("min", []) => lanewise(move |[a, b, ..]| if ty.rank(a) < ty.rank(b) { a } else { b }),
        ("max", []) => lanewise(move |[a, b, ..]| if ty.rank(a) > ty.rank(b) { a } else { b }),

        ("and", []) => lanewise(|[a, b, ..]| a & b),
        ("or", []) => lanewise(|[a, b, ..]| a | b),
        ("xor", []) => lanewise(|[a, b, ..]| a ^ b),
        ("not", []) => lanewise(|[a, ..]| !a),
        ("lop3", []) => lanewise(look_up_bits),
        ("shl", []) => lanewise(|[a, by, ..]| a.unbounded_shl(by as u32)),
        ("shr", []) if signed => {
            lanewise(move |[a, by, ..]| (ty.extend(a) as i64).unbounded_shr(by as u32) as u64)
        }
        ("shr", []) => lanewise(move |[a, by, ..]| ty.extend(a).unbounded_shr(by as u32)),
        ("shf", [direction @ ("l" | "r"), limit @ ("wrap" | "clamp")]) => {
            let (left, wrap) = (*direction == "l", *limit == "wrap");
            lanewise(move |[low, high, by, _]| {
                let by = if wrap { by as u32 & 31 } else { (by as u32).min(32) };
                if left { join(low, high) << by >> 32 } else { join(low, high) >> by }
            })
        }
        ("popc", []) => lanewise(move |[a, ..]| ty.extend(a).count_ones().into()),
        ("clz", []) => lanewise(move |[a, ..]| bits - bit_length(ty.extend(a))),
        ("brev", []) => lanewise(move |[a, ..]| a.reverse_bits() >> (64 - bits)),
        ("bfind", [] | ["shiftamt"]) => {
            let from_top = !modifiers.is_empty();
            lanewise(move |[a, ..]| {
                let negative = signed && a & ty.top_bit() != 0;
                match bit_length(ty.extend(if negative { !a } else { a })) {
                    0 => u64::MAX,
                    length if from_top => bits - length,
                    length => length - 1,
                }
            })
        }
        ("bfe", []) => lanewise(move |[a, start, length, _]| {
            let field = (ty.to_i128(a) >> (start & 255).min(64)) as u64;
            match 64 - (length & 255).min(64) {
                64 => 0,
                spare if signed => ((field << spare) as i64 >> spare) as u64,
                spare => field << spare >> spare,
            }
        }),
        ("bfi", []) => lanewise(|[field, base, start, length]| {
            let (start, length) = (start as u32 & 255, length as u32 & 255);
            let mask = (!u64::MAX.unbounded_shl(length)).unbounded_shl(start);
            base & !mask | field.unbounded_shl(start) & mask
        }),
        ("prmt", []) => lanewise(permute_bytes),

        // These exist only as atomics, where the first operand is the value in memory.
        ("exch", []) => lanewise(|[_, new, ..]| new),
        ("cas", []) => lanewise(
            move |[old, expected, new, _]| {
                if ty.rank(old) == ty.rank(expected) { new } else { old }
            },
        ),
        ("inc", []) => {
            lanewise(
                move |[old, limit, ..]| {
                    if ty.rank(old) >= ty.rank(limit) { 0 } else { old.wrapping_add(1) }
                },
            )
        }
        _ => return None,
    })
}

/// Decodes `add.cc`, `subc`, `madc` and the like into operations that give the result and the new
/// carry flag. Their fourth operand is the old flag.
pub fn decode_with_carry(opcode: &str) -> Option<[Operation; 2]> {
    let words: Vec<_> = opcode.split('.').filter(|word| *word != "cc").collect();
    let (ty, words) = words.split_last()?;
    let ty = Type::parse(ty)?;
    let exact: fn(Type, [u64; 3], i128) -> i128 = match words {
        ["add" | "addc"] => |ty, [a, b, _], carry| unsigned(ty, a) + unsigned(ty, b) + carry,
        ["sub" | "subc"] => |ty, [a, b, _], borrow| unsigned(ty, a) - unsigned(ty, b) - borrow,
        ["mad" | "madc", "lo"] => {
            |ty, [a, b, c], carry| unsigned(ty, a.wrapping_mul(b)) + unsigned(ty, c) + carry
        }
        ["mad" | "madc", "hi"] => {
            |ty, [a, b, c], carry| unsigned(ty, high_product(ty, a, b)) + unsigned(ty, c) + carry
        }
        _ => return None,
    };
    Some([0, ty.bits].map(|shift| {
        lanewise(move |[a, b, c, flag]| (exact(ty, [a, b, c], (flag & 1).into()) >> shift) as u64)
    }))
}

fn unsigned(ty: Type, value: u64) -> i128 {
    (value & ty.mask()).into()
}

#[inline(always)]
fn high_product(ty: Type, a: u64, b: u64) -> u64 {
    (ty.to_i128(a).wrapping_mul(ty.to_i128(b)) >> ty.bits) as u64
}

fn bit_length(value: u64) -> u64 {
    (64 - value.leading_zeros()).into()
}

fn join(low: u64, high: u64) -> u64 {
    high << 32 | low & 0xffff_ffff
}

fn look_up_bits([a, b, c, table]: [u64; 4]) -> u64 {
    (0..8).filter(|row| table >> row & 1 != 0).fold(0, |result, row| {
        let matching = |value: u64, column: u32| if row & column != 0 { value } else { !value };
        result | matching(a, 4) & matching(b, 2) & matching(c, 1)
    })
}

fn permute_bytes([low, high, selectors, _]: [u64; 4]) -> u64 {
    (0..4).fold(0, |result, position| {
        let selector = selectors >> (4 * position);
        let byte = join(low, high) >> (8 * (selector & 7)) & 255;
        let replicated_sign = (byte >> 7) * 255;
        result | (if selector & 8 != 0 { replicated_sign } else { byte }) << (8 * position)
    })
}
