//! PTX's scalar types, and conversions between their bit patterns and host numbers.

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    /// Also the untyped `.bN` and predicates.
    Unsigned,
    Signed,
    Float,
}

#[derive(Clone, Copy, PartialEq)]
pub struct Type {
    pub kind: Kind,
    /// The width of one value, also in a pair.
    pub bits: u32,
    exponent_bits: u32,
    /// Two 16-bit floats in one register.
    pub pair: bool,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Rounding {
    Nearest,
    Zero,
    Down,
    Up,
}

impl Rounding {
    #[inline(always)]
    pub fn to_integer(self, x: f64) -> f64 {
        match self {
            Self::Nearest => x.round_ties_even(),
            Self::Zero => x.trunc(),
            Self::Down => x.floor(),
            Self::Up => x.ceil(),
        }
    }

    /// Rounds an exact result, given the f64 nearest to it and the sign of what that left out.
    #[inline(always)]
    pub fn correct(self, nearest: f64, error: f64) -> f64 {
        match self {
            Self::Down if error < 0. => nearest.next_down(),
            Self::Up if error > 0. => nearest.next_up(),
            Self::Zero if error < 0. && nearest > 0. => nearest.next_down(),
            Self::Zero if error > 0. && nearest < 0. => nearest.next_up(),
            _ => nearest,
        }
    }
}

impl Type {
    pub const F16: Self = Self::float(16, 5);
    pub const BF16: Self = Self::float(16, 8);
    /// Only for rounding: in memory it takes the upper bits of an f32.
    pub const TF32: Self = Self::float(19, 8);
    pub const F32: Self = Self::float(32, 8);
    pub const F64: Self = Self::float(64, 11);

    const fn float(bits: u32, exponent_bits: u32) -> Self {
        Self { kind: Kind::Float, bits, exponent_bits, pair: false }
    }

    pub fn parse(name: &str) -> Option<Self> {
        let integer = |kind, bits| Self { kind, bits, exponent_bits: 0, pair: false };
        Some(match name {
            "pred" => integer(Kind::Unsigned, 1),
            "f16" => Self::F16,
            "bf16" => Self::BF16,
            "f16x2" => Self { pair: true, ..Self::F16 },
            "bf16x2" => Self { pair: true, ..Self::BF16 },
            "f32" => Self::F32,
            "f64" => Self::F64,
            _ => match name.split_at_checked(1)? {
                (letter @ ("b" | "u" | "s"), bits @ ("8" | "16" | "32" | "64")) => {
                    let kind = if letter == "s" { Kind::Signed } else { Kind::Unsigned };
                    integer(kind, bits.parse().ok()?)
                }
                _ => return None,
            },
        })
    }

    pub fn bytes(self) -> usize {
        (self.bits as usize / 8) << u32::from(self.pair)
    }

    #[inline(always)]
    pub fn mask(self) -> u64 {
        u64::MAX >> (64 - self.bits)
    }

    #[inline(always)]
    pub fn top_bit(self) -> u64 {
        1 << (self.bits - 1)
    }

    /// Maps integers of this type to `u64`s in the same order. Branch-free, so that it vectorises.
    #[inline(always)]
    pub fn rank(self, value: u64) -> u64 {
        (value & self.mask()) ^ (u64::from(self.kind == Kind::Signed) << (self.bits - 1))
    }

    /// Zero- or sign-extends to 64 bits.
    #[inline(always)]
    pub fn extend(self, value: u64) -> u64 {
        self.rank(value).wrapping_sub(self.rank(0))
    }

    #[inline(always)]
    pub fn to_i128(self, value: u64) -> i128 {
        i128::from(self.rank(value)) - i128::from(self.rank(0))
    }

    #[inline(always)]
    pub fn to_f64(self, value: u64) -> f64 {
        match (self.bits, self.exponent_bits) {
            (64, _) => f64::from_bits(value),
            (32, _) => f32::from_bits(value as u32).into(),
            (_, 8) => f32::from_bits((value as u32) << 16).into(),
            _ => {
                let fraction = (value & 1023) as f64;
                let magnitude = match (value >> 10 & 31) as i32 {
                    0 => fraction * power_of_two(-24),
                    31 if fraction == 0. => f64::INFINITY,
                    31 => f64::NAN,
                    exponent => (fraction + 1024.) * power_of_two(exponent - 25),
                };
                if value & 0x8000 == 0 { magnitude } else { -magnitude }
            }
        }
    }

    /// Rounds `x` to this float type. `x` must be exact or [rounded to odd](round_to_odd).
    #[inline(always)]
    pub fn encode(self, x: f64, rounding: Rounding) -> u64 {
        if self.bits == 64 {
            return x.to_bits();
        }
        if x.is_nan() {
            return self.mask() >> 1; // The one NaN that a GPU produces.
        }
        if self.bits == 32 && rounding == Rounding::Nearest {
            return (x as f32).to_bits().into();
        }
        let fraction_bits = self.bits - 1 - self.exponent_bits;
        let sign = u64::from(x.is_sign_negative()) << (self.bits - 1);
        let infinity = ((1 << self.exponent_bits) - 1) << fraction_bits;
        if x.is_infinite() {
            return sign | infinity;
        }
        let least_exponent = 2 - (1 << (self.exponent_bits - 1));
        let exponent = ((x.to_bits() >> 52 & 2047) as i32 - 1023).max(least_exponent);
        let significand = rounding.to_integer(x * power_of_two(fraction_bits as i32 - exponent));
        // The significand's leading one carries into the exponent field, which completes its bias.
        let magnitude = (((exponent - least_exponent) as u64) << fraction_bits)
            + significand.abs() as u32 as u64;
        let outward = if x > 0. { Rounding::Up } else { Rounding::Down };
        let may_overflow = rounding == Rounding::Nearest || rounding == outward;
        sign | magnitude.min(infinity - u64::from(!may_overflow))
    }

    /// Turns a subnormal into a zero of the same sign, if `enabled`.
    #[inline(always)]
    pub fn flush(self, value: u64, enabled: bool) -> u64 {
        let exponent = (value & (self.top_bit() - 1)) >> (self.bits - 1 - self.exponent_bits);
        if enabled && exponent == 0 { value & self.top_bit() } else { value }
    }
}

#[inline(always)]
fn power_of_two(exponent: i32) -> f64 {
    f64::from_bits(((exponent + 1023) as u64) << 52)
}

/// Rounds `nearest + error` to an odd f64, after which rounding to a narrower type is still exact.
#[inline(always)]
pub fn round_to_odd(nearest: f64, error: f64) -> f64 {
    if !nearest.is_finite() || error == 0. || nearest.to_bits() & 1 == 1 {
        return nearest;
    }
    let outward = (error > 0.) == (nearest > 0.);
    f64::from_bits(nearest.to_bits().wrapping_add_signed(if outward { 1 } else { -1 }))
}

/// Reads a little-endian number of up to eight bytes.
#[inline(always)]
pub fn from_bytes(bytes: &[u8]) -> u64 {
    let mut word = [0; 8];
    word[..bytes.len()].copy_from_slice(bytes);
    u64::from_le_bytes(word)
}
