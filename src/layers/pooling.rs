//! Layers in which each window passes on one of its values.

use candle_core::{Module, Result, Tensor};

use crate::base::Window;
use crate::ops;

/// Takes the largest value of each window, per channel of `[B, C, H, W]`. See [`Window`] for ties.
#[derive(Clone, Copy, Debug)]
pub struct MaxPool2d {
    window: Window,
}

impl MaxPool2d {
    /// A layer with this window.
    pub fn new(window: Window) -> Self {
        Self { window }
    }
}

impl Module for MaxPool2d {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        ops::max_pool2d(x, self.window)
    }
}

/// Takes the value of each window with the smallest `abs(x - target)`, per channel of
/// `[B, C, H, W]`. See [`Window`] for ties.
#[derive(Clone, Copy, Debug)]
pub struct ClosestToTargetPool2d {
    window: Window,
    target: f64,
}

impl ClosestToTargetPool2d {
    /// A layer with this window and a finite target.
    pub fn new(window: Window, target: f64) -> Self {
        Self { window, target }
    }
}

impl Module for ClosestToTargetPool2d {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        ops::closest_to_target_pool2d(x, self.window, self.target)
    }
}

/// Takes all channels of `[B, C, H, W]` from the position of each window whose plain sum over the
/// channels is smallest. It has no weights. See [`Window`] for ties.
#[derive(Clone, Copy, Debug)]
pub struct MinChannelEnergyConv2d {
    window: Window,
}

impl MinChannelEnergyConv2d {
    /// A layer with this window.
    pub fn new(window: Window) -> Self {
        Self { window }
    }
}

impl Module for MinChannelEnergyConv2d {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        ops::min_channel_energy_conv2d(x, self.window)
    }
}
