//! What a server says reaches neither other folders nor the terminal, and the token no other server.

use crate::mock::{Hub, MODEL, Reply, hash, model, weights};
use crate::{assert_error, files_in};

#[test]
fn the_token_goes_to_the_endpoint_alone() {
    let (mut hub, storage) = (Hub::new(model(0)), Hub::new(model(0)));
    hub.settings.token = Some("hf_test".into());
    let elsewhere = storage.settings.endpoint.clone();
    // Within the Hub as for a renamed repository, then to its storage, and then within that.
    hub.fault("/resolve/", move |request, _| match request.target.strip_prefix("/moved") {
        None => Reply::new(307, "").header("location", format!("/moved{}", request.target)),
        Some(path) if path.ends_with(".json") => {
            Reply::new(302, "").header("location", format!("{elsewhere}{path}"))
        }
        Some(path) => Reply::new(302, "").header("location", format!("{}{path}", &elsewhere[5..])),
    });
    let commit = storage.commit.clone();
    storage.fault("/resolve/", move |request, reply| match request.target.rsplit_once(&commit) {
        Some((_, "/model.safetensors")) => Reply::new(302, "").header("location", "signed?a=/b"),
        Some((_, "/signed?a=/b")) => Reply::new(200, weights(0)),
        _ => reply,
    });
    hub.assert_gives(MODEL, &model(0));
    let tokens = |hub: &Hub| -> Vec<_> {
        hub.requests("")
            .iter()
            .map(|request| request.headers.get("authorization").cloned())
            .collect()
    };
    assert_eq!(tokens(&hub), vec![Some("Bearer hf_test".to_owned()); 2 + 3 * 2]);
    assert_eq!(tokens(&storage), vec![None; 3 + 1]);
}

#[test]
fn a_listing_continued_elsewhere_gets_no_token() {
    let (mut hub, other) = (Hub::new(model(0)), Hub::new(model(0)));
    hub.settings.token = Some("hf_test".into());
    let elsewhere = other.settings.endpoint.clone();
    hub.fault("/tree/", move |request, _| {
        Reply::new(200, "[]")
            .header("link", format!("<{elsewhere}{}>; rel=\"next\"", request.target))
    });
    hub.assert_gives(MODEL, &model(0));
    assert_eq!(other.requests("/tree/")[0].header("authorization"), None);
}

#[test]
fn a_path_cannot_leave_the_snapshot() {
    for name in ["../../../../../out", "a\\..\\out", "c:out", "/out", "./out", "\u{1b}[2Jout"] {
        let mut files = model(0);
        files.insert(format!("additional_chat_templates/{name}"), b"text".to_vec());
        let hub = Hub::new(files);
        assert_error(hub.find(MODEL), "expected a path inside the repository");
        assert!(!files_in(hub.home.path()).iter().any(|path| path.ends_with("out")));
    }
}

#[test]
fn an_odd_name_that_we_do_not_want_does_no_harm() {
    let mut files = model(0);
    files.insert("runs/12:00.log".into(), b"log".to_vec());
    let hub = Hub::new(files);
    hub.assert_gives(MODEL, &model(0));
    hub.find_offline(MODEL).unwrap();
}

#[test]
fn a_commit_or_a_hash_cannot_be_a_path() {
    let hub = Hub::new(model(0));
    hub.replace_in_api(hub.commit.clone(), format!("../../{}", "a".repeat(34)));
    assert_error(hub.find(MODEL), "names no commit");
    let sha256 = hash("model.safetensors", &weights(0));
    hub.replace_in_api(sha256, format!("../../{}", "a".repeat(58)));
    assert_error(hub.find(MODEL), "expected 64 hex digits");
}

#[test]
fn answers_are_bounded() {
    let hub = Hub::new(model(0));
    hub.fault("/revision/", |_, _| Reply::new(200, vec![b' '; 33 << 20]));
    assert_error(hub.find(MODEL), "answer is too long");
    hub.fault("/tree/", |request, _| {
        Reply::new(200, "[]").header("link", format!("<{}>; rel=\"next\"", request.target))
    });
    assert_error(hub.find(MODEL), "expected at most 200 pages");
    hub.fault("", |request, _| Reply::new(302, "").header("location", &request.target));
    assert_error(hub.find(MODEL), "there are too many redirects");
    hub.replace_in_api("\"size\":22".into(), format!("\"size\":{}", u64::MAX));
    assert_error(hub.find(MODEL), "expected a config or an index of at most 32 MiB");
    hub.replace_in_api("\"size\":22".into(), "\"size\":-1".into());
    assert_error(hub.find(MODEL), "listing is damaged");
    assert!(hub.requests("/resolve/").is_empty());
}

#[test]
fn the_servers_text_stays_plain_and_short() {
    let hub = Hub::new([("\u{1b}]0;title\u{7}.bin".to_owned(), Vec::new())].into());
    assert_error(hub.find(MODEL), "weights in ?]0;title?.bin");
    let message = format!("a\u{9b}2J\u{202e}b{}", "c".repeat(5000));
    hub.fault("", move |_, _| Reply::new(403, "").header("x-error-message", &message));
    assert_error(hub.find(MODEL), "a?2J?bccc");
    assert!(!hub.find(MODEL).unwrap_err().to_string().contains(&"c".repeat(500)));
}
