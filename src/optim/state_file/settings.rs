//! The metadata of a state file: groups, options and counts, as text.

use std::collections::HashMap;
use std::fmt::Debug;
use std::str::FromStr;

use candle_core::{Result, bail};

use crate::base::{Check, require};
use crate::optim::driver::{Group, Run};
use crate::optim::loss_scale::LossScale;
use crate::optim::rule::Rule;
use crate::optim::schedule::Decay;
use crate::optim::{Driver, Schedule};

/// Far more than any run takes, and far from overflow.
const MAX_COUNT: u64 = 1 << 62;

/// The keys of the first group have no prefix, as in version 1.
fn group_key(group: usize, key: &str) -> String {
    if group == 0 { key.to_owned() } else { format!("group{group}.{key}") }
}

pub(super) fn of<P: Rule>(Driver { groups, run, .. }: &Driver<P>) -> HashMap<String, String> {
    let mut entries = HashMap::from([("format".to_owned(), P::FORMAT.to_owned())]);
    // `Debug` prints the fewest digits that read back as the same number.
    let mut add =
        |key: &str, value: &dyn Debug| entries.insert(key.to_owned(), format!("{value:?}"));
    add("version", &2);
    add("groups", &groups.len());
    for (at, Group { params, lr_ratio }) in groups.iter().enumerate() {
        for (key, number) in params.numbers().into_iter().chain([("lr_ratio", *lr_ratio)]) {
            add(&group_key(at, key), &number);
        }
    }
    add("schedule", &run.schedule.decay);
    add("schedule.warm_up", &run.schedule.warm_up);
    add("schedule.steps", &run.schedule.total);
    add("schedule.floor", &run.schedule.floor);
    add("8_bit_moments", &run.moments_in_bytes);
    add("steps", &run.steps);
    add("skipped_steps", &run.skipped_steps);
    add("accumulated_tokens", &run.accumulated_tokens);
    if let Some(max_norm) = run.max_norm {
        add("max_norm", &max_norm);
    }
    if let Some(LossScale { factor, calm_steps }) = run.loss_scale {
        add("loss_scale", &factor);
        add("loss_scale.calm_steps", &calm_steps);
    }
    entries
}

pub(super) struct Settings {
    check: Check,
    entries: HashMap<String, String>,
}

impl Settings {
    pub fn new<P: Rule>(entries: HashMap<String, String>) -> Result<Self> {
        let settings = Self { check: Check(P::LOAD), entries };
        let [format, version] = ["format", "version"].map(|key| settings.text(key));
        require!(
            settings.check,
            format == P::FORMAT,
            "the file has the format {format:?}, expected {:?}, as {}::save writes",
            P::FORMAT,
            P::NAME
        );
        require!(
            settings.check,
            matches!(version, "1" | "2"),
            "the file has version {version:?}, expected 1 or 2; a newer candle-fused may read it"
        );
        Ok(settings)
    }

    pub fn is_version_1(&self) -> bool {
        self.text("version") == "1"
    }

    /// Version 1 has only the first group's hyperparameters, so the rest stays as it is in `own`.
    pub fn read<P: Rule>(&self, own: &Driver<P>) -> Result<(Vec<Group<P>>, Run)> {
        if self.is_version_1() {
            let mut groups = own.groups.clone();
            groups[0].params = self.params(0)?;
            return Ok((groups, Run { accumulated_tokens: 0, last_norm: None, ..own.run.clone() }));
        }
        let group = |at| {
            let lr_ratio = self.parse(&group_key(at, "lr_ratio"))?;
            self.check.finite("lr_ratio", lr_ratio)?;
            Ok(Group { params: self.params(at)?, lr_ratio })
        };
        let groups =
            (0..self.parse::<usize>("groups")?.max(1)).map(group).collect::<Result<_>>()?;
        Ok((groups, self.run()?))
    }

    fn params<P: Rule>(&self, group: usize) -> Result<P> {
        let params = P::from_numbers(&|key| self.parse(&group_key(group, key)).unwrap_or(f64::NAN));
        params.check(P::LOAD)?;
        Ok(params)
    }

    fn run(&self) -> Result<Run> {
        let (max_norm, loss_scale) = (self.optional::<f64>("max_norm")?, self.loss_scale()?);
        require!(
            self.check,
            max_norm.map_or(loss_scale.is_none(), |max_norm| max_norm >= 0.0),
            "max_norm is {:?}, expected 0 or more",
            self.text("max_norm")
        );
        Ok(Run {
            schedule: self.schedule()?,
            max_norm,
            loss_scale,
            moments_in_bytes: self.parse("8_bit_moments")?,
            steps: self.count("steps")?,
            skipped_steps: self.count("skipped_steps")?,
            accumulated_tokens: self.parse("accumulated_tokens")?,
            last_norm: None,
        })
    }

    fn schedule(&self) -> Result<Schedule> {
        let decay = match self.text("schedule") {
            "Constant" => Decay::Constant,
            "Linear" => Decay::Linear,
            "Cosine" => Decay::Cosine,
            other => bail!(
                "{}: schedule is {other:?}, expected Constant, Linear or Cosine",
                self.check.0
            ),
        };
        let (warm_up, total) = (self.parse("schedule.warm_up")?, self.parse("schedule.steps")?);
        let schedule = Schedule { decay, warm_up, total, floor: self.parse("schedule.floor")? };
        schedule.check(self.check).map(|()| schedule)
    }

    fn loss_scale(&self) -> Result<Option<LossScale>> {
        let Some(factor) = self.optional("loss_scale")? else { return Ok(None) };
        let range = LossScale::RANGE;
        require!(self.check, range.contains(&factor), "loss_scale is {factor}, expected {range:?}");
        Ok(Some(LossScale { factor, calm_steps: self.count("loss_scale.calm_steps")? }))
    }

    fn text(&self, key: &str) -> &str {
        self.entries.get(key).map_or("", String::as_str)
    }

    fn parse<T: FromStr>(&self, key: &str) -> Result<T> {
        let (text, expected) = (self.text(key), std::any::type_name::<T>());
        text.parse()
            .or_else(|_| bail!("{}: {key} is {text:?}, expected a {expected}", self.check.0))
    }

    fn optional<T: FromStr>(&self, key: &str) -> Result<Option<T>> {
        self.entries.contains_key(key).then(|| self.parse(key)).transpose()
    }

    fn count(&self, key: &str) -> Result<u64> {
        let count = self.parse(key)?;
        require!(self.check, count <= MAX_COUNT, "{key} is {count}, expected at most 2^62");
        Ok(count)
    }
}
