//! Why a request failed, and whether to make it again.

use std::fmt::Display;
use std::time::Duration;

use ureq::Body;
use ureq::http::Response;

pub(super) const GATED: &str =
    "it is gated: ask for access on its page, and set HF_TOKEN or run `hf auth login`";
const ABSENT: &str =
    "it does not exist, or it is private: then set HF_TOKEN or run `hf auth login`";
const MAX_QUOTED_LETTERS: usize = 400;
const MAX_RETRY_AFTER_SECONDS: u64 = 60;

pub(super) type Outcome<T> = Result<T, Failure>;

pub(super) struct Failure {
    pub kind: Kind,
    pub message: String,
}

pub(super) enum Kind {
    /// Another attempt may succeed, after at least this pause.
    Passing(Duration),
    Lasting,
    /// The repository is there and the revision is not, so a cached copy of it would mislead.
    NoRevision,
}

/// What a request is for, which decides its time-out.
#[derive(Clone, Copy)]
pub(super) enum Wanted {
    Listing,
    File,
}

impl Failure {
    pub fn passing(message: impl Display) -> Self {
        Self { kind: Kind::Passing(Duration::ZERO), message: message.to_string() }
    }

    pub fn lasting(message: impl Display) -> Self {
        Self { kind: Kind::Lasting, message: message.to_string() }
    }

    /// No answer came, or it broke off.
    pub fn of_transport(error: ureq::Error, wanted: Wanted) -> Self {
        let silent = "the server was silent for longer than";
        match error {
            ureq::Error::Timeout(_) => match wanted {
                // Not retried, so that a Hub that never answers costs one time-out.
                Wanted::Listing => Self::lasting(format!("{silent} HF_HUB_ETAG_TIMEOUT allows")),
                Wanted::File => Self::passing(format!("{silent} HF_HUB_DOWNLOAD_TIMEOUT allows")),
            },
            ureq::Error::Io(error) if is_about_certificate(&error) => Self::lasting(format!(
                "{}, expected one that the system or SSL_CERT_FILE trusts",
                plain(error)
            )),
            ureq::Error::BodyExceedsLimit(_) => {
                Self::lasting("the server's answer is too long, expected a model's listing")
            }
            ureq::Error::Http(_) | ureq::Error::BadUri(_) => {
                Self::lasting(format!("the address is not valid: {}", plain(error)))
            }
            error => Self::passing(format!("the connection failed: {}", plain(error))),
        }
    }

    /// The answer has a status other than the one expected.
    pub fn of_status(response: &Response<Body>) -> Self {
        let status = response.status();
        let (kind, meaning) = match (header(response, "x-error-code"), status.as_u16()) {
            (Some("RevisionNotFound"), _) => (Kind::NoRevision, "it has no such revision"),
            (Some("EntryNotFound"), _) => (Kind::Lasting, "it has no such file"),
            (Some("GatedRepo"), _) => (Kind::Lasting, GATED),
            // The Hub does not tell a stranger which of the two it is.
            (Some("RepoNotFound"), _) | (_, 401 | 404) => (Kind::Lasting, ABSENT),
            (_, 408 | 429 | 500..) => {
                let seconds = header(response, "retry-after").and_then(|text| text.parse().ok());
                let pause = Duration::from_secs(seconds.unwrap_or(0).min(MAX_RETRY_AFTER_SECONDS));
                (Kind::Passing(pause), "the server is busy or down")
            }
            _ => (Kind::Lasting, "the server refused"),
        };
        let message = match header(response, "x-error-message") {
            Some(detail) => format!("{meaning} (status {status}: {})", plain(detail)),
            None => format!("{meaning} (status {status})"),
        };
        Self { kind, message }
    }
}

/// The disk's errors. The network's go through `of_transport`.
impl From<std::io::Error> for Failure {
    fn from(error: std::io::Error) -> Self {
        Self::lasting(error)
    }
}

fn is_about_certificate(error: &std::io::Error) -> bool {
    let cause = error.get_ref().and_then(|cause| cause.downcast_ref());
    matches!(cause, Some(rustls::Error::InvalidCertificate(_)))
}

pub(super) fn header<'a>(response: &'a Response<Body>, name: &str) -> Option<&'a str> {
    str::from_utf8(response.headers().get(name)?.as_bytes()).ok()
}

/// The server's `text`, cut short and with nothing in it that a terminal would obey.
pub(super) fn plain(text: impl Display) -> String {
    let is_plain =
        |letter: char| letter == ' ' || letter.is_ascii_graphic() || letter.is_alphanumeric();
    let shown = |letter| if is_plain(letter) { letter } else { '?' };
    text.to_string().chars().take(MAX_QUOTED_LETTERS).map(shown).collect()
}
