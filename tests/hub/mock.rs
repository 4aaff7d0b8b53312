//! A Hub with one repository, and an empty cache to download it to.

use std::collections::BTreeMap;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::TcpListener;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::Duration;
use std::{fs, thread};

use candle_core::Result;
use candle_fused::pretrained::HubSettings;
use percent_encoding::percent_decode_str;
use ring::digest::{SHA1_FOR_LEGACY_USE_ONLY, SHA256, digest};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::{ServerConfig, ServerConnection, StreamOwned};
use serde_json::{Value, json};
use tempfile::TempDir;

pub const MODEL: &str = "owner/model";
pub const CONFIG: &[u8] = br#"{"model_type": "bert"}"#;
pub const CERTIFICATE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/hub/loopback.pem");
const FILES_PER_PAGE: usize = 4;

pub type Files = BTreeMap<String, Vec<u8>>;

/// A safetensors file of 200 kB, which differs with `seed`.
pub fn weights(seed: u8) -> Vec<u8> {
    let len = 200_000;
    let tensor = json!({"dtype": "U8", "shape": [len], "data_offsets": [0, len]});
    let header = json!({ format!("tensor{seed}"): tensor }).to_string();
    let data: Vec<u8> = (0..len).map(|index| (index % 251) as u8 ^ seed).collect();
    [&(header.len() as u64).to_le_bytes(), header.as_bytes(), &data].concat()
}

pub fn files(files: &[(&str, &[u8])]) -> Files {
    files.iter().map(|(path, bytes)| (path.to_string(), bytes.to_vec())).collect()
}

pub fn model(seed: u8) -> Files {
    files(&[
        ("config.json", CONFIG),
        ("model.safetensors", &weights(seed)),
        ("tokenizer.json", b"{}"),
    ])
}

/// The name of a file's blob.
pub fn hash(path: &str, bytes: &[u8]) -> String {
    if is_in_lfs(path) { hex(digest(&SHA256, bytes).as_ref()) } else { git_hash(bytes) }
}

fn is_in_lfs(path: &str) -> bool {
    path.ends_with(".safetensors") || path.ends_with(".bin")
}

fn git_hash(bytes: &[u8]) -> String {
    let object = [format!("blob {}\0", bytes.len()).as_bytes(), bytes].concat();
    hex(digest(&SHA1_FOR_LEGACY_USE_ONLY, &object).as_ref())
}

fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

#[derive(Clone, Debug)]
pub struct Request {
    pub target: String,
    pub headers: BTreeMap<String, String>,
}

impl Request {
    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.get(name).map(String::as_str)
    }
}

pub struct Reply {
    pub status: u16,
    pub headers: Vec<(&'static str, String)>,
    pub body: Vec<u8>,
    pub delivery: Delivery,
}

#[derive(Clone, Copy)]
pub enum Delivery {
    Whole,
    /// With no `Content-Length`, so that the end of the connection ends the body.
    Unmeasured,
    Never,
    StallsAfter(usize),
    BreaksAfter(usize),
    /// In 30 pieces with this pause before each.
    Slow(Duration),
}

impl Reply {
    pub fn new(status: u16, body: impl Into<Vec<u8>>) -> Self {
        Self { status, headers: Vec::new(), body: body.into(), delivery: Delivery::Whole }
    }

    pub fn header(mut self, name: &'static str, value: impl ToString) -> Self {
        self.headers.push((name, value.to_string()));
        self
    }

    pub fn delivered(self, delivery: Delivery) -> Self {
        Self { delivery, ..self }
    }

