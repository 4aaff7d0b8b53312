//! AMX's instructions. Stable Rust has them only in assembly, and the compiler never touches their registers.

use std::arch::asm;
use std::arch::x86_64::__cpuid_count;

use super::{CONFIG, Instructions};
use crate::cpu::matmul::bands::word::Line;
use crate::cpu::matmul::bands::word::Word;

/// Proof that the CPU has AMX for bf16 and int8, and that Linux lets this process use it.
#[derive(Clone, Copy)]
pub(crate) struct Permit(());

/// Releases the registers when it is dropped, so that the kernel need not save them at each switch.
pub(super) struct Configured(());

impl Permit {
    pub(super) fn ask() -> Option<Self> {
        const BF16_TILES_AND_INT8: u32 = 1 << 22 | 1 << 24 | 1 << 25;
        const ARCH_REQ_XCOMP_PERM: libc::c_long = 0x1023;
        const XFEATURE_XTILEDATA: libc::c_long = 18;
        let has_amx = is_x86_feature_detected!("avx512f")
            && __cpuid_count(7, 0).edx & BF16_TILES_AND_INT8 == BF16_TILES_AND_INT8;
        // SAFETY: the call takes two integers. It fails unless the kernel has enabled these registers.
        let request = || unsafe {
            libc::syscall(libc::SYS_arch_prctl, ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA)
        };
        (has_amx && request() == 0).then_some(Self(()))
    }

    pub(super) fn configure(self) -> Configured {
        // SAFETY: `self` proves that the instruction exists, and it reads the 64 bytes of a valid config.
        unsafe { asm!("ldtilecfg [{}]", in(reg) &raw const CONFIG, options(nostack, readonly)) };
        Configured(())
    }
}

impl Drop for Configured {
    fn drop(&mut self) {
        // SAFETY: a permit has made this.
        unsafe { asm!("tilerelease", options(nostack, nomem)) }
    }
}

fn assert_holds(register: usize, lines: &[Line], step: usize) {
    assert!((usize::from(CONFIG.rows[register]) - 1) * step < lines.len());
}

impl Instructions for Permit {
    #[inline(always)]
    fn zero<const TO: usize>(&mut self) {
        // SAFETY: `self` proves that the instruction exists, and it touches no memory.
        unsafe { asm!("tilezero tmm{}", const TO, options(nostack, nomem)) }
    }

    #[inline(always)]
    fn load<const TO: usize>(&mut self, lines: &[Line], step: usize) {
        assert_holds(TO, lines, step);
        // SAFETY: likewise, and it reads a line for each row.
        unsafe {
            asm!("tileloadd tmm{}, [{} + {}]", const TO, in(reg) lines.as_ptr(), in(reg) 64 * step, options(nostack, readonly))
        }
    }

    #[inline(always)]
    fn store<const FROM: usize>(&mut self, lines: &mut [Line], step: usize) {
        assert_holds(FROM, lines, step);
        // SAFETY: likewise, and it writes a line for each row.
        unsafe {
            asm!("tilestored [{} + {}], tmm{}", in(reg) lines.as_mut_ptr(), in(reg) 64 * step, const FROM, options(nostack))
        }
    }

    #[inline(always)]
    fn add_product<const TO: usize, const A: usize, const B: usize>(&mut self, word: Word) {
        // SAFETY: `self` proves that the instructions exist, and they touch no memory.
        unsafe {
            match word {
                Word::Int8 => {
                    asm!("tdpbssd tmm{}, tmm{}, tmm{}", const TO, const A, const B, options(nostack, nomem))
                }
                _ => {
                    asm!("tdpbf16ps tmm{}, tmm{}, tmm{}", const TO, const A, const B, options(nostack, nomem))
                }
            }
        }
    }
}
