//! The settings of a convolution, and the sizes that follow from them.

use candle_core::{Result, ToUsize2};

use crate::base::{Axis, Check, require};

/// The largest stride, padding or dilation.
const MAX_SETTING: usize = 1 << 30;

/// The settings of a convolution. Each but `groups` is a `usize`, or a `(height, width)` pair.
///
/// Its methods are the functions behind the layers, with PyTorch's shapes. They also take what the
/// layers' configs cannot say: axes that differ, and groups in a transposed 2D convolution.
///
/// ```
/// use candle_core::{DType, Device, Tensor};
/// use candle_fused::Convolution;
///
/// let images = Tensor::zeros((2, 3, 8, 9), DType::F32, &Device::Cpu)?;
/// let weight = Tensor::zeros((4, 3, 3, 1), DType::F32, &Device::Cpu)?;
/// let features = Convolution::new().stride((2, 1)).padding((1, 0)).conv2d(&images, &weight, None)?;
/// assert_eq!(features.dims(), [2, 4, 4, 9]);
/// # Ok::<(), candle_core::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct Convolution {
    stride: [usize; 2],
    padding: [usize; 2],
    dilation: [usize; 2],
    output_padding: [usize; 2],
    groups: usize,
}

impl Default for Convolution {
    fn default() -> Self {
        Self::new()
    }
}

impl Convolution {
    /// A stride and a dilation of 1, no padding, and one group.
    pub fn new() -> Self {
        Self {
            stride: [1; 2],
            padding: [0; 2],
            dilation: [1; 2],
            output_padding: [0; 2],
            groups: 1,
        }
    }

    /// Sets the distance between windows.
    pub fn stride(self, stride: impl ToUsize2) -> Self {
        Self { stride: stride.to_usize2().into(), ..self }
    }

    /// Pads both sides of each axis with this many zeros. A transposed convolution crops as much.
    pub fn padding(self, padding: impl ToUsize2) -> Self {
        Self { padding: padding.to_usize2().into(), ..self }
    }

    /// Sets the distance between the positions of a window.
    pub fn dilation(self, dilation: impl ToUsize2) -> Self {
        Self { dilation: dilation.to_usize2().into(), ..self }
    }

    /// Lengthens the output of a transposed convolution, by less than the stride or the dilation.
    pub fn output_padding(self, output_padding: impl ToUsize2) -> Self {
        Self { output_padding: output_padding.to_usize2().into(), ..self }
    }

    /// Splits the channels into this many groups, each with a convolution of its own.
    pub fn groups(self, groups: usize) -> Self {
        Self { groups, ..self }
    }
}

/// A window slides over *images*, and gives a position of the *features* wherever it stops. A plain
/// convolution goes from images to features, and a transposed one back.
#[derive(Clone, Copy)]
pub(super) struct Geometry {
    pub batch: usize,
    pub groups: usize,
    /// The channels of the images in each group.
    pub image_channels: usize,
    /// Those of the features.
    pub feature_channels: usize,
    pub rows: Axis,
    pub columns: Axis,
}

impl Geometry {
    /// `x` and `weight` have the same rank, 3 or 4.
    pub fn new(
        check: Check,
        settings: Convolution,
        is_transposed: bool,
        x: &[usize],
        weight: &[usize],
    ) -> Result<Self> {
        let groups = settings.groups;
        require!(
            check,
            !weight.contains(&0),
            "weight has shape {weight:?}, expected no empty axis"
        );
        require!(
            check,
            weight[0].is_multiple_of(groups),
            "groups is {groups}, expected a divisor of the first dimension of the weight, {weight:?}"
        );
        let channels = if is_transposed { weight[0] } else { weight[1] * groups };
        require!(
            check,
            x[1] == channels,
            "input has shape {x:?}, expected {channels} channels for a weight of shape {weight:?} and groups = {groups}"
        );
        settings.require_sound(check, is_transposed, x.len() == 3)?;
        let axis = |which: usize, dim: usize| {
            settings.axis(check, which, is_transposed, x[dim], weight[dim])
        };
        let (rows, columns) = match x.len() {
            3 => (Axis::pointwise(1), axis(1, 2)?),
            _ => (axis(0, 2)?, axis(1, 3)?),
        };
        Ok(Self {
            batch: x[0],
            groups,
            image_channels: weight[1],
            feature_channels: weight[0] / groups,
            rows,
            columns,
        })
    }

    pub fn taps(&self) -> usize {
        self.rows.kernel * self.columns.kernel
    }

    pub fn image_plane(&self) -> usize {
        self.rows.size * self.columns.size
    }

    pub fn feature_plane(&self) -> usize {
        self.rows.outputs * self.columns.outputs
    }

    pub fn image_dims(&self) -> [usize; 4] {
        [self.batch, self.groups * self.image_channels, self.rows.size, self.columns.size]
    }

    pub fn feature_dims(&self) -> [usize; 4] {
        [self.batch, self.groups * self.feature_channels, self.rows.outputs, self.columns.outputs]
    }

    pub fn weight_len(&self) -> usize {
        self.groups * self.feature_channels * self.image_channels * self.taps()
    }
}

impl Convolution {
    fn require_sound(self, check: Check, is_transposed: bool, has_one_axis: bool) -> Result<()> {
        for (name, pair, least) in [
            ("stride", self.stride, 1),
            ("padding", self.padding, 0),
            ("dilation", self.dilation, 1),
            ("output_padding", self.output_padding, 0),
        ] {
            for value in pair {
                let fits = (least..=MAX_SETTING).contains(&value);
                require!(check, fits, "{name} is {value}, expected {least} to 2^30");
            }
            require!(
                check,
                !has_one_axis || pair[0] == pair[1],
                "{name} is {pair:?}, expected one number"
            );
        }
        for (which, extra) in self.output_padding.into_iter().enumerate() {
            let limit = self.stride[which].max(self.dilation[which]);
            require!(
                check,
                is_transposed || extra == 0,
                "output_padding is {extra}, expected 0 unless the convolution is transposed"
            );
            require!(
                check,
                extra < limit,
                "output_padding is {extra}, expected less than the stride or the dilation, {limit}"
            );
        }
        Ok(())
    }

    /// Axis 0 or 1, along which the input has this length.
    fn axis(
        self,
        check: Check,
        which: usize,
        is_transposed: bool,
        len: usize,
        kernel: usize,
    ) -> Result<Axis> {
        let [stride, padding, dilation, extra] =
            [self.stride, self.padding, self.dilation, self.output_padding].map(|pair| pair[which]);
        require!(
            check,
            len > 0,
            "input has an axis of length 0, expected only the batch to be empty"
        );
        // Saturated sizes are refused below, or with the output's shape.
        let span = (kernel - 1).saturating_mul(dilation).saturating_add(1);
        let (size, outputs) = if is_transposed {
            let full = (len - 1).saturating_mul(stride).saturating_add(span).saturating_add(extra);
            require!(
                check,
                full > 2 * padding,
                "padding is {padding}, expected less than half of the {full} outputs that it crops"
            );
            (full - 2 * padding, len)
        } else {
            let padded = len + 2 * padding;
            require!(
                check,
                span <= padded,
                "the kernel spans {span}, expected at most the {padded} positions of the padded input"
            );
            (len, (padded - span) / stride + 1)
        };
        Ok(Axis { size, outputs, kernel, stride, padding, dilation })
    }
}
