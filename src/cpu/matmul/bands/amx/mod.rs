//! Intel's AMX, whose eight registers each hold a small matrix.
//!
//! One kernel serves the [`hardware`] and a software [`model`] of its instructions. The tests run the model
//! on every CPU, and the hardware is used only after it has given the model's results.

#[cfg(all(target_arch = "x86_64", target_os = "linux"))]
mod hardware;
mod model;

use std::sync::LazyLock;

use super::band::{BAND_ROWS, BandChunk, Totals};
use super::panel::PanelChunk;
use super::word::{Line, Word};

/// The rows of a band that one register takes.
const HALF: usize = BAND_ROWS / 2;

/// The operand of LDTILECFG. Registers 0 to 3 are for sums, 4 and 5 for the band, and 6 and 7 for the panel.
#[repr(C, align(64))]
struct Config {
    palette: u8,
    reserved: [u8; 15],
    row_bytes: [u16; 16],
    rows: [u8; 16],
}

static CONFIG: Config = {
    let (mut row_bytes, mut rows, mut register) = ([0; 16], [0; 16], 0);
    while register < 8 {
        row_bytes[register] = 64;
        rows[register] = if register < 6 { HALF as u8 } else { 16 };
        register += 1;
    }
    Config { palette: 1, reserved: [0; 15], row_bytes, rows }
};

/// The instructions, on the registers with these numbers. A matrix in memory has every `step`th line.
trait Instructions {
    /// TILEZERO
    fn zero<const TO: usize>(&mut self);
    /// TILELOADD
    fn load<const TO: usize>(&mut self, lines: &[Line], step: usize);
    /// TILESTORED
    fn store<const FROM: usize>(&mut self, lines: &mut [Line], step: usize);
    /// TDPBF16PS or TDPBSSD
    fn add_product<const TO: usize, const A: usize, const B: usize>(&mut self, word: Word);
}

fn multiply(
    unit: &mut impl Instructions,
    word: Word,
    band: &[BandChunk],
    panel: &[PanelChunk],
) -> Totals {
    unit.zero::<0>();
    unit.zero::<1>();
    unit.zero::<2>();
    unit.zero::<3>();
    for (rows, steps) in band.iter().zip(panel) {
        unit.load::<4>(rows, 1);
        unit.load::<6>(steps.as_flattened(), 2);
        unit.add_product::<0, 4, 6>(word);
        unit.load::<7>(&steps.as_flattened()[1..], 2);
        unit.add_product::<1, 4, 7>(word);
        unit.load::<5>(&rows[HALF..], 1);
        unit.add_product::<2, 5, 6>(word);
        unit.add_product::<3, 5, 7>(word);
    }
    let mut sums = Totals::default();
    let lines = sums.as_flattened_mut();
    unit.store::<0>(lines, 2);
    unit.store::<1>(&mut lines[1..], 2);
    unit.store::<2>(&mut lines[2 * HALF..], 2);
    unit.store::<3>(&mut lines[2 * HALF + 1..], 2);
    sums
}

#[derive(Clone, Copy)]
pub(crate) enum Amx {
    #[cfg(all(target_arch = "x86_64", target_os = "linux"))]
    Hardware(hardware::Permit),
    Model,
}

#[cfg(test)]
thread_local! {
    /// Sends this thread's products down the routes of a CPU that has AMX.
    pub(crate) static AS_IF_WITH_AMX: std::cell::Cell<bool> = const { std::cell::Cell::new(false) };
}

impl Amx {
    /// The hardware, if this process may use it and it has passed its check.
    pub fn trusted() -> Option<Self> {
        static TRUSTED: LazyLock<Option<Amx>> = LazyLock::new(|| {
            Amx::hardware().filter(|&amx| {
                agrees_with_model(|word, band, panel| {
                    let _tiles = amx.configure();
                    amx.multiply(word, band, panel)
                })
            })
        });
        #[cfg(test)]
        if AS_IF_WITH_AMX.get() {
            return Some(Self::Model);
        }
        *TRUSTED
    }

    pub(super) fn hardware() -> Option<Self> {
        #[cfg(all(target_arch = "x86_64", target_os = "linux"))]
        return hardware::Permit::ask().map(Self::Hardware);
        #[cfg(not(all(target_arch = "x86_64", target_os = "linux")))]
        None
    }

    /// Sets up this thread's registers, until the result is dropped.
    pub(super) fn configure(self) -> Option<impl Sized> {
        #[cfg(all(target_arch = "x86_64", target_os = "linux"))]
        return if let Self::Hardware(permit) = self { Some(permit.configure()) } else { None };
        #[cfg(not(all(target_arch = "x86_64", target_os = "linux")))]
        None::<()>
    }

    /// The sums in f32, or as the bits of 32-bit integers. The registers must be configured.
    pub(super) fn multiply(self, word: Word, band: &[BandChunk], panel: &[PanelChunk]) -> Totals {
        match self {
            #[cfg(all(target_arch = "x86_64", target_os = "linux"))]
            Self::Hardware(mut permit) => multiply(&mut permit, word, band, panel),
            Self::Model => multiply(&mut model::Model::default(), word, band, panel),
        }
    }
}

/// Whether `candidate` gives the model's bits for both kinds of word. The terms are small whole numbers, so
/// their sums are exact in any order.
pub(super) fn agrees_with_model(
    candidate: impl Fn(Word, &[BandChunk], &[PanelChunk]) -> Totals,
) -> bool {
    [Word::Bf16, Word::Int8].into_iter().all(|word| {
        let mut state = 1u32;
        let mut term = || {
            state = state.wrapping_mul(1_664_525).wrapping_add(1_013_904_223);
            (state >> 24) as i8
        };
        let mut fill = |lines: &mut [Line]| {
            for bits in lines.as_flattened_mut() {
                let mut bf16 = || f32::from(term()).to_bits() >> 16;
                *bits = f32::from_bits(match word {
                    Word::Bf16 => bf16() | bf16() << 16,
                    _ => u32::from_le_bytes([(); 4].map(|()| term().cast_unsigned())),
                });
            }
        };
        let (mut band, mut panel) = ([BandChunk::default(); 3], [PanelChunk::default(); 3]);
        fill(band.as_flattened_mut());
        fill(panel.as_flattened_mut().as_flattened_mut());
        let bits = |sums: Totals| sums.map(|lines| lines.map(|line| line.map(f32::to_bits)));
        bits(candidate(word, &band, &panel)) == bits(Amx::Model.multiply(word, &band, &panel))
    })
}
