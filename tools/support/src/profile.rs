//! Adds up the time that the crate spends in each op, from its tracing spans.

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::time::Instant;

use candle_core::Device;
use tracing::field::Field;
use tracing::span::{Attributes, Id, Record};
use tracing::{Event, Metadata, Subscriber};

/// Seconds by op and direction.
pub type Times = BTreeMap<String, f64>;

struct Profiler {
    device: Device,
    /// The spans that are open, outermost first. Only that one counts.
    open: Mutex<Vec<(String, Instant)>>,
    times: Mutex<Times>,
}

/// Runs `work`, and returns how long its kernels took.
pub fn kernel_times<T>(device: &Device, work: impl FnOnce() -> T) -> (T, Times) {
    let profiler = std::sync::Arc::new(Profiler {
        device: device.clone(),
        open: Mutex::default(),
        times: Mutex::default(),
    });
    let result = tracing::subscriber::with_default(profiler.clone(), work);
    let times = profiler.times.lock().unwrap().clone();
    (result, times)
}

impl Subscriber for Profiler {
    fn enabled(&self, metadata: &Metadata) -> bool {
        metadata.target().starts_with("candle_fused")
    }

    fn new_span(&self, span: &Attributes) -> Id {
        let mut name = String::new();
        span.record(&mut |_: &Field, op: &dyn std::fmt::Debug| {
            name = format!("{op:?} {}", span.metadata().name()).replace('"', "")
        });
        self.device.synchronize().unwrap();
        self.open.lock().unwrap().push((name, Instant::now()));
        Id::from_u64(1)
    }

    fn exit(&self, _: &Id) {
        self.device.synchronize().unwrap();
        let mut open = self.open.lock().unwrap();
        if let Some((name, started)) = open.pop().filter(|_| open.is_empty()) {
            *self.times.lock().unwrap().entry(name).or_default() += started.elapsed().as_secs_f64();
        }
    }

    fn enter(&self, _: &Id) {}
    fn record(&self, _: &Id, _: &Record) {}
    fn record_follows_from(&self, _: &Id, _: &Id) {}
    fn event(&self, _: &Event) {}
}
