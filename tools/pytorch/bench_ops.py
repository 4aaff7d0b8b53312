"""Times each op, forward plus backward, beside stock Candle and PyTorch, and prints tables."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import op_report
import torch
from cargo import build_bench
from reference import DTYPES, function
from torch import Tensor

SIZES = ["usual", "small", "large", "wide", "narrow", "odd", "models"]
# For PyTorch's side: glibc then serves every size from its heap, and never hands memory back.
KEEP_FREED = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 40)}
# Backward need not read the inputs of these again.
FORGETS_INPUTS = (
    "rope",
    "embedding",
    "max_pool",
    "closest",
    "min_channel",
    "dropout",
    "add",
    "split",
    "merge",
    "avg_pool",
    "adaptive",
    "upsample",
    "nll",
    "cumsum",
    "masked_mean",
)
Timer = Callable[[], float]
# By allocator and size. Everything else has one round.
ROUNDS = {("keep", "usual"): 3, ("keep", "models"): 7}
# In place of those, for the ops that are bound by matmuls. Their ratios are near 1, where noise matters most.
MATMUL_ROUNDS = {("keep", "usual"): 7}


def median_seconds(
    work: Callable[..., object], device: str, prepare: Callable[[], list[Tensor]] = list
) -> float:
    """The same rule as `median` in benches/ops.rs. `work` takes what `prepare` makes, which is not timed."""

    def wait() -> None:
        if device == "cuda":
            torch.cuda.synchronize()

    def once() -> float:
        arguments = prepare()
        wait()
        before = time.perf_counter()
        work(*arguments)
        wait()
        return time.perf_counter() - before

    if (first := once()) > 1:
        return first
    times: list[float] = []
    started = time.perf_counter()
    while not times or time.perf_counter() - started < (0.4 if len(times) < 5 else 0.06):
        times.append(once())
    return statistics.median_high(times)


def make_input(spec: dict[str, Any], dtype: str, device: str) -> Tensor:
    low, high = spec["range"]
    if spec["integer"]:
        return torch.randint(int(high), spec["dims"], device=device)
    values = torch.empty(spec["dims"], device=device).uniform_(low, high)
    return values.to(DTYPES[dtype]).requires_grad_(spec["trained"])


def pytorch_passes(case: dict[str, Any], dtype: str, device: str, compiles: bool) -> dict[str, Timer]:
    """What to time on PyTorch's side, and as `copy` a plain copy of as many bytes as the op must move."""
    inputs = [make_input(spec, dtype, device) for spec in case["inputs"]]
    leaves = [tensor for tensor in inputs if tensor.requires_grad]
    eager = function(case["torch"], [spec["name"] for spec in case["inputs"]])
    upstream = torch.rand_like(eager(*inputs))

    def gradients(output: Tensor) -> object:
        return torch.autograd.grad(output, leaves, upstream)

    timers: dict[str, Timer] = {"eager": lambda: median_seconds(lambda: gradients(eager(*inputs)), device)}
    if case["size"] == "models":
        return timers | {"eager_alone": lambda: median_seconds(gradients, device, lambda: [eager(*inputs)])}
    reads = 1 if case["op"].startswith(FORGETS_INPUTS) else 2
    moved = reads * sum(x.nbytes for x in inputs) + sum(x.nbytes for x in leaves) + 2 * upstream.nbytes
    source = torch.ones(moved // 8, device=device)
    target = torch.ones_like(source)
    timers["copy"] = lambda: median_seconds(lambda: target.copy_(source), device)
    if compiles:
        torch.compiler.reset()
        compiled = torch.compile(eager, dynamic=False)
        gradients(compiled(*inputs))
        timers["compiled"] = lambda: median_seconds(lambda: gradients(compiled(*inputs)), device)
    return timers


def measure(options: argparse.Namespace) -> None:
    """Prints a line of JSON for each case. In each round the sides take turns."""
    torch.set_num_threads(options.threads)
    pipe = subprocess.PIPE
    command = [options.worker, "--serve", *(["--keep-freed-memory"] if options.measure == "keep" else [])]
    environment = {name: value for name, value in os.environ.items() if name not in KEEP_FREED}
    with subprocess.Popen(command, env=environment, stdin=pipe, stdout=pipe, text=True) as worker:
        assert worker.stdin and worker.stdout
        listing = json.loads(worker.stdout.readline())
        device = "cuda" if listing["cuda"] else "cpu"
        for number, case in enumerate(listing["cases"]):
            if case["size"] not in options.sizes or not any(part in case["op"] for part in options.ops):
                continue
            for dtype in options.dtypes:
                # Candle has no bf16 product on the CPU.
                if case["size"] == "models" and dtype == "bf16" and device == "cpu":
                    continue
                compiles = case["size"] in options.compile and options.measure == "keep"
                # torch.compile does not trace recurrent layers.
                compiles &= case["op"] not in ("lstm", "gru")
                # It takes seconds for each case, so on the CPU one dtype stands for all.
                compiles &= device == "cuda" or dtype == options.dtypes[0]
                passes = pytorch_passes(case, dtype, device, compiles)
                rounds: list[dict[str, float]] = []
                counts = ROUNDS | MATMUL_ROUNDS if case["multiplies"] else ROUNDS
                for _ in range(options.rounds or counts.get((options.measure, case["size"]), 1)):
                    # The pauses let the other side's spinning workers go to sleep.
                    time.sleep(0.02)
                    print(number, dtype, file=worker.stdin, flush=True)
                    times = json.loads(worker.stdout.readline())
                    time.sleep(0.02)
                    times |= {name: timer() for name, timer in passes.items()}
                    rounds.append({name: seconds for name, seconds in times.items() if seconds})
                    # PyTorch's half products take many seconds on a CPU that lacks the instructions.
                    if times["eager"] > 3:
                        break
                labels = {key: case[key] for key in ("op", "size", "multiplies")}
                labels |= {"dtype": dtype, "allocator": options.measure}
                print(json.dumps(labels | {"rounds": rounds}), flush=True)
        worker.stdin.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ops", nargs="+", default=[""], help="only ops whose name has one of these")
    parser.add_argument("--sizes", nargs="+", choices=[*SIZES, "gpu"], default=SIZES)
    parser.add_argument("--dtypes", nargs="+", choices=list(DTYPES), default=["f32", "bf16"])
    parser.add_argument("--allocators", nargs="+", choices=["keep", "default"], default=["keep", "default"])
    parser.add_argument(
        "--compile", nargs="*", choices=[*SIZES, "gpu"], default=["usual"], help="sizes for torch.compile"
    )
    parser.add_argument("--rounds", type=int, help="for every case, in place of the defaults")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--cuda", action="store_true")
    parser.add_argument("--worker", help="a built benches/ops.rs, so that cargo is not needed")
    parser.add_argument("--output", type=Path, help="a folder for ops.md and ops.svg")
    parser.add_argument("--measure", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.measure:
        return measure(options)
    worker = options.worker or build_bench("ops", options.cuda)
    threads = dict.fromkeys(["RAYON_NUM_THREADS", "CANDLE_NUM_THREADS"], str(options.threads))
    results = []
    for allocator in options.allocators:
        # glibc reads its settings when a process starts.
        command = [sys.executable, *sys.argv, "--worker", worker, "--measure", allocator]
        environment = os.environ | threads | (KEEP_FREED if allocator == "keep" else {})
        with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as child:
            for line in child.stdout or []:
                results.append(json.loads(line))
                print(line, end="", file=sys.stderr, flush=True)
        if child.returncode or not results:
            sys.exit("the benchmark failed, or no op matched")
    print(op_report.tables(results))
    if options.output:
        op_report.write(results, options.output)


if __name__ == "__main__":
    main()
