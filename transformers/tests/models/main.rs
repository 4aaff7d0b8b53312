//! The models against transformers and timm, and against the stock crate. With the feature `cuda`, a few
//! of them run on that device.

mod config_keys;
mod encoders;
mod fixture;
mod loading;
mod modes;
mod others;
mod ours;
mod published;
mod reference;
mod round_trip;
mod stock;
mod unreferenced;
