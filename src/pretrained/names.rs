//! Picking tensors by name.

use std::collections::BTreeMap;

use candle_core::Tensor;

/// Whether the dotted parts of `pattern` are consecutive parts of `name`. `*` stands for any one part.
pub(super) fn within(pattern: &str, name: &str) -> bool {
    up_to(pattern, name).is_some()
}

/// The start of `name`, up to the end of the first such match.
pub(super) fn up_to(pattern: &str, name: &str) -> Option<String> {
    let (pattern, name): (Vec<_>, Vec<_>) =
        (pattern.split('.').collect(), name.split('.').collect());
    let start = name.windows(pattern.len()).position(|run| {
        run.iter().zip(&pattern).all(|(part, wanted)| part == wanted || *wanted == "*")
    })?;
    Some(name[..start + pattern.len()].join("."))
}

/// Whether `pattern` is the last dotted parts of `name`, which is how PEFT picks modules.
pub(super) fn ends(pattern: &str, name: &str) -> bool {
    name.strip_suffix(pattern).is_some_and(|start| start.is_empty() || start.ends_with('.'))
}

/// BatchNorm's statistics must be variables, so that they can be updated, but no optimizer steps them.
pub(super) fn is_statistic(name: &str) -> bool {
    ends("running_mean", name) || ends("running_var", name)
}

pub(super) fn owned(names: &[impl AsRef<str>]) -> Vec<String> {
    names.iter().map(|name| name.as_ref().to_owned()).collect()
}

/// The first few names, and how many more there are.
pub(super) fn listed<'a>(names: impl IntoIterator<Item = &'a String>) -> String {
    const SHOWN: usize = 6;
    let names: Vec<&str> = names.into_iter().map(String::as_str).collect();
    match names.len() {
        0 => "none".to_owned(),
        1..=SHOWN => names.join(", "),
        count => format!("{}, and {} more", names[..SHOWN].join(", "), count - SHOWN),
    }
}

/// A key without its last part.
pub(super) fn layer_of(key: &str) -> &str {
    key.rsplit_once('.').map_or("", |(layer, _)| layer)
}

pub(super) fn key_of(tensors: &BTreeMap<String, Tensor>, wanted: &Tensor) -> Option<String> {
    tensors.iter().find(|(_, tensor)| tensor.id() == wanted.id()).map(|(key, _)| key.clone())
}
