//! Requests to the Hub.

use std::sync::Arc;

use candle_core::{Result, bail};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::Value;
use ureq::http::{HeaderValue, Response, Uri};
use ureq::tls::{Certificate, RootCerts, TlsConfig};
use ureq::{Agent, Body};

use super::failure::{Failure, Kind, Outcome, Wanted, header};
use super::settings::HubSettings;
use super::tree::{Commit, Tree};

/// How often in a row a request may fail for a passing reason.
pub(super) const ATTEMPTS: u32 = 4;
const MAX_REDIRECTS: usize = 10;
/// For all the pages of a listing. The Hub advises at most 100,000 files, and lists 1,000 a page.
const MAX_LISTING_BYTES: u64 = 32 << 20;
const MAX_PAGES: usize = 200;
const ESCAPED_IN_PART: &AsciiSet =
    &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');
const ESCAPED_IN_PATH: &AsciiSet = &ESCAPED_IN_PART.remove(b'/');

/// Asks about one repository.
pub(super) struct Client<'a> {
    pub settings: &'a HubSettings,
    repository: &'a str,
    endpoint: &'a str,
    authorization: Option<HeaderValue>,
    agent: Agent,
}

impl<'a> Client<'a> {
    pub fn new(settings: &'a HubSettings, repository: &'a str) -> Result<Self> {
        let endpoint = settings.endpoint.trim_end_matches('/');
        if origin(endpoint).is_none() {
            bail!("HF_ENDPOINT is {endpoint:?}, expected an address like https://huggingface.co")
        }
        let bearer = |token| HeaderValue::try_from(format!("Bearer {token}"));
        let Ok(authorization) = settings.token.as_ref().map(bearer).transpose() else {
            bail!("the Hub's token has control characters, expected one line of text")
        };
        let roots = rustls_native_certs::load_native_certs().certs;
        let roots = roots.iter().map(|root| Certificate::from_der(root).to_owned());
        // Deprecated only for its lack of post-quantum key exchange, which would take aws-lc.
        #[allow(deprecated)]
        let provider = rustls::crypto::ring::default_provider();
        let tls = TlsConfig::builder()
            .root_certs(RootCerts::from(roots))
            .unversioned_rustls_crypto_provider(Arc::new(provider));
        let config = Agent::config_builder()
            .tls_config(tls.build())
            .proxy(settings.proxy.clone())
            .user_agent(concat!("candle-fused/", env!("CARGO_PKG_VERSION")))
            // Ranges count a file's own bytes.
            .accept_encoding("identity")
            .http_status_as_error(false)
            // ureq would take the token along to another port.
            .max_redirects(0);
        Ok(Self { settings, repository, endpoint, authorization, agent: config.build().into() })
    }

    /// The commit that a branch or a tag stands for.
    pub fn commit(&self, revision: &str, attempts: u32) -> Outcome<Commit> {
        let revision = utf8_percent_encode(revision, ESCAPED_IN_PART);
        let url = format!("{}/api/models/{}/revision/{revision}", self.endpoint, self.repository);
        let page = self.retry(attempts, || self.page(&url, MAX_LISTING_BYTES))?;
        let commit = page.json["sha"].as_str().and_then(Commit::parse);
        commit.ok_or_else(|| Failure::lasting("the server names no commit, expected 40 hex digits"))
    }

    pub fn tree(&self, commit: &Commit, attempts: u32) -> Outcome<Tree> {
        let mut url = format!(
            "{}/api/models/{}/tree/{commit}?recursive=true",
            self.endpoint, self.repository
        );
        let (mut tree, mut bytes_left) = (Tree::default(), MAX_LISTING_BYTES);
        for _ in 0..MAX_PAGES {
            let page = self.retry(attempts, || self.page(&url, bytes_left))?;
            tree.add_page(&page.json).ok_or_else(|| {
                Failure::lasting(
                    "the server's listing is damaged, expected paths, sizes and hashes",
                )
            })?;
            bytes_left = bytes_left.saturating_sub(page.bytes);
            match page.next {
                Some(next) => url = next,
                None => return Ok(tree),
            }
        }
        Err(Failure::lasting(format!(
            "the list of files does not end, expected at most {MAX_PAGES} pages"
        )))
    }

