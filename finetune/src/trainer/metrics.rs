//! The history of a run, in `metrics.jsonl` and `loss.svg`.

use std::fs::{self, File};
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use super::chart;

const METRICS_FILE: &str = "metrics.jsonl";
const CHART_FILE: &str = "loss.svg";
const STEP_KEYS: [&str; 6] =
    ["step", "loss", "learning_rate", "gradient_norm", "tokens", "seconds"];
/// How the keys of an evaluation begin.
pub(super) const HELD_OUT: &str = "held_out_";

pub(super) struct Metrics {
    folder: PathBuf,
    steps: usize,
    /// The training loss, and the held-out one, by step.
    losses: [Vec<[f64; 2]>; 2],
    /// The lines that a full disk has not taken yet.
    unwritten: String,
}

/// An error if a new run in `folder` would replace files that no run has written.
pub(super) fn require_no_others_files(folder: &Path) -> Result<()> {
    let is_own_line = |line: &str| own_entry(line).is_some() || is_torn(line);
    let are_own_metrics =
        read(&folder.join(METRICS_FILE)).is_ok_and(|text| text.lines().all(is_own_line));
    for (name, is_own) in [(METRICS_FILE, are_own_metrics), (CHART_FILE, is_own_chart(folder))] {
        let path = folder.join(name);
        ensure!(
            is_own,
            "{} was not written by a run, and would be overwritten; move it, or pick another folder",
            path.display()
        );
    }
    Ok(())
}

impl Metrics {
    /// Keeps the lines of the `done` steps before a resume, and whatever the user has added. It drops those of
    /// later steps, which are about to be taken again. For a new run, an earlier one's files are renamed.
    pub fn open(folder: &Path, done: usize, steps: usize) -> Result<Self> {
        let path = folder.join(METRICS_FILE);
        let mut metrics = Self {
            folder: folder.to_owned(),
            steps,
            losses: Default::default(),
            unwritten: String::new(),
        };
        let text = read(&path).with_context(|| format!("cannot read {}", path.display()))?;
        if done == 0 {
            if text.lines().filter_map(own_entry).any(|entry| entry["step"] != 0) {
                set_aside(folder)?;
            }
            replace(&path, "").with_context(|| format!("cannot write {}", path.display()))?;
            return Ok(metrics);
        }
        let mut kept = String::new();
        for line in
            text.split(['\r', '\n']).filter(|line| !line.trim().is_empty() && !is_torn(line))
        {
            match own_entry(line) {
                Some(entry) if entry["step"].as_u64() > Some(done as u64) => continue,
                Some(entry) => metrics.note(&entry),
                None => {}
            }
            kept.extend([line, "\n"]);
        }
        if kept != text {
            replace(&path, &kept).with_context(|| format!("cannot write {}", path.display()))?;
        }
        Ok(metrics)
    }

    /// After an error, the line is written with the next one.
    pub fn record(&mut self, entry: &Value) -> io::Result<()> {
        self.note(entry);
        self.unwritten += &format!("{entry}\n");
        self.flush()
    }

    /// The file is opened each time, since an editor may have put another in its place.
    pub fn flush(&mut self) -> io::Result<()> {
        let path = self.folder.join(METRICS_FILE);
        let mut file = File::options().read(true).append(true).create(true).open(&path)?;
        let (len, mut last) = (file.metadata()?.len(), *b"\n");
        if len > 0 {
            file.seek(SeekFrom::End(-1))?;
            file.read_exact(&mut last)?;
        }
        let line_end = if last == *b"\n" { "" } else { "\n" };
        // Windows cannot shorten a file that is open for appending.
        let undo = || File::options().write(true).open(&path)?.set_len(len);
        file.write_all([line_end, &self.unwritten].concat().as_bytes())
            .inspect_err(|_| drop(undo()))?;
        self.unwritten.clear();
        Ok(())
    }

