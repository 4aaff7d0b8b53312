//! AMX in software, after the pseudocode in Intel's manual.

use super::{CONFIG, Instructions};
use crate::cpu::matmul::bands::word::Line;
use crate::cpu::matmul::bands::word::Word;

#[derive(Default)]
pub(super) struct Model {
    registers: [[[u32; 16]; 16]; 8],
}

/// The rows of a register, and the words in each.
fn shape(register: usize) -> [usize; 2] {
    [CONFIG.rows[register].into(), usize::from(CONFIG.row_bytes[register]) / 4]
}

impl Instructions for Model {
    fn zero<const TO: usize>(&mut self) {
        self.registers[TO] = Default::default();
    }

    fn load<const TO: usize>(&mut self, lines: &[Line], step: usize) {
        for row in 0..shape(TO)[0] {
            self.registers[TO][row] = lines[row * step].map(f32::to_bits);
        }
    }

    fn store<const FROM: usize>(&mut self, lines: &mut [Line], step: usize) {
        for row in 0..shape(FROM)[0] {
            lines[row * step] = self.registers[FROM][row].map(f32::from_bits);
        }
    }

    fn add_product<const TO: usize, const A: usize, const B: usize>(&mut self, word: Word) {
        let ([rows, columns], depth) = (shape(TO), shape(A)[1]);
        // The hardware raises an exception otherwise.
        assert!(
            shape(A)[0] == rows && shape(B) == [depth, columns] && TO != A && TO != B && A != B
        );
        let (a, b) = (self.registers[A], self.registers[B]);
        for (sums, a) in self.registers[TO].iter_mut().zip(a).take(rows) {
            for (column, sum) in sums.iter_mut().enumerate() {
                let words = std::array::from_fn(|step| [a[step], b[step][column]]);
                *sum = if word == Word::Int8 {
                    add_bytes(*sum, words)
                } else {
                    add_pairs(*sum, words)
                };
            }
        }
    }
}

fn add_bytes(sum: u32, words: [[u32; 2]; 16]) -> u32 {
    let signed = |word: u32| word.to_le_bytes().map(|byte| i32::from(byte.cast_signed()));
    let terms = words.into_iter().flat_map(|[a, b]| signed(a).into_iter().zip(signed(b)));
    terms.fold(sum, |sum, (a, b)| sum.wrapping_add_signed(a * b))
}

/// The lower and the upper halves have a sum each. Subnormals count as zero.
fn add_pairs(sum: u32, words: [[u32; 2]; 16]) -> u32 {
    let flush = |value: f32| if value.is_subnormal() { 0f32.copysign(value) } else { value };
    let [lower, upper] = [0, 16].map(|shift| {
        let half = |word: u32| flush(f32::from_bits(word >> shift << 16));
        words.into_iter().fold(0.0, |sum, [a, b]| flush(half(a).mul_add(half(b), sum)))
    });
    flush(flush(f32::from_bits(sum)) + flush(lower + upper)).to_bits()
}