    fn send(&self, stream: &mut (impl Read + Write)) -> io::Result<()> {
        let mut head = format!("HTTP/1.1 {} Mock\r\nconnection: close\r\n", self.status);
        if !matches!(self.delivery, Delivery::Unmeasured) {
            head += &format!("content-length: {}\r\n", self.body.len());
        }
        for (name, value) in &self.headers {
            head += &format!("{name}: {value}\r\n");
        }
        if !matches!(self.delivery, Delivery::Never) {
            stream.write_all(format!("{head}\r\n").as_bytes())?;
        }
        match self.delivery {
            Delivery::Whole | Delivery::Unmeasured => stream.write_all(&self.body)?,
            Delivery::Never => {}
            Delivery::StallsAfter(len) | Delivery::BreaksAfter(len) => {
                stream.write_all(&self.body[..len.min(self.body.len())])?;
            }
            Delivery::Slow(pause) => {
                for piece in self.body.chunks(self.body.len().div_ceil(30)) {
                    thread::sleep(pause);
                    stream.write_all(piece)?;
                }
            }
        }
        stream.flush()?;
        if matches!(self.delivery, Delivery::Never | Delivery::StallsAfter(_)) {
            // Until the client gives up.
            stream.read_to_end(&mut Vec::new())?;
        }
        Ok(())
    }
}

type Fault = Box<dyn FnMut(&Request, Reply) -> Reply + Send>;

#[derive(Default)]
struct State {
    commits: BTreeMap<String, Files>,
    refs: BTreeMap<String, String>,
    requests: Vec<Request>,
    fault: Option<Fault>,
}

pub struct Hub {
    pub settings: HubSettings,
    pub home: TempDir,
    /// Of `main` at the start.
    pub commit: String,
    state: Arc<Mutex<State>>,
}

impl Hub {
    pub fn new(files: Files) -> Self {
        Self::start(files, None)
    }

    pub fn with_tls(files: Files) -> Self {
        let certificate = CertificateDer::from_pem_file(CERTIFICATE).unwrap();
        let key = PrivateKeyDer::from_pem_file(CERTIFICATE).unwrap();
        // It picks ring, which is deprecated for its lack of post-quantum key exchange.
        #[allow(deprecated)]
        let config = ServerConfig::builder().with_no_client_auth();
        Self::start(files, Some(Arc::new(config.with_single_cert(vec![certificate], key).unwrap())))
    }

    fn start(files: Files, tls: Option<Arc<ServerConfig>>) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let home = TempDir::new().unwrap();
        let variables = |name: &str| (name == "HF_HOME").then(|| home.path().into());
        let mut settings = HubSettings::from_variables(variables).unwrap();
        let scheme = if tls.is_some() { "https" } else { "http" };
        settings.endpoint = format!("{scheme}://{}", listener.local_addr().unwrap());
        settings.retry_pause = Duration::ZERO;
        settings.shows_progress = false;
        let mut hub = Self { settings, home, commit: String::new(), state: Arc::default() };
        hub.commit = hub.push("main", files);
        let state = Arc::clone(&hub.state);
        thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                let (state, tls) = (Arc::clone(&state), tls.clone());
                thread::spawn(move || match tls.map(|tls| ServerConnection::new(tls).unwrap()) {
                    Some(connection) => serve(StreamOwned::new(connection, stream), &state),
                    None => serve(stream, &state),
                });
            }
        });
        hub
    }

    /// Makes a commit of these files alone.
    pub fn push(&self, revision: &str, files: Files) -> String {
        let mut state = self.state.lock().unwrap();
        let commit = git_hash(&state.commits.len().to_le_bytes());
        state.commits.insert(commit.clone(), files);
        state.refs.insert(revision.to_owned(), commit.clone());
        commit
    }

    /// From now on, `change` gets the right reply to each request with `part` in its target.
    pub fn fault(
        &self,
        part: &'static str,
        mut change: impl FnMut(&Request, Reply) -> Reply + Send + 'static,
    ) {
        let fault = move |request: &Request, reply| match request.target.contains(part) {
            true => change(request, reply),
            false => reply,
        };
        self.state.lock().unwrap().fault = Some(Box::new(fault));
    }

    /// A fault that edits the text of the API's answers.
    pub fn replace_in_api(&self, from: String, to: String) {
        self.fault("/api/", move |_, reply| {
            let body = String::from_utf8_lossy(&reply.body).replace(&from, &to).into_bytes();
            Reply { body, ..reply }
        });
    }

    /// Ends the fault and forgets the requests so far.
    pub fn reset(&self) {
        let mut state = self.state.lock().unwrap();
        state.fault = None;
        state.requests.clear();
    }

    /// Those with `part` in their target.
    pub fn requests(&self, part: &str) -> Vec<Request> {
        let state = self.state.lock().unwrap();
        state.requests.iter().filter(|request| request.target.contains(part)).cloned().collect()
    }

    pub fn find(&self, model: &str) -> Result<PathBuf> {
        self.settings.download_if(model, |_| Ok(()))
    }

    pub fn find_offline(&self, model: &str) -> Result<PathBuf> {
        let mut settings = self.settings.clone();
        settings.is_offline = true;
        settings.download_if(model, |_| Ok(()))
    }

    /// A path in the repository's part of the cache.
    pub fn cached(&self, path: &str) -> PathBuf {
        self.settings.cache.join("models--owner--model").join(path)
    }

    /// Asserts that a download succeeds and gives exactly these files.
    #[track_caller]
    pub fn assert_gives(&self, model: &str, expected: &Files) {
        assert_holds(&self.find(model).unwrap(), expected);
    }
}

