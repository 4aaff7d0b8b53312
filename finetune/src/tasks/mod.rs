//! Ready-made tasks for the [`Trainer`](crate::trainer::Trainer).

mod language_modelling;

pub use language_modelling::LanguageModelling;