    /// The held-out loss before any training.
    pub fn first_held_out_loss(&self) -> Option<f64> {
        self.losses[1].first().filter(|[step, _]| *step == 0.0).map(|[_, loss]| *loss)
    }

    pub fn draw(&self) -> io::Result<()> {
        if !is_own_chart(&self.folder) {
            return Err(io::Error::other(format!(
                "{CHART_FILE} was not written by a run, so it is left as it is"
            )));
        }
        replace(&self.folder.join(CHART_FILE), &chart::svg(&self.losses, self.steps))
    }

    fn note(&mut self, entry: &Value) {
        for (points, key) in self.losses.iter_mut().zip(["loss", "held_out_loss"]) {
            points.extend(entry["step"].as_f64().zip(entry[key].as_f64()).map(<[f64; 2]>::from));
        }
    }
}

/// Empty if there is no such file.
fn read(path: &Path) -> io::Result<String> {
    if path.exists() && !path.is_file() {
        return Err(io::Error::other("it is not a plain file"));
    }
    match fs::read_to_string(path) {
        Err(error) if error.kind() == io::ErrorKind::InvalidData => {
            Err(io::Error::other("it is not UTF-8 text; save it as UTF-8"))
        }
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(String::new()),
        text => Ok(text?.trim_start_matches('\u{feff}').to_owned()),
    }
}

/// Whoever reads the file meanwhile, or after a kill, finds the old text or the new.
fn replace(path: &Path, text: &str) -> io::Result<()> {
    // A link stays one.
    let path = &path.canonicalize().unwrap_or(path.to_owned());
    let partial =
        path.with_file_name(format!(".{}.partial", path.file_name().unwrap_or_default().display()));
    let write = || {
        let mut file = File::create(&partial)?;
        file.write_all(text.as_bytes())?;
        file.sync_all()
    };
    write()
        .and_then(|()| fs::rename(&partial, path))
        .inspect_err(|_| drop(fs::remove_file(&partial)))
}

/// Renames the files of a run that has left no checkpoint, as `metrics.1.jsonl` and `loss.1.svg`.
fn set_aside(folder: &Path) -> io::Result<()> {
    let numbered =
        |name: &str, number: usize| folder.join(name.replace('.', &format!(".{number}.")));
    let names = [METRICS_FILE, CHART_FILE];
    let is_free = |number: &usize| {
        names.iter().all(|name| numbered(name, *number).symlink_metadata().is_err())
    };
    let number = (1..).find(is_free).unwrap_or_default();
    let mut present = names.into_iter().filter(|name| folder.join(name).exists());
    present.try_for_each(|name| fs::rename(folder.join(name), numbered(name, number)))
}

fn is_own_chart(folder: &Path) -> bool {
    read(&folder.join(CHART_FILE))
        .is_ok_and(|text| text.is_empty() || text.starts_with(chart::OPENING))
}

/// The line's object, if it has exactly the keys that a run writes.
fn own_entry(line: &str) -> Option<Value> {
    let entry: Value = serde_json::from_str(line).ok()?;
    let all = entry.as_object()?;
    let has = |keys: &[&str]| keys.iter().all(|key| entry[key].is_number());
    let is_of_step = has(&STEP_KEYS) && all.len() == STEP_KEYS.len();
    let is_of_evaluation = has(&["step", "held_out_loss"])
        && all.keys().all(|key| key == "step" || key.starts_with(HELD_OUT));
    (is_of_step || is_of_evaluation).then_some(entry)
}

/// Whether it is the start of a run's line, which a power cut or a full disk has cut short.
fn is_torn(line: &str) -> bool {
    let Some(rest) = line.strip_prefix("{\"") else { return false };
    let is_of_step = STEP_KEYS.iter().any(|key| rest.starts_with(&format!("{key}\":")));
    (is_of_step || rest.starts_with(HELD_OUT)) && !line.contains(['}', ' '])
}
