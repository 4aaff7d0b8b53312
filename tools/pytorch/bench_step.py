"""Trains a Llama in PyTorch and with the crate in turn, and compares time, memory and results."""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
from cargo import ROOT, build_bench
from huggingface_hub import snapshot_download
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer
from torch import Tensor
from transformers import LlamaForCausalLM

BATCH = 2
VARIANTS = {128: ["fused", "renamed", "lora"], 512: ["fused", "checkpointing"]}


def memory_mib(field: str) -> float:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) / 1024 for line in lines if line.startswith(field))


def load(folder: str) -> Any:
    model: Any = LlamaForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="sdpa")
    return model.train()


def loss_of(model: Any, tokens: Tensor) -> Any:
    logits = model(tokens[:, :-1], use_cache=False).logits
    return torch.nn.functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())


def train(model: Any, batches: Tensor, lr: float) -> dict[str, Any]:
    optimizer = torch.optim.AdamW(model.parameters(), lr=lr, fused=True)
    losses, seconds = [], []
    for tokens in batches:
        started = time.perf_counter()
        loss = loss_of(model, tokens)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        seconds.append(time.perf_counter() - started)
    return {"losses": losses, "seconds": seconds}


def write_tokens(folder: str, path: str, steps: int, length: int) -> None:
    text = (ROOT / "examples/finetune/default.txt").read_text()
    ids = torch.tensor(Tokenizer.from_file(f"{folder}/tokenizer.json").encode(text).ids)
    tokens = ids[torch.arange(steps * BATCH * (length + 1)) % len(ids)]
    save_file({"tokens": tokens.reshape(steps, BATCH, length + 1)}, path)


def compare_gradients(worker: str, folder: str, tokens: str, variant: str) -> None:
    model, path = load(folder), f"{tokens}.gradients"
    loss_of(model, load_file(tokens)["tokens"][0]).backward()
    subprocess.run([worker, folder, tokens, variant, "--gradients", path], check=True)
    ours, theirs = load_file(path), dict(model.named_parameters())
    worst = max(((ours[name] - theirs[name].grad).norm() / theirs[name].grad.norm()).item() for name in ours)
    print(f"{variant}: {len(ours)} of {len(theirs)} gradients, worst relative L2 error {worst:.1e}")


def run(command: list[str]) -> Any:
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name or a folder")
    parser.add_argument("--lengths", nargs="+", type=int, choices=list(VARIANTS), default=list(VARIANTS))
    parser.add_argument("--steps", type=int, default=6, help="the first two are not timed")
    parser.add_argument("--gradients", action="store_true", help="compare gradients instead")
    parser.add_argument("--pytorch-on", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.steps < 3:
        parser.error("--steps must be 3 or more")
    folder, files = options.model, ["config.json", "tokenizer.json", "model.safetensors"]
    folder = folder if Path(folder).is_dir() else snapshot_download(folder, allow_patterns=files)
    if options.pytorch_on:
        imports = memory_mib("VmRSS")
        result = train(load(folder), load_file(options.pytorch_on)["tokens"], 5e-5)
        return print(json.dumps(result | {"peak_mib": memory_mib("VmHWM") - imports}))
    worker = build_bench("step")
    with tempfile.TemporaryDirectory() as scratch:
        tokens = f"{scratch}/tokens"
        for length in options.lengths:
            write_tokens(folder, tokens, options.steps, length)
            if options.gradients:
                compare_gradients(worker, folder, tokens, "renamed" if length == 128 else "checkpointing")
                continue
            theirs = run([sys.executable, __file__, "--model", folder, "--pytorch-on", tokens])
            their_time = statistics.median(theirs["seconds"][2:])
            print(
                f"\n{BATCH} x {length} tokens\n  {'PyTorch':14}{their_time:6.2f} s {theirs['peak_mib']:14.0f} MiB"
            )
            for variant in VARIANTS[length]:
                ours = run([worker, folder, tokens, variant])
                seconds, peak = statistics.median(ours["seconds"][2:]), ours["peak_mib"]
                gap = max(abs(a - b) for a, b in zip(ours["losses"], theirs["losses"]))
                print(
                    f"  {variant:14}{seconds:6.2f} s ({their_time / seconds:.2f}x) {peak:6.0f} MiB",
                    f"({peak / theirs['peak_mib']:.2f}x)",
                    "" if variant == "lora" else f" losses within {gap:.0e}",
                )
                parts = ours["profile"] | {
                    "Candle's own ops": ours["seconds"][-1] - sum(ours["profile"].values())
                }
                largest = sorted(parts, key=parts.get, reverse=True)[:8]
                print("     ", ", ".join(f"{name} {parts[name]:.2f}" for name in largest), flush=True)


if __name__ == "__main__":
    main()