#[track_caller]
pub fn assert_holds(folder: &Path, expected: &Files) {
    assert_eq!(crate::files_in(folder), Vec::from_iter(expected.keys().cloned()));
    for (path, bytes) in expected {
        assert!(fs::read(folder.join(path)).unwrap() == *bytes, "{path} differs");
    }
}

fn serve(mut stream: impl Read + Write, state: &Mutex<State>) -> io::Result<()> {
    let mut lines = BufReader::new(&mut stream).lines().map_while(io::Result::ok);
    let Some(first) = lines.next() else { return Ok(()) };
    let header = |line: String| {
        line.split_once(": ").map(|(name, value)| (name.to_lowercase(), value.to_owned()))
    };
    let target = first.split(' ').nth(1).unwrap().to_owned();
    let request = Request { target, headers: lines.map_while(header).collect() };
    let mut state = state.lock().unwrap();
    state.requests.push(request.clone());
    let mut reply = state.answer(&request);
    if let Some(fault) = &mut state.fault {
        reply = fault(&request, reply);
    }
    drop(state);
    reply.send(&mut stream)
}

impl State {
    fn answer(&self, request: &Request) -> Reply {
        let error = |status, code| Reply::new(status, "error").header("x-error-code", code);
        let decoded = |text| percent_decode_str(text).decode_utf8_lossy().into_owned();
        let after = |start: &str| request.target.split_once(start).map(|(_, rest)| rest);
        if let Some(revision) = after("/api/models/owner/model/revision/") {
            match self.refs.get(&decoded(revision)).filter(|_| !revision.contains('/')) {
                Some(commit) => Reply::new(200, json!({"sha": commit}).to_string()),
                None => error(404, "RevisionNotFound"),
            }
        } else if let Some(rest) = after("/api/models/owner/model/tree/") {
            let (commit, page) = rest.split_once("?recursive=true").unwrap();
            let page = page.strip_prefix("&cursor=").map_or(0, |page| page.parse().unwrap());
            match self.commits.get(commit) {
                Some(files) => listing(files, commit, page),
                None => error(404, "RevisionNotFound"),
            }
        } else if let Some(rest) = after("/owner/model/resolve/") {
            let (commit, path) = rest.split_once('/').unwrap();
            let Some(bytes) = self.commits[commit].get(&decoded(path)) else {
                return error(404, "EntryNotFound");
            };
            match request.header("range") {
                Some(range) => {
                    let start = range["bytes=".len()..range.len() - 1].parse().unwrap();
                    Reply::new(206, &bytes[start..])
                }
                None => Reply::new(200, &bytes[..]),
            }
        } else {
            error(401, "RepoNotFound")
        }
    }
}

fn listing(files: &Files, commit: &str, page: usize) -> Reply {
    let entry = |(path, bytes): (&String, &Vec<u8>)| {
        let mut entry =
            json!({"type": "file", "path": path, "size": bytes.len(), "oid": git_hash(bytes)});
        if is_in_lfs(path) {
            entry["lfs"] = json!({"oid": hash(path, bytes), "size": bytes.len()});
            entry["xetHash"] = json!("e".repeat(64));
        }
        entry
    };
    let entries = files.iter().skip(page * FILES_PER_PAGE).take(FILES_PER_PAGE).map(entry);
    let folder =
        json!({"type": "directory", "path": "folder.model", "size": 0, "oid": "0".repeat(40)});
    let reply = Reply::new(200, Value::from_iter(entries.chain([folder])).to_string());
    if files.len() <= (page + 1) * FILES_PER_PAGE {
        return reply;
    }
    let next = format!("/api/models/owner/model/tree/{commit}?recursive=true&cursor={}", page + 1);
    reply.header("link", format!("<{next}>; rel=\"next\""))
}
