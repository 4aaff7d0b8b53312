//! The tensors of a model: their names and shapes in a file, and their keys in transformers.

use std::collections::BTreeMap;

use anyhow::Result;

use super::architecture::Architecture::{self, *};
use crate::causal_lm::Config;

pub(crate) const TABLE: &str = "token_embd.weight";
pub(crate) const HEAD: &str = "output.weight";

/// One tensor of a file.
#[derive(Clone)]
pub(crate) struct Slot {
    pub name: String,
    /// Several, if it is the experts' matrices in a stack.
    pub keys: Vec<String>,
    /// Of each key's tensor.
    pub shape: Vec<usize>,
    pub form: Form,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Form {
    Plain,
    /// The rows of each head's two halves alternate.
    Interleaved {
        head_dim: usize,
    },
    /// Gemma's norms multiply by 1 + weight, and the file has that sum.
    PlusOne,
    Stacked,
    /// It picks the experts, so it is never rounded.
    Router,
}

impl Slot {
    /// Its shape in the file.
    pub fn dims(&self) -> Vec<usize> {
        let stack = (self.form == Form::Stacked).then_some(self.keys.len());
        stack.into_iter().chain(self.shape.iter().copied()).collect()
    }

    /// For each row in the file, its place in transformers, unless those are the same.
    pub fn row_order(&self) -> Option<Vec<u32>> {
        let Form::Interleaved { head_dim } = self.form else { return None };
        let place = |row: usize| {
            let feature = row % head_dim;
            (row - feature + feature % 2 * (head_dim / 2) + feature / 2) as u32
        };
        Some((0..self.shape[0]).map(place).collect())
    }
}

/// `body` is the prefix of transformers' keys, and `head` the key of the head if the file has one. That comes
/// first, so that whoever reads them in order still has the table to which it may be tied.
pub(crate) fn slots(
    architecture: Architecture,
    config: &Config,
    body: &str,
    head: Option<&str>,
) -> Vec<Slot> {
    let mut layout =
        Layout { architecture, config, name: String::new(), key: String::new(), slots: vec![] };
    let table = [config.vocab_size, config.hidden_size];
    if let Some(key) = head {
        layout.add(HEAD, &[key], &table, Form::Plain);
    }
    layout.key = format!("{body}.");
    layout.add(TABLE, &["embed_tokens.weight"], &table, Form::Plain);
    layout.norm("output_norm", "norm", config.hidden_size);
    for at in 0..config.layers.len() {
        (layout.name, layout.key) = (format!("blk.{at}."), format!("{body}.layers.{at}."));
        layout.branch_norms();
        layout.attention();
        layout.feed_forward(at);
    }
    layout.slots
}

/// The shape of each tensor that a config asks for, under transformers' keys.
pub(crate) fn shapes_by_key(
    config: &Config,
    body: &str,
    head: &str,
) -> Result<BTreeMap<String, Vec<usize>>> {
    let all = slots(Architecture::of(config)?, config, body, Some(head)).into_iter();
    let of_slot = |Slot { keys, shape, .. }| keys.into_iter().map(move |key| (key, shape.clone()));
    Ok(all.flat_map(of_slot).collect())
}

struct Layout<'a> {
    architecture: Architecture,
    config: &'a Config,
    /// The prefixes of the present block.
    name: String,
    key: String,
    slots: Vec<Slot>,
}

