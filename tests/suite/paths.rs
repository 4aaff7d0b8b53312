//! Every public item of candle-nn is at the same path in the crate.
// The CUDA tests also run on machines that lack the sources.
#![cfg(not(feature = "cuda"))]

use std::collections::BTreeSet;
use std::path::Path;

use anyhow::Result;

/// The compiler checks that the crate has each of these, and the test that they are all there are.
macro_rules! paths {
    (items: $($($item:ident)::+),+; methods: $($($method:ident)::+),+) => {
        fn listed() -> BTreeSet<String> {
            $(#[allow(unused_imports)] use candle_fused$(::$item)+ as _;)+
            $(let _ = candle_fused$(::$method)+;)+
            [$([$(stringify!($item)),+].join("::"),)+ $([$(stringify!($method)),+].join("::"),)+].into()
        }
    };
}

paths! {
    items:
        activation, attention, batch_norm, conv, cpu_flash_attention, embedding, encoding, func,
        group_norm, init, kv_cache, layer_norm, linear, loss, moe, ops, optim, rnn, rotary_emb,
        sampling, sequential, var_builder, var_map, varlen_attention, batch_norm::BatchNormConfig,
        activation::Activation, activation::PReLU, activation::prelu, conv::Conv1dConfig, conv::Conv1d,
        conv::ConvTranspose1dConfig, conv::ConvTranspose1d, conv::Conv2dConfig, conv::Conv2d,
        conv::ConvTranspose2dConfig, conv::ConvTranspose2d, conv::conv1d, conv::conv1d_no_bias,
        conv::conv_transpose1d, conv::conv_transpose1d_no_bias, conv::conv2d, conv::conv2d_no_bias,
        conv::conv_transpose2d, conv::conv_transpose2d_no_bias,
        batch_norm::BatchNorm, batch_norm::batch_norm, embedding::Embedding, embedding::embedding,
        group_norm::GroupNorm, group_norm::group_norm, layer_norm::LayerNormConfig,
        layer_norm::LayerNorm, layer_norm::layer_norm, layer_norm::layer_norm_no_bias,
        layer_norm::RmsNorm, layer_norm::rms_norm, linear::Linear, linear::linear,
        linear::linear_no_bias, linear::linear_b, loss::nll, loss::cross_entropy, loss::mse,
        loss::binary_cross_entropy_with_logit, loss::huber, ops::softmax, ops::log_softmax,
        ops::silu, ops::swiglu, ops::sigmoid, ops::hard_sigmoid, ops::mish, ops::leaky_relu,
        ops::selu, ops::dropout, ops::Dropout, ops::softmax_last_dim, ops::rms_norm_slow,
        ops::rms_norm, ops::layer_norm_slow, ops::layer_norm, ops::pixel_shuffle,
        ops::pixel_unshuffle, ops::replication_pad2d, ops::Identity, ops::sdpa, optim::Optimizer,
        optim::SGD, optim::ParamsAdamW, optim::AdamW, rotary_emb::rope_i, rotary_emb::rope_i_slow,
        rotary_emb::rope, rotary_emb::rope_slow, rotary_emb::rope_thd;
    methods:
        activation::PReLU::new, activation::PReLU::weight, activation::PReLU::is_scalar,
        conv::Conv1d::new, conv::Conv1d::config, conv::Conv1d::weight, conv::Conv1d::bias,
        conv::Conv2d::new, conv::Conv2d::config, conv::Conv2d::weight, conv::Conv2d::bias,
        conv::Conv2d::absorb_bn, conv::ConvTranspose1d::new, conv::ConvTranspose1d::config,
        conv::ConvTranspose1d::weight, conv::ConvTranspose1d::bias, conv::ConvTranspose2d::new,
        conv::ConvTranspose2d::config, conv::ConvTranspose2d::weight, conv::ConvTranspose2d::bias,
        batch_norm::BatchNorm::new, batch_norm::BatchNorm::new_no_bias,
        batch_norm::BatchNorm::new_with_momentum, batch_norm::BatchNorm::new_no_bias_with_momentum,
        batch_norm::BatchNorm::running_mean, batch_norm::BatchNorm::running_var,
        batch_norm::BatchNorm::eps, batch_norm::BatchNorm::weight_and_bias,
        batch_norm::BatchNorm::momentum, batch_norm::BatchNorm::forward_train,
        embedding::Embedding::new, embedding::Embedding::embeddings,
        embedding::Embedding::hidden_size, group_norm::GroupNorm::new, layer_norm::LayerNorm::new,
        layer_norm::LayerNorm::new_no_bias, layer_norm::LayerNorm::rms_norm,
        layer_norm::LayerNorm::weight, layer_norm::LayerNorm::bias, layer_norm::LayerNorm::eps,
        layer_norm::LayerNorm::remove_mean, layer_norm::RmsNorm::new,
        layer_norm::RmsNorm::into_inner, layer_norm::RmsNorm::weight, layer_norm::RmsNorm::eps,
        layer_norm::RmsNorm::forward_diff, linear::Linear::new, linear::Linear::weight,
        linear::Linear::bias, ops::Dropout::new, ops::Dropout::forward, ops::Identity::new,
        optim::SGD::into_inner, optim::SGD::push, optim::AdamW::new_lr, optim::AdamW::params,
        optim::AdamW::set_params
}

/// The root, and the modules that the crate has its own form of. The others are re-exported whole.
const MODULES: [&str; 12] = [
    "lib",
    "activation",
    "batch_norm",
    "conv",
    "embedding",
    "group_norm",
    "layer_norm",
    "linear",
    "loss",
    "ops",
    "optim",
    "rotary_emb",
];

/// The paths of what `source` declares as public.
fn declared(prefix: &str, source: &str) -> Vec<String> {
    let (mut paths, mut owner) = (Vec::new(), "");
    for line in source.lines() {
        let words: Vec<&str> =
            line.trim().split(|letter: char| !letter.is_alphanumeric() && letter != '_').collect();
        match words[..] {
            ["impl", name, ..] => owner = name,
            ["pub", "fn", name, ..] if line.starts_with(' ') => {
                paths.push(format!("{prefix}{owner}::{name}"))
            }
            ["pub", "fn" | "struct" | "enum" | "trait" | "mod" | "const" | "type", name, ..] => {
                paths.push(format!("{prefix}{name}"))
            }
            _ => {}
        }
    }
    paths
}

#[test]
fn the_crate_has_every_public_item_and_feature_of_candle_nn() -> Result<()> {
    let arguments = ["metadata", "--format-version=1", "--filter-platform=host-tuple"];
    let output = std::process::Command::new(env!("CARGO")).args(arguments).output()?;
    let metadata: serde_json::Value = serde_json::from_slice(&output.stdout)?;
    let package = |name: &str| {
        metadata["packages"]
            .as_array()
            .unwrap()
            .iter()
            .find(|package| package["name"] == name)
            .unwrap()
    };
    let (theirs, ours) = (package("candle-nn"), package("candle-fused"));

    let (sources, mut paths) = (
        Path::new(theirs["manifest_path"].as_str().unwrap()).with_file_name("src"),
        BTreeSet::new(),
    );
    for module in MODULES {
        let prefix = if module == "lib" { String::new() } else { format!("{module}::") };
        paths.extend(declared(
            &prefix,
            &std::fs::read_to_string(sources.join(module).with_extension("rs"))?,
        ));
    }
    assert_eq!(listed(), paths);

    for feature in theirs["features"].as_object().unwrap().keys().filter(|name| *name != "default")
    {
        let enables = ours["features"][feature].as_array();
        assert!(
            enables.is_some_and(|all| all.contains(&format!("candle-nn/{feature}").into())),
            "{feature}"
        );
    }
    Ok(())
}
