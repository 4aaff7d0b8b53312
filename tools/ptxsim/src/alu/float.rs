//! Floating-point arithmetic.

use super::{Mode, Operation, halfwise, lanewise};
use crate::number::{Rounding, Type, round_to_odd};

pub fn decode(name: &str, modifiers: &[&str], ty: Type, mode: Mode) -> Option<Operation> {
    let sign = if ty.pair { 0x8000_8000 } else { ty.top_bit() };
    let rounding = mode.rounding;
    let native = ty == Type::F32 && mode == Mode::PLAIN;
    let wide = ty == Type::F64;
    Some(match (name, modifiers) {
        ("add", []) if native => in_f32(|[a, b, _]| a + b),
        ("sub", []) if native => in_f32(|[a, b, _]| a - b),
        ("mul", []) if native => in_f32(|[a, b, _]| a * b),
        ("fma" | "mad", []) if native => in_f32(|[a, b, c]| a.mul_add(b, c)),

        ("add", []) if wide => in_f64(ty, mode, move |[a, b, _]| wide_sum(a, b, rounding)),
        ("sub", []) if wide => in_f64(ty, mode, move |[a, b, _]| wide_sum(a, -b, rounding)),
        ("mul", []) if wide => {
            in_f64(ty, mode, move |[a, b, _]| rounding.correct(a * b, a.mul_add(b, -(a * b))))
        }
        _ if wide && rounding != Rounding::Nearest => return None,
        ("fma" | "mad", []) if wide => in_f64(ty, mode, |[a, b, c]| a.mul_add(b, c)),

        // A product of narrower floats is exact in f64.
        ("add", []) => in_f64(ty, mode, move |[a, b, _]| narrow_sum(a, b, rounding)),
        ("sub", []) => in_f64(ty, mode, move |[a, b, _]| narrow_sum(a, -b, rounding)),
        ("mul", []) => in_f64(ty, mode, |[a, b, _]| a * b),
        ("fma" | "mad", []) => in_f64(ty, mode, move |[a, b, c]| narrow_sum(a * b, c, rounding)),

        ("div", []) => in_f64(ty, mode, |[a, b, _]| a / b),
        ("min", []) => in_f64(ty, mode, |[a, b, _]| minimum(a, b)),
        ("max", []) => in_f64(ty, mode, |[a, b, _]| -minimum(-a, -b)),
        ("min", ["NaN"]) => in_f64(ty, mode, |[a, b, _]| minimum_or_nan(a, b)),
        ("max", ["NaN"]) => in_f64(ty, mode, |[a, b, _]| -minimum_or_nan(-a, -b)),
        ("neg", []) if !mode.flush => lanewise(move |[a, ..]| a ^ sign),
        ("abs", []) if !mode.flush => lanewise(move |[a, ..]| a & !sign),
        ("neg", []) => in_f64(ty, mode, |[a, ..]| -a),
        ("abs", []) => in_f64(ty, mode, |[a, ..]| a.abs()),
        ("copysign", []) => lanewise(move |[a, b, ..]| a & sign | b & !sign),
        (_, []) => {
            let function: fn(f64) -> f64 = match name {
                "rcp" => f64::recip,
                "sqrt" => f64::sqrt,
                "rsqrt" => |x| x.sqrt().recip(),
                "ex2" => f64::exp2,
                "lg2" => f64::log2,
                "sin" => f64::sin,
                "cos" => f64::cos,
                "tanh" => f64::tanh,
                _ => return None,
            };
            in_f64(ty, mode, move |[a, ..]| function(a))
        }
        _ => return None,
    })
}

/// `exact` with an error near the bound that PTX gives for its approximate form. Which way it errs depends
/// on the operand. Powers of two, zeros, infinities and NaN stay as they are, as on a GPU.
pub fn blurred(exact: Operation, name: &str, ty: Type, mode: Mode) -> Operation {
    let ulps: u64 = match (name, ty) {
        ("tanh", Type::F32) => 1 << 12,
        // With its rounding, one more would pass their bound of 1.
        ("rcp" | "sqrt", Type::F32) => return exact,
        (_, Type::F32) => 1,
        // These give only the upper half of the bits, to start an iteration from.
        (_, Type::F64) if mode.flush => {
            return Box::new(move |operands| exact(operands).map(|x| x >> 32 << 32));
        }
        _ => return exact,
    };
    Box::new(move |operands| {
        let mut results = exact(operands);
        for (result, operand) in results.iter_mut().zip(operands[0]) {
            if f32::from_bits(*result as u32).is_normal() && *result & 0x7f_ffff != 0 {
                let steps = u64::from((*operand as u32).wrapping_mul(0x9e37_79b1) >> 16) % 3;
                *result = *result + steps * ulps - ulps;
            }
        }
        results
    })
}

fn in_f32(function: impl Fn([f32; 3]) -> f32 + Send + Sync + 'static) -> Operation {
    lanewise(move |[a, b, c, _]| {
        let read = |value| f32::from_bits(value as u32);
        let x = function([read(a), read(b), read(c)]);
        u64::from(if x.is_nan() { 0x7fff_ffff } else { x.to_bits() })
    })
}

/// Computes in f64 and rounds the result to `ty`.
fn in_f64(
    ty: Type,
    mode: Mode,
    function: impl Fn([f64; 3]) -> f64 + Send + Sync + 'static,
) -> Operation {
    // A macro and not a function, so that a constant type folds away inside the lane loop.
    macro_rules! scalar {
        ($ty:expr, $mode:expr) => {
            move |[a, b, c, _]: [u64; 4]| {
                let operands = [$mode.read($ty, a), $mode.read($ty, b), $mode.read($ty, c)];
                $mode.write($ty, function(operands))
            }
        };
    }
    if ty == Type::F32 {
        lanewise(scalar!(Type::F32, mode))
    } else if ty == Type::F64 && mode == Mode::PLAIN {
        lanewise(scalar!(Type::F64, Mode::PLAIN))
    } else {
        halfwise(ty, scalar!(ty, mode))
    }
}

/// The nearest f64 to `a + b`, and the exact remainder.
#[inline(always)]
fn two_sum(a: f64, b: f64, rounding: Rounding) -> (f64, f64) {
    // The double negation gives an exact zero the minus sign that rounding down calls for.
    let sum = if rounding == Rounding::Down { -(-a - b) } else { a + b };
    (sum, (a - (sum - (sum - a))) + (b - (sum - a)))
}

#[inline(always)]
fn wide_sum(a: f64, b: f64, rounding: Rounding) -> f64 {
    let (sum, error) = two_sum(a, b, rounding);
    rounding.correct(sum, error)
}

#[inline(always)]
fn narrow_sum(a: f64, b: f64, rounding: Rounding) -> f64 {
    let (sum, error) = two_sum(a, b, rounding);
    round_to_odd(sum, error)
}

/// Unlike `f64::min`, puts -0 below +0.
#[inline(always)]
fn minimum(a: f64, b: f64) -> f64 {
    if a == b { f64::from_bits(a.to_bits() | b.to_bits()) } else { a.min(b) }
}

#[inline(always)]
fn minimum_or_nan(a: f64, b: f64) -> f64 {
    if a.is_nan() || b.is_nan() { f64::NAN } else { minimum(a, b) }
}
