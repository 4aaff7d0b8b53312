//! Convolutions along one or two axes, plain or transposed.
//!
//! Each layer dereferences to candle-nn's, and converts to and from it. The `cudnn_fwd_algo` of a
//! config has no effect. [`Convolution`] has the same ops as functions.

use candle_core::{Module, Result, Tensor};
use candle_nn::VarBuilder;
pub use candle_nn::conv::*;

use super::initial_values::seeded;
use super::stock::wraps_stock;
use crate::base::{Check, require};
use crate::ops::conv::Convolution;

macro_rules! layer {
    (
        $(#[$doc:meta])* $name:ident($config:ident), $op:ident, $no_bias:ident,
        |$settings:ident| groups: $groups:expr, output_padding: $output_padding:expr
    ) => {
        $(#[$doc])*
        #[derive(Clone, Debug)]
        pub struct $name(candle_nn::$name);
        wraps_stock!($name);

        impl $name {
            /// A layer with this weight, and a bias that has a value for each output channel.
            pub fn new(weight: Tensor, bias: Option<Tensor>, config: $config) -> Self {
                Self(candle_nn::$name::new(weight, bias, config))
            }

            /// The stride, the padding and the other settings.
            pub fn config(&self) -> &$config {
                self.0.config()
            }

            /// The filters.
            pub fn weight(&self) -> &Tensor {
                self.0.weight()
            }

            /// The shift, if there is one.
            pub fn bias(&self) -> Option<&Tensor> {
                self.0.bias()
            }
        }

        impl Module for $name {
            fn forward(&self, x: &Tensor) -> Result<Tensor> {
                let $settings = self.config();
                Convolution::new()
                    .stride($settings.stride)
                    .padding($settings.padding)
                    .dilation($settings.dilation)
                    .groups($groups)
                    .output_padding($output_padding)
                    .$op(x, self.weight(), self.bias())
            }
        }

        layer!(@builder $name($config), $op, "the keys `weight` and `bias`", |$settings| $groups);
        layer!(@builder $name($config), $no_bias, "the key `weight`", |$settings| $groups);
    };
    (@builder $name:ident($config:ident), $builder:ident, $keys:literal, |$settings:ident| $groups:expr) => {
        #[doc = concat!("Loads or creates a [`", stringify!($name), "`] with ", $keys, ".")]
        pub fn $builder(
            in_channels: usize,
            out_channels: usize,
            kernel_size: usize,
            $settings: $config,
            vb: VarBuilder,
        ) -> Result<$name> {
            require_sizes(Check(stringify!($builder)), [in_channels, out_channels], kernel_size, $groups)?;
            candle_nn::$builder(in_channels, out_channels, kernel_size, $settings, seeded(vb)).map($name)
        }
    };
}

layer! {
    /// Convolves `[batch, in, length]` with a weight of `[out, in / groups, kernel]`.
    Conv1d(Conv1dConfig), conv1d, conv1d_no_bias,
    |cfg| groups: cfg.groups, output_padding: 0
}

layer! {
    /// Convolves `[batch, in, height, width]` with a weight of `[out, in / groups, rows, columns]`.
    Conv2d(Conv2dConfig), conv2d, conv2d_no_bias,
    |cfg| groups: cfg.groups, output_padding: 0
}

layer! {
    /// The transpose of a [`Conv1d`], with a weight of `[in, out / groups, kernel]`.
    ConvTranspose1d(ConvTranspose1dConfig), conv_transpose1d, conv_transpose1d_no_bias,
    |cfg| groups: cfg.groups, output_padding: cfg.output_padding
}

layer! {
    /// The transpose of a [`Conv2d`], with a weight of `[in, out, rows, columns]`.
    ConvTranspose2d(ConvTranspose2dConfig), conv_transpose2d, conv_transpose2d_no_bias,
    |cfg| groups: 1, output_padding: cfg.output_padding
}

impl Conv2d {
    /// One layer that equals this one followed by `bn` in evaluation. Its weight is computed now, and
    /// does not follow later steps of an optimizer.
    pub fn absorb_bn(&self, bn: &candle_nn::BatchNorm) -> Result<Self> {
        self.0.absorb_bn(bn).map(Self)
    }
}

fn require_sizes(
    check: Check,
    channels: [usize; 2],
    kernel_size: usize,
    groups: usize,
) -> Result<()> {
    require!(check, kernel_size > 0, "kernel_size is 0, expected 1 or more");
    for (name, channels) in ["in_channels", "out_channels"].into_iter().zip(channels) {
        require!(check, channels > 0, "{name} is 0, expected 1 or more");
        require!(
            check,
            channels.is_multiple_of(groups),
            "groups is {groups}, expected a divisor of {name}, {channels}"
        );
    }
    Ok(())
}
