//! How much memory a model takes, from its config alone.

/// The sizes from which a run's memory follows. They are in f64, since a config may describe any model.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Footprint {
    /// The shape of each kind of matrix, and how many of them there are.
    pub matrices: Vec<([usize; 2], f64)>,
    /// The values that a LoRA on all the blocks' `Linear` layers has for each unit of its rank.
    pub values_per_rank: f64,
    /// The activations that each layer saves for backward, for one token.
    pub saved_by_layers: Vec<f64>,
    /// How many rows of logits the loss holds for each token of a chunk, gradients included.
    pub copies_of_logits: f64,
    /// The rows of the table of tokens.
    pub vocab_size: usize,
    /// The width of the residual stream.
    pub hidden_size: usize,
}
