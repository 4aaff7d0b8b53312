//! The cache, which other programs read and write too.
#![cfg(unix)]

use std::fs::{self, File};
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::thread;
use std::time::Duration;

use serde_json::json;

use crate::mock::{Delivery, Files, Hub, MODEL, Reply, assert_holds, hash, model, weights};
use crate::{assert_error, files_in};

const WEIGHTS: &str = "model.safetensors";

/// Writes a snapshot with no listing, as hf-hub and Python's `hf_hub_download` do.
fn write_unlisted(hub: &Hub, files: &Files) -> PathBuf {
    let snapshot = hub.cached("snapshots").join(&hub.commit);
    for folder in [&snapshot, &hub.cached("blobs"), &hub.cached("refs")] {
        fs::create_dir_all(folder).unwrap();
    }
    for (path, bytes) in files {
        let blob = format!("blobs/{}", hash(path, bytes));
        fs::write(hub.cached(&blob), bytes).unwrap();
        symlink(format!("../../{blob}"), snapshot.join(path)).unwrap();
    }
    fs::write(hub.cached("refs/main"), &hub.commit).unwrap();
    snapshot
}

#[test]
fn the_layout_is_pythons() {
    let mut files = model(0);
    files.insert("additional_chat_templates/a.jinja".into(), b"hello\n".to_vec());
    let hub = Hub::new(files);
    let folder = hub.find(MODEL).unwrap();
    assert_eq!(
        folder,
        hub.home.path().join("hub/models--owner--model/snapshots").join(&hub.commit)
    );
    assert_eq!(fs::read_to_string(hub.cached("refs/main")).unwrap(), hub.commit);
    // What `git hash-object` prints.
    let git_hash = "ce013625030ba8dba906f756967f9e9ca394464a";
    let link = fs::read_link(folder.join("additional_chat_templates/a.jinja")).unwrap();
    assert_eq!(link, Path::new("../../../blobs").join(git_hash));
    let sha256 = hash(WEIGHTS, &weights(0));
    assert_eq!(
        fs::read_link(folder.join(WEIGHTS)).unwrap(),
        Path::new("../../blobs").join(&sha256)
    );

    let tree = hub.cached(&format!("trees/{}.json", hub.commit));
    let tree = candle_fused::pretrained::read_json(tree).unwrap();
    assert_eq!(tree["format_version"], 1);
    let listed = &tree["files"]["additional_chat_templates/a.jinja"];
    assert_eq!(*listed, json!({"size": 6, "blob_id": git_hash}));
    let listed = &tree["files"][WEIGHTS];
    assert_eq!(listed["lfs_sha256"], sha256);
    assert_eq!(listed["lfs_size"], weights(0).len());
    assert_eq!(listed["xet_hash"], "e".repeat(64));
    assert_eq!(files_in(&hub.cached("")).len(), 4 + 4 + 2, "blobs, links, the ref and the listing");
}

#[test]
fn only_what_changed_is_downloaded() {
    let hub = Hub::new(model(0));
    hub.find(MODEL).unwrap();
    hub.reset();
    hub.assert_gives(MODEL, &model(0));
    assert_eq!(hub.requests("").len(), 1);
    hub.push("main", model(1));
    hub.assert_gives(MODEL, &model(1));
    assert_eq!(hub.requests("/resolve/").len(), 1);
    assert_holds(&hub.find_offline(MODEL).unwrap(), &model(1));
}

#[test]
fn another_programs_download_is_used() {
    let hub = Hub::new(model(0));
    let snapshot = write_unlisted(&hub, &model(0));
    assert_eq!(hub.find_offline(MODEL).unwrap(), snapshot);
    assert_eq!(hub.find(MODEL).unwrap(), snapshot);
    assert!(hub.requests("/resolve/").is_empty());
}

#[test]
fn a_cached_error_page_is_refused_offline_and_healed_online() {
    for path in [WEIGHTS, "config.json"] {
        let hub = Hub::new(model(0));
        let snapshot = write_unlisted(&hub, &model(0));
        fs::write(snapshot.join(path), "<html>down</html>").unwrap();
        assert_error(hub.find_offline(MODEL), "is incomplete");

        let blob = hub.cached("blobs").join(hash(path, &model(0)[path]));
        hub.fault("/resolve/", |_, _| Reply::new(503, ""));
        assert_error(hub.find(MODEL), "status 503");
        assert!(!blob.exists() && !snapshot.join(path).is_symlink());

        hub.reset();
        hub.assert_gives(MODEL, &model(0));
        assert_eq!(hub.requests("/resolve/").len(), 1);
    }
}

