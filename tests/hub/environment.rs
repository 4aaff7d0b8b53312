//! The environment's variables, some of them in processes of their own.

use std::path::Path;
use std::process::{Child, Stdio};
use std::time::Duration;
use std::{env, fs};

use candle_core::Result;
use candle_fused::pretrained::{HubSettings, find};

use crate::assert_error;
use crate::mock::{CERTIFICATE, Delivery, Hub, MODEL, assert_holds, model};

/// With a home folder that does not exist, unless `variables` names one.
fn settings(variables: &[(&str, &str)]) -> Result<HubSettings> {
    let home = [("HOME", "/no/user"), ("USERPROFILE", "/no/user")];
    HubSettings::from_variables(|name| {
        variables.iter().chain(&home).find(|(key, _)| *key == name).map(|(_, value)| value.into())
    })
}

#[test]
fn the_most_specific_variable_names_the_cache() {
    let variables = [
        ("HF_HUB_CACHE", "~/a"),
        ("HUGGINGFACE_HUB_CACHE", "/no/b"),
        ("HF_HOME", "/no/c"),
        ("XDG_CACHE_HOME", "/no/d"),
        ("HF_HOME", ""),
    ];
    let caches = [
        "/no/user/a",
        "/no/b",
        "/no/c/hub",
        "/no/d/huggingface/hub",
        "/no/user/.cache/huggingface/hub",
    ];
    for (first, cache) in caches.iter().enumerate() {
        assert_eq!(settings(&variables[first..]).unwrap().cache, Path::new(cache));
    }
}

#[test]
fn the_token_comes_from_a_variable_or_a_file() {
    let home = tempfile::tempdir().unwrap();
    let other = home.path().join("other");
    fs::write(home.path().join("token"), "home\n").unwrap();
    fs::write(&other, " other\r\n").unwrap();
    let variables = [
        ("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1"),
        ("HF_TOKEN", "new\n"),
        ("HUGGING_FACE_HUB_TOKEN", "old"),
        ("HF_TOKEN_PATH", other.to_str().unwrap()),
        ("HF_HOME", home.path().to_str().unwrap()),
    ];
    let tokens = [None, Some("new"), Some("old"), Some("other"), Some("home"), None];
    for (first, token) in tokens.into_iter().enumerate() {
        assert_eq!(settings(&variables[first..]).unwrap().token.as_deref(), token);
    }
}

#[test]
fn switches_take_pythons_values() {
    let on = ["1", "on", "Yes", "TRUE"].map(|value| (value, true));
    let off = ["", "0", "false", "2"].map(|value| (value, false));
    for (value, is_on) in on.into_iter().chain(off) {
        let with = |name| settings(&[(name, value)]).unwrap();
        assert_eq!(with("HF_HUB_OFFLINE").is_offline, is_on);
        assert_eq!(with("TRANSFORMERS_OFFLINE").is_offline, is_on);
        assert_eq!(with("HF_HUB_DISABLE_PROGRESS_BARS").shows_progress, !is_on);
    }
    assert!(
        !settings(&[("HF_HUB_OFFLINE", "0"), ("TRANSFORMERS_OFFLINE", "1")]).unwrap().is_offline
    );
}

#[test]
fn timeouts_are_whole_seconds() {
    let seconds = |listing, download| {
        settings(&[("HF_HUB_ETAG_TIMEOUT", listing), ("HF_HUB_DOWNLOAD_TIMEOUT", download)]).map(
            |settings| (settings.listing_timeout.as_secs(), settings.download_timeout.as_secs()),
        )
    };
    assert_eq!(seconds("1500000000", "3").unwrap(), (1_500_000_000, 3));
    assert_eq!(seconds("", "0").unwrap(), (10, 10));
    assert_error(seconds("-1", ""), "HF_HUB_ETAG_TIMEOUT is \"-1\", expected a whole number");
}

#[test]
fn a_bad_token_or_endpoint_is_an_error() {
    let mut hub = Hub::new(model(0));
    hub.settings.token = Some("secret\nmore".into());
    assert_error(hub.find(MODEL), "token has control characters");
    assert!(!hub.find(MODEL).unwrap_err().to_string().contains("secret"));
    hub.settings.endpoint = hub.settings.endpoint.replace("http://", "");
    assert_error(hub.find(MODEL), "expected an address like");
}

