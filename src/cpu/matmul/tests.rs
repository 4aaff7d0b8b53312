use candle_core::{CpuStorage, DType, Storage};
use half::{bf16, f16};

use super::bands::Word;
use super::bands::tests::every_amx;
use super::blocks::multiply_in_tiles;
use super::dot::{Dot, Plain};
use super::library::Library;
use super::model::Model;
use super::pairs::zip;
use super::tile::{Destination, Grid};
use super::{Factor, Format, Matrix, Pairs, Product};
use crate::cpu::simd::{Bf16Instructions, Real, Simd, on_every_level};

const THIN: [[usize; 3]; 6] =
    [[1, 1, 1], [1, 300, 700], [2, 16, 16], [700, 300, 1], [5, 600, 40], [40, 1, 40]];
const LARGE: [[usize; 3]; 3] = [[101, 601, 37], [53, 19, 1403], [1100, 17, 127]];
pub(super) const TRANSPOSES: [[bool; 2]; 4] =
    [[false, false], [false, true], [true, false], [true, true]];

/// Small whole numbers, so that every sum is exact in any order.
pub(super) fn numbers<A: Real>(len: usize, seed: usize) -> Vec<A> {
    (0..len).map(|at| A::from_f64(((at + seed) * 7919 % 8191 % 7) as f64 - 3.0)).collect()
}

/// The model, and the instructions if this CPU has them, fast or not.
pub(super) fn every_kind_of_pairs() -> Vec<Pairs> {
    [Pairs::Model].into_iter().chain(Bf16Instructions::new().map(Pairs::Hardware)).collect()
}

/// Those, and AMX's.
pub(super) fn formats_of_pairs() -> impl Iterator<Item = Format> {
    let tiles = every_amx().map(|amx| Format::Amx(amx, Word::Bf16));
    every_kind_of_pairs().into_iter().map(Format::Bf16).chain(tiles)
}

pub(super) fn view<T: Copy>(
    data: &[T],
    [rows, columns]: [usize; 2],
    transposed: bool,
) -> Matrix<'_, T> {
    match transposed {
        true => Matrix::new(data, columns, rows).t(),
        false => Matrix::new(data, rows, columns),
    }
}

pub(super) fn by_definition<A: Real>(a: Matrix<A>, b: Matrix<A>) -> Vec<A> {
    let ([rows, depth], columns) = (a.shape, b.shape[1]);
    let at = |matrix: Matrix<A>, row, column| matrix.part([row, column], [1, 1]).data[0];
    let mut sums = vec![A::default(); rows * columns];
    for (position, sum) in sums.iter_mut().enumerate() {
        let (row, column) = (position / columns, position % columns);
        (0..depth).for_each(|step| *sum += at(a, row, step) * at(b, step, column));
    }
    sums
}

fn on_cpu(storage: Storage) -> CpuStorage {
    let Storage::Cpu(storage) = storage else { panic!("the product left the CPU") };
    storage
}

fn assert_every_form_gives<A: Real>(product: Product<A>, expected: &[A], case: &str) {
    let mut values = Vec::new();
    product.write_to(&mut values);
    assert!(values == expected, "{case}");
    product.add_to(&mut values);
    assert!(values.iter().zip(expected).all(|(&twice, &once)| twice == once + once), "{case}");
    let bias = numbers::<A>(product.b.shape()[1], 3);
    let shifted = expected.iter().zip(bias.iter().cycle()).map(|(&sum, &bias)| sum + bias);
    let stored = on_cpu(product.into_storage(A::DTYPE, Some(&bias)).unwrap());
    assert!(stored.as_slice::<A>().unwrap().iter().copied().eq(shifted), "{case}");
}

/// What `multiply` writes over NaNs.
fn written<A: Real>([rows, columns]: [usize; 2], multiply: impl Fn(Destination<A>)) -> Vec<A> {
    let mut product = vec![A::from_f64(f64::NAN); rows * columns];
    multiply(Destination {
        to: Grid { first: product.as_mut_ptr(), stride: columns },
        addend: None,
    });
    product
}

/// Both sizes of tile, whichever this CPU would choose.
fn in_tiles<S: Simd, D: Dot, A: Real>(simd: S, dot: D, a: Matrix<A>, b: Matrix<A>) -> [Vec<A>; 2] {
    [multiply_in_tiles::<S, D, A, 1>, multiply_in_tiles::<S, D, A, 4>].map(|multiply| {
        // SAFETY: the destination is of the right size.
        written([a.shape[0], b.shape[1]], |to| unsafe { multiply(simd, dot, a, b, to) })
    })
}

fn assert_exact<A: Real>([rows, depth, columns]: [usize; 3], transposes: [bool; 2]) {
    let (a, b) = (numbers::<A>(rows * depth, 1), numbers::<A>(depth * columns, 2));
    let (a, b) =
        (view(&a, [rows, depth], transposes[0]), view(&b, [depth, columns], transposes[1]));
    let (expected, case) =
        (by_definition(a, b), format!("{rows} x {depth} x {columns}, {transposes:?}"));
    assert_every_form_gives(Product::of(a, b, Format::F32), &expected, &case);
    // SAFETY: the destination is of the right size.
    let by_gemm = written([rows, columns], |to| unsafe { Library::Gemm.multiply(a, b, to) });
    assert!(by_gemm == expected, "by gemm: {case}");
    on_every_level!(|simd| for product in in_tiles(simd, Plain, a, b) {
        assert!(product == expected, "in tiles: {case}");
    });
}

