//! A model's name on the Hub.

use std::fmt;

use candle_core::{Result, bail};

const DEFAULT_REVISION: &str = "main";

/// Both parts are safe to join to a folder.
pub(super) struct Name<'a> {
    /// `owner/name`
    pub repository: &'a str,
    /// A branch, a tag, a commit, or a ref such as `refs/pr/1`.
    pub revision: &'a str,
}

impl<'a> Name<'a> {
    pub fn parse(model: &'a str) -> Result<Self> {
        let (repository, revision) = model.split_once('@').unwrap_or((model, DEFAULT_REVISION));
        // The cache writes the slash as `--`, so the Hub forbids that in a name.
        let is_part = |part: &str| {
            part.chars().all(|letter| letter.is_ascii_alphanumeric() || "-_.".contains(letter))
                && !(part.is_empty() || part.starts_with('.') || part.contains("--"))
        };
        if !repository.split_once('/').is_some_and(|(owner, name)| is_part(owner) && is_part(name))
        {
            bail!("{model} is neither a folder nor a name like owner/model")
        }
        if !is_plain_path(revision) {
            bail!(
                "the revision of {repository} is {revision:?}, expected a branch, a tag or a commit"
            )
        }
        Ok(Self { repository, revision })
    }
}

impl fmt::Display for Name<'_> {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match self.revision {
            DEFAULT_REVISION => write!(formatter, "{}", self.repository),
            revision => write!(formatter, "{}@{revision}", self.repository),
        }
    }
}

/// Whether `path` stays below its folder on every system, with one level for each of its parts.
pub(super) fn is_plain_path(path: &str) -> bool {
    !path.contains(|letter: char| letter.is_control() || letter == '\\' || letter == ':')
        && path.split('/').all(|part| !matches!(part, "" | "." | ".."))
}
