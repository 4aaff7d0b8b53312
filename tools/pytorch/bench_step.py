"""Trains a Llama in PyTorch and with the crate in turn, and compares time, memory and results."""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
from cargo import build_bench
from huggingface_hub import snapshot_download
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer
from torch import Tensor
from transformers import LlamaForCausalLM

BATCH = 2
VARIANTS = {
    128: ["autocast", "fused", "renamed", "lora", "bf16-products", "byte-moments", "lean"],
    512: ["autocast", "fused", "checkpointing", "bf16-products", "bf16-weights"],
}
HELD_OUT_BATCHES = 16


def memory_mib(field: str) -> float:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) / 1024 for line in lines if line.startswith(field))


def load(folder: str) -> Any:
    model: Any = LlamaForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="sdpa")
    return model.train()


def loss_of(model: Any, tokens: Tensor) -> Any:
    logits = model(tokens[:, :-1], use_cache=False).logits
    return torch.nn.functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())


def train(model: Any, batches: Tensor, lr: float, autocast: bool = False) -> Iterator[float]:
    """Takes a step for each loss that is asked for."""
    optimizer = torch.optim.AdamW(model.parameters(), lr=lr, fused=True)
    for tokens in batches:
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
            loss = loss_of(model, tokens)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        yield loss.item()


def serve(folder: str, file: dict[str, Tensor], autocast: bool) -> None:
    """PyTorch's side of benches/step/main.rs."""
    imports, model = memory_mib("VmRSS"), load(folder)
    losses = train(model, file["tokens"], 5e-5, autocast)
    for request in sys.stdin:
        if request.strip() == "evaluate":
            with torch.no_grad():
                print(statistics.mean(loss_of(model, batch).item() for batch in file["held_out"]), flush=True)
            continue
        started, loss = time.perf_counter(), next(losses)
        step = {"loss": loss, "seconds": time.perf_counter() - started}
        print(json.dumps(step | {"peak_mib": memory_mib("VmHWM") - imports}), flush=True)


def write_tokens(folder: str, path: str, steps: int, length: int) -> None:
    """Shuffled pieces of Python's language reference, which every installation has."""
    text = "\n".join(dict.fromkeys("\n".join(topics.values()).splitlines()))
    ids = torch.tensor(Tokenizer.from_file(f"{folder}/tokenizer.json").encode(text).ids)
    pieces = ids.unfold(0, length + 1, length + 1)
    pieces = pieces[torch.randperm(len(pieces), generator=torch.Generator().manual_seed(0))]
    held_out, rest = pieces[: HELD_OUT_BATCHES * BATCH], pieces[HELD_OUT_BATCHES * BATCH :]
    parts = {"tokens": rest[torch.arange(steps * BATCH) % len(rest)], "held_out": held_out}
    save_file({key: part.reshape(-1, BATCH, length + 1) for key, part in parts.items()}, path)


def compare_gradients(worker: str, folder: str, tokens: str, variant: str) -> None:
    model, path = load(folder), f"{tokens}.gradients"
    loss_of(model, load_file(tokens)["tokens"][0]).backward()
    subprocess.run([worker, folder, tokens, variant, "--gradients", path], check=True)
    ours, theirs = load_file(path), dict(model.named_parameters())
    worst = max(((ours[name] - theirs[name].grad).norm() / theirs[name].grad.norm()).item() for name in ours)
    print(f"{variant}: {len(ours)} of {len(theirs)} gradients, worst relative L2 error {worst:.1e}")


def take_turns(commands: dict[str, list[str]], requests: list[str]) -> dict[str, list[Any]]:
    """Each side answers one request in turn, so that a busy spell of the machine slows all alike."""
    results: dict[str, list[Any]] = {name: [] for name in commands}
    with ExitStack() as stack:
        pipe = subprocess.PIPE
        sides = {
            name: stack.enter_context(subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True))
            for name, command in commands.items()
        }
        for request in requests:
            for name, side in sides.items():
                assert side.stdin and side.stdout
                print(request, file=side.stdin, flush=True)
                results[name].append(json.loads(side.stdout.readline()))
    return results


def fastest_of_pytorch(results: dict[str, list[Any]]) -> list[Any]:
    theirs = [steps for name, steps in results.items() if name.startswith(("PyTorch", "autocast"))]
    return min(theirs, key=lambda steps: statistics.median(step["seconds"] for step in steps[2:]))


def report(name: str, ours: list[Any], theirs: list[Any]) -> None:
    timed, peak = ours[2:], ours[-1]["peak_mib"]
    seconds = statistics.median(step["seconds"] for step in timed)
    speed = statistics.median(a["seconds"] / b["seconds"] for a, b in zip(theirs[2:], timed))
    gap = max(abs(a["loss"] - b["loss"]) for a, b in zip(ours, theirs))
    print(
        f"  {name:14}{seconds:6.2f} s ({speed:.2f}x) {peak:6.0f} MiB ({peak / theirs[-1]['peak_mib']:.2f}x)",
        "" if name in ("PyTorch", "lora") else f" losses within {gap:.0e}",
    )
    if "profile" in timed[0]:
        parts = {op: statistics.median(step["profile"][op] for step in timed) for op in timed[0]["profile"]}
        parts["Candle's own ops"] = seconds - sum(parts.values())
        largest = sorted(parts, key=lambda op: -parts[op])[:8]
        print("     ", ", ".join(f"{op} {parts[op]:.2f}" for op in largest), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name or a folder")
    parser.add_argument("--lengths", nargs="+", type=int, choices=list(VARIANTS), default=list(VARIANTS))
    parser.add_argument("--steps", type=int, default=10, help="the first two are not timed")
    parser.add_argument("--gradients", action="store_true", help="compare gradients instead")
    parser.add_argument("--variants", nargs="+", help="in place of each length's own")
    parser.add_argument("--held-out", action="store_true", help="also give the held-out loss at the end")
    parser.add_argument("--worker", help="a built benches/step")
    parser.add_argument("--autocast", action="store_true", help=argparse.SUPPRESS)
    parser.add_argument("--pytorch-on", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.steps < 3:
        parser.error("--steps must be 3 or more")
    folder, files = options.model, ["config.json", "tokenizer.json", "model.safetensors"]
    folder = folder if Path(folder).is_dir() else snapshot_download(folder, allow_patterns=files)
    if options.pytorch_on:
        return serve(folder, load_file(options.pytorch_on), options.autocast)
    worker = options.worker or build_bench("step")
    with tempfile.TemporaryDirectory() as scratch:
        tokens = f"{scratch}/tokens"
        for length in options.lengths:
            write_tokens(folder, tokens, options.steps, length)
            if options.gradients:
                compare_gradients(worker, folder, tokens, "renamed" if length == 128 else "checkpointing")
                continue
            pytorch = [sys.executable, __file__, "--model", folder, "--pytorch-on", tokens]
            commands = {"PyTorch": pytorch} | {
                variant: [*pytorch, "--autocast"]
                if variant == "autocast"
                else [worker, folder, tokens, variant]
                for variant in options.variants or VARIANTS[length]
            }
            results = take_turns(commands, ["step"] * options.steps + ["evaluate"] * options.held_out)
            print(f"\n{BATCH} x {length} tokens")
            steps = {name: answers[: options.steps] for name, answers in results.items()}
            for name, answers in results.items():
                report(name, steps[name], fastest_of_pytorch(steps))
                if options.held_out:
                    print(f"      held-out loss {answers[-1]:.4f}")


if __name__ == "__main__":
    main()
