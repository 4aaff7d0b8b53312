//! The gated feed-forward network: `down(activation(gate(x)) * up(x))`.

use candle_core::{D, Module, Result, Tensor};
use candle_fused::{Activation, Linear, VarBuilder, linear_b, ops};

use super::Config;
use super::family::Family;

enum GateAndUp {
    Separate([Linear; 2]),
    /// Phi-3 has them side by side.
    Joined(Linear),
}

pub(super) struct Mlp {
    gate_and_up: GateAndUp,
    down: Linear,
    activation: Activation,
}

impl Mlp {
    pub fn new(config: &Config, width: usize, vb: VarBuilder) -> Result<Self> {
        let (hidden, has_bias) = (config.hidden_size, config.mlp.has_bias);
        let [gate, up, down] = match config.family {
            Family::Mixtral => ["w1", "w3", "w2"],
            _ => ["gate_proj", "up_proj", "down_proj"],
        };
        let widen = |name: &str, width| linear_b(hidden, width, has_bias, vb.pp(name));
        Ok(Self {
            gate_and_up: match config.family {
                Family::Phi3 => GateAndUp::Joined(widen("gate_up_proj", 2 * width)?),
                _ => GateAndUp::Separate([widen(gate, width)?, widen(up, width)?]),
            },
            down: linear_b(width, hidden, has_bias, vb.pp(down))?,
            activation: config.mlp.activation,
        })
    }
}

impl Module for Mlp {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let gated = match &self.gate_and_up {
            GateAndUp::Separate([gate, up]) => {
                ops::activate_mul(&x.apply(gate)?, &x.apply(up)?, self.activation)?
            }
            GateAndUp::Joined(both) if self.activation == Activation::Silu => {
                ops::swiglu(&x.apply(both)?)?
            }
            GateAndUp::Joined(both) => {
                let halves = x.apply(both)?.chunk(2, D::Minus1)?;
                ops::activate_mul(&halves[0], &halves[1], self.activation)?
            }
        };
        gated.apply(&self.down)
    }
}
