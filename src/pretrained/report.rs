//! How a model and its files differ.

use std::fmt;

use super::names::listed;

/// The keys on which a model and its files differ, each list in alphabetical order. Print it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Report {
    /// How many tensors came from the files.
    pub loaded: usize,
    /// Given initial values, as [`initialize`](super::Weights::initialize) asked.
    pub new: Vec<String>,
    /// Asked for, and not in the files. The model got an error, which it may take as a layer's absence.
    pub missing: Vec<String>,
    /// Asked for in another shape than the files have. The model got an error, unless the key is new.
    pub misshapen: Vec<String>,
    /// In the files, and never asked for.
    pub unused: Vec<String>,
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "loaded {} tensors", self.loaded)?;
        let lists = [
            ("new", &self.new),
            ("missing", &self.missing),
            ("misshapen", &self.misshapen),
            ("unused", &self.unused),
        ];
        for (title, keys) in lists.into_iter().filter(|(_, keys)| !keys.is_empty()) {
            write!(f, "\n{title}: {}", listed(keys))?;
        }
        Ok(())
    }
}
