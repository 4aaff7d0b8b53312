"""Writes tests/fixtures/ops.jsonl: PyTorch's results for each row of the op table.

Each result is kept as a few f64 samples and a checksum of all elements, with PyTorch's own error
in the narrower dtypes. Run it from anywhere, with cargo on PATH.

Those errors set the tests' tolerances, and they differ from CPU to CPU. So a recorded row is kept
unless its f64 results have changed. To measure a row again, delete its line.
"""

import json
import os
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import torch
from reference import DTYPES, function
from safetensors.torch import load_file
from torch import Tensor

ROOT = Path(__file__).resolve().parents[2]
FIXTURES = ROOT / "tests/fixtures/ops.jsonl"
SAMPLES = 8
# As in tests/suite/every_op.rs.
F64_TOLERANCE = 1e-11


def results(row: dict[str, Any], tensors: dict[str, Tensor], *dtypes: torch.dtype) -> list[Tensor]:
    """The output and the gradients, after the inputs have passed through each of `dtypes`."""
    inputs = [tensors[name].clone() for name in row["inputs"]]
    for dtype in dtypes:
        inputs = [x.to(dtype) if x.is_floating_point() else x for x in inputs]
    leaves = [tensor.requires_grad_() for tensor, on in zip(inputs, row["tracked"]) if on]
    output = function(row["torch"], row["inputs"])(*inputs)
    gradients = torch.autograd.grad(output, leaves, tensors["upstream"].to(output.dtype))
    # The same stand-ins as `comparable` in src/table/results.rs.
    return [x.detach().double().flatten().nan_to_num(3.21, 4.32, -4.32) for x in (output, *gradients)]


def summary(values: Tensor) -> dict[str, Any]:
    count = values.numel()
    weights = (torch.arange(count, dtype=torch.float64) * 0.6180339887498949).frac() + 0.5
    places = sorted({sample * (count - 1) // (SAMPLES - 1) for sample in range(SAMPLES)})
    return {
        "len": count,
        "largest": values.abs().max().item(),
        "checksum": (values * weights).sum().item(),
        "samples": values[places].tolist(),
        "errors": {},
    }


def fixture(row: dict[str, Any], tensors: dict[str, Tensor]) -> dict[str, Any]:
    summaries = [summary(values) for values in results(row, tensors, torch.float64)]
    for name in ("f32", "f16", "bf16"):
        exact = results(row, tensors, DTYPES[name], torch.float64)
        for entry, actual, expected in zip(summaries, results(row, tensors, DTYPES[name]), exact):
            error = ((actual - expected).abs().max() / expected.abs().max()).nan_to_num(0, 0).item()
            entry["errors"][name] = float(f"{error:.2e}")
    return {"name": row["name"], "results": summaries}


def same_values(old: dict[str, Any], new: dict[str, Any]) -> bool:
    """Whether two summaries differ only by rounding."""
    allowed = F64_TOLERANCE * old["largest"]
    return (
        old["len"] == new["len"]
        and all(abs(a - b) <= allowed for a, b in zip(old["samples"], new["samples"]))
        and abs(old["checksum"] - new["checksum"]) <= allowed * old["len"] ** 0.5
    )


def keep_recorded(fixtures: list[dict[str, Any]]) -> None:
    """Puts the recorded results back into each fixture whose f64 values are unchanged."""
    lines = FIXTURES.read_text().splitlines()
    recorded = {entry["name"]: entry["results"] for entry in map(json.loads, lines)}
    for entry in fixtures:
        old, new = recorded.get(entry["name"], []), entry["results"]
        if len(old) == len(new) and all(map(same_values, old, new)):
            entry["results"] = old


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        export = ["cargo", "test", "--test", "suite", "--", "--ignored", "export_rows"]
        subprocess.run(export, cwd=ROOT, env=os.environ | {"EXPORT_DIR": folder}, check=True)
        rows = json.loads(Path(folder, "rows.json").read_text())
        fixtures = [fixture(row, load_file(f"{folder}/{i}.safetensors")) for i, row in enumerate(rows)]
    keep_recorded(fixtures)
    lines = (json.dumps(entry, separators=(",", ":")) + "\n" for entry in fixtures)
    FIXTURES.write_text("".join(lines))


if __name__ == "__main__":
    main()
