//! Checked device memory.

pub mod heap;
pub mod order;
pub mod race;
mod region;

pub use region::Region;
