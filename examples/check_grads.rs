//! Checks the gradient of every op, and of every method of `Tensor`, against finite differences, and prints
//! a table.
//!
//! With `--stock` it checks stock Candle's ops on the same inputs, to show which are cut or wrong.

use std::process::ExitCode;

use anyhow::{Context, Result};
use candle_core::{DType, Device};
use candle_fused::gradcheck::{Cause, GradCheck, Report};
use clap::Parser;
use op_table::{self as table, Row};

/// Checks the gradient of every op of candle-fused against finite differences.
#[derive(Parser)]
struct Options {
    /// Only the ops whose name contains this.
    filter: Option<String>,
    /// Check stock Candle's ops as well. Their failures do not change the exit code.
    #[arg(long)]
    stock: bool,
}

fn main() -> Result<ExitCode> {
    let options = Options::parse();
    let device = match cfg!(feature = "cuda") {
        true => Device::new_cuda(0).context(
            "there is no CUDA device; without a GPU, run this under tools/with-cuda-sim",
        )?,
        false => Device::Cpu,
    };
    let mut rows = table::rows();
    rows.extend(table::methods_on(&device));
    rows.retain(|row| {
        row.is_small() && row.has_slopes && row.op.contains(options.filter.as_deref().unwrap_or(""))
    });
    anyhow::ensure!(
        !rows.is_empty(),
        "no op has {:?} in its name",
        options.filter.unwrap_or_default()
    );
    let op_width = rows.iter().map(|row| row.op.len()).max().unwrap_or(0);
    let input_width = rows.iter().map(|row| row.shapes().len()).max().unwrap_or(0);
    let print = |op: &str, inputs: &str, error: &str, verdict: &str, stock: &str| {
        println!(
            "{}",
            format!("{op:op_width$}  {inputs:input_width$}  {error:>11}  {verdict:7}  {stock}")
                .trim_end()
        );
    };
    print(
        "op",
        "inputs",
        "worst error",
        "verdict",
        if options.stock { "stock Candle" } else { "" },
    );
    let mut failures = Vec::new();
    for row in &rows {
        let report = row
            .check_gradients(&row.call, GradCheck::new(), DType::F64, &device)
            .with_context(|| row.name())?;
        let stock = if options.stock { stock_verdict(row, &device) } else { String::new() };
        print(
            &row.op,
            &row.shapes(),
            &format!("{:.1e}", report.max_error()),
            if report.passed() { "ok" } else { "FAILED" },
            &stock,
        );
        if !report.passed() {
            failures.push(format!("\n{}\n{report}", row.name()));
        }
    }
    failures.iter().for_each(|failure| println!("{failure}"));
    println!(
        "\n{} of {} checks passed on {}",
        rows.len() - failures.len(),
        rows.len(),
        if device.is_cpu() { "the CPU" } else { "CUDA" }
    );
    Ok(if failures.is_empty() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

fn stock_verdict(row: &Row, device: &Device) -> String {
    let Some(stock) = &row.stock else { return "-".to_owned() };
    // Some of Candle's kernels have no f64 form.
    let check =
        |dtype| row.check_gradients(stock, GradCheck::new().stock_backward(true), dtype, device);
    check(DType::F64)
        .or_else(|_| check(DType::F32))
        .map_or_else(|_| "does not run".to_owned(), |report| describe(&report))
}

fn describe(report: &Report) -> String {
    match report.inputs.iter().find_map(|input| input.cause) {
        None => "ok".to_owned(),
        Some(Cause::GraphCut) => "CUT: no gradient".to_owned(),
        Some(Cause::Factor(factor)) => format!("WRONG: {factor:.3} times the true gradient"),
        Some(_) => format!("WRONG: off by {:.1e}", report.max_error()),
    }
}
