//! What the rules in build/rules/ call.

mod attention;
mod batches;
mod disentangled;
mod heads;
mod layers;
mod loading;
mod ops;
mod positions;
mod refusals;
mod resizing;
mod state;

pub use attention::{causal, causal_unless, dropping, padded_causal, split_qkv};
pub use batches::{
    at_placeholders, filled_up, require_one_row, row_by_row, single_images, unpadded,
};
pub use disentangled::Disentangled;
pub use heads::{bert_head, decoder_with_bias, head_weight, lm_head, t5_head};
pub use layers::{activate, gated_halves, in_dtype_of, offset_rms_norm, wide};
pub use loading::{has_shared_table, lacks_dropout, layer_scale, optional};
pub use positions::{Buckets, LongRope, positions_after_padding};
pub use resizing::{
    aligned_antialiased_bicubic, antialiased_bicubic, fitted_positions, grid_offsets, require_side,
};
pub use state::{is_training, keep, keeps_state, kept, recall, require_inference};

/// The build imports these into each file that calls a `mended_` method.
pub mod methods {
    pub use super::attention::Attend as _;
    pub use super::ops::Ops as _;
    pub use super::refusals::Refuse as _;
    pub use super::state::{ByMode as _, Cache as _};
}
