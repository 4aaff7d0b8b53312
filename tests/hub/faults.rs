//! Servers that fail, stall or send the wrong bytes.

use std::time::Duration;

use crate::mock::{Delivery, Hub, MODEL, Reply, hash, model, weights};
use crate::{assert_error, files_in};

const WEIGHTS: &str = "/model.safetensors";
const SHORT: Duration = Duration::from_millis(100);

/// Asserts that no program could take the failed download for the weights, and that the next succeeds.
#[track_caller]
fn assert_recovers(hub: &Hub) {
    assert!(!files_in(&hub.cached("blobs")).contains(&hash(WEIGHTS, &weights(0))));
    assert!(!files_in(&hub.cached("snapshots")).iter().any(|path| path.ends_with(WEIGHTS)));
    assert!(hub.find_offline(MODEL).is_err());
    hub.reset();
    hub.assert_gives(MODEL, &model(0));
    assert_eq!(files_in(&hub.cached("blobs")).len(), model(0).len());
}

fn ranges(hub: &Hub) -> Vec<String> {
    let requests = hub.requests(WEIGHTS);
    requests.iter().map(|request| request.header("range").unwrap_or("all").to_owned()).collect()
}

#[test]
fn an_error_page_is_an_error_and_is_not_kept() {
    let hub = Hub::new(model(0));
    hub.fault(WEIGHTS, |_, _| Reply::new(503, "<html>down</html>"));
    assert_error(hub.find(MODEL), "model.safetensors: the server is busy or down (status 503");
    assert_eq!(hub.requests(WEIGHTS).len(), 4);
    assert_eq!(files_in(&hub.cached("blobs")).len(), 2);
    assert_recovers(&hub);
}

#[test]
fn an_error_page_with_the_status_200_is_not_kept() {
    for (delivery, expected) in [
        (Delivery::Whole, "the server sends 6 bytes, expected 200"),
        (Delivery::Unmeasured, "it ends after 6 bytes, expected 200"),
    ] {
        let hub = Hub::new(model(0));
        hub.fault(WEIGHTS, move |_, _| Reply::new(200, "log in").delivered(delivery));
        assert_error(hub.find(MODEL), expected);
        assert_recovers(&hub);
    }
}

#[test]
fn one_wrong_bit_is_noticed_under_both_hashes() {
    for path in [WEIGHTS, "/tokenizer.json"] {
        let hub = Hub::new(model(0));
        hub.fault(path, |_, mut reply| {
            *reply.body.last_mut().unwrap() ^= 1;
            reply
        });
        assert_error(hub.find(MODEL), &format!("{}: its hash is", &path[1..]));
        assert_recovers(&hub);
    }
}

#[test]
fn passing_failures_are_retried() {
    let hub = Hub::new(model(0));
    let mut statuses = [500, 429, 200].into_iter().cycle();
    hub.fault("", move |_, reply| match statuses.next().unwrap() {
        200 => reply,
        status => Reply::new(status, "later"),
    });
    hub.assert_gives(MODEL, &model(0));
}

#[test]
fn a_silent_server_times_out() {
    for delivery in [Delivery::Never, Delivery::StallsAfter(1)] {
        let mut hub = Hub::new(model(0));
        (hub.settings.listing_timeout, hub.settings.download_timeout) = (SHORT, Duration::MAX);
        hub.fault("/api/", move |_, reply| reply.delivered(delivery));
        assert_error(hub.find(MODEL), "silent for longer than HF_HUB_ETAG_TIMEOUT");
        assert!(hub.requests("").len() <= 1, "it is not retried");
    }
}

#[test]
fn a_file_that_stalls_times_out() {
    for delivery in [Delivery::Never, Delivery::StallsAfter(1000)] {
        let mut hub = Hub::new(model(0));
        (hub.settings.listing_timeout, hub.settings.download_timeout) = (Duration::MAX, SHORT);
        hub.fault(WEIGHTS, move |request, reply| match request.header("range") {
            None => reply.delivered(delivery),
            Some(_) => reply.delivered(Delivery::StallsAfter(0)),
        });
        assert_error(hub.find(MODEL), "silent for longer than HF_HUB_DOWNLOAD_TIMEOUT");
        hub.settings.download_timeout = Duration::from_secs(1_500_000_000);
        assert_recovers(&hub);
    }
}

#[test]
fn a_slow_file_may_take_longer_than_the_timeout() {
    let mut hub = Hub::new(model(0));
    hub.settings.download_timeout = Duration::from_secs(2);
    hub.fault(WEIGHTS, |_, reply| reply.delivered(Delivery::Slow(Duration::from_millis(80))));
    hub.assert_gives(MODEL, &model(0));
    assert_eq!(ranges(&hub), ["all"]);
}

#[test]
fn a_connection_may_break_any_number_of_times_while_the_file_advances() {
    let hub = Hub::new(model(0));
    hub.fault(WEIGHTS, |_, reply| reply.delivered(Delivery::BreaksAfter(20_000)));
    hub.assert_gives(MODEL, &model(0));
    assert_eq!(ranges(&hub).len(), 11);
    assert_eq!(ranges(&hub)[10], "bytes=200000-");
}

/// A Hub whose cache has the first 1000 bytes of `weights(seed)` from a failed run.
fn interrupted(seed: u8) -> Hub {
    let hub = Hub::new(model(0));
    hub.fault(WEIGHTS, move |request, _| match request.header("range") {
        None => Reply::new(200, weights(seed)).delivered(Delivery::BreaksAfter(1000)),
        Some(_) => Reply::new(503, ""),
    });
    assert_error(hub.find(MODEL), "status 503");
    hub.reset();
    hub
}

#[test]
fn the_next_run_resumes() {
    let hub = interrupted(0);
    assert_recovers(&hub);
    assert_eq!(ranges(&hub), ["bytes=1000-"]);
}

#[test]
fn a_wrong_start_is_downloaded_again() {
    let hub = interrupted(1);
    assert_recovers(&hub);
    assert_eq!(ranges(&hub), ["bytes=1000-", "all"]);
}

#[test]
fn a_server_may_ignore_the_range() {
    let hub = interrupted(0);
    hub.fault(WEIGHTS, |_, _| Reply::new(200, weights(0)));
    hub.assert_gives(MODEL, &model(0));
    assert_eq!(ranges(&hub), ["bytes=1000-"]);
}
