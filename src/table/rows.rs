//! The rows that the tests run. After changing them, run tools/pytorch/make_fixtures.py.
//!
//! Each op has small rows for its options, and large ones that reach every form of its kernels:
//! aligned and ragged rows, several warps and blocks, rows too long for registers, and threads.

use candle_fused::loss::Reduction::{self, Mean, Sum};

use super::ops::*;
use super::{Row, Values};

/// Matrices whose rows are short, span warps, are ragged, and stream.
const MATRICES: [[usize; 2]; 6] =
    [[300, 24], [132, 1000], [19, 1001], [18, 8200], [2, 8203], [70, 1]];
const REDUCTIONS: [Reduction; 3] = [Mean, Sum, Reduction::None];

pub fn rows() -> Vec<Row> {
    [
        norms(),
        softmaxes(),
        lookups(),
        activations(),
        losses(),
        pools(),
        resamplings(),
        convolutions(),
        products(),
        glue(),
        formulas(),
        recurrences(),
    ]
    .into_iter()
    .flatten()
    .collect()
}

fn norms() -> Vec<Row> {
    let mut rows = vec![
        layer_norm(&[2, 3, 8], 1, true),
        layer_norm(&[3, 2, 5], 2, true),
        layer_norm(&[4, 7], 1, false),
        layer_norm(&[8, 1024], 1, true).on("mean 1e4", Values::Between(9998.0, 10002.0)),
        rms_norm(&[2, 3, 8], 1),
        rms_norm(&[3, 2, 5], 2),
        group_norm(&[2, 6, 3, 2], 3),
        group_norm(&[3, 8], 2),
        group_norm(&[2, 4, 640], 2).on("mean 1e3", Values::Between(998.0, 1002.0)),
        // On CUDA, so few planes are cut into pieces.
        group_norm(&[1, 4, 96, 130], 2),
        batch_norm(&[2, 2, 3, 4099], true, true),
        batch_norm(&[3, 2, 2, 3], true, true),
        batch_norm(&[5, 3], true, false),
        batch_norm(&[3, 2, 4], false, true),
        batch_norm_with(&[3, 2, 2, 3], true, true, true),
        batch_norm_with(&[3, 2, 4], false, false, true),
        batch_norm_with(&[3, 9, 20, 12], true, true, true),
        batch_norm_with(&[2, 2, 2203], false, true, true),
        batch_norm_with(&[300, 21], true, true, true),
        batch_norm(&[600, 5], true, true).on("mean 1e3", Values::Between(998.0, 1002.0)),
    ];
    rows.extend(
        MATRICES[..5].iter().flat_map(|dims| [layer_norm(dims, 1, true), rms_norm(dims, 1)]),
    );
    for dims in [&[4, 40, 32, 20][..], &[5, 80, 7, 7], &[2, 2, 8203], &[700, 150], &[3, 4, 41]] {
        rows.extend([
            group_norm(dims, 2),
            batch_norm(dims, true, true),
            batch_norm(dims, false, true),
        ]);
    }
    rows
}

fn softmaxes() -> Vec<Row> {
    let across: [(&[usize], usize); 7] = [
        (&[3, 8], 1),
        (&[2, 5, 3], 1),
        (&[2, 3, 4, 2], 1),
        (&[3, 21, 1700], 1),
        (&[2, 700, 40], 1),
        (&[2, 5000, 3], 1),
        (&[1, 40, 5], 1),
    ];
    let shapes = across.into_iter().chain(MATRICES.iter().map(|dims| (&dims[..], 1)));
    let mut rows: Vec<Row> =
        shapes.flat_map(|(dims, dim)| [false, true].map(|log| softmax(dims, dim, log))).collect();
    rows.push(softmax(&[4, 3], 0, false));
    rows.extend([false, true].map(|log| softmax(&[700, 50, 3], 1, log)));
    rows
}

