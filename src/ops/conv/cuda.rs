//! The images are unfolded a piece at a time, for cuBLAS to multiply. Depthwise layers have kernels of
//! their own.

use std::ops::Range;

use candle_core::backend::BackendStorage;
use candle_core::{CudaStorage, DType, Layout, Result, Storage, Tensor};

use super::{Conv, Direction, Geometry};
use crate::autograd::{CudaKernel, Storages, cuda_gradients};
use crate::base::{Axis, Fibers, compute_dtype};
use crate::cuda::{Args, Gpu, Input, Matrices, Module, args, module};
use crate::primitives::matmul::beside;

static KERNELS: Module = module!("conv");

/// The elements of a piece's patches, unless one channel of each group of one sample has more. The unit
/// tests have small inputs, and must reach several pieces.
const PIECE: usize = if cfg!(test) { 1 << 8 } else { 1 << 24 };
/// A depthwise weight's gradient is summed in at most this many parts, each at least so long.
const PARTS: usize = 64;
const MIN_PART: usize = 1024;
const WARP: usize = 32;

impl CudaKernel for Conv {
    type Saved = ();

    fn forward(&self, gpu: &Gpu) -> Result<(Storage, ())> {
        let products = Products { gpu, geometry: self.geometry, dtype: self.x.dtype() };
        let y = products.correlate(self.direction, &self.x, &self.weight, self.bias.as_deref())?;
        Ok((Storage::Cuda(y), ()))
    }

    fn backward(&self, gpu: &Gpu, _: &(), dy: &Tensor) -> Result<Storages> {
        let products = Products { gpu, geometry: self.geometry, dtype: dy.dtype() };
        let (mut dx, mut dw, mut db) = (None, None, gpu.gradient_of(self.bias.as_ref())?);
        if self.x.is_wanted() {
            dx = Some(products.correlate(self.direction.reversed(), dy, &self.weight, None)?);
        }
        if self.weight.is_wanted() {
            let [images, features] = self.images_and_features(gpu.input(&self.x)?, gpu.input(dy)?);
            dw = Some(products.pair(&images, &features, self.weight.dtype())?);
        }
        if let Some(db) = &mut db {
            gpu.sum_channels(&gpu.input(dy)?, Fibers::along(dy.dims(), 1), db)?;
        }
        Ok(cuda_gradients([dx, dw, db]))
    }
}

struct Products<'a> {
    gpu: &'a Gpu,
    geometry: Geometry,
    dtype: DType,
}

/// Some samples, and the same channels of each group.
struct Piece {
    window: [Axis; 2],
    groups: usize,
    group_size: usize,
    channels: Range<usize>,
    samples: Range<usize>,
}

impl Piece {
    fn args<'a>(&self, gpu: &'a Gpu) -> Args<'a> {
        let bounds = [&self.channels, &self.samples].map(|range| [range.start, range.len()]);
        args![gpu; self.window.map(Axis::fields), self.groups, self.group_size, bounds]
    }

    fn planes(&self) -> usize {
        self.groups * self.channels.len() * self.samples.len()
    }

    /// The rows and columns of each group's patches.
    fn shape(&self) -> [usize; 2] {
        let [rows, columns] = self.window;
        let windows = self.samples.len() * rows.outputs * columns.outputs;
        [self.channels.len() * rows.kernel * columns.kernel, windows]
    }

    fn matrices(&self) -> Matrices {
        Matrices::new(self.shape()[0], self.shape()[1])
    }

    fn room(&self, gpu: &Gpu, dtype: DType) -> Result<CudaStorage> {
        gpu.buffer(dtype, self.groups * self.shape()[0] * self.shape()[1])
    }
}

fn ranges(len: usize, most: usize) -> impl Iterator<Item = Range<usize>> {
    (0..len).step_by(most.max(1)).map(move |first| first..len.min(first + most.max(1)))
}

