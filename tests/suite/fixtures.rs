//! PyTorch's results for the rows of the table, as tools/pytorch/make_fixtures.py wrote them.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::LazyLock;

use anyhow::{Context, Result, ensure};
use candle_core::{DType, Device};
use serde::Deserialize;

use crate::table::{Row, methods, rows, upstream};

#[derive(Deserialize)]
struct Fixture {
    name: String,
    results: Vec<Summary>,
}

/// An output or a gradient in f64.
#[derive(Deserialize)]
pub struct Summary {
    len: usize,
    largest: f64,
    checksum: f64,
    samples: Vec<f64>,
    /// PyTorch's own error in each narrower dtype.
    pub errors: HashMap<String, f64>,
}

static FIXTURES: LazyLock<HashMap<String, Vec<Summary>>> = LazyLock::new(|| {
    let lines = include_str!("../fixtures/ops.jsonl")
        .lines()
        .map(|line| serde_json::from_str::<Fixture>(line).unwrap());
    lines.map(|fixture| (fixture.name, fixture.results)).collect()
});

pub fn of(row: &Row) -> Result<&'static [Summary]> {
    Ok(FIXTURES
        .get(&row.name())
        .context("there is no fixture; run tools/pytorch/make_fixtures.py")?)
}

impl Summary {
    /// `tolerance` is a share of the largest value.
    pub fn check(&self, values: &[f64], tolerance: f64) -> Result<()> {
        ensure!(values.len() == self.len, "{} values, expected {}", values.len(), self.len);
        let (allowed, gaps) = (tolerance * self.largest, self.samples.len().max(2) - 1);
        for (sample, expected) in self.samples.iter().enumerate() {
            let place = sample * (self.len - 1) / gaps;
            ensure!(
                (values[place] - expected).abs() <= allowed,
                "{} at {place}, expected {expected}",
                values[place]
            );
        }
        let weighted = values
            .iter()
            .enumerate()
            .map(|(place, value)| value * ((place as f64 * 0.6180339887498949).fract() + 0.5));
        let checksum: f64 = weighted.sum();
        ensure!(
            (checksum - self.checksum).abs() <= allowed * (self.len as f64).sqrt(),
            "checksum {checksum}, expected {}",
            self.checksum
        );
        Ok(())
    }
}

#[test]
fn every_row_has_a_fixture_of_its_own() {
    assert_eq!(rows().len() + methods().len(), FIXTURES.len());
}

#[test]
#[ignore = "the first step of tools/pytorch/make_fixtures.py"]
fn export_rows() -> Result<()> {
    let folder = PathBuf::from(std::env::var("EXPORT_DIR")?);
    let mut manifest = Vec::new();
    for (number, row) in rows().iter().chain(&methods()).enumerate() {
        let tensors = row.tensors(DType::F64, &Device::Cpu)?;
        let upstream = ("upstream", upstream(&(row.call)(&tensors).with_context(|| row.name())?)?);
        let (names, tracked): (Vec<_>, Vec<_>) =
            row.inputs.iter().map(|input| (input.name, input.has_gradient())).unzip();
        let named = names.iter().copied().zip(tensors).chain([upstream]).collect();
        candle_core::safetensors::save(&named, folder.join(format!("{number}.safetensors")))?;
        manifest.push(serde_json::json!({ "name": row.name(), "torch": row.torch, "inputs": names, "tracked": tracked }));
    }
    Ok(std::fs::write(folder.join("rows.json"), serde_json::to_string(&manifest)?)?)
}