fn lookups() -> Vec<Row> {
    let mut rows = vec![
        embedding([5, 8], &[2, 4], None),
        embedding([4, 3], &[9], Some(2)),
        embedding([900, 136], &[3, 400], None),
        embedding([7, 5], &[2100], Some(0)),
        embedding([3, 16], &[700], None),
    ];
    for op in ROPES {
        let time = |dims: [usize; 4]| dims[if op == "rope_thd" { 1 } else { 2 }];
        let (small, large, ragged) = ([2, 2, 3, 4], [3, 20, 30, 64], [2, 7, 9, 22]);
        rows.extend([rope(op, small, &[5, 2]), rope(op, small, &[2, time(small), 2])]);
        rows.extend([
            rope(op, large, &[time(large), 32]),
            rope(op, ragged, &[2, time(ragged) + 1, 11]),
        ]);
    }
    rows
}

fn activations() -> Vec<Row> {
    let mut rows = vec![
        prelu(&[2, 3, 4], &[3]),
        prelu(&[5], &[1]),
        prelu_mul(&[2, 3, 4]),
        prelu(&[2, 3], &[2, 3]),
        prelu(&[2, 3, 3], &[3]).on("kinks", Values::Kinks),
        prelu(&[5, 30, 28, 28], &[30]),
        prelu(&[3, 7, 9, 111], &[7]),
        prelu(&[700, 150], &[150]),
        prelu(&[90, 11, 7], &[11]),
        prelu(&[33, 1001], &[1]),
        prelu(&[33, 1000], &[1]),
    ];
    for op in ACTIVATIONS {
        rows.extend([&[3, 10][..], &[7, 302]].map(|dims| activation(op, dims)));
        rows.push(activation(op, &[2, 10]).on("kinks", Values::Kinks));
    }
    for op in &ACTIVATIONS[1..] {
        rows.extend([&[3, 10][..], &[7, 302]].map(|dims| activation(&format!("{op}_mul"), dims)));
    }
    let large = ["swiglu", "silu", "gelu", "gelu_erf", "mish", "relu", "silu_mul", "gelu_mul"];
    rows.extend(large.map(|op| activation(op, &[101, 1024])));
    rows
}

fn resamplings() -> Vec<Row> {
    let square = |settings: [usize; 4]| settings.map(|value| (value, value));
    let mut rows = vec![
        avg_pool([1, 2, 5, 7], square([2, 2, 0, 1]), false),
        avg_pool([2, 2, 5, 4], square([3, 2, 1, 1]), true),
        avg_pool([1, 2, 6, 7], [(2, 3), (1, 2), (1, 0), (2, 1)], false),
        avg_pool([3, 20, 30, 41], square([3, 2, 1, 1]), false),
        avg_pool([1, 3, 40, 39], [(35, 18), (2, 1), (3, 9), (1, 1)], true),
        nearest1d([2, 2, 5], 12),
        nearest1d([3, 7, 900], 2000),
    ];
    for op in RESIZINGS {
        rows.extend([
            resize(op, [1, 2, 3, 4], (6, 8)),
            resize(op, [2, 2, 7, 5], (3, 8)),
            resize(op, [1, 2, 4, 3], (1, 1)),
            resize(op, [2, 9, 23, 30], (50, 61)),
            resize(op, [1, 2, 70, 300], (2, 5)),
            resize(op, [1, 2, 2, 250], (256, 3)),
            resize(op, [1, 2, 250, 2], (3, 256)),
        ]);
    }
    rows
}

