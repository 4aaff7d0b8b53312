//! Fused ops, as methods that can take the place of Candle's in a chain of calls.

use std::any::Any;
use std::borrow::Borrow;

use candle::{DType, IndexOp, Module, Result, Tensor, ToUsize2};
use candle_nn::{Conv1d, Conv1dConfig, Conv2d, Conv2dConfig, Linear, Window, ops};

pub trait Ops: Borrow<Tensor> {
    fn mended_add(&self, other: &Tensor) -> Result<Tensor> {
        ops::add(self.borrow(), other)
    }

    fn mended_activate(&self, layer: &(impl Module + Any)) -> Result<Tensor> {
        super::activate(layer, self.borrow())
    }

    fn mended_split_heads(&self, heads: usize) -> Result<Tensor> {
        ops::split_heads(self.borrow(), heads)
    }

    fn mended_head(&self, layer: &Linear) -> Result<Tensor> {
        crate::options::head(self.borrow(), layer)
    }

    fn mended_channels_last(&self) -> Result<Tensor> {
        ops::channels_last(self.borrow())
    }

    fn mended_channels_first(&self) -> Result<Tensor> {
        ops::channels_first(self.borrow())
    }

    /// Each channel times its scale, which is a depthwise convolution of one pixel.
    fn mended_scale_channels(&self, scales: &Tensor) -> Result<Tensor> {
        let config = Conv2dConfig { groups: scales.elem_count(), ..Default::default() };
        Conv2d::new(scales.reshape(((), 1, 1, 1))?, None, config).forward(self.borrow())
    }

    fn mended_image_mean(&self) -> Result<Tensor> {
        ops::adaptive_avg_pool2d(self.borrow(), 1, 1)
    }

    fn mended_conv1d(
        &self,
        kernel: &Tensor,
        padding: usize,
        stride: usize,
        dilation: usize,
        groups: usize,
    ) -> Result<Tensor> {
        let config = Conv1dConfig { padding, stride, dilation, groups, cudnn_fwd_algo: None };
        Conv1d::new(kernel.clone(), None, config).forward(self.borrow())
    }

    fn mended_max_pool2d(&self, window: Window) -> Result<Tensor> {
        ops::max_pool2d(self.borrow(), window)
    }

    fn mended_avg_pool2d(&self, kernel: impl ToUsize2) -> Result<Tensor> {
        let kernel = kernel.to_usize2();
        ops::avg_pool2d(self.borrow(), Window::new(kernel, kernel))
    }

    fn mended_nearest2d(&self, height: usize, width: usize) -> Result<Tensor> {
        ops::upsample_nearest2d(self.borrow(), height, width)
    }

    /// Computes these weights of `expert` again from the router's `logits`, this time in the graph.
    /// `routes` has each expert's rows, in order.
    fn mended_gate(
        &self,
        logits: &Tensor,
        routes: &[Vec<u32>],
        expert: usize,
        among_chosen: bool,
    ) -> Result<Tensor> {
        if !logits.track_op() {
            return Ok(self.borrow().clone());
        }
        let (rows, device) = (&routes[expert], logits.device());
        let mask = rows.iter().flat_map(|row| routes.iter().map(move |of| of.binary_search(row)));
        let mask = mask.map(|at| if at.is_err() && among_chosen { f32::NEG_INFINITY } else { 0.0 });
        let logits = logits.index_select(&Tensor::new(&rows[..], device)?, 0)?;
        let mask = Tensor::from_iter(mask, device)?.reshape(logits.shape())?;
        ops::softmax_last_dim(&(logits.to_dtype(DType::F32)? + mask)?)?.i((.., expert))
    }
}

impl Ops for Tensor {}
