//! Rows of random shapes and options. Some of them are invalid.

use candle_fused::loss::Reduction;

use super::ops::*;
use super::{Random, Row};

// Rust 1.94 does not infer these for `pick`.
type Unary = fn(&[usize]) -> Row;
type Binary = fn(&[usize], &[usize]) -> Row;

impl Random {
    /// Small, or next to the width of a vector or a warp.
    fn size(&mut self) -> usize {
        self.pick(&[1, 2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 24, 31, 32, 33, 48, 65])
    }

    /// One random size, at any place, among small ones.
    fn dims(&mut self, rank: usize) -> Vec<usize> {
        let long = self.below(rank);
        (0..rank).map(|dim| if dim == long { self.size() } else { 1 + self.below(4) }).collect()
    }

    fn four(&mut self) -> [usize; 4] {
        self.dims(4).try_into().unwrap()
    }

    fn images(&mut self) -> [usize; 4] {
        [1 + self.below(2), 1 + self.below(3), 1 + self.below(9), self.size()]
    }

    /// A kernel, stride, padding and dilation.
    fn window(&mut self) -> [(usize, usize); 4] {
        [(1, 4), (1, 4), (0, 3), (1, 2)]
            .map(|(least, span)| (least + self.below(span), least + self.below(span)))
    }

    /// A shape that broadcasts to `dims`.
    fn within(&mut self, dims: &[usize]) -> Vec<usize> {
        dims[self.below(dims.len())..]
            .iter()
            .map(|&dim| if self.flip() { dim } else { 1 })
            .collect()
    }
}

fn random_conv(random: &mut Random) -> Row {
    let [kernel, stride, padding, _] = random.window();
    let dilation = (random.pick(&[1, 1, 2, 3]), random.pick(&[1, 1, 2, 4, 6]));
    let groups = random.pick(&[1, 1, 1, 2, 3, 9, 17]);
    let [inputs, outputs] = [(); 2].map(|()| match groups {
        1 => random.size().min(33),
        _ => groups * (1 + random.below(3)),
    });
    let output_padding =
        random.flip().then(|| (random.below(stride.0), random.below(stride.1 + 1)));
    let (batch, plane) = (1 + random.below(3), [1 + random.below(6), random.size().min(17)]);
    let dims = [&[batch, inputs], &plane[random.below(3) / 2..]].concat();
    conv(
        &dims,
        outputs,
        Conv { kernel, stride, padding, dilation, groups, output_padding, bias: random.flip() },
    )
}

pub fn random_row(random: &mut Random) -> Row {
    let rank = 2 + random.below(3);
    let (dims, dim, reduction) = (
        random.dims(rank),
        random.below(rank),
        random.pick(&[Reduction::Mean, Reduction::Sum, Reduction::None]),
    );
    let classes = Classes {
        reduction,
        soft: random.flip(),
        ignores: random.flip(),
        smoothed: random.flip(),
        weighted: random.flip(),
    };
    match random.below(39) {
        0 => layer_norm(&dims, 1 + dim, random.flip()),
        1 => rms_norm(&dims, 1 + dim),
        2 => group_norm(&dims, 1 + random.below(3)),
        3 => batch_norm_with(&dims, random.flip(), random.flip(), random.flip()),
        4 => softmax(&dims, dim, random.flip()),
        5 => embedding(
            [random.size(), random.size()],
            &dims[1..],
            random.flip().then(|| random.below(6)),
        ),
        6 => {
            let [batch, heads, time, pairs] = random.four();
            let table = [batch, time.max(heads) + random.below(2), pairs];
            rope(random.pick(&ROPES), [batch, heads, time, 2 * pairs], &table[random.below(2)..])
        }
        7 => activation(random.pick(&ACTIVATIONS), &dims[dim..]),
        8 => [mse, huber, binary_cross_entropy, categorical_cross_entropy][random.below(4)](
            &dims[dim..],
            reduction,
        ),
        9 => bce_with_logits(
            &dims,
            reduction,
            random.flip().then(|| random.within(&dims)).as_deref(),
        ),
        10 => cross_entropy(&dims, dim, classes),
        11 => linear_cross_entropy(&dims[dim..], random.size(), random.flip(), classes),
        12 => {
            let outputs = random.size();
            let bias =
                random.flip().then(|| random.within(&[&dims[dim..rank - 1], &[outputs]].concat()));
            linear(&dims[dim..], outputs, bias.as_deref())
        }
        13 | 14 => {
            let ([batch, group, queries, dim], kv) =
                (random.four(), [1 + random.below(2), random.size(), 1 + random.below(9)]);
            let scores = [batch, group * kv[0], queries, kv[1]];
            let [mask, bias] = [(); 2].map(|()| random.flip().then(|| random.within(&scores)));
            let options = Attention {
                causal: random.flip(),
                capped: random.flip(),
                mask: mask.as_deref(),
                boolean: (mask.is_none() && random.flip()).then_some([1, kv[1].max(1)]),
                bias: bias.as_deref(),
                window: random.flip().then(|| (random.below(9), random.below(9))),
                dropout: random.pick(&[0.0, 0.25]),
                sequences: None,
            };
            sdpa([batch, group * kv[0], queries, dim], kv, options)
        }
        15 => add(&dims[dim..]),
        16 => dropout(&dims[dim..], random.pick(&[0.1, 0.5, 1.0])),
        17 => split_heads(random.dims(3).try_into().unwrap(), random.below(4)),
        18 if random.flip() => merge_heads(random.four()),
        18 => random.pick::<Unary>(&[channels_last, channels_first])(&dims),
        19 => activation(&format!("{}_mul", random.pick(&ACTIVATIONS[1..])), &dims[dim..]),
        20 => prelu(&dims, random.pick(&[&[1], &dims[1..2], &dims[..]])),
        21 => nll(&dims[dim..], random.flip()),
        22 => avg_pool(random.images(), random.window(), random.flip()),
        23 => resize(random.pick(&RESIZINGS), random.images(), (random.below(12), random.size())),
        24 => nearest1d(random.dims(3).try_into().unwrap(), random.size()),
        25..=29 => random_conv(random),
        30 => formula(random.pick(&FORMULAS), random.dims(3).try_into().unwrap()),
        31 => [l1, smooth_l1, kl_div, focal][random.below(4)](&dims[dim..], reduction),
        32 => [normalize, masked_mean, cumsum][random.below(3)](&dims, dim),
        33 => random.pick::<Binary>(&[broadcast_add, broadcast_mul])(&dims, &random.within(&dims)),
        34 => cosine_similarity(&dims, &random.within(&dims), dim),
        35 => {
            let [is_gru, has_lengths, is_bidirectional, has_state] =
                [(); 4].map(|()| random.flip());
            let dims = [1 + random.below(9), 1 + random.below(4), 1 + random.below(5)];
            rnn(
                dims,
                random.size().min(17),
                Rnn { is_gru, has_lengths, is_bidirectional, has_state },
            )
        }
        _ => pool(random.pick(&POOLS), random.images(), random.window(), random.flip()),
    }
}