fn convolutions() -> Vec<Row> {
    let uneven = Conv {
        kernel: (2, 3),
        stride: (3, 2),
        padding: (0, 2),
        dilation: (2, 1),
        ..Conv::new(1, 1, 0)
    };
    let unbiased = |conv| Conv { bias: false, ..conv };
    vec![
        conv(&[2, 3, 10], 4, Conv::new(3, 1, 0)),
        conv(&[2, 3, 10], 2, Conv::new(3, 5, 1)),
        conv(&[2, 4, 9], 6, unbiased(Conv::new(2, 2, 3).dilated(3).groups(2))),
        conv(&[2, 2, 8, 9], 3, Conv::new(3, 2, 1)),
        conv(&[1, 4, 5, 4], 2, uneven.groups(2)),
        conv(&[2, 3, 4, 5], 6, Conv::new(3, 1, 1).groups(3)),
        conv(&[2, 3, 5], 2, Conv::new(3, 2, 1).transposed(1)),
        conv(&[2, 4, 3], 6, unbiased(Conv::new(2, 4, 0).dilated(2).groups(2).transposed(3))),
        conv(&[2, 2, 3, 4], 3, Conv::new(4, 2, 1).transposed(0)),
        conv(&[1, 4, 3, 4], 2, Conv { output_padding: Some((2, 1)), ..uneven.groups(2) }),
        // Several bands, blocks, chunks and parts, with every width of tile.
        conv(&[2, 20, 17, 21], 37, Conv::new(3, 1, 1)),
        conv(&[7, 75, 4, 4], 150, Conv::new(3, 2, 1)),
        conv(&[2, 300, 6, 5], 24, Conv::new(1, 1, 0)),
        conv(&[2, 9, 15, 14], 10, unbiased(Conv::new(1, 2, 0))),
        conv(&[1, 3, 33, 36], 8, Conv::new(13, 2, 6)),
        conv(&[1, 4, 12, 12], 18, Conv::new(3, 1, 9).dilated(9).groups(2)),
        conv(&[2, 2, 21_000], 3, Conv::new(3, 1, 700).dilated(700)),
        conv(&[2, 18, 9, 11], 20, Conv::new(4, 2, 1).transposed(1)),
        conv(&[2, 12, 300], 18, Conv::new(7, 3, 2).groups(2).transposed(2)),
        // Images of few channels, in several bands of rows and of columns, and with a stride past the kernel.
        conv(&[1, 3, 75, 61], 33, Conv::new(7, 2, 3)),
        conv(&[1, 1, 9001], 9, Conv::new(10, 5, 2)),
        conv(&[2, 17, 6, 7], 2, Conv::new(2, 3, 1).transposed(2)),
        // A group in each lane.
        conv(&[2, 19, 24, 23], 19, Conv::new(5, 1, 2).groups(19)),
        conv(&[1, 3, 50, 60], 6, Conv::new(3, 1, 1).groups(3)),
        conv(&[3, 40, 9, 9], 60, Conv::new(3, 2, 1).groups(20)),
        conv(&[2, 18, 8, 9], 18, Conv::new(4, 2, 1).groups(18).transposed(0)),
    ]
}

