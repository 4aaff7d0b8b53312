//! What huggingface_hub's environment variables say.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::time::Duration;

use candle_core::{Result, bail};

use crate::pretrained::files::read_small;

const DEFAULT_ENDPOINT: &str = "https://huggingface.co";
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(10);

/// Where models come from and where they are kept. docs/downloads.md lists the variables.
// Not `Debug`, which would print the token.
#[derive(Clone)]
pub struct HubSettings {
    /// The Hub's address.
    pub endpoint: String,
    /// The folder of all downloaded repositories.
    pub cache: PathBuf,
    /// For gated and private models. Only the endpoint sees it.
    pub token: Option<String>,
    /// Whether to use the cache alone.
    pub is_offline: bool,
    /// How long the server may be silent when asked for a revision or a listing.
    pub listing_timeout: Duration,
    /// How long it may be silent before or within a file.
    pub download_timeout: Duration,
    /// The pause before the first retry. Each further one is twice as long.
    pub retry_pause: Duration,
    /// Whether to draw progress bars when stderr is a terminal.
    pub shows_progress: bool,
    pub(super) proxy: Option<ureq::Proxy>,
}

impl HubSettings {
    /// The settings of [`find`](crate::pretrained::find).
    pub fn from_env() -> Result<Self> {
        let settings = Self::from_variables(|name| std::env::var_os(name))?;
        Ok(Self { proxy: ureq::Proxy::try_from_env(), ..settings })
    }

    /// The settings if `lookup` were the environment, with no proxy.
    pub fn from_variables(lookup: impl Fn(&str) -> Option<OsString>) -> Result<Self> {
        let variables = Variables(&lookup);
        let home = match (variables.path(&["HF_HOME"]), variables.path(&["XDG_CACHE_HOME"])) {
            (Some(home), _) => Some(home),
            (None, Some(caches)) => Some(caches.join("huggingface")),
            (None, None) => variables.user_home().map(|user| user.join(".cache/huggingface")),
        };
        let in_home = |name: &str| home.as_ref().map(|home| home.join(name));
        let cache = variables.path(&["HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"]).or(in_home("hub"));
        let Some(cache) = cache else {
            bail!("there is no home folder, expected HF_HOME or HF_HUB_CACHE to name a cache")
        };
        let token_file = variables.path(&["HF_TOKEN_PATH"]).or(in_home("token"));
        let token = match variables.is_true(&["HF_HUB_DISABLE_IMPLICIT_TOKEN"]) {
            true => None,
            false => variables
                .text(&["HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"])
                .or_else(|| read_token(&token_file?)),
        };
        Ok(Self {
            endpoint: variables.text(&["HF_ENDPOINT"]).unwrap_or(DEFAULT_ENDPOINT.to_owned()),
            cache,
            token,
            is_offline: variables.is_true(&["HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"]),
            listing_timeout: variables.timeout("HF_HUB_ETAG_TIMEOUT")?,
            download_timeout: variables.timeout("HF_HUB_DOWNLOAD_TIMEOUT")?,
            retry_pause: Duration::from_secs(1),
            shows_progress: !variables.is_true(&["HF_HUB_DISABLE_PROGRESS_BARS"]),
            proxy: None,
        })
    }
}

/// Of several names, the first that is set and not empty counts.
struct Variables<'a>(&'a dyn Fn(&str) -> Option<OsString>);

impl Variables<'_> {
    fn first(&self, names: &[&str]) -> Option<OsString> {
        names.iter().filter_map(|name| self.0(name)).find(|value| !value.is_empty())
    }

    fn text(&self, names: &[&str]) -> Option<String> {
        trimmed(&self.first(names)?.to_string_lossy())
    }

    fn is_true(&self, names: &[&str]) -> bool {
        self.text(names)
            .is_some_and(|text| ["1", "on", "true", "yes"].contains(&text.to_lowercase().as_str()))
    }

    fn timeout(&self, name: &str) -> Result<Duration> {
        let Some(text) = self.text(&[name]) else { return Ok(DEFAULT_TIMEOUT) };
        match text.parse() {
            Ok(0) => Ok(DEFAULT_TIMEOUT),
            Ok(seconds) => Ok(Duration::from_secs(seconds)),
            Err(_) => bail!("{name} is {text:?}, expected a whole number of seconds"),
        }
    }

    fn path(&self, names: &[&str]) -> Option<PathBuf> {
        let path = PathBuf::from(self.first(names)?);
        match (path.strip_prefix("~"), self.user_home()) {
            (Ok(rest), Some(user)) => Some(user.join(rest)),
            _ => Some(path),
        }
    }

    fn user_home(&self) -> Option<PathBuf> {
        let name = if cfg!(windows) { "USERPROFILE" } else { "HOME" };
        self.first(&[name]).map(PathBuf::from).or_else(std::env::home_dir)
    }
}

/// In a shared `HF_HOME`, the file may be another user's, and public models need none.
fn read_token(path: &Path) -> Option<String> {
    trimmed(&String::from_utf8_lossy(&read_small(path).ok()?))
}

fn trimmed(text: &str) -> Option<String> {
    Some(text.trim().to_owned()).filter(|text| !text.is_empty())
}
