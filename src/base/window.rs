//! The geometry of sliding windows.

use std::ops::Range;

use candle_core::{Result, ToUsize2};

use super::{Check, require};

/// The largest kernel, stride, padding or dilation.
const MAX_SETTING: usize = 1 << 16;
/// The CPU kernels count a window's positions in f32 lanes.
const MAX_AREA: usize = 1 << 23;

/// The windows of a pooling layer. Each setting is a `usize`, or a `(height, width)` pair.
///
/// The output size is that of PyTorch's `max_pool2d`. Where a layer selects, the first position in
/// row-major order wins a tie, a NaN beats every number, and padding never wins. The gradient goes
/// to the winner, and adds up where windows overlap.
///
/// It is an error if the kernel, stride or dilation is zero, if a setting is above 65,536, if the
/// kernel has more than 2²³ positions, if it is larger than the padded input, or if some window
/// sees only padding.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct Window {
    kernel: (usize, usize),
    stride: (usize, usize),
    padding: (usize, usize),
    dilation: (usize, usize),
    ceil_mode: bool,
}

impl Window {
    /// Windows of size `kernel`, `stride` apart, with no padding.
    pub fn new(kernel: impl ToUsize2, stride: impl ToUsize2) -> Self {
        Self {
            kernel: kernel.to_usize2(),
            stride: stride.to_usize2(),
            padding: (0, 0),
            dilation: (1, 1),
            ceil_mode: false,
        }
    }

    /// Pads both sides of each axis by this much.
    pub fn padding(self, padding: impl ToUsize2) -> Self {
        Self { padding: padding.to_usize2(), ..self }
    }

    /// Sets the distance between the positions of a window.
    pub fn dilation(self, dilation: impl ToUsize2) -> Self {
        Self { dilation: dilation.to_usize2(), ..self }
    }

    /// Keeps a last window that runs past the padding, if it starts before the end of the input.
    pub fn ceil_mode(self, ceil_mode: bool) -> Self {
        Self { ceil_mode, ..self }
    }

    /// The vertical and the horizontal axis, over an input of this size.
    pub(crate) fn axes(self, check: Check, height: usize, width: usize) -> Result<[Axis; 2]> {
        let Self { kernel, stride, padding, dilation, ceil_mode } = self;
        for (name, pair, least) in [
            ("kernel", kernel, 1),
            ("stride", stride, 1),
            ("padding", padding, 0),
            ("dilation", dilation, 1),
        ] {
            let fits = [pair.0, pair.1].iter().all(|value| (least..=MAX_SETTING).contains(value));
            require!(check, fits, "{name} is {pair:?}, expected {least} to {MAX_SETTING}");
        }
        require!(
            check,
            kernel.0.saturating_mul(kernel.1) <= MAX_AREA,
            "kernel is {kernel:?}, expected at most {MAX_AREA} positions"
        );
        let axis = |name: &str, size: usize, [kernel, stride, padding, dilation]: [usize; 4]| {
            let (extent, padded) = ((kernel - 1) * dilation + 1, size + 2 * padding);
            // Like PyTorch, ceil mode takes a window that overhangs by less than a stride.
            let Some(room) = (padded + if ceil_mode { stride - 1 } else { 0 }).checked_sub(extent)
            else {
                candle_core::bail!(
                    "{}: the window spans {extent}, expected at most the padded {name} of the input, {padded}",
                    check.0
                )
            };
            let starts_past_input =
                ceil_mode && room >= stride && room / stride * stride >= size + padding;
            let axis = Axis {
                size,
                outputs: room / stride + usize::from(!starts_past_input),
                kernel,
                stride,
                padding,
                dilation,
            };
            // Any other window starts on the input.
            let mut outer =
                (0..axis.outputs.min(padding.div_ceil(stride))).chain([axis.outputs - 1]);
            require!(
                check,
                outer.all(|output| !axis.taps(output).is_empty()),
                "padding is {padding}, so a window covers only padding along the input's {name} of {size}; expected every window to overlap the input"
            );
            Ok(axis)
        };
        Ok([
            axis("height", height, [kernel.0, stride.0, padding.0, dilation.0])?,
            axis("width", width, [kernel.1, stride.1, padding.1, dilation.1])?,
        ])
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Axis {
    pub size: usize,
    pub outputs: usize,
    pub kernel: usize,
    pub stride: usize,
    pub padding: usize,
    pub dilation: usize,
}

impl Axis {
    /// A window of one position, at each of `size`.
    pub fn pointwise(size: usize) -> Self {
        Self { size, outputs: size, kernel: 1, stride: 1, padding: 0, dilation: 1 }
    }

    pub fn is_pointwise(self) -> bool {
        (self.kernel, self.stride, self.padding, self.outputs) == (1, 1, 0, self.size)
    }

    /// Only taps that are a multiple of this far apart can cover the same position, from different
    /// windows: stride / gcd(stride, dilation).
    pub fn tap_period(self) -> usize {
        let (mut divisor, mut rest) = (self.stride, self.dilation);
        while rest > 0 {
            (divisor, rest) = (rest, divisor % rest);
        }
        self.stride / divisor
    }

    /// The fields of the `Axis` in axis.cuh.
    #[cfg(feature = "cuda")]
    pub fn fields(self) -> [i64; 9] {
        let Self { size, outputs, kernel, stride, padding, dilation, .. } = self;
        let reciprocal =
            |divisor: usize| (u64::MAX / divisor.max(1) as u64).wrapping_add(1) as usize;
        let [per_size, per_outputs, per_stride] = [size, outputs, stride].map(reciprocal);
        [size, outputs, kernel, stride, padding, dilation, per_size, per_outputs, per_stride]
            .map(|field| field as i64)
    }

    /// The input position of a window's `tap`. In the padding before the input, it wraps around.
    #[inline(always)]
    pub fn position(self, output: usize, tap: usize) -> usize {
        (output * self.stride + tap * self.dilation).wrapping_sub(self.padding)
    }

    /// The windows in which `tap` is not padding.
    pub fn outputs_with(self, tap: usize) -> Range<usize> {
        let outputs_before = |limit: usize| {
            limit.saturating_sub(tap * self.dilation).div_ceil(self.stride).min(self.outputs)
        };
        outputs_before(self.padding)..outputs_before(self.padding + self.size)
    }

    /// The taps of a window that are not padding.
    pub fn taps(self, output: usize) -> Range<usize> {
        let taps_before = |limit: usize| {
            limit.saturating_sub(output * self.stride).div_ceil(self.dilation).min(self.kernel)
        };
        taps_before(self.padding)..taps_before(self.padding + self.size)
    }
}
