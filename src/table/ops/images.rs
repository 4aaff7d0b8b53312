use candle_core::{Module, Result, Tensor};
use candle_fused::{Convolution, Window, ops};

use super::super::{Input, Role, Row, Values};
use super::{data, pair, python, titled};

/// Along one axis, only the second of each pair counts.
#[derive(Clone, Copy)]
pub struct Conv {
    pub kernel: (usize, usize),
    pub stride: (usize, usize),
    pub padding: (usize, usize),
    pub dilation: (usize, usize),
    pub groups: usize,
    /// `Some` for a transposed convolution.
    pub output_padding: Option<(usize, usize)>,
    pub bias: bool,
}

impl Conv {
    pub fn new(kernel: usize, stride: usize, padding: usize) -> Self {
        let [kernel, stride, padding, dilation] =
            [kernel, stride, padding, 1].map(|value| (value, value));
        Self { kernel, stride, padding, dilation, groups: 1, output_padding: None, bias: true }
    }

    pub fn groups(self, groups: usize) -> Self {
        Self { groups, ..self }
    }

    pub fn dilated(self, dilation: usize) -> Self {
        Self { dilation: (dilation, dilation), ..self }
    }

    pub fn transposed(self, output_padding: usize) -> Self {
        Self { output_padding: Some((output_padding, output_padding)), ..self }
    }
}

/// Calls a layer of the crate or of candle-nn, which take the same settings for both axes.
macro_rules! by_layer {
    ($nn:ident, $conv:expr, $xs:expr) => {{
        let Conv {
            stride: (_, stride),
            padding: (_, padding),
            dilation: (_, dilation),
            groups,
            ..
        } = $conv;
        let (x, w, b, cudnn_fwd_algo) = (&$xs[0], $xs[1].clone(), $xs.get(2).cloned(), None);
        match ($conv.output_padding, w.rank()) {
            (None, 3) => {
                let config =
                    $nn::Conv1dConfig { padding, stride, dilation, groups, cudnn_fwd_algo };
                $nn::Conv1d::new(w, b, config).forward(x)
            }
            (None, _) => {
                let config =
                    $nn::Conv2dConfig { padding, stride, dilation, groups, cudnn_fwd_algo };
                $nn::Conv2d::new(w, b, config).forward(x)
            }
            (Some((_, output_padding)), 3) => {
                let config = $nn::ConvTranspose1dConfig {
                    padding,
                    output_padding,
                    stride,
                    dilation,
                    groups,
                };
                $nn::ConvTranspose1d::new(w, b, config).forward(x)
            }
            (Some((_, output_padding)), _) => {
                let config =
                    $nn::ConvTranspose2dConfig { padding, output_padding, stride, dilation };
                $nn::ConvTranspose2d::new(w, b, config).forward(x)
            }
        }
    }};
}

/// A convolution of `dims`, of rank 3 or 4, to so many channels.
pub fn conv(dims: &[usize], outputs: usize, conv: Conv) -> Row {
    let Conv { kernel, stride, padding, dilation, groups, output_padding, bias } = conv;
    let (axes, extra) = (dims.len() - 2, output_padding.unwrap_or_default());
    let (op, channels) = match output_padding {
        None => (format!("conv{axes}d"), [outputs, dims[1] / groups]),
        Some(_) => (format!("conv_transpose{axes}d"), [dims[1], outputs / groups]),
    };
    let weight = [&channels[..], &[kernel.0, kernel.1][2 - axes..]].concat();
    let terms = dims[1].div_ceil(groups) * weight[2..].iter().product::<usize>();
    let bound = 2.0 / (terms as f64).sqrt();
    let mut inputs = vec![
        data("x", dims),
        Input::new("w", Role::Parameter, &weight).with(Values::Between(-bound, bound)),
    ];
    inputs.extend(bias.then(|| Input::new("b", Role::Parameter, &[outputs])));

    let setting = |both: (usize, usize)| if axes == 1 { (both.1, both.1) } else { both };
    let settings = [stride, padding, dilation, extra].map(setting);
    let [s, p, d, e] = settings.map(|both| format!("{:?}", &[both.0, both.1][2 - axes..]));
    let last = match output_padding {
        None => format!("{d}, {groups}"),
        Some(_) => format!("{e}, {groups}, {d}"),
    };
    let torch = format!("F.{op}(x, w, {}, {s}, {p}, {last})", if bias { "b" } else { "None" });
    let title = titled(
        &format!("{op}, {}/{}, {} to {outputs}", pair(setting(kernel)), pair(settings[0]), dims[1]),
        &[(groups > 1, &format!("{groups} groups")), (settings[2] != (1, 1), "dilated")],
    );

    let is_grouped_transpose = axes == 2 && output_padding.is_some() && groups > 1;
    let row = if settings.iter().all(|both| both.0 == both.1) && !is_grouped_transpose {
        Row::new(title, inputs, torch, move |xs| by_layer!(candle_fused, conv, xs))
            .stock(move |xs| by_layer!(candle_nn, conv, xs))
    } else {
        let options =
            Convolution::new().stride(stride).padding(padding).dilation(dilation).groups(groups);
        Row::new(title, inputs, torch, move |xs| match output_padding {
            None => options.conv2d(&xs[0], &xs[1], xs.get(2)),
            Some(extra) => {
                options.output_padding(extra).conv_transpose2d(&xs[0], &xs[1], xs.get(2))
            }
        })
    };
    Row { multiplies: true, ..row }
}