fn losses() -> Vec<Row> {
    let mut rows = Vec::new();
    for (dims, reduction) in [&[3, 5][..], &[101, 1001]]
        .into_iter()
        .flat_map(|dims| REDUCTIONS.map(|reduction| (dims, reduction)))
    {
        // An f16 cannot hold the sum of so many terms.
        let dims = if reduction == Sum && dims[0] > 100 { &[11, 1000] } else { dims };
        rows.extend([
            mse(dims, reduction),
            huber(dims, reduction),
            binary_cross_entropy(dims, reduction),
            categorical_cross_entropy(dims, reduction),
            bce_with_logits(dims, reduction, None),
        ]);
    }
    rows.extend(
        [[40, 64], [2, 8200]].map(|dims| categorical_cross_entropy(&dims, Reduction::None)),
    );
    rows.extend([
        bce_with_logits(&[2, 3, 4], Mean, Some(&[3, 1])),
        bce_with_logits(&[500, 13], Reduction::None, Some(&[13])),
    ]);
    rows.extend([
        nll(&[4, 5], false),
        nll(&[2, 3, 4], true),
        nll(&[700, 152], true),
        nll(&[3, 9001], false),
    ]);
    let plain = Classes::default();
    let everything = Classes { ignores: true, smoothed: true, weighted: true, ..plain };
    for reduction in REDUCTIONS {
        let [plain, everything] =
            [plain, everything].map(|options| Classes { reduction, ..options });
        rows.extend([
            cross_entropy(&[5, 8], 1, plain),
            cross_entropy(&[2, 3, 5], 2, everything),
            cross_entropy(&[2, 4, 3], 1, Classes { soft: true, ..everything }),
        ]);
    }
    rows.extend([
        cross_entropy(&[4, 6], 1, Classes { soft: true, ..plain }),
        cross_entropy(&[9, 40, 3], 1, everything),
        cross_entropy(&[9, 40, 3], 1, Classes { soft: true, ..everything }),
        cross_entropy(&[2, 3, 2, 2], 1, Classes { smoothed: false, ..everything }),
    ]);
    for dims in MATRICES.iter().map(|dims| &dims[..]).chain([&[3, 21, 1700][..], &[2, 700, 40]]) {
        rows.extend(
            [
                Classes { ignores: true, ..plain },
                everything,
                Classes { soft: true, reduction: Reduction::None, ..everything },
            ]
            .map(|options| cross_entropy(dims, 1, options)),
        );
    }
    rows
}

fn pools() -> Vec<Row> {
    let square = |settings: [usize; 4]| settings.map(|value| (value, value));
    let rows = |op| {
        [
            pool(op, [1, 2, 4, 6], square([2, 2, 0, 1]), false),
            pool(op, [2, 2, 5, 4], square([3, 2, 1, 1]), false),
            pool(op, [1, 2, 6, 7], [(2, 3), (1, 2), (1, 0), (2, 1)], true),
            pool(op, [1, 2, 5, 5], square([2, 2, 1, 1]), true),
            pool(op, [2, 3, 12, 12], square([3, 1, 1, 1]), false).on("ties and NaN", Values::Ties),
            pool(op, [2, 2, 9, 40], square([2, 3, 0, 2]), true).on("ties and NaN", Values::Ties),
            pool(op, [3, 8, 30, 40], square([3, 2, 1, 1]), false),
            pool(op, [1, 3, 20, 39], [(17, 18), (2, 1), (3, 9), (1, 1)], false),
            pool(op, [1, 2, 4, 1800], square([3, 1, 1, 1]), false),
            pool(op, [70, 1, 6, 3], [(2, 2), (1, 5), (0, 1), (1, 1)], false),
            pool(op, [5, 130, 8, 8], square([2, 2, 0, 1]), false),
            pool(op, [3, 50, 5, 7], square([3, 2, 1, 1]), true).on("ties and NaN", Values::Ties),
        ]
    };
    POOLS.into_iter().flat_map(rows).collect()
}

