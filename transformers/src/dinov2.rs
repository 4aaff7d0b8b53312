//! DINOv2 as transformers saves it. Stock reads only Meta's own files.

use candle::{D, Module, Result, Tensor};
use candle_nn::pretrained::Architecture;
use candle_nn::{
    Activation, Conv2d, Conv2dConfig, Init, LayerNorm, Linear, VarBuilder, conv2d, layer_norm,
    linear, linear_b, ops,
};
use serde::{Deserialize, Deserializer, Serialize, de};
use serde_json::{Value, json};

use crate::configs::{Keys, Outcome, images};
use crate::heads::{self, ATTENTION_NAMES, first_token, normal};
use crate::mend::methods::*;
use crate::mend::{dropping, fitted_positions, wide};

/// The `config.json` of a model such as facebook/dinov2-small.
#[derive(Clone, Debug, Serialize)]
pub struct Config(Fields);

#[derive(Clone, Debug, Deserialize, Serialize)]
struct Fields {
    hidden_size: usize,
    num_hidden_layers: usize,
    num_attention_heads: usize,
    mlp_ratio: f64,
    hidden_act: Activation,
    use_swiglu_ffn: bool,
    qkv_bias: bool,
    layer_norm_eps: f64,
    layerscale_value: f64,
    initializer_range: f64,
    image_size: usize,
    patch_size: usize,
    num_channels: usize,
    hidden_dropout_prob: f64,
    attention_probs_dropout_prob: f64,
    drop_path_rate: f64,
}

impl Config {
    /// The size of each token's state.
    pub fn hidden_size(&self) -> usize {
        self.0.hidden_size
    }

    fn read(json: Value) -> Outcome<Self> {
        let mut keys = Keys::new(json, &["dinov2"])?;
        keys.defaults(json!({
            "mlp_ratio": 4.0, "hidden_act": "gelu", "use_swiglu_ffn": false, "layer_norm_eps": 1e-6,
            "layerscale_value": 1.0, "initializer_range": 0.02, "patch_size": 14, "hidden_dropout_prob": 0.0,
            "attention_probs_dropout_prob": 0.0, "drop_path_rate": 0.0,
        }));
        images(&mut keys)?;
        keys.activation("hidden_act")?;
        keys.read(|keys| Fields::deserialize(keys)).map(Self)
    }
}

impl<'de> Deserialize<'de> for Config {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> std::result::Result<Self, D::Error> {
        Self::read(Value::deserialize(deserializer)?).map_err(de::Error::custom)
    }
}

/// transformers' class of this name. It maps images of any size to `[batch, 1 + patches, hidden_size]`, with the
/// class token first.
pub struct Dinov2Model {
    patches: Conv2d,
    class_token: Tensor,
    positions: Tensor,
    dropout: f64,
    layers: Vec<Layer>,
    norm: LayerNorm,
}

impl Dinov2Model {
    /// Builds the model from weights under transformers' names.
    pub fn new(config: &Config, vb: VarBuilder) -> Result<Self> {
        architecture("Dinov2Model").declare(&vb);
        crate::configs::declare(config, &vb);
        let (config, embeddings) = (&config.0, vb.pp("embeddings"));
        let (width, side) = (config.hidden_size, config.patch_size);
        let tokens = |count, name| {
            candle_nn::seeded(embeddings.clone()).get_with_hints(
                (1, count, width),
                name,
                normal(config.initializer_range),
            )
        };
        let strided = Conv2dConfig { stride: side, ..Default::default() };
        let layer = |index| Layer::new(config, vb.pp("encoder.layer").pp(index));
        Ok(Self {
            patches: conv2d(
                config.num_channels,
                width,
                side,
                strided,
                embeddings.pp("patch_embeddings.projection"),
            )?,
            class_token: tokens(1, "cls_token")?,
            positions: tokens(1 + (config.image_size / side).pow(2), "position_embeddings")?,
            dropout: config.hidden_dropout_prob,
            layers: (0..config.num_hidden_layers).map(layer).collect::<Result<_>>()?,
            norm: layer_norm(width, config.layer_norm_eps, vb.pp("layernorm"))?,
        })
    }
}

impl Module for Dinov2Model {
    fn forward(&self, images: &Tensor) -> Result<Tensor> {
        let patches = images.apply(&self.patches)?;
        let (batch, _, rows, columns) = patches.dims4()?;
        let tokens = [
            self.class_token.repeat((batch, 1, 1))?,
            ops::channels_last(&patches.flatten_from(2)?)?,
        ];
        let positions = fitted_positions(&self.positions, 1, [rows, columns])?;
        let mut states =
            Tensor::cat(&tokens, 1)?.broadcast_add(&positions)?.mended_dropout(self.dropout)?;
        for layer in &self.layers {
            states = crate::options::layer(&mut layer.clone(), &[states], |layer, xs| {
                layer.forward(&xs[0])
            })?;
        }
        states.apply(&self.norm)
    }
}

