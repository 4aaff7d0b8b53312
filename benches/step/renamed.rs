//! The same Llama as a candle-nn user would write it, with none of the crate's new calls.

use candle_core::{DType, Module, Result, Tensor};
use candle_fused as candle_nn;
use llama::Llama;

pub fn loss(model: &Llama, tokens: &Tensor) -> Result<Tensor> {
    let (batch, length, head_dim) = (tokens.dim(0)?, tokens.dim(1)? - 1, model.config.head_dim());
    let [cos, sin] = model.config.angles(length, &model.head)?;
    let mask = Tensor::tril2(length, DType::F32, tokens.device())?.log()?;
    let mut x = model.embedding.forward(&tokens.narrow(1, 0, length)?)?;
    for block in &model.blocks {
        let ([q, k, v, output], [gate, up, down]) = (&block.attention, &block.mlp);
        let normed = x.apply(&block.attention_norm)?;
        let heads = |layer| {
            normed
                .apply(layer)?
                .reshape((batch, length, (), head_dim))?
                .transpose(1, 2)?
                .contiguous()
        };
        let q = candle_nn::rotary_emb::rope(&heads(q)?, &cos, &sin)?;
        let repeated =
            |x: Tensor| Tensor::cat(&vec![&x; q.dim(1)? / x.dim(1)?], 2)?.reshape(q.shape());
        let (k, v) =
            (repeated(candle_nn::rotary_emb::rope(&heads(k)?, &cos, &sin)?)?, repeated(heads(v)?)?);
        let scores = (q.matmul(&k.t()?)? / (head_dim as f64).sqrt())?.broadcast_add(&mask)?;
        let attended = candle_nn::ops::softmax_last_dim(&scores)?.matmul(&v)?;
        x = (&x + attended.transpose(1, 2)?.reshape(x.shape())?.apply(output)?)?;
        let normed = x.apply(&block.mlp_norm)?;
        x = (x
            + (candle_nn::ops::silu(&normed.apply(gate)?)? * normed.apply(up)?)?.apply(down)?)?;
    }
    let logits = x.apply(&model.norm)?.apply(&candle_nn::Linear::new(model.head.clone(), None))?;
    candle_nn::loss::cross_entropy(
        &logits.flatten_to(1)?,
        &tokens.narrow(1, 1, length)?.flatten_all()?,
    )
}
