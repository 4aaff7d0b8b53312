use candle_core::{D, Module, Result, Tensor};
use candle_fused::{
    ClosestToTargetPool2d, Embedding, Linear, MaxPool2d, MinChannelEnergyConv2d, Window, ops,
    rotary_emb,
};

use super::super::{Input, Role, Row, Values};
use super::{DROPOUT_SEED, data, pair, python, titled};

pub fn embedding(table: [usize; 2], ids: &[usize], padding: Option<usize>) -> Row {
    let inputs = vec![
        Input::new("w", Role::Weight, &table),
        Input::new("ids", Role::Index, ids).with(Values::Below(table[0])),
    ];
    let torch = format!(
        "F.embedding(ids, w, {})",
        padding.map_or("None".to_owned(), |row| row.to_string())
    );
    let call = move |xs: &[Tensor]| {
        padding
            .into_iter()
            .fold(Embedding::new(xs[0].clone(), table[1]), Embedding::with_padding_idx)
            .forward(&xs[1])
    };
    let row =
        Row::new(titled("embedding", &[(padding.is_some(), "padding_idx")]), inputs, torch, call);
    if padding.is_some() {
        Row { has_slopes: false, ..row }
    } else {
        row.stock(move |xs| candle_nn::Embedding::new(xs[0].clone(), table[1]).forward(&xs[1]))
    }
}

pub const ROPES: [&str; 3] = ["rope", "rope_i", "rope_thd"];

pub fn rope(op: &'static str, dims: [usize; 4], table: &[usize]) -> Row {
    type Turn = fn(&Tensor, &Tensor, &Tensor) -> Result<Tensor>;
    use candle_nn::rotary_emb as stock;
    let thd_slow: Turn =
        |x, cos, sin| stock::rope_slow(&x.transpose(1, 2)?, cos, sin)?.transpose(1, 2);
    let [ours, fast, slow]: [Turn; 3] = match op {
        "rope" => [rotary_emb::rope, stock::rope, stock::rope_slow],
        "rope_i" => [rotary_emb::rope_i, stock::rope_i, stock::rope_i_slow],
        _ => [rotary_emb::rope_thd, stock::rope_thd, thd_slow],
    };
    let role = if table.len() == 3 { Role::Data } else { Role::Parameter };
    let [cos, sin] =
        ["cos", "sin"].map(|name| Input::new(name, role, table).with(Values::Between(-1.0, 1.0)));
    let row =
        Row::new(op, vec![data("x", &dims), cos, sin], format!("{op}(x, cos, sin)"), move |xs| {
            ours(&xs[0], &xs[1], &xs[2])
        });
    if table.len() == 3 {
        row
    } else {
        row.stock(move |xs| fast(&xs[0], &xs[1], &xs[2]))
            .slow(move |xs| slow(&xs[0], &xs[1], &xs[2]))
    }
}

pub fn linear(dims: &[usize], outputs: usize, bias: Option<&[usize]>) -> Row {
    let features = dims[dims.len() - 1];
    let bound = 2.0 / (features as f64).sqrt();
    let mut inputs = vec![
        data("x", dims),
        Input::new("w", Role::Parameter, &[outputs, features]).with(Values::Between(-bound, bound)),
    ];
    inputs.extend(bias.map(|dims| Input::new("b", Role::Parameter, dims)));
    let torch = match bias {
        None => "F.linear(x, w)",
        Some(dims) if dims == [outputs] => "F.linear(x, w, b)",
        Some(_) => "F.linear(x, w) + b",
    };
    let row = Row::new("linear", inputs, torch, |xs| {
        Linear::new(xs[1].clone(), xs.get(2).cloned()).forward(&xs[0])
    });
    Row { multiplies: true, ..row }
        .stock(|xs| candle_nn::Linear::new(xs[1].clone(), xs.get(2).cloned()).forward(&xs[0]))
}

#[derive(Clone, Copy, Default)]
pub struct Attention<'a> {
    pub causal: bool,
    pub capped: bool,
    pub mask: Option<&'a [usize]>,
    /// The shape of a mask of the integers 0, 1, 2, 0 and so on, for a row that has no other mask.
    pub boolean: Option<[usize; 2]>,
    pub bias: Option<&'a [usize]>,
    pub window: Option<(usize, usize)>,
    pub dropout: f32,
    /// The lengths of sequences that lie end to end.
    pub sequences: Option<&'a [usize]>,
}