/// transformers' class of this name. It maps images to logits, from the class token and the mean of the patches.
pub struct Dinov2ForImageClassification {
    dinov2: Dinov2Model,
    classifier: Linear,
}

impl Dinov2ForImageClassification {
    /// After `Weights::with_labels`, the head is new if the files have none.
    pub fn new(config: &Config, classes: usize, vb: VarBuilder) -> Result<Self> {
        let class = architecture("Dinov2ForImageClassification").base_prefix("dinov2");
        class.head(&["classifier"], classes).declare(&vb);
        Ok(Self {
            dinov2: Dinov2Model::new(config, vb.pp("dinov2"))?,
            classifier: heads::linear(
                2 * config.hidden_size(),
                classes,
                config.0.initializer_range,
                vb.pp("classifier"),
            )?,
        })
    }
}

impl Module for Dinov2ForImageClassification {
    fn forward(&self, images: &Tensor) -> Result<Tensor> {
        let states = images.apply(&self.dinov2)?;
        let patches = states.narrow(1, 1, states.dim(1)? - 1)?.to_dtype(wide(states.dtype()))?;
        let mean = patches.mean(1)?.to_dtype(states.dtype())?;
        Tensor::cat(&[first_token(&states)?, mean], D::Minus1)?.apply(&self.classifier)
    }
}

/// transformers splits `weights_in` in two.
fn architecture(class: &str) -> Architecture {
    let names = [&ATTENTION_NAMES[..], &[["mlp.weights_out", "mlp.down_proj"]]].concat();
    Architecture::new(class).renamed(&names).not_adapted(&["weights_in"])
}

#[derive(Clone)]
struct Layer {
    config: Fields,
    norms: [LayerNorm; 2],
    scales: [Tensor; 2],
    query_key_value: [Linear; 3],
    output: Linear,
    up: Linear,
    down: Linear,
}

impl Layer {
    fn new(config: &Fields, vb: VarBuilder) -> Result<Self> {
        let width = config.hidden_size;
        let norm = |name| layer_norm(width, config.layer_norm_eps, vb.pp(name));
        let scale = |name| {
            vb.pp(name).get_with_hints(width, "lambda1", Init::Const(config.layerscale_value))
        };
        let projection =
            |name| linear_b(width, width, config.qkv_bias, vb.pp("attention.attention").pp(name));
        let inner = (width as f64 * config.mlp_ratio).min(u32::MAX.into()) as usize;
        let gated = (inner * 2 / 3).next_multiple_of(8);
        let (up, down) = match config.use_swiglu_ffn {
            true => (
                linear(width, 2 * gated, vb.pp("mlp.weights_in"))?,
                linear(gated, width, vb.pp("mlp.weights_out"))?,
            ),
            false => {
                (linear(width, inner, vb.pp("mlp.fc1"))?, linear(inner, width, vb.pp("mlp.fc2"))?)
            }
        };
        Ok(Self {
            config: config.clone(),
            norms: [norm("norm1")?, norm("norm2")?],
            scales: [scale("layer_scale1")?, scale("layer_scale2")?],
            query_key_value: [projection("query")?, projection("key")?, projection("value")?],
            output: linear(width, width, vb.pp("attention.output.dense"))?,
            up,
            down,
        })
    }

    fn forward(&self, states: &Tensor) -> Result<Tensor> {
        let normed = states.apply(&self.norms[0])?;
        let heads =
            |layer| normed.apply(layer)?.mended_split_heads(self.config.num_attention_heads);
        let [q, k, v] = self.query_key_value.each_ref().map(heads);
        let attended =
            dropping(self.config.attention_probs_dropout_prob).mended_attend(&q?, &k?, &v?)?;
        let states = self.add_branch(states, &attended.apply(&self.output)?, &self.scales[0])?;

        let inner = states.apply(&self.norms[1])?.apply(&self.up)?;
        let inner = match self.config.use_swiglu_ffn {
            true => ops::swiglu(&inner)?,
            false => ops::activate(&inner, self.config.hidden_act)?,
        };
        self.add_branch(&states, &inner.apply(&self.down)?, &self.scales[1])
    }

    /// Stochastic depth drops a whole image's branch.
    fn add_branch(&self, states: &Tensor, branch: &Tensor, scale: &Tensor) -> Result<Tensor> {
        let each_image = Tensor::ones((branch.dim(0)?, 1, 1), branch.dtype(), branch.device())?;
        let scale = each_image.mended_dropout(self.config.drop_path_rate)?.broadcast_mul(scale)?;
        ops::add(states, &branch.broadcast_mul(&scale)?)
    }
}