#[test]
fn products_are_exact_across_slivers_panels_and_blocks() {
    for shape in THIN.into_iter().chain(LARGE) {
        for transposes in TRANSPOSES {
            assert_exact::<f32>(shape, transposes);
            assert_exact::<f64>(shape, transposes);
        }
    }
}

#[test]
fn half_operands_and_results_are_converted_exactly() {
    for ([rows, depth, columns], transposes) in
        THIN.into_iter().chain(LARGE).flat_map(|shape| TRANSPOSES.map(|both| (shape, both)))
    {
        let case = format!("{rows} x {depth} x {columns}, {transposes:?}");
        let (a, b) = (numbers::<f32>(rows * depth, 1), numbers::<f32>(depth * columns, 2));
        let (a_shape, b_shape) = ([rows, depth], [depth, columns]);
        let expected =
            by_definition(view(&a, a_shape, transposes[0]), view(&b, b_shape, transposes[1]));
        let a: Vec<bf16> = a.into_iter().map(bf16::from_f32).collect();
        let b: Vec<f16> = b.into_iter().map(f16::from_f32).collect();
        let a = Factor::BF16(view(&a, a_shape, transposes[0]));
        let b = Factor::F16(view(&b, b_shape, transposes[1]));
        for format in formats_of_pairs().chain([Format::F32]) {
            let product = Product { a, b, format };
            assert_every_form_gives(product, &expected, &case);
            let rounded = on_cpu(product.into_storage(DType::BF16, None).unwrap());
            let rounded = rounded.as_slice::<bf16>().unwrap().iter().copied();
            assert!(rounded.eq(expected.iter().copied().map(bf16::from_f32)), "{case}");
        }
    }
}

/// With all 24 bits in use, and within a factor of two, so that sums of a few rounded products are exact.
fn fractions(len: usize, seed: usize) -> Vec<f32> {
    let fraction = |at: usize| 1.0 + ((at + seed) as f64 * 0.618_033_988_749).fract() as f32;
    (0..len).map(|at| if at % 3 == 0 { -fraction(at) } else { fraction(at) }).collect()
}

#[test]
fn pairs_round_the_operands_and_nothing_else() {
    let (a_shape, b_shape) = ([41, 67], [67, 133]);
    let (a, b) = (fractions(41 * 67, 1), fractions(67 * 133, 2));
    let [rounded_a, rounded_b] = [&a, &b].map(|values| {
        values.iter().map(|&value| bf16::from_f32(value).to_f32()).collect::<Vec<_>>()
    });
    for [left, right] in TRANSPOSES {
        let expected =
            by_definition(view(&rounded_a, a_shape, left), view(&rounded_b, b_shape, right));
        let (a, b) = (view(&a, a_shape, left), view(&b, b_shape, right));
        assert!(by_definition(a, b) != expected);
        for format in formats_of_pairs() {
            assert_every_form_gives(Product::of(a, b, format), &expected, "in pairs");
        }
        let [a_room, b_room] = &mut [None, None];
        let (a, b) = (Factor::Wide(a).zipped(1, a_room), Factor::Wide(b).zipped(0, b_room));
        on_every_level!(|simd| for product in in_tiles(simd, Model, a, b) {
            assert!(product == expected, "in tiles of words");
        });
    }
}

/// Where sums round, the order of the two steps shows. So this checks the model on a CPU that can.
#[test]
fn pairs_keep_special_values_and_agree_with_the_model_bit_for_bit() {
    let scaled = |(at, value): (usize, f32)| value * 2f32.powi(at as i32 % 23 - 11);
    let mut a: Vec<f32> = fractions(40 * 64, 1).into_iter().enumerate().map(scaled).collect();
    let b = fractions(64 * 40, 2);
    // An infinity in the upper half makes a word that looks like a NaN.
    (a[63], a[64], a[128]) = (f32::INFINITY, f32::NAN, 1e-40);
    let multiply = |pairs| {
        let mut product = Vec::new();
        Product::of(Matrix::new(&a, 40, 64), Matrix::new(&b, 64, 40), Format::Bf16(pairs))
            .write_to(&mut product);
        product
    };
    let modelled = multiply(Pairs::Model);
    for product in every_kind_of_pairs().into_iter().map(multiply) {
        assert!(product[..40].iter().all(|sum| sum.is_infinite()));
        assert!(product[40..80].iter().all(|sum| sum.is_nan()));
        assert_eq!(product[80..], modelled[80..]);
    }
}

#[test]
fn words_round_like_the_half_crate() {
    let bits =
        (0..=0xffffu32).flat_map(|high| [0, 0x7fff, 0x8000, 0x8001].map(|low| high << 16 | low));
    let low: Vec<f32> = bits.map(f32::from_bits).collect();
    let (high, mut words) = (&low[5..], vec![0f32; low.len()]);
    zip(&low, high, &mut words);
    for (at, word) in words.iter().map(|word| word.to_bits()).enumerate() {
        for (half, value) in [(word, low[at]), (word >> 16, high.get(at).copied().unwrap_or(0.0))] {
            let (actual, expected) = (bf16::from_bits(half as u16), bf16::from_f32(value));
            assert!(actual.to_bits() == expected.to_bits() || actual.is_nan() && expected.is_nan());
        }
    }
}
