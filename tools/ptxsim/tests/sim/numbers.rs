//! Arithmetic, against the host's.

use crate::harness::{Buffer, Source, random};

static NUMBERS: Source = Source::new("numbers.cu");

unsafe extern "C" {
    safe fn erf(x: f64) -> f64;
    safe fn erfc(x: f64) -> f64;
}

/// Every triple of the special values, then the ordinary ones.
fn triples<T: Copy>(special: &[T], ordinary: impl Iterator<Item = T>) -> Vec<T> {
    let n = special.len();
    let combinations = (0..n * n * n).flat_map(|i| [i / n / n, i / n % n, i % n]);
    combinations.map(|index| special[index]).chain(ordinary).take(3 * 4096).collect()
}

fn map<T: Copy + Default>(name: &str, x: &[T]) -> impl Iterator<Item = ([T; 3], T)> {
    let (count, y) = (x.len() / 3, Buffer::<T>::unwritten(x.len() / 3));
    NUMBERS.kernel(name).run(count as u32 / 128, 128, &[&Buffer::new(x), &y]).unwrap();
    x.as_chunks().0.iter().copied().zip(y.read(count).unwrap())
}

fn integer(name: &str, expected: fn(u64, u64, u64) -> u64) {
    let special = [0, 1, 31, 32, 1 << 31, u32::MAX.into(), 1 << 32, i64::MAX as u64, u64::MAX];
    let ordinary = random(3 * 4096, 4).into_iter().map(|bits| (bits as i64 >> (bits % 64)) as u64);
    for ([a, b, c], result) in map(name, &triples(&special, ordinary)) {
        assert_eq!(result, expected(a, b, c), "{name}({a:#x}, {b:#x}, {c:#x})");
    }
}

fn reals() -> Vec<f32> {
    let inf = f32::INFINITY;
    let special = [0., -0., 1., -1., 2.5, 1e-7, 1e-40, 65520., -200., 1e30, inf, -inf, f32::NAN];
    let ordinary = random(3 * 4096, 5).into_iter();
    triples(&special, ordinary.map(|bits| bits as i32 as f32 / (1 << (26 + (bits >> 62))) as f32))
}

#[track_caller]
fn assert_close(name: &str, operands: [f64; 3], [result, expected]: [f64; 2], tolerance: [f64; 2]) {
    let [relative, absolute] = tolerance;
    let close =
        expected.is_finite() && (result - expected).abs() <= relative * expected.abs() + absolute;
    let same = result == expected || result.is_nan() && expected.is_nan();
    assert!(close || same, "{name}{operands:?} is {result:e}, not {expected:e}");
}

fn single(name: &str, tolerance: f64, expected: impl Fn(f64, f64, f64) -> f64) {
    for (operands, result) in map(name, &reals()) {
        let operands @ [a, b, c] = operands.map(f64::from);
        let pair = [result, expected(a, b, c) as f32].map(f64::from);
        assert_close(name, operands, pair, [tolerance, tolerance * 1e-37]);
    }
}

/// Checks the f32 and the f64 version, to a few units in the last place.
fn real(name: &str, expected: fn(f64, f64, f64) -> f64) {
    single(&format!("{name}_32"), 6e-7, expected);
    let x: Vec<_> = reals().into_iter().map(f64::from).collect();
    for (operands @ [a, b, c], result) in map(&format!("{name}_64"), &x) {
        assert_close(name, operands, [result, expected(a, b, c)], [1.5e-15, 1e-320]);
    }
}

#[test]
fn every_instruction_is_supported() {
    NUMBERS.assert_fully_supported();
}

fn low(value: u64) -> u64 {
    value & 0xffff_ffff
}

fn signed_low(value: u64) -> i64 {
    (value as i32).into()
}

#[test]
fn integer_arithmetic() {
    integer("divide", |a, b, c| (a / (b | 1)).wrapping_add(a % (c | 1)));
    integer("divide_signed", |a, b, c| {
        ((a as i64 / (b | 2) as i64) ^ (a as i64 % (c | 2) as i64)) as u64
    });
    integer("divide_by_constant", |a, b, c| {
        (a / 1000003 + low(c) / 11).wrapping_add_signed(b as i64 / 7)
    });
    integer("multiply_high", |a, b, c| {
        let unsigned = ((a as u128 * b as u128) >> 64) as u64 ^ (low(a) * low(b)) >> 32;
        let signed = ((a as i64 as i128 * c as i64 as i128) >> 64) as u64;
        unsigned ^ signed ^ (signed_low(b) * signed_low(c)) as u64 >> 32
    });
    integer("multiply_wide", |a, b, c| {
        let sum = (low(b) * low(c)).wrapping_add_signed(signed_low(a) * signed_low(b));
        sum.wrapping_add(a.wrapping_mul(c))
    });
    integer("add_128", |a, b, c| a.wrapping_add(b.overflowing_add(c).1.into()));
    integer("carry_chain", |a, b, c| {
        (low(a) * low(b) + low(c.wrapping_sub((low(a) < low(b)).into()))) >> 32
    });
    integer("extremes", |a, b, c| {
        a.min(b) ^ (b as i64).max(c as i64) as u64 ^ low(signed_low(a).min(signed_low(c)) as u64)
    });
    integer("narrow", |a, b, c| (a as i8 as i64 + b as i16 as i64 + c as u8 as i64) as u64);
    integer("integer_to_float", |a, b, _| {
        u64::from((a as i64 as f32).to_bits()) ^ (b as f64).to_bits()
    });
}