#[test]
fn a_snapshot_that_lacks_a_file_is_no_fallback() {
    for path in ["config.json", WEIGHTS] {
        let hub = Hub::new(model(0));
        fs::remove_file(write_unlisted(&hub, &model(0)).join(path)).unwrap();
        hub.fault("", |_, _| Reply::new(502, ""));
        assert_error(hub.find(MODEL), "status 502");
        assert_error(hub.find(MODEL), "is incomplete");
    }
}

#[test]
fn a_missing_companion_is_done_without_offline_and_downloaded_online() {
    let hub = Hub::new(model(0));
    let snapshot = hub.find(MODEL).unwrap();
    fs::remove_file(snapshot.join("tokenizer.json")).unwrap();
    assert_eq!(hub.find_offline(MODEL).unwrap(), snapshot);
    hub.assert_gives(MODEL, &model(0));
}

#[test]
fn a_gated_model_in_the_cache_needs_no_token() {
    let hub = Hub::new(model(0));
    let snapshot = write_unlisted(&hub, &model(0));
    hub.replace_in_api(hash(WEIGHTS, &weights(0)), "*".repeat(64));
    hub.assert_gives(MODEL, &model(0));
    assert!(!hub.cached("trees").exists(), "the masked listing would outlast a login");
    fs::remove_file(snapshot.join(WEIGHTS)).unwrap();
    assert_error(hub.find(MODEL), "it is gated");
}

#[test]
fn the_cache_stands_in_for_a_hub_that_fails() {
    let hub = Hub::new(model(0));
    hub.find(MODEL).unwrap();
    let faults: [fn() -> Reply; 4] = [
        || Reply::new(503, ""),
        || Reply::new(401, ""),
        || Reply::new(200, "<html>log in</html>"),
        || Reply::new(200, "{}").delivered(Delivery::BreaksAfter(1)),
    ];
    for fault in faults {
        hub.reset();
        hub.fault("", move |_, _| fault());
        hub.assert_gives(MODEL, &model(0));
        assert_eq!(hub.requests("").len(), 1);
    }
    hub.fault("", |_, _| Reply::new(404, "").header("x-error-code", "RevisionNotFound"));
    assert_error(hub.find(MODEL), "no such revision");
}

#[test]
fn a_failed_update_leaves_the_earlier_commit_in_use() {
    let hub = Hub::new(model(0));
    hub.find(MODEL).unwrap();
    hub.push("main", model(1));
    hub.fault("/resolve/", |_, _| Reply::new(503, ""));
    assert_error(hub.find(MODEL), "status 503");
    assert_holds(&hub.find_offline(MODEL).unwrap(), &model(0));
}

#[test]
fn a_damaged_ref_or_listing_is_written_again() {
    let hub = Hub::new(model(0));
    hub.find(MODEL).unwrap();
    let tree = hub.cached(&format!("trees/{}.json", hub.commit));
    let listing = fs::read(&tree).unwrap();
    fs::write(hub.cached("refs/main"), format!("../snapshots/{}", hub.commit)).unwrap();
    fs::write(&tree, "{").unwrap();
    assert_error(hub.find_offline(MODEL), "has no copy");
    assert_eq!(hub.find(MODEL).unwrap(), hub.find_offline(MODEL).unwrap());
    assert_eq!(fs::read(tree).unwrap(), listing);
}

#[test]
fn a_cache_that_cannot_be_written_is_named() {
    let hub = Hub::new(model(0));
    fs::write(&hub.settings.cache, "a file").unwrap();
    assert_error(hub.find(MODEL), hub.settings.cache.to_str().unwrap());
}

#[test]
fn a_blob_that_python_is_downloading_is_waited_for() {
    let hub = Hub::new(model(0));
    let blob = hash(WEIGHTS, &weights(0));
    let locks = hub.settings.cache.join(".locks/models--owner--model");
    fs::create_dir_all(&locks).unwrap();
    let lock = File::create(locks.join(format!("{blob}.lock"))).unwrap();
    lock.lock().unwrap();
    thread::scope(|scope| {
        let download = scope.spawn(|| hub.assert_gives(MODEL, &model(0)));
        while hub.requests("/tokenizer.json").is_empty() && !download.is_finished() {
            thread::sleep(Duration::from_millis(5));
        }
        // Time for a download that ignores the lock to show itself.
        thread::sleep(Duration::from_millis(300));
        fs::write(hub.cached("blobs").join(blob), weights(0)).unwrap();
        drop(lock);
    });
    assert!(hub.requests(WEIGHTS).is_empty());
}