fn products() -> Vec<Row> {
    let (plain, causal) =
        (Attention::default(), Attention { causal: true, ..Attention::default() });
    let all_options = Attention {
        capped: true,
        mask: Some(&[2, 1, 1, 301]),
        bias: Some(&[4, 270, 301]),
        dropout: 0.2,
        ..plain
    };
    let everything =
        Classes { ignores: true, smoothed: true, weighted: true, ..Classes::default() };
    let mut rows = vec![
        linear(&[2, 3, 4], 5, Some(&[5])),
        linear(&[3, 4], 2, None),
        linear(&[2, 3, 4], 2, Some(&[])),
        linear(&[2, 3, 4], 2, Some(&[3, 1])),
        linear(&[2, 150, 70], 130, Some(&[130])),
        linear(&[1, 600], 900, None),
        sdpa([1, 2, 3, 4], [2, 3, 4], plain),
        sdpa([2, 4, 2, 2], [2, 5, 3], causal),
        sdpa([1, 2, 5, 2], [1, 3, 2], causal),
        sdpa([2, 2, 3, 2], [1, 4, 2], Attention { capped: true, mask: Some(&[3, 4]), ..plain }),
        sdpa([1, 2, 3, 2], [2, 4, 2], Attention { mask: Some(&[2, 3, 1]), ..causal }),
        sdpa([1, 4, 270, 8], [2, 275, 8], causal),
        sdpa(
            [1, 1, 400, 4],
            [1, 30, 5],
            Attention { capped: true, mask: Some(&[1, 1, 400, 30]), ..causal },
        ),
        sdpa([1, 2, 2, 4], [1, 8203, 4], Attention { mask: Some(&[8203]), ..plain }),
        sdpa([2, 2, 3, 2], [1, 5, 2], Attention { boolean: Some([3, 5]), ..plain }),
        sdpa([2, 4, 3, 2], [2, 3, 2], Attention { bias: Some(&[1, 4, 3, 3]), ..causal }),
        sdpa(
            [2, 2, 3, 2],
            [2, 4, 2],
            Attention { bias: Some(&[2, 1, 1, 4]), capped: true, ..plain },
        ),
        sdpa([1, 2, 6, 2], [1, 7, 2], Attention { window: Some((2, 1)), ..plain }),
        sdpa([2, 2, 3, 2], [1, 5, 3], Attention { dropout: 0.3, ..causal }),
        sdpa([2, 4, 270, 8], [2, 301, 8], Attention { window: Some((37, 5)), ..all_options }),
        sdpa([1, 2, 6, 2], [2, 6, 3], Attention { sequences: Some(&[2, 0, 1, 3]), ..plain }),
        sdpa(
            [1, 4, 5, 2],
            [2, 5, 2],
            Attention { sequences: Some(&[3, 2]), bias: Some(&[4, 3, 3]), dropout: 0.3, ..causal },
        ),
        sdpa(
            [1, 2, 270, 32],
            [2, 270, 32],
            Attention {
                sequences: Some(&[17, 200, 1, 52]),
                bias: Some(&[2, 200, 200]),
                dropout: 0.1,
                ..plain
            },
        ),
        sdpa(
            [1, 2, 150, 8],
            [1, 150, 8],
            Attention { sequences: Some(&[30, 120]), window: Some((9, 4)), capped: true, ..plain },
        ),
        sdpa([1, 1, 300, 4], [1, 30, 4], Attention { window: Some((3, 9)), ..causal }),
        sdpa([1, 2, 2, 4], [1, 8203, 4], Attention { bias: Some(&[8203]), dropout: 0.1, ..plain }),
        // In half types on CUDA, these take the fused kernels through several tiles each way.
        sdpa([1, 2, 200, 64], [1, 200, 64], causal),
        sdpa([1, 2, 140, 128], [2, 131, 128], plain),
        sdpa([2, 2, 70, 80], [1, 150, 80], Attention { mask: Some(&[2, 1, 70, 150]), ..causal }),
        sdpa([1, 1, 300, 32], [1, 170, 32], Attention { window: Some((40, 3)), ..plain }),
        sdpa(
            [2, 2, 67, 64],
            [1, 133, 64],
            Attention { boolean: Some([1, 133]), dropout: 0.2, ..plain },
        ),
        sdpa([1, 2, 130, 128], [1, 130, 128], Attention { dropout: 0.1, ..causal }),
        linear_cross_entropy(&[4, 3], 5, false, Classes::default()),
        linear_cross_entropy(
            &[2, 300, 16],
            72,
            false,
            Classes { ignores: true, ..Classes::default() },
        ),
    ];
    for (hidden, classes) in [(&[2, 3, 3][..], 4), (&[530, 9], 33)] {
        rows.extend(REDUCTIONS.map(|reduction| {
            linear_cross_entropy(hidden, classes, true, Classes { reduction, ..everything })
        }));
        rows.push(linear_cross_entropy(
            hidden,
            classes,
            true,
            Classes { soft: true, ..everything },
        ));
    }
    rows
}