/// `settings` is the kernel, stride, padding and dilation.
pub fn avg_pool(dims: [usize; 4], settings: [(usize, usize); 4], ceil_mode: bool) -> Row {
    let [kernel, stride, padding, dilation] = settings;
    let window =
        Window::new(kernel, stride).padding(padding).dilation(dilation).ceil_mode(ceil_mode);
    let torch = match dilation {
        (1, 1) => {
            format!("F.avg_pool2d(x, {kernel:?}, {stride:?}, {padding:?}, {})", python(ceil_mode))
        }
        _ => format!("dilated_avg_pool2d(x, {kernel:?}, {stride:?}, {padding:?}, {dilation:?})"),
    };
    let options = [
        (padding != (0, 0), &*format!("pad {}", pair(padding))),
        (dilation != (1, 1), "dilated"),
        (ceil_mode, "ceil"),
    ];
    let title = titled(&format!("avg_pool2d, {}/{}", pair(kernel), pair(stride)), &options);
    let row =
        Row::new(title, vec![data("x", &dims)], torch, move |xs| ops::avg_pool2d(&xs[0], window));
    if options.iter().any(|(on, _)| *on) {
        return row;
    }
    row.stock(move |xs| xs[0].avg_pool2d_with_stride(kernel, stride))
}

pub const RESIZINGS: [&str; 4] = [
    "adaptive_avg_pool2d",
    "upsample_nearest2d",
    "upsample_bilinear2d",
    "upsample_bilinear2d, aligned",
];

pub fn resize(op: &'static str, dims: [usize; 4], size @ (h, w): (usize, usize)) -> Row {
    type Resize = fn(&Tensor, usize, usize) -> Result<Tensor>;
    let (arguments, ours, stock): (_, Resize, Option<Resize>) = match op {
        "adaptive_avg_pool2d" => ("", ops::adaptive_avg_pool2d, None),
        "upsample_nearest2d" => {
            ("mode='nearest'", ops::upsample_nearest2d, Some(Tensor::upsample_nearest2d))
        }
        "upsample_bilinear2d" => (
            "mode='bilinear'",
            |x, h, w| ops::upsample_bilinear2d(x, h, w, false),
            Some(|x, h, w| x.upsample_bilinear2d(h, w, false)),
        ),
        _ => (
            "mode='bilinear', align_corners=True",
            |x, h, w| ops::upsample_bilinear2d(x, h, w, true),
            Some(|x, h, w| x.upsample_bilinear2d(h, w, true)),
        ),
    };
    let torch = match arguments {
        "" => format!("F.adaptive_avg_pool2d(x, {size:?})"),
        _ => format!("F.interpolate(x, {size:?}, {arguments})"),
    };
    let row =
        Row::new(format!("{op}, to {}", pair(size)), vec![data("x", &dims)], torch, move |xs| {
            ours(&xs[0], h, w)
        });
    stock.into_iter().fold(row, |row, stock| row.stock(move |xs| stock(&xs[0], h, w)))
}

pub fn nearest1d(dims: [usize; 3], len: usize) -> Row {
    let (title, torch) =
        (format!("upsample_nearest1d, to {len}"), format!("F.interpolate(x, {len})"));
    Row::new(title, vec![data("x", &dims)], torch, move |xs| ops::upsample_nearest1d(&xs[0], len))
        .stock(move |xs| xs[0].upsample_nearest1d(len))
}