/// `kv` is the heads, length and last dimension of the values.
pub fn sdpa(q: [usize; 4], kv: [usize; 3], options: Attention) -> Row {
    let Attention { causal, capped, mask, boolean, bias, window, dropout, sequences } = options;
    let mut inputs = vec![
        data("q", &q),
        data("k", &[q[0], kv[0], kv[1], q[3]]),
        data("v", &[q[0], kv[0], kv[1], kv[2]]),
    ];
    inputs.extend(bias.map(|dims| match dims {
        [batch, _, _, _] if *batch > 1 => data("bias", dims),
        _ => Input::new("bias", Role::Parameter, dims),
    }));
    inputs.extend(mask.map(|dims| Input::new("mask", Role::Constant, dims).with(Values::Mask)));
    let torch_mask = match boolean {
        Some([rows, columns]) => {
            format!("torch.arange({rows} * {columns}).reshape({rows}, -1) % 3")
        }
        None => if mask.is_some() { "mask" } else { "None" }.to_owned(),
    };
    let (scale, cap) =
        (0.5f32.powi(q[3].max(1).ilog2() as i32 / 2), if capped { 2.0 } else { 1.0 });
    let torch = format!(
        "{}q, k, v, {torch_mask}, {}, {scale:?}, {cap:?}, {}, {}, {:?}, {DROPOUT_SEED})",
        sequences.map_or("sdpa(".to_owned(), |lengths| format!("sdpa_of_sequences({lengths:?}, ")),
        python(causal),
        if bias.is_some() { "bias" } else { "None" },
        window.map_or("None".to_owned(), |window| format!("{window:?}")),
        f64::from(dropout),
    );
    let (has_bias, is_plain) = (
        bias.is_some(),
        bias.is_none() && window.is_none() && dropout == 0.0 && sequences.is_none(),
    );
    let lengths = sequences.map(<[usize]>::to_vec);
    let call = move |xs: &[Tensor]| {
        let integers = boolean.map(|[rows, columns]| {
            let values = (0..rows * columns).map(|at| (at % 3) as u8);
            Tensor::from_iter(values, xs[0].device())?.reshape((rows, columns))
        });
        let (integers, bias) = (integers.transpose()?, xs.get(3).filter(|_| has_bias));
        let mask = integers.as_ref().or(xs.get(3 + usize::from(has_bias)));
        if is_plain {
            return ops::sdpa(&xs[0], &xs[1], &xs[2], mask, causal, scale, cap);
        }
        candle_fused::manual_seed(DROPOUT_SEED);
        let (before, after) = window.unwrap_or((usize::MAX, usize::MAX));
        let options = ops::Sdpa::new().scale(scale.into()).softcap(capped.then_some(cap.into()));
        let options = options.causal(causal).window(before, after).mask(mask).bias(bias);
        let options = lengths.iter().fold(options, |options, lengths| options.sequences(lengths));
        options.dropout(dropout).forward(&xs[0], &xs[1], &xs[2])
    };
    let window_name = window.map(|window| format!("window {window:?}")).unwrap_or_default();
    let traits = [
        (causal, "causal"),
        (capped, "capped"),
        (boolean.is_some(), "boolean"),
        (window.is_some(), &window_name),
        (dropout > 0.0, "dropout"),
        (sequences.is_some(), "sequences"),
    ];
    let row = Row { multiplies: true, ..Row::new(titled("sdpa", &traits), inputs, torch, call) };
    if !is_plain || capped || mask.is_some() || boolean.is_some() || q[1] != kv[0] || q[2] != kv[1]
    {
        return row;
    }
    row.slow(move |xs| {
        let mut scores = (xs[0].matmul(&xs[1].t()?)? * f64::from(scale))?;
        if causal {
            scores = scores
                .broadcast_add(&Tensor::tril2(q[2], scores.dtype(), scores.device())?.log()?)?;
        }
        candle_nn::ops::softmax(&scores, D::Minus1)?.matmul(&xs[2])
    })
}

pub const POOLS: [&str; 3] =
    ["max_pool2d", "closest_to_target_pool2d", "min_channel_energy_conv2d"];

/// `settings` is the kernel, stride, padding and dilation.
pub fn pool(
    op: &'static str,
    dims: [usize; 4],
    settings: [(usize, usize); 4],
    ceil_mode: bool,
) -> Row {
    let [kernel, stride, padding, dilation] = settings;
    let window =
        Window::new(kernel, stride).padding(padding).dilation(dilation).ceil_mode(ceil_mode);
    let arguments =
        format!("{kernel:?}, {stride:?}, {padding:?}, {dilation:?}, {}", python(ceil_mode));
    let torch = if op == POOLS[0] {
        format!("F.max_pool2d(x, {arguments})")
    } else {
        format!("{op}(x, {arguments})")
    };
    let call = move |xs: &[Tensor]| match op {
        "max_pool2d" => MaxPool2d::new(window).forward(&xs[0]),
        "closest_to_target_pool2d" => ClosestToTargetPool2d::new(window, 0.5).forward(&xs[0]),
        _ => MinChannelEnergyConv2d::new(window).forward(&xs[0]),
    };
    let title = format!("{op}, {}/{}", pair(kernel), pair(stride));
    let options = [
        (padding != (0, 0), &*format!("pad {}", pair(padding))),
        (dilation != (1, 1), "dilated"),
        (ceil_mode, "ceil"),
    ];
    let row = Row::new(titled(&title, &options), vec![data("x", &dims)], torch, call);
    let is_plain = op == POOLS[0] && kernel == stride && options.iter().all(|(on, _)| !on);
    if is_plain { row.stock(move |xs| xs[0].max_pool2d(kernel)) } else { row }
}
