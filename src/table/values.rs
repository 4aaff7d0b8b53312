//! Inputs that are the same on every machine and with every version of every crate.

use candle_core::{DType, Device, Result, Tensor};

/// SplitMix64. The fixtures depend on its output, which `rand` does not promise to keep.
pub struct Random(pub u64);

impl Random {
    /// A number from 0 up to 1.
    pub fn unit(&mut self) -> f64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ self.0 >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ mixed >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        ((mixed ^ mixed >> 31) >> 11) as f64 / (1u64 << 53) as f64
    }

    pub fn below(&mut self, bound: usize) -> usize {
        (self.unit() * bound as f64) as usize
    }

    pub fn pick<T: Copy>(&mut self, options: &[T]) -> T {
        options[self.below(options.len())]
    }

    pub fn flip(&mut self) -> bool {
        self.unit() < 0.5
    }
}

#[derive(Clone, Copy)]
pub enum Values {
    Between(f64, f64),
    /// Multiples of 1/16, of either sign and never zero.
    Sixteenths,
    /// Whole numbers from the first to the second.
    Whole(i32, i32),
    /// A few whole numbers, minus infinity, and a NaN at every 53rd place.
    Ties,
    /// Where activations have kinks, and where their exponentials overflow.
    Kinks,
    /// An attention mask: a third of it is minus infinity, and so is the whole of its second row.
    Mask,
    /// Indices below the bound.
    Below(usize),
    /// The same, with every third one -100.
    SomeIgnored(usize),
}

impl Values {
    pub fn tensor(
        self,
        dims: &[usize],
        seed: u64,
        dtype: DType,
        device: &Device,
    ) -> Result<Tensor> {
        if dims.contains(&0) {
            return Tensor::zeros(dims, dtype, device);
        }
        let mut random = Random(seed << 32);
        let value = |position: usize| match self {
            Self::Between(low, high) => low + (high - low) * random.unit(),
            Self::Sixteenths => {
                (4 + random.below(20)) as f64 / if random.flip() { 16.0 } else { -16.0 }
            }
            Self::Whole(low, high) => {
                f64::from(low) + random.below((high - low + 1) as usize) as f64
            }
            Self::Ties if position % 53 == 7 => f64::NAN,
            Self::Ties => random.pick(&[f64::NEG_INFINITY, -1.0, 0.0, 0.0, 1.0, 1.0, 2.0]),
            Self::Kinks => [-200.0, -95.0, -3.0, 0.0, 3.0, 6.0, 12.0, 95.0, 200.0][position % 9],
            Self::Mask if position / dims.last().unwrap_or(&1) == 1 || random.below(3) == 0 => {
                f64::NEG_INFINITY
            }
            Self::Mask => random.unit(),
            Self::SomeIgnored(_) if position % 3 == 1 => -100.0,
            Self::Below(bound) | Self::SomeIgnored(bound) => random.below(bound) as f64,
        };
        let values: Vec<f64> = (0..dims.iter().product()).map(value).collect();
        Tensor::from_vec(values, dims, &Device::Cpu)?.to_dtype(dtype)?.to_device(device)
    }
}
