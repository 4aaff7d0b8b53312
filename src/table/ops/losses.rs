use candle_core::{Module, Tensor};
use candle_fused::loss::{
    BinaryCrossEntropy, BinaryCrossEntropyWithLogits, CategoricalCrossEntropy, CrossEntropy, Focal,
    Huber, InBatchContrastive, KlDiv, L1, Loss, Mse, Reduction, SmoothL1,
};

use super::super::{Input, Role, Row, Values};
use super::{data, python, titled};

const PROBABILITIES: Values = Values::Between(0.05, 0.95);

fn reduction_name(reduction: Reduction) -> String {
    format!("{reduction:?}").to_lowercase()
}

/// `torch` is a call that lacks its last argument, the reduction.
fn pointwise(
    op: &str,
    dims: &[usize],
    predictions: Values,
    reduction: Reduction,
    torch: &str,
    loss: impl Loss + 'static,
) -> Row {
    let (inputs, name) = (
        vec![data("p", dims).with(predictions), data("t", dims).with(PROBABILITIES)],
        reduction_name(reduction),
    );
    Row::new(
        titled(op, &[(reduction != Reduction::Mean, &name)]),
        inputs,
        format!("{torch}, reduction='{name}')"),
        move |xs| loss.forward(&xs[0], &xs[1]),
    )
}

pub fn mse(dims: &[usize], reduction: Reduction) -> Row {
    let row = pointwise(
        "mse",
        dims,
        Values::Between(-0.5, 1.5),
        reduction,
        "F.mse_loss(p, t",
        Mse::new().reduction(reduction),
    );
    if reduction == Reduction::Mean {
        row.stock(|xs| candle_nn::loss::mse(&xs[0], &xs[1]))
    } else {
        row
    }
}

pub fn l1(dims: &[usize], reduction: Reduction) -> Row {
    pointwise(
        "l1",
        dims,
        Values::Between(-0.5, 1.5),
        reduction,
        "F.l1_loss(p, t",
        L1::new().reduction(reduction),
    )
}

pub fn smooth_l1(dims: &[usize], reduction: Reduction) -> Row {
    let (predictions, loss) =
        (Values::Between(-0.5, 1.5), SmoothL1::new(0.375).reduction(reduction));
    pointwise("smooth_l1", dims, predictions, reduction, "F.smooth_l1_loss(p, t, beta=0.375", loss)
}

pub fn kl_div(dims: &[usize], reduction: Reduction) -> Row {
    pointwise(
        "kl_div",
        dims,
        Values::Between(-4.0, -1.0),
        reduction,
        "F.kl_div(p, t",
        KlDiv::new().reduction(reduction),
    )
}

pub fn kl_div_of_logarithms(dims: &[usize]) -> Row {
    let inputs = vec![
        data("p", dims).with(Values::Between(-4.0, -2.0)),
        data("t", dims).with(Values::Between(-2.0, 0.0)),
    ];
    let torch = "F.kl_div(p, t, reduction='batchmean', log_target=True)";
    Row::new("kl_div, by batch, log target", inputs, torch, |xs| {
        KlDiv::new().batch_mean().log_target().forward(&xs[0], &xs[1])
    })
}

pub fn focal(dims: &[usize], reduction: Reduction) -> Row {
    pointwise(
        "focal",
        dims,
        Values::Between(-6.0, 6.0),
        reduction,
        "focal(p, t, 0.25, 2",
        Focal::new().reduction(reduction),
    )
}

pub fn unweighted_focal(dims: &[usize], reduction: Reduction) -> Row {
    let loss = Focal::new().alpha(None).gamma(0.75).reduction(reduction);
    pointwise(
        "focal, gamma 0.75",
        dims,
        Values::Between(-6.0, 6.0),
        reduction,
        "focal(p, t, None, 0.75",
        loss,
    )
}

pub fn contrastive([batch, dim]: [usize; 2], negatives: usize, is_symmetric: bool) -> Row {
    let loss = InBatchContrastive::new().scale(5.0);
    let loss = if is_symmetric { loss.symmetric() } else { loss };
    let inputs = vec![data("x", &[batch, dim]), data("u", &[batch + negatives, dim])];
    let torch = format!("contrastive(x, u, 5, {})", python(is_symmetric));
    let title = titled("in_batch_contrastive", &[(is_symmetric, "symmetric")]);
    Row {
        multiplies: true,
        ..Row::new(title, inputs, torch, move |xs| loss.forward(&xs[0], &xs[1]))
    }
}

pub fn huber(dims: &[usize], reduction: Reduction) -> Row {
    let (predictions, loss) = (Values::Between(-0.5, 1.5), Huber::new(0.375).reduction(reduction));
    let row =
        pointwise("huber", dims, predictions, reduction, "F.huber_loss(p, t, delta=0.375", loss);
    if reduction == Reduction::Mean {
        row.stock(|xs| candle_nn::loss::huber(&xs[0], &xs[1], 0.375))
    } else {
        row
    }
}

pub fn nll(dims: &[usize], ignores: bool) -> Row {
    let (rows, classes) = (&dims[..dims.len() - 1], dims[dims.len() - 1]);
    let targets = if ignores { Values::SomeIgnored(classes) } else { Values::Below(classes) };
    let inputs = vec![
        data("x", dims).with(Values::Between(-5.0, 0.0)),
        Input::new("t", Role::Index, rows).with(targets),
    ];
    let torch = "F.nll_loss(x.flatten(0, -2), t.flatten())";
    let row = Row::new(titled("nll", &[(ignores, "ignoring")]), inputs, torch, |xs| {
        candle_fused::loss::nll(&xs[0], &xs[1])
    });
    if ignores { row } else { row.stock(|xs| candle_nn::loss::nll(&xs[0], &xs[1])) }
}