impl Products<'_> {
    fn is_depthwise(&self) -> bool {
        self.geometry.image_channels == 1 && self.geometry.groups > 1
    }

    /// The fields of `Depthwise`.
    fn depthwise_args(&self) -> Args<'_> {
        let Geometry { rows, columns, groups, feature_channels, .. } = self.geometry;
        args![self.gpu; rows.fields(), columns.fields(), groups, feature_channels]
    }

    /// The features a few samples at a time. Their patches are the same values with the samples inside.
    fn feature_pieces(&self) -> impl Iterator<Item = Piece> {
        let geometry @ Geometry { batch, groups, feature_channels, .. } = self.geometry;
        let rows = feature_channels.max(geometry.image_channels * geometry.taps());
        ranges(batch, PIECE / groups / rows / geometry.feature_plane()).map(move |samples| Piece {
            window: [1, geometry.feature_plane()].map(Axis::pointwise),
            groups,
            group_size: feature_channels,
            channels: 0..feature_channels,
            samples,
        })
    }

    /// The same samples of the images a few channels at a time, each with its columns of the weight.
    fn image_pieces(&self, features: &Piece) -> impl Iterator<Item = (Piece, Matrices)> {
        let geometry @ Geometry { groups, image_channels, rows, columns, .. } = self.geometry;
        let (taps, samples) = (geometry.taps(), features.samples.clone());
        let weight = Matrices::new(geometry.feature_channels, image_channels * taps);
        ranges(image_channels, PIECE / groups / taps / features.shape()[1]).map(move |channels| {
            let part = weight.skip_columns(channels.start * taps).columns(channels.len() * taps);
            let (window, samples) = ([rows, columns], samples.clone());
            (Piece { window, groups, group_size: image_channels, channels, samples }, part)
        })
    }

    fn unfold(&self, piece: &Piece, tensor: &Input) -> Result<CudaStorage> {
        let (gpu, [rows, columns]) = (self.gpu, piece.window);
        let mut patches = piece.room(gpu, self.dtype)?;
        let span = gpu.span(piece.planes() * rows.outputs * columns.outputs, 1);
        let args = piece.args(gpu).with(tensor).with(&mut patches);
        gpu.over_span(KERNELS.kernel("conv_unfold", self.dtype), span, args)?;
        Ok(patches)
    }

    fn fold(
        &self,
        piece: &Piece,
        patches: &CudaStorage,
        bias: Option<&Input>,
        tensor: &mut CudaStorage,
    ) -> Result<()> {
        let (gpu, [rows, columns]) = (self.gpu, piece.window);
        let span = gpu.span(piece.planes() * rows.size * columns.size, 1);
        let args = piece.args(gpu).with(patches).with(bias).with(tensor);
        gpu.over_span(KERNELS.kernel("conv_fold", self.dtype), span, args)
    }

    fn correlate(
        &self,
        direction: Direction,
        source: &Tensor,
        weight: &Tensor,
        bias: Option<&Tensor>,
    ) -> Result<CudaStorage> {
        let (gpu, groups, wide) = (self.gpu, self.geometry.groups, compute_dtype(self.dtype));
        let len = self.geometry.target_dims(direction).iter().product();
        let mut target = gpu.buffer(self.dtype, len)?;
        let (weight, bias) =
            (beside(weight, self.dtype)?, bias.map(|bias| beside(bias, self.dtype)).transpose()?);
        let (source, weight) = (gpu.input(source)?, gpu.input(&weight)?);
        let bias = gpu.optional(bias.as_ref())?;
        if self.is_depthwise() {
            let name = match direction {
                Direction::Gather => "conv_depthwise_gather",
                Direction::Spread => "conv_depthwise_spread",
            };
            let args = self.depthwise_args().with([&source, &weight]).with(bias.as_ref());
            gpu.over_span(
                KERNELS.kernel(name, self.dtype),
                gpu.span(len, 1),
                args.with(&mut target),
            )?;
            return Ok(target);
        }
        for features in self.feature_pieces() {
            if direction == Direction::Gather {
                let mut sums = features.room(gpu, wide)?;
                for (images, part) in self.image_pieces(&features) {
                    let patches = self.unfold(&images, &source)?;
                    let (rhs, adds) =
                        (((&patches, 0), images.matrices()), images.channels.start > 0);
                    let product = (&mut sums, features.matrices());
                    gpu.multiply(groups, (weight.data(), part), rhs, product, adds)?;
                }
                self.fold(&features, &sums, bias.as_ref(), &mut target)?;
            } else {
                let values = self.unfold(&features, &source)?;
                for (images, part) in self.image_pieces(&features) {
                    let mut patches = images.room(gpu, wide)?;
                    let rhs = ((&values, 0), features.matrices());
                    let product = (&mut patches, images.matrices());
                    gpu.multiply(groups, (weight.data(), part.t()), rhs, product, false)?;
                    self.fold(&images, &patches, bias.as_ref(), &mut target)?;
                }
            }
        }
        Ok(target)
    }

    fn pair(&self, images: &Input, features: &Input, dtype: DType) -> Result<CudaStorage> {
        if self.is_depthwise() {
            return self.pair_depthwise(images, features, dtype);
        }
        let (gpu, len) = (self.gpu, self.geometry.weight_len());
        let mut sums = gpu.buffer(compute_dtype(self.dtype), len)?;
        for feature_piece in self.feature_pieces() {
            let values = self.unfold(&feature_piece, features)?;
            for (image_piece, part) in self.image_pieces(&feature_piece) {
                let patches = self.unfold(&image_piece, images)?;
                gpu.multiply(
                    self.geometry.groups,
                    ((&values, 0), feature_piece.matrices()),
                    ((&patches, 0), image_piece.matrices().t()),
                    (&mut sums, part),
                    feature_piece.samples.start > 0,
                )?;
            }
        }
        if sums.dtype() == dtype {
            Ok(sums)
        } else {
            sums.to_dtype(&Layout::contiguous(len), dtype)
        }
    }

    fn pair_depthwise(
        &self,
        images: &Input,
        features: &Input,
        dtype: DType,
    ) -> Result<CudaStorage> {
        let (gpu, len, wide) = (self.gpu, self.geometry.weight_len(), compute_dtype(self.dtype));
        let windows = self.geometry.batch * self.geometry.feature_plane();
        let part_len = windows.div_ceil(PARTS).max(MIN_PART).next_multiple_of(WARP);
        let parts = windows.div_ceil(part_len);
        let (mut partials, mut sums) = (gpu.buffer(wide, parts * len)?, gpu.buffer(dtype, len)?);
        let args = self.depthwise_args().with([windows, part_len]).with([images, features]);
        let kernel = KERNELS.kernel("conv_depthwise_pair", self.dtype);
        gpu.over_span(kernel, gpu.span(WARP * parts * len, 1), args.with(&mut partials))?;
        gpu.sum_rows(&partials, [parts, len], &mut sums)?;
        Ok(sums)
    }
}
