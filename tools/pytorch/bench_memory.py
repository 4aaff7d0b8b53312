"""Prints how far one forward and backward of an op raises the resident size, here and in PyTorch."""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

import torch
from bench_ops import make_input
from bench_step import memory_mib
from cargo import build_bench
from reference import function

# With a fixed threshold glibc hands each tensor back at once, so no earlier one's memory hides a later one's.
RETURN_FREED = {"MALLOC_MMAP_THRESHOLD_": "65536"}


def pytorch_mib(case: dict[str, Any]) -> float:
    """That of a second pass, since the first also loads code."""
    inputs = [make_input(spec, "f32", "cpu") for spec in case["inputs"]]
    call = function(case["torch"], [spec["name"] for spec in case["inputs"]])

    def one_pass() -> None:
        output = call(*inputs)
        torch.autograd.grad(output, [x for x in inputs if x.requires_grad], torch.ones_like(output))

    one_pass()
    # This sets the peak back to the current size.
    Path("/proc/self/clear_refs").write_text("5")
    before = memory_mib("VmHWM")
    one_pass()
    return memory_mib("VmHWM") - before


def last_answer(worker: str, request: str) -> Any:
    command = [worker, "--serve", "--memory"]
    output = subprocess.run(command, input=request, capture_output=True, text=True, check=True).stdout
    return json.loads(output.splitlines()[-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ops", nargs="+", default=["lstm", "gru"])
    parser.add_argument("--worker", help="a built benches/ops.rs, so that cargo is not needed")
    options = parser.parse_args()
    if not RETURN_FREED.items() <= os.environ.items():
        # glibc reads its settings when a process starts.
        os.execve(sys.executable, [sys.executable, *sys.argv], os.environ | RETURN_FREED)
    worker = options.worker or build_bench("ops", False)
    print("| op | input | MiB | MiB, PyTorch |\n|---|---|--:|--:|")
    for number, case in enumerate(last_answer(worker, "")["cases"]):
        if case["op"] in options.ops and case["size"] in ("usual", "large"):
            ours = last_answer(worker, f"{number} f32\n")["mib"]
            print(f"| {case['op']} | {case['inputs'][0]['dims']} | {ours:.0f} | {pytorch_mib(case):.0f} |")


if __name__ == "__main__":
    main()