fn glue() -> Vec<Row> {
    let mut rows = vec![
        split_heads([2, 3, 8], 2),
        split_heads([3, 130, 320], 5),
        split_heads([2, 700, 21], 3),
        merge_heads([2, 3, 2, 4]),
        merge_heads([3, 5, 130, 64]),
        merge_heads([2, 3, 700, 7]),
        channels_last(&[2, 3, 2, 4]),
        channels_last(&[2, 41, 37, 29]),
        channels_first(&[2, 5, 3]),
        channels_first(&[2, 301, 270]),
    ];
    for (dims, share) in [(&[3, 10][..], 0.5), (&[101, 1024], 0.1), (&[7, 303], 0.9)] {
        rows.extend([add(dims), dropout(dims, share)]);
    }
    rows
}

fn formulas() -> Vec<Row> {
    let mut rows = Vec::new();
    for name in FORMULAS {
        rows.extend([[2, 3, 5], [3, 35, 1001]].map(|dims| formula(name, dims)));
    }
    // Rows that are short, that are whole tiles and packs, and that are too long for registers.
    for name in
        ["DyT", "norm with a scale for each sample", "position bias", "Snake for each channel"]
    {
        rows.extend([[9, 300, 24], [2, 50, 1024], [2, 6, 8200]].map(|dims| formula(name, dims)));
    }
    for dims in [&[3, 10][..], &[101, 1024]] {
        rows.extend([
            tanh(dims),
            softplus(dims),
            normalize(dims, 1),
            cosine_similarity(dims, dims, 1),
        ]);
        for reduction in REDUCTIONS {
            rows.extend([l1, smooth_l1, kl_div, focal].map(|loss| loss(dims, reduction)));
        }
        rows.extend([kl_div_of_logarithms(dims), unweighted_focal(dims, Mean)]);
    }
    rows.extend([
        tanh(&[2, 10]).on("kinks", Values::Kinks),
        softplus(&[2, 10]).on("kinks", Values::Kinks),
        normalize(&[2, 5, 3], 1),
        normalize(&[3, 40, 9, 31], 1),
        cosine_similarity(&[2, 4, 3], &[2, 4, 1], 1),
        masked_mean(&[3, 4, 5], 1),
        masked_mean(&[4, 6], 1),
        masked_mean(&[3, 300, 136], 1),
        masked_mean(&[5, 9001], 1),
        broadcast_add(&[2, 3, 4], &[3, 1]),
        broadcast_add(&[7, 30, 500], &[30, 500]),
        broadcast_mul(&[2, 3, 4], &[4]),
        broadcast_mul(&[5, 30, 28, 28], &[30, 1, 1]),
        contrastive([4, 5], 0, false),
        contrastive([3, 6], 2, true),
        contrastive([70, 48], 70, true),
    ]);
    let scans: [(&[usize], usize); 6] = [
        (&[3, 7], 1),
        (&[2, 5, 3], 1),
        (&[101, 1001], 1),
        (&[2, 700, 150], 1),
        (&[2, 5000, 3], 1),
        (&[900, 4, 40], 1),
    ];
    rows.extend(scans.map(|(dims, dim)| cumsum(dims, dim)));
    rows
}

fn recurrences() -> Vec<Row> {
    let mut rows = Vec::new();
    for is_gru in [false, true] {
        let plain = Rnn { is_gru, ..Rnn::default() };
        rows.extend([
            rnn([3, 4, 3], 4, plain),
            rnn([4, 5, 2], 4, Rnn { has_lengths: true, has_state: true, ..plain }),
            rnn(
                [3, 4, 2],
                2,
                Rnn { has_lengths: true, has_state: true, is_bidirectional: true, ..plain },
            ),
            // Several threads, chunks of steps and ragged panels; then sums that are split.
            rnn([37, 60, 9], 21, Rnn { has_lengths: true, has_state: true, ..plain }),
            rnn([7, 3, 12], 272, plain),
        ]);
    }
    rows
}
