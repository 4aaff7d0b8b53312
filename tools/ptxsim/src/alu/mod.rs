//! Instructions that only compute. Each opcode is decoded once, into a closure over a whole warp.
//!
//! Idle lanes are computed too and hold garbage, so no operation may panic on any input.

mod compare;
mod convert;
mod float;
mod integer;

pub use integer::decode_with_carry;

use crate::number::{Kind, Rounding, Type};
use crate::{Lanes, WARP_SIZE};

/// An operand that the instruction lacks reads as zero.
pub type Operation = Box<dyn Fn([&Lanes; 4]) -> Lanes + Send + Sync>;

/// The modifiers that many float instructions share.
#[derive(Clone, Copy, PartialEq)]
struct Mode {
    rounding: Rounding,
    /// `.rni` and the like: round to an integer.
    integral: bool,
    flush: bool,
    saturate: bool,
}

impl Mode {
    const PLAIN: Self =
        Self { rounding: Rounding::Nearest, integral: false, flush: false, saturate: false };

    #[inline(always)]
    fn read(self, ty: Type, value: u64) -> f64 {
        ty.to_f64(ty.flush(value, self.flush))
    }

    #[inline(always)]
    fn write(self, ty: Type, x: f64) -> u64 {
        let saturated = if x > 0. { x.min(1.) } else { 0. }; // NaN gives zero.
        ty.flush(ty.encode(if self.saturate { saturated } else { x }, self.rounding), self.flush)
    }
}

/// Gives `None` for an unknown instruction or modifier, rather than guess at its meaning.
pub fn decode(opcode: &str) -> Option<Operation> {
    let mut words = opcode.split('.');
    let name = words.next()?;
    let (mut types, mut modifiers, mut mode) = (vec![], vec![], Mode::PLAIN);
    let mut is_approximate = false;
    for word in words {
        match word {
            "ftz" => mode.flush = true,
            "sat" => mode.saturate = true,
            "approx" | "full" => is_approximate = true,
            "noftz" => {}
            "rn" | "rni" => mode.rounding = Rounding::Nearest,
            "rz" | "rzi" => mode.rounding = Rounding::Zero,
            "rm" | "rmi" => mode.rounding = Rounding::Down,
            "rp" | "rpi" => mode.rounding = Rounding::Up,
            _ => match Type::parse(word) {
                Some(ty) => types.push(ty),
                None => modifiers.push(word),
            },
        }
        mode.integral |= matches!(word, "rni" | "rzi" | "rmi" | "rpi");
    }
    let (ty, source) = (*types.first()?, *types.last()?);
    match (name, &modifiers[..]) {
        // All state spaces share one address range, so `cvta` changes nothing.
        ("mov", []) | ("cvta", _) => Some(lanewise(|[a, ..]| a)),
        ("selp", []) => Some(lanewise(|[a, b, pick, _]| if pick & 1 != 0 { a } else { b })),
        ("setp", [relation]) if !ty.pair => compare::decode(ty, relation, mode, 1),
        ("set", [relation]) => {
            let truth = match ty.kind {
                Kind::Float => ty.encode(1., Rounding::Nearest),
                _ => source.mask() | if source.pair { 0 } else { ty.mask() },
            };
            compare::decode(source, relation, mode, truth)
        }
        ("testp", [class]) => compare::decode_class(ty, class),
        ("cvt", []) => convert::decode(ty, source, mode),
        _ if is_approximate => {
            Some(float::blurred(float::decode(name, &modifiers, ty, mode)?, name, ty, mode))
        }
        _ if ty.kind == Kind::Float => float::decode(name, &modifiers, ty, mode),
        _ if mode != Mode::PLAIN => None,
        _ => integer::decode(name, &modifiers, ty),
    }
}

/// Lifts a function of one lane's operands to a warp.
fn lanewise(scalar: impl Fn([u64; 4]) -> u64 + Send + Sync + 'static) -> Operation {
    #[inline(always)]
    fn apply(scalar: &impl Fn([u64; 4]) -> u64, [a, b, c, d]: [&Lanes; 4]) -> Lanes {
        let mut result = [0; WARP_SIZE];
        for (lane, slot) in result.iter_mut().enumerate() {
            *slot = scalar([a[lane], b[lane], c[lane], d[lane]]);
        }
        result
    }

    // On baseline x86-64, every fused multiply-add and every rounding is a library call.
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma") {
        #[target_feature(enable = "avx2,fma")]
        fn apply_avx2(scalar: &impl Fn([u64; 4]) -> u64, operands: [&Lanes; 4]) -> Lanes {
            apply(scalar, operands)
        }
        // SAFETY: both features were just detected.
        return Box::new(move |operands| unsafe { apply_avx2(&scalar, operands) });
    }
    Box::new(move |operands| apply(&scalar, operands))
}

/// Like [`lanewise`], but applies `scalar` to each half of the operands if `ty` is a pair.
fn halfwise(ty: Type, scalar: impl Fn([u64; 4]) -> u64 + Send + Sync + 'static) -> Operation {
    let low = lanewise(scalar);
    if !ty.pair {
        return low;
    }
    Box::new(move |operands| {
        let shifted = operands.map(|lanes| lanes.map(|value| value >> 16));
        let (low, high) = (low(operands), low(shifted.each_ref()));
        std::array::from_fn(|lane| low[lane] & 0xffff | high[lane] << 16)
    })
}
