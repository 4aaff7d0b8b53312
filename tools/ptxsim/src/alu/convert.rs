//! `cvt`.

use super::{Mode, Operation, lanewise};
use crate::number::{Kind, Rounding, Type, round_to_odd};

pub fn decode(to: Type, from: Type, mode: Mode) -> Option<Operation> {
    // `.ftz` applies only to the side that is f32.
    let reading = Mode { flush: mode.flush && from.bits == 32, ..mode };
    let writing = Mode { flush: mode.flush && to.bits == 32, ..mode };
    let read = move |value| {
        let x = reading.read(from, value);
        if mode.integral { mode.rounding.to_integer(x) } else { x }
    };
    let least = -i128::from(to.rank(0));
    let greatest = least + i128::from(to.mask());

    Some(match (to.kind == Kind::Float, from.kind == Kind::Float) {
        (true, true) if to.pair => lanewise(move |[high, low, ..]| {
            writing.write(to, read(high)) << 16 | writing.write(to, read(low))
        }),
        // The next two are in inner loops, where constant types make them several times faster.
        (true, true) if (to, from, mode) == (Type::BF16, Type::F32, Mode::PLAIN) => {
            lanewise(|[a, ..]| Mode::PLAIN.write(Type::BF16, Type::F32.to_f64(a)))
        }
        (true, true) if (to, from) == (Type::F32, Type::F32) && !mode.integral => {
            let mode = Mode { rounding: Rounding::Nearest, ..mode };
            lanewise(move |[a, ..]| mode.write(Type::F32, mode.read(Type::F32, a)))
        }
        (true, true) => lanewise(move |[a, ..]| writing.write(to, read(a))),
        (true, false) if from.bits <= 32 => {
            lanewise(move |[a, ..]| writing.write(to, from.extend(a) as i64 as f64))
        }
        (true, false) => lanewise(move |[a, ..]| {
            let nearest = from.to_i128(a) as f64;
            let error = (from.to_i128(a) - nearest as i128) as f64;
            match to.bits {
                64 => writing.write(to, mode.rounding.correct(nearest, error)),
                _ => writing.write(to, round_to_odd(nearest, error)),
            }
        }),
        (false, true) => lanewise(move |[a, ..]| match read(a) {
            x if x.is_nan() && (to.bits == 64 || from.bits == 64) => to.extend(to.top_bit()),
            x => (x as i128).clamp(least, greatest) as u64,
        }),
        (false, false) if mode.saturate => {
            lanewise(move |[a, ..]| from.to_i128(a).clamp(least, greatest) as u64)
        }
        (false, false) => lanewise(move |[a, ..]| to.extend(from.extend(a))),
    })
}