#[test]
fn bit_manipulation() {
    integer("count_bits", |a, b, c| {
        let first_set = if low(b) == 0 { 0 } else { b.trailing_zeros() + 1 };
        ((a as u32).leading_zeros()
            | a.leading_zeros() << 8
            | first_set << 16
            | c.count_ones() << 24)
            .into()
    });
    integer("reverse_bits", |a, b, _| a.reverse_bits() ^ b.reverse_bits() >> 32);
    integer("shifts", |a, b, c| {
        let signed = (b as i64 >> (c % 64)) as u64 ^ low((signed_low(a) >> (b % 32)) as u64);
        a << (b % 64) ^ a >> (c % 64) ^ signed
    });
    integer("funnel_shifts", |a, b, c| {
        let both = b << 32 | low(a);
        both << (c % 32) >> 32 ^ low(both >> (c % 64).min(32))
    });
    integer("permute", |a, b, c| {
        let bytes = (b << 32 | low(a)).to_le_bytes();
        u32::from_le_bytes([0, 4, 8, 12].map(|at| bytes[(c >> at & 7) as usize])).into()
    });
    integer("extract", |a, b, _| a >> 5 & 511 ^ low((signed_low(b) >> 20) as u64));
    integer("insert", |a, b, _| low(b & !0xfff0 | a << 4 & 0xfff0));
    integer("majority_and_select", |a, b, c| low((a & b | c & (a | b)) ^ (a & b | !a & c)));
}

#[test]
fn math_library() {
    real("exp", |a, _, _| a.exp());
    real("expm1", |a, _, _| a.exp_m1());
    real("log", |a, _, _| a.ln());
    real("log1p", |a, _, _| a.ln_1p());
    real("erf", |a, _, _| erf(a));
    real("erfc", |a, _, _| erfc(a));
    real("tanh", |a, _, _| a.tanh());
    real("sqrt", |a, _, _| a.sqrt());
    real("rsqrt", |a, _, _| a.sqrt().recip());
    real("sin", |a, _, _| a.sin());
    real("cos", |a, _, _| a.cos());
    real("pow", |a, b, _| a.powf(b));
    single("fast_exp_32", 4e-6, |a, _, _| a.exp());
}

/// CUDA allows `__fdividef` two units in the last place, so a kernel must not count on an exact one.
#[test]
fn an_approximate_quotient_is_off_by_up_to_one_unit() {
    single("fast_quotient_32", f32::EPSILON.into(), |a, b, _| a / b);
    let operands = reals();
    let quotients = map("fast_quotient_32", &operands);
    assert!(quotients.filter(|&([a, b, _], y)| y.is_normal() && y != a / b).count() > 1000);
}

#[test]
fn float_operations() {
    real("quotient", |a, b, _| a / b);
    real("clamp", |a, b, c| a.max(b).min(c));
    real("copysign", |a, b, c| a.copysign(if b.is_nan() { c } else { b }));
    real("round", |a, b, c| a.round() + 2. * b.floor() + 4. * c.round_ties_even());
    real("truncate", |a, _, _| (a as i32).into());
    real("classify", |a, b, c| {
        let tests =
            [a.is_nan(), a.is_infinite(), a.is_finite(), a < b, a.is_nan() || c.is_nan() || a > c];
        tests.into_iter().rev().fold(0., |sum, test| 2. * sum + f64::from(test))
    });
}

#[test]
fn half_precision() {
    for (ty, fraction_bits, least_exponent) in [("f16", 10, -14), ("bf16", 7, -126)] {
        let round = |x: f64| {
            let exponent = x.abs().log2().floor().clamp(least_exponent.into(), 200.) as i32;
            let step = 2f64.powi(exponent - fraction_bits);
            let rounded = (x / step).round_ties_even() * step;
            if rounded.abs() >= 2f64.powi(2 - least_exponent) { x * f64::INFINITY } else { rounded }
        };
        for route in ["single", "pair", "double"] {
            single(&format!("{ty}_{route}"), 0., |a, _, _| round(a));
        }
        single(&format!("{ty}_product"), 0., |a, b, _| round(round(a) * round(b)));
        single(&format!("{ty}_maximum"), 0., |a, b, _| round(a).max(-round(b)));
    }
}
