//! The edits to Candle's source, as data. What they call is in src/mend/.
//!
//! The source is pinned, every edit must match, and rustc checks the types.

mod angles;
mod attention;
mod batches;
mod building;
mod checkpoints;
mod configs;
mod corrections;
mod dropout;
mod encoders;
mod extras;
mod glue;
mod gradients;
mod grids;
mod heads;
mod loading;
mod modes;
mod refusals;
mod speed;
mod windows;

/// In this order: a group for a few models comes before any that would change the same text in all.
pub const GROUPS: &[&[Rule]] = &[
    building::RULES,
    loading::RULES,
    corrections::RULES,
    extras::RULES,
    heads::RULES,
    encoders::RULES,
    attention::RULES,
    windows::RULES,
    angles::RULES,
    batches::RULES,
    grids::RULES,
    dropout::RULES,
    configs::RULES,
    glue::RULES,
    checkpoints::RULES,
    refusals::RULES,
    modes::RULES,
    speed::RULES,
    gradients::RULES,
];

pub struct Rule {
    pub reason: &'static str,
    pub files: Files,
    /// Pairs of a [pattern](crate::pattern) and its replacement.
    pub edits: &'static [(&'static str, &'static str)],
}

/// Paths under `src/models` or `src`, without `.rs`.
pub enum Files {
    Only(&'static [&'static str]),
    /// An edit need match in only one of them.
    AnyOf(&'static [&'static str]),
    /// It also leaves out the quantized models, which have no variables.
    AllBut(&'static [&'static str]),
}

const ALL: Files = Files::AllBut(&[]);

impl Files {
    pub fn include(&self, name: &str) -> bool {
        match self {
            Self::Only(names) | Self::AnyOf(names) => names.contains(&name),
            Self::AllBut(names) => !names.contains(&name) && !name.contains("quantized"),
        }
    }
}
