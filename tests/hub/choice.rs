//! Which files are downloaded, and of which revision.

use candle_core::{Error, bail};
use candle_fused::pretrained::find_if;

use crate::assert_error;
use crate::mock::{CONFIG, Files, Hub, MODEL, Reply, files, model, weights};

fn assert_chooses(wanted: Files, unwanted: &[&str]) {
    let mut all = wanted.clone();
    all.extend(unwanted.iter().map(|path| (path.to_string(), b"unwanted".to_vec())));
    let hub = Hub::new(all);
    hub.assert_gives(MODEL, &wanted);
    assert!(hub.requests("/resolve/").len() <= wanted.len());
}

#[test]
fn a_model_comes_with_its_companions_and_nothing_else() {
    let modules = r#"[{"path": "1 Pool#é", "type": "sentence_transformers.models.Pooling"}]"#;
    let mut wanted = model(0);
    wanted.extend(files(&[
        ("modules.json", modules.as_bytes()),
        ("1 Pool#é/config.json", b"{ }"),
        ("1 Pool#é/deep/empty", b""),
        ("spiece.model", b"pieces"),
    ]));
    let unwanted = [
        "1 Pool#é2/config.json",
        "README.md",
        "model-1.safetensors",
        "model.safetensors.index.json",
        "onnx/tokenizer.json",
        "pytorch_model.bin",
    ];
    assert_chooses(wanted, &unwanted);
}

#[test]
fn an_index_brings_exactly_its_shards() {
    let index = br#"{"weight_map": {"a": "one.safetensors", "b": "two.safetensors", "c": "one.safetensors"}}"#;
    let wanted = files(&[
        ("config.json", CONFIG),
        ("model.safetensors.index.json", index),
        ("one.safetensors", &weights(1)),
        ("two.safetensors", &weights(2)),
    ]);
    assert_chooses(wanted, &["model-00001-of-00002.safetensors", "consolidated.safetensors"]);
}

#[test]
fn a_bad_index_is_an_error_before_any_shard() {
    for (index, expected) in [
        (r#"{"weight_map": {"a": "a.safetensors", "b": "../b"}}"#, "names ../b, expected one of"),
        (r#"{"weight_map": {}}"#, "names no shards"),
        (r#"{"weight_map": {"a": 1}}"#, "names no shards"),
        ("<html>", "not valid JSON"),
    ] {
        let index = ("model.safetensors.index.json", index.as_bytes());
        let hub = Hub::new(files(&[index, ("a.safetensors", b"a")]));
        assert_error(hub.find(MODEL), expected);
        assert!(hub.requests("/a.safetensors").is_empty());
    }
}

#[test]
fn an_adapter_needs_no_config() {
    let wanted =
        files(&[("adapter_config.json", b"{}"), ("adapter_model.safetensors", &weights(0))]);
    assert_chooses(wanted.clone(), &["adapter_model.bin"]);
    Hub::new(wanted).settings.download_if(MODEL, |_| bail!("there is no config to show")).unwrap();
}

#[test]
fn a_repository_without_safetensors_is_refused_before_any_download() {
    let hub = Hub::new(files(&[("config.json", CONFIG), ("pytorch_model.bin", b"pickle")]));
    assert_error(
        hub.find(MODEL),
        "it has weights in pytorch_model.bin, expected model.safetensors",
    );
    assert!(hub.requests("/resolve/").is_empty());
}

#[test]
fn the_caller_sees_the_config_before_anything_else_is_downloaded() {
    let mut hub = Hub::new(model(0));
    let refuse =
        |config: &serde_json::Value| Err(Error::msg(format!("no {}", config["model_type"])));
    let error = hub.settings.download_if(MODEL, refuse).unwrap_err().to_string();
    assert!(error.starts_with("no \"bert\""), "{error}");
    assert_eq!(hub.requests("/resolve/").len(), 1);

    hub.assert_gives(MODEL, &model(0));
    for is_offline in [false, true] {
        hub.settings.is_offline = is_offline;
        assert_error(hub.settings.download_if(MODEL, refuse), "no \"bert\"");
    }
}

#[test]
fn a_folder_is_returned_as_it_is() {
    let folder = tempfile::tempdir().unwrap();
    assert_eq!(find_if(folder.path().to_str().unwrap(), |_| Ok(())).unwrap(), folder.path());
}

#[test]
fn a_bad_name_makes_no_request() {
    let hub = Hub::new(model(0));
    for name in
        ["", "model", "a/", "/a", "a/b/c", "../a", "a/..", "a--b/c", "a/b?c", "a\\b/c", "@a/b"]
    {
        assert_error(hub.find(name), "neither a folder nor a name");
    }
    for revision in ["", "..", "../../a", "/a", "a//b", "a\\b", "c:", "a\n"] {
        assert_error(
            hub.find(&format!("{MODEL}@{revision}")),
            "expected a branch, a tag or a commit",
        );
    }
    assert!(hub.requests("").is_empty());
}

#[test]
fn a_revision_is_a_branch_a_tag_or_a_commit() {
    let hub = Hub::new(model(0));
    hub.push("v1.0", model(1));
    hub.push("refs/pr/2", model(2));
    let commit = hub.push("other", model(3));
    for (seed, revision) in (0..).zip(["main", "v1.0", "refs/pr/2", &commit]) {
        let name = format!("{MODEL}@{revision}");
        assert_error(hub.find_offline(&name), "has no copy of the revision");
        hub.assert_gives(&name, &model(seed));
        assert_eq!(hub.find_offline(&name).unwrap(), hub.find(&name).unwrap());
    }
    assert_eq!(crate::files_in(&hub.cached("refs")), ["main", "refs/pr/2", "v1.0"]);

    hub.reset();
    hub.assert_gives(&format!("{MODEL}@{commit}"), &model(3));
    assert!(hub.requests("").is_empty(), "a commit never changes");
}

#[test]
fn what_is_missing_or_forbidden_says_so() {
    let hub = Hub::new(model(0));
    assert_error(hub.find("owner/other"), "does not exist, or it is private: then set HF_TOKEN");
    assert_eq!(hub.requests("").len(), 1);
    assert_error(hub.find("owner/model@v9"), "owner/model@v9 is not a folder");
    assert_error(hub.find("owner/model@v9"), "no such revision");
    assert_error(hub.find(&format!("{MODEL}@{}", "1".repeat(40))), "no such revision");
    hub.fault("/resolve/", |_, _| Reply::new(403, "").header("x-error-code", "GatedRepo"));
    assert_error(hub.find(MODEL), "it is gated: ask for access");
}