pub fn binary_cross_entropy(dims: &[usize], reduction: Reduction) -> Row {
    pointwise(
        "binary_cross_entropy",
        dims,
        PROBABILITIES,
        reduction,
        "F.binary_cross_entropy(p, t",
        BinaryCrossEntropy::new().reduction(reduction),
    )
}

pub fn categorical_cross_entropy(dims: &[usize], reduction: Reduction) -> Row {
    pointwise(
        "categorical_cross_entropy",
        dims,
        PROBABILITIES,
        reduction,
        "categorical_cross_entropy(p, t",
        CategoricalCrossEntropy::new().reduction(reduction),
    )
}

pub fn bce_with_logits(dims: &[usize], reduction: Reduction, pos_weight: Option<&[usize]>) -> Row {
    let loss = BinaryCrossEntropyWithLogits::new().reduction(reduction);
    let torch = format!(
        "F.binary_cross_entropy_with_logits(p, t{}",
        if pos_weight.is_some() { ", pos_weight=w" } else { "" }
    );
    let mut row = pointwise(
        "bce_with_logits",
        dims,
        Values::Between(-6.0, 6.0),
        reduction,
        &torch,
        loss.clone(),
    );
    if let Some(weight_dims) = pos_weight {
        row.inputs
            .push(Input::new("w", Role::Constant, weight_dims).with(Values::Between(0.5, 2.0)));
        row.call =
            Box::new(move |xs| loss.clone().pos_weight(xs[2].clone()).forward(&xs[0], &xs[1]));
    } else if reduction == Reduction::Mean {
        return row.stock(|xs| candle_nn::loss::binary_cross_entropy_with_logit(&xs[0], &xs[1]));
    }
    row
}

#[derive(Clone, Copy, Default, PartialEq)]
pub struct Classes {
    pub reduction: Reduction,
    pub soft: bool,
    pub ignores: bool,
    pub smoothed: bool,
    pub weighted: bool,
}

impl Classes {
    fn title(self, op: &str) -> String {
        let reduction = (self.reduction != Reduction::Mean, &*reduction_name(self.reduction));
        titled(
            op,
            &[
                reduction,
                (self.soft, "soft"),
                (self.ignores && !self.soft, "ignored rows"),
                (self.smoothed, "smoothed"),
            ],
        )
    }

    /// The target, and the class weights if there are any.
    fn inputs(self, logits: &[usize], dim: usize) -> Vec<Input> {
        let (classes, rows) = (logits[dim], [&logits[..dim], &logits[dim + 1..]].concat());
        let target = match self.soft {
            true => data("t", logits).with(Values::Between(0.0, 2.0 / classes as f64)),
            false => Input::new("t", Role::Index, &rows).with(if self.ignores {
                Values::SomeIgnored(classes)
            } else {
                Values::Below(classes)
            }),
        };
        let weight = Input::new("c", Role::Constant, &[classes]).with(Values::Between(0.2, 2.0));
        std::iter::once(target).chain(self.weighted.then_some(weight)).collect()
    }

    fn smoothing(self) -> f64 {
        if self.smoothed { 0.1 } else { 0.0 }
    }

    fn torch(self, logits: &str, dim: usize) -> String {
        let weight = if self.weighted { "c" } else { "None" };
        format!(
            "cross_entropy({logits}, t, {dim}, {weight}, {:?}, '{}')",
            self.smoothing(),
            reduction_name(self.reduction)
        )
    }

    fn loss(self, inputs: &[Tensor]) -> CrossEntropy {
        let loss = CrossEntropy::new().reduction(self.reduction).label_smoothing(self.smoothing());
        if self.weighted { loss.weight(inputs[inputs.len() - 1].clone()) } else { loss }
    }
}

pub fn cross_entropy(dims: &[usize], dim: usize, options: Classes) -> Row {
    let inputs =
        [vec![data("x", dims).with(Values::Between(-5.0, 5.0))], options.inputs(dims, dim)]
            .concat();
    let op =
        titled(&options.title("cross_entropy"), &[(dim + 1 != dims.len(), &format!("dim {dim}"))]);
    let row = Row::new(op, inputs, options.torch("x", dim), move |xs| {
        options.loss(xs).class_dim(dim).forward(&xs[0], &xs[1])
    });
    if options == Classes::default() && dims.len() == 2 {
        row.stock(|xs| candle_nn::loss::cross_entropy(&xs[0], &xs[1]))
    } else {
        row
    }
}

pub fn linear_cross_entropy(hidden: &[usize], classes: usize, bias: bool, options: Classes) -> Row {
    let dim = hidden.len() - 1;
    let mut inputs = super::linear(hidden, classes, bias.then_some(&[classes])).inputs;
    let (target, logits) =
        (inputs.len(), if bias { "F.linear(x, w, b)" } else { "F.linear(x, w)" });
    inputs.extend(options.inputs(&[&hidden[..dim], &[classes]].concat(), dim));
    let call = move |xs: &[Tensor]| {
        options.loss(xs).forward_linear(&xs[0], &xs[1], bias.then(|| &xs[2]), &xs[target])
    };
    let row = Row {
        multiplies: true,
        ..Row::new(options.title("forward_linear"), inputs, options.torch(logits, dim), call)
    };
    if options != Classes::default() || dim != 1 {
        return row;
    }
    row.stock(move |xs| {
        candle_nn::loss::cross_entropy(
            &candle_nn::Linear::new(xs[1].clone(), bias.then(|| xs[2].clone())).forward(&xs[0])?,
            &xs[target],
        )
    })
}
