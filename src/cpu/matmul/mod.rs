//! Matrix products, split over the crate's own thread pool.
//!
//! They run in the crate's [`blocks`] of tiles, in a [`library`] where that is faster, or in [`bands`]. Either way
//! the order of each sum depends on the shapes alone.

mod bands;
#[cfg(any(feature = "mkl", feature = "accelerate"))]
mod blas;
mod blocks;
mod dot;
mod factor;
mod few_rows;
mod library;
mod matrix;
#[cfg(test)]
mod model;
#[cfg(target_arch = "aarch64")]
mod neon;
mod packed;
mod pairs;
mod panels;
mod patches;
mod product;
mod target;
#[cfg(test)]
mod tests;
mod tile;

#[cfg(test)]
pub(crate) use bands::AS_IF_WITH_AMX;
pub(crate) use bands::{Banded, Format, Source, Word};
pub(crate) use factor::Factor;
pub(crate) use few_rows::{FEW_ROWS, multiply_few_rows};
pub(crate) use library::prefers_library;
pub(crate) use matrix::Matrix;
pub(crate) use packed::Packed;
#[cfg(test)]
pub(crate) use pairs::AS_IF_WITH_BF16;
pub(crate) use pairs::{Pairs, zip};
pub(crate) use panels::Rows;
pub(crate) use patches::{Patches, RUN, Sheets};
pub(crate) use product::{PRODUCTS_PER_ELEMENT, Product};