/// Is the process of `start`, and does nothing when run otherwise.
#[test]
#[ignore = "other tests run it"]
fn child() {
    if let Ok(model) = env::var("MODEL_TO_FIND") {
        find(&model).unwrap_or_else(|error| panic!("{error}"));
    }
}

/// A process that calls `find` with no variables but these and the ones that lead to `hub`.
fn start(hub: &Hub, variables: &[(&str, &str)]) -> Child {
    let mut command = test_support::process::this_program().unwrap();
    command.args(["environment::child", "--exact", "--ignored", "--nocapture"]).env_clear();
    // The system may need these to start it.
    for name in ["LD_LIBRARY_PATH", "PATH", "QEMU_LD_PREFIX", "SYSTEMROOT"] {
        command.envs(env::var_os(name).map(|value| (name, value)));
    }
    command.env("MODEL_TO_FIND", MODEL).env("HF_HOME", hub.home.path());
    command.env("HF_ENDPOINT", format!("{}/", hub.settings.endpoint));
    command.envs(variables.iter().copied()).stdout(Stdio::null()).stderr(Stdio::piped());
    command.spawn().unwrap()
}

fn finish(child: Child) -> Result<()> {
    let output = child.wait_with_output()?;
    let stderr = String::from_utf8_lossy(&output.stderr);
    if !output.status.success() {
        candle_core::bail!("{stderr}")
    }
    assert_eq!(stderr, "", "progress is for terminals");
    Ok(())
}

#[test]
fn offline_mode_makes_no_request() {
    let hub = Hub::new(model(0));
    assert_error(finish(start(&hub, &[("HF_HUB_OFFLINE", "1")])), "offline mode is on");
    assert!(hub.requests("").is_empty());
    finish(start(&hub, &[])).unwrap();
    hub.reset();
    finish(start(&hub, &[("HF_HUB_OFFLINE", "1")])).unwrap();
    assert!(hub.requests("").is_empty());
}

#[test]
fn processes_at_once_download_each_file_once() {
    let hub = Hub::new(model(0));
    hub.fault("/resolve/", |_, reply| reply.delivered(Delivery::Slow(Duration::from_millis(10))));
    for child in [(); 3].map(|()| start(&hub, &[])) {
        finish(child).unwrap();
    }
    assert_eq!(hub.requests("/resolve/").len(), model(0).len());
    assert_holds(&hub.find_offline(MODEL).unwrap(), &model(0));
}

#[test]
fn a_killed_process_leaves_no_lock_and_its_bytes_are_used() {
    let hub = Hub::new(model(0));
    hub.fault("/model.safetensors", |_, reply| reply.delivered(Delivery::StallsAfter(1000)));
    let mut child = start(&hub, &[]);
    let has_the_bytes = || {
        let mut blobs = fs::read_dir(hub.cached("blobs")).into_iter().flatten().flatten();
        blobs.any(|blob| blob.metadata().is_ok_and(|metadata| metadata.len() >= 1000))
    };
    while !has_the_bytes() && child.try_wait().unwrap().is_none() {
        std::thread::sleep(Duration::from_millis(5));
    }
    child.kill().unwrap();
    child.wait().unwrap();
    hub.reset();
    hub.assert_gives(MODEL, &model(0));
    assert!(hub.requests("/model.safetensors")[0].header("range").is_some());
}

#[test]
fn a_certificate_must_be_trusted() {
    let hub = Hub::with_tls(model(0));
    assert_error(finish(start(&hub, &[])), "expected one that the system or SSL_CERT_FILE trusts");
    assert!(hub.requests("").is_empty());
    finish(start(&hub, &[("SSL_CERT_FILE", CERTIFICATE)])).unwrap();
    assert_holds(&hub.find_offline(MODEL).unwrap(), &model(0));
}

#[test]
fn a_proxy_is_used_unless_the_host_is_exempt() {
    // The second mock answers for whichever host it is asked about.
    let (hub, proxy) = (Hub::new(model(0)), Hub::new(model(0)));
    let variable = ("http_proxy", proxy.settings.endpoint.as_str());
    finish(start(&hub, &[variable])).unwrap();
    assert!(hub.requests("").is_empty());
    assert_eq!(proxy.requests(&hub.settings.endpoint).len(), 5);
    finish(start(&hub, &[variable, ("NO_PROXY", "127.0.0.1")])).unwrap();
    assert_eq!((hub.requests("").len(), proxy.requests("").len()), (1, 5));
}