impl Layout<'_> {
    fn add(&mut self, name: &str, keys: &[impl AsRef<str>], shape: &[usize], form: Form) {
        let keys = keys.iter().map(|key| [&self.key, key.as_ref()].concat()).collect();
        self.slots.push(Slot {
            name: [&self.name, name].concat(),
            keys,
            shape: shape.to_vec(),
            form,
        });
    }

    fn norm(&mut self, name: &str, key: &str, size: usize) {
        let form = if self.config.family.is_gemma() { Form::PlusOne } else { Form::Plain };
        self.add(&format!("{name}.weight"), &[format!("{key}.weight")], &[size], form);
    }

    fn linear(&mut self, name: &str, key: &str, shape: [usize; 2], has_bias: bool, form: Form) {
        self.add(&format!("{name}.weight"), &[format!("{key}.weight")], &shape, form);
        if has_bias {
            self.add(&format!("{name}.bias"), &[format!("{key}.bias")], &shape[..1], form);
        }
    }

    fn branch_norms(&mut self) {
        let first = ["attn_norm", "input"];
        let after =
            [["post_attention_norm", "post_attention"], ["post_ffw_norm", "post_feedforward"]];
        let norms: &[[&str; 2]] = match self.architecture {
            Olmo2 => &after,
            Gemma2 | Gemma3 => &[first, after[0], ["ffn_norm", "pre_feedforward"], after[1]],
            _ => &[first, ["ffn_norm", "post_attention"]],
        };
        for [name, key] in norms {
            self.norm(name, &format!("{key}_layernorm"), self.config.hidden_size);
        }
    }

    fn attention(&mut self) {
        let (attention, hidden) = (self.config.attention, self.config.hidden_size);
        let (head_dim, has_bias) = (attention.head_dim, attention.has_qkv_bias);
        let [q, kv] = [attention.heads, attention.kv_heads].map(|heads| heads * head_dim);
        let rotated = match self.architecture.interleaves_pairs() {
            true => Form::Interleaved { head_dim },
            false => Form::Plain,
        };
        if self.architecture == Phi3 {
            self.linear(
                "attn_qkv",
                "self_attn.qkv_proj",
                [q + 2 * kv, hidden],
                has_bias,
                Form::Plain,
            );
        } else {
            self.linear("attn_q", "self_attn.q_proj", [q, hidden], has_bias, rotated);
            self.linear("attn_k", "self_attn.k_proj", [kv, hidden], has_bias, rotated);
            self.linear("attn_v", "self_attn.v_proj", [kv, hidden], has_bias, Form::Plain);
        }
        let has_bias = attention.has_output_bias;
        self.linear("attn_output", "self_attn.o_proj", [hidden, q], has_bias, Form::Plain);
        let [q_norm, k_norm] = match self.architecture {
            Qwen3 | Qwen3Moe | Gemma3 => [head_dim; 2],
            Olmo2 => [q, kv],
            _ => return,
        };
        self.norm("attn_q_norm", "self_attn.q_norm", q_norm);
        self.norm("attn_k_norm", "self_attn.k_norm", k_norm);
    }

    fn feed_forward(&mut self, at: usize) {
        let (mlp, hidden) = (self.config.mlp, self.config.hidden_size);
        let experts = self.config.layers[at].experts;
        let width = experts.map_or(mlp.width, |experts| experts.width);
        let (widening, down) = ([width, hidden], [hidden, width]);
        let matrices: &[(&str, &str, [usize; 2])] = match (self.architecture, experts) {
            (Phi3, _) => {
                &[("up", "gate_up_proj", [2 * width, hidden]), ("down", "down_proj", down)]
            }
            (Llama, Some(_)) => {
                &[("gate", "w1", widening), ("up", "w3", widening), ("down", "w2", down)]
            }
            _ => &[
                ("gate", "gate_proj", widening),
                ("up", "up_proj", widening),
                ("down", "down_proj", down),
            ],
        };
        let Some(experts) = experts else {
            for &(name, key, shape) in matrices {
                self.linear(
                    &format!("ffn_{name}"),
                    &format!("mlp.{key}"),
                    shape,
                    mlp.has_bias,
                    Form::Plain,
                );
            }
            return;
        };
        let module = if self.architecture == Llama { "block_sparse_moe" } else { "mlp" };
        self.linear(
            "ffn_gate_inp",
            &format!("{module}.gate"),
            [experts.count, hidden],
            false,
            Form::Router,
        );
        for (name, key, shape) in matrices {
            let keys =
                (0..experts.count).map(|expert| format!("{module}.experts.{expert}.{key}.weight"));
            self.add(
                &format!("ffn_{name}_exps.weight"),
                &Vec::from_iter(keys),
                shape,
                Form::Stacked,
            );
        }
    }
}
