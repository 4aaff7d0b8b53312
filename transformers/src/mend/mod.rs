//! What the rules in build/rules/ call.

mod attention;
mod extras;
mod layers;
mod loading;
mod ops;
mod positions;
mod refusals;
mod resizing;
mod state;

pub use attention::{causal, causal_unless, dropping, padded_causal, split_qkv, visible_keys};
pub use extras::{Extras, RopeScaling, extras};
pub use layers::{activate, gated_halves, in_dtype_of, offset_rms_norm, wide};
pub use loading::{has_shared_table, layer_scale, optional, plain_relu, tied_bert_head};
pub use positions::{Buckets, LongRope};
pub use resizing::bicubic;
pub use state::{is_training, keep, keeps_state, kept, recall, require_inference};

/// The build imports these into each file that calls a `mended_` method.
pub mod methods {
    pub use super::attention::Attend as _;
    pub use super::ops::Ops as _;
    pub use super::refusals::Refuse as _;
    pub use super::state::{ByMode as _, Cache as _};
}
