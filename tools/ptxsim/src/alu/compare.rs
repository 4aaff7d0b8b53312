//! `setp`, `set` and `testp`.

use super::{Mode, Operation, halfwise, lanewise};
use crate::number::{Kind, Type};

const LESS: u8 = 1;
const EQUAL: u8 = 2;
const GREATER: u8 = 4;
const UNORDERED: u8 = 8;

/// The operation gives `truth` where the relation holds, and zero elsewhere.
pub fn decode(ty: Type, relation: &str, mode: Mode, truth: u64) -> Option<Operation> {
    let (relation, unordered) =
        relation.strip_suffix('u').map_or((relation, 0), |r| (r, UNORDERED));
    let outcomes = match relation {
        "lt" | "lo" => LESS,
        "le" | "ls" => LESS | EQUAL,
        "eq" => EQUAL,
        "ne" => LESS | GREATER,
        "ge" | "hs" => GREATER | EQUAL,
        "gt" | "hi" => GREATER,
        "num" => LESS | EQUAL | GREATER,
        "nan" => UNORDERED,
        _ => return None,
    };
    let answers = [LESS, EQUAL, GREATER, UNORDERED]
        .map(|outcome| if (outcomes | unordered) & outcome != 0 { truth } else { 0 });
    Some(if ty.kind != Kind::Float {
        lanewise(move |[a, b, ..]| answer(ty.rank(a), ty.rank(b), answers))
    } else if ty == Type::F32 && !mode.flush {
        lanewise(move |[a, b, ..]| answer(Type::F32.to_f64(a), Type::F32.to_f64(b), answers))
    } else {
        halfwise(ty, move |[a, b, ..]| answer(mode.read(ty, a), mode.read(ty, b), answers))
    })
}

#[inline(always)]
fn answer<T: PartialOrd>(a: T, b: T, [less, equal, greater, unordered]: [u64; 4]) -> u64 {
    let result = if a < b { less } else { unordered };
    let result = if a == b { equal } else { result };
    if a > b { greater } else { result }
}

pub fn decode_class(ty: Type, class: &str) -> Option<Operation> {
    let belongs: fn(f64) -> bool = match class {
        "finite" => f64::is_finite,
        "infinite" => f64::is_infinite,
        "number" => |x| !x.is_nan(),
        "notanumber" => f64::is_nan,
        _ => return None,
    };
    Some(lanewise(move |[a, ..]| belongs(ty.to_f64(a)).into()))
}