    /// Asks for a file from the byte `start` on. The server may send all of it instead.
    pub fn file(&self, commit: &Commit, path: &str, start: u64) -> Outcome<Response<Body>> {
        let path = utf8_percent_encode(path, ESCAPED_IN_PATH);
        let url = format!("{}/{}/resolve/{commit}/{path}", self.endpoint, self.repository);
        self.get(&url, start, Wanted::File)
    }

    /// Repeats `attempt` while it fails for a passing reason, with ever longer pauses.
    pub fn retry<T>(&self, attempts: u32, mut attempt: impl FnMut() -> Outcome<T>) -> Outcome<T> {
        let mut pause = self.settings.retry_pause;
        for _ in 1..attempts {
            match attempt() {
                Err(Failure { kind: Kind::Passing(asked), .. }) => {
                    std::thread::sleep(pause.max(asked));
                }
                outcome => return outcome,
            }
            pause = pause.saturating_mul(2);
        }
        attempt()
    }

    fn page(&self, url: &str, max_bytes: u64) -> Outcome<Page> {
        let mut response = self.get(url, 0, Wanted::Listing)?;
        let next = header(&response, "link").and_then(next_link).map(|next| join(url, next));
        let body = response.body_mut().with_config().limit(max_bytes);
        let bytes =
            body.read_to_vec().map_err(|error| Failure::of_transport(error, Wanted::Listing))?;
        let json = serde_json::from_slice(&bytes).map_err(|_| {
            Failure::lasting("the server's answer is not JSON, expected a model's listing")
        })?;
        Ok(Page { json, bytes: bytes.len() as u64, next })
    }

    /// Follows redirects to an answer with the status 200 or 206.
    fn get(&self, url: &str, start: u64, wanted: Wanted) -> Outcome<Response<Body>> {
        let timeout = Some(match wanted {
            Wanted::Listing => self.settings.listing_timeout,
            Wanted::File => self.settings.download_timeout,
        });
        let mut url = url.to_owned();
        for _ in 0..=MAX_REDIRECTS {
            let mut request = self.agent.get(&url);
            if let Some(authorization) = &self.authorization
                && origin(&url) == origin(self.endpoint)
            {
                request = request.header("authorization", authorization);
            }
            if start > 0 {
                request = request.header("range", format!("bytes={start}-"));
            }
            let config = request.config().timeout_resolve(timeout).timeout_connect(timeout);
            let request = config.timeout_per_write(timeout).timeout_per_read(timeout).build();
            let response = request.call().map_err(|error| Failure::of_transport(error, wanted))?;
            match (response.status().as_u16(), header(&response, "location")) {
                (200 | 206, _) => return Ok(response),
                (300..400, Some(location)) => url = join(&url, location),
                _ => return Err(Failure::of_status(&response)),
            }
        }
        Err(Failure::lasting(format!(
            "there are too many redirects, expected at most {MAX_REDIRECTS}"
        )))
    }
}

/// An answer of the Hub's API.
struct Page {
    json: Value,
    bytes: u64,
    next: Option<String>,
}

/// The scheme, host and port of a web address.
fn origin(url: &str) -> Option<String> {
    let uri: Uri = url.parse().ok()?;
    let scheme = uri.scheme_str().filter(|scheme| matches!(*scheme, "http" | "https"))?;
    Some(format!("{scheme}://{}", uri.authority()?))
}

/// Where `link` leads from the address `base`.
fn join(base: &str, link: &str) -> String {
    let before = |end: Option<usize>| &base[..end.unwrap_or(base.len())];
    if origin(link).is_some() {
        link.to_owned()
    } else if link.starts_with("//") {
        format!("{}:{link}", before(base.find(':')))
    } else if link.starts_with('/') {
        format!("{}{link}", origin(base).unwrap_or_default())
    } else {
        format!("{}/{link}", before(before(base.find('?')).rfind('/')))
    }
}

/// The address in a header like `<address>; rel="next"`.
fn next_link(links: &str) -> Option<&str> {
    let mut links = links.split('<').filter_map(|link| link.split_once('>'));
    links.find(|(_, relation)| relation.contains("rel=\"next\"")).map(|(address, _)| address)
}
