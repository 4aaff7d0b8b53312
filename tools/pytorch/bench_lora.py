"""Times candle-finetune's LoRA beside transformers with PEFT, on the same batches of chats."""

import argparse
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

from cargo import build
from huggingface_hub import snapshot_download
from tokenizers import Tokenizer

RANK = 16
SHORTEST, LONGEST = 50, 400
# What SmolLM2's template adds to a chat of two turns.
TEMPLATE_TOKENS = 32
UNTIMED_STEPS = 2
PYTORCH_SIDES = ["PyTorch f32", "PyTorch autocast"]
FLAGS = {
    "f32": ["--precision", "f32"],
    "default": [],
    "q8_0 int8": ["--quantize", "q8_0", "--precision", "int8"],
    "q4_k int8": ["--quantize", "q4_k", "--precision", "int8"],
}


@dataclass
class Result:
    tokens_per_second: float
    peak_mib: float
    held_out_loss: float | None = None


def write_chats(folder: str, path: Path, count: int) -> None:
    """Pieces of Python's language reference, each cut into a prompt and a reply."""
    tokenizer, draw = Tokenizer.from_file(f"{folder}/tokenizer.json"), random.Random(0)
    ids = tokenizer.encode("\n".join(dict.fromkeys("\n".join(topics.values()).splitlines()))).ids
    with path.open("w") as file:
        start = 0
        for _ in range(count):
            length = draw.randint(SHORTEST, LONGEST) - TEMPLATE_TOKENS
            start = start if start + length <= len(ids) else 0
            cut = start + max(1, int(length * draw.uniform(0.1, 0.55)))
            parts = {"user": ids[start:cut], "assistant": ids[cut : start + length]}
            turns = [
                {"role": role, "content": tokenizer.decode(part).strip() or "?"}
                for role, part in parts.items()
            ]
            print(json.dumps({"messages": turns}), file=file)
            start += length


def train_in_pytorch(folder: str, batches: str, autocast: bool) -> None:
    """Prints the metrics of each step, and then the resident size after the imports."""
    import peft
    import torch
    from transformers import AutoModelForCausalLM, LlamaForCausalLM  # noqa: F401

    imports = int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE") / 2**20
    base: Any = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="sdpa")
    model = peft.get_peft_model(
        base, peft.LoraConfig(r=RANK, lora_alpha=2 * RANK, target_modules="all-linear")
    )
    trained = [weight for weight in model.train().parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=5e-4, fused=True)
    for batch in map(json.loads, Path(batches).read_text().splitlines()):
        ids, labels = (
            torch.nn.utils.rnn.pad_sequence([torch.tensor(row) for row in batch[key]], True, padding)
            for key, padding in [("input_ids", 0), ("labels", -100)]
        )
        started = time.perf_counter()
        # Padding on the right needs no mask, and attention is faster without one.
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
            loss = model(ids, labels=labels, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        tokens = sum(len(row) - 1 for row in batch["input_ids"])
        print(json.dumps({"seconds": time.perf_counter() - started, "tokens": tokens}))
    print(json.dumps({"imports_mib": imports}))


def measure(command: list[str], metrics: Path | None = None) -> Result:
    """Runs a side, whose metrics are in that file or else in what it prints."""
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout
        printed = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status != 0:
        sys.exit(f"{command} has failed")
    lines = [json.loads(line) for line in (metrics.read_text() if metrics else printed).splitlines()]
    steps = [line for line in lines if "seconds" in line][UNTIMED_STEPS:]
    return Result(
        sum(step["tokens"] for step in steps) / sum(step["seconds"] for step in steps),
        usage.ru_maxrss / 1024 - lines[-1].get("imports_mib", 0),
        lines[-1].get("held_out_loss"),
    )


def report(results: dict[str, list[Result]]) -> None:
    """A speed is compared with PyTorch's better one of the same round."""
    theirs = [rounds for side, rounds in results.items() if side.startswith("PyTorch")]
    for side, rounds in results.items():
        speed, peak = (
            statistics.median(one.tokens_per_second for one in rounds),
            max(one.peak_mib for one in rounds),
        )
        line = f"{side:18}{speed:7.0f} tokens a second{peak:7.0f} MiB"
        if theirs:
            best = [max(one.tokens_per_second for one in both) for both in zip(*theirs)]
            ratio = statistics.median(one.tokens_per_second / other for one, other in zip(rounds, best))
            least = min(max(one.peak_mib for one in other) for other in theirs)
            line += f"   {ratio:.2f} times the speed in {peak / least:.2f} of the memory"
        if rounds[0].held_out_loss is not None:
            line += f"   held-out loss {rounds[0].held_out_loss:.4f}"
        print(line)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name or a folder")
    parser.add_argument("--command", help="a built candle-finetune")
    parser.add_argument(
        "--sides", nargs="+", choices=[*PYTORCH_SIDES, *FLAGS], default=[*PYTORCH_SIDES, *FLAGS]
    )
    parser.add_argument("--steps", type=int, default=10, help="they are one epoch")
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--held-out", type=int, default=0, help="so many more chats give a held-out loss")
    parser.add_argument("--pytorch-on", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.steps <= UNTIMED_STEPS:
        parser.error(f"--steps must be above {UNTIMED_STEPS}")
    folder = options.model
    if not Path(folder).is_dir():
        folder = snapshot_download(folder, allow_patterns=["*.json", "model.safetensors"])
    if options.pytorch_on:
        return train_in_pytorch(folder, options.pytorch_on, options.sides == PYTORCH_SIDES[1:])
    command = options.command or build(["--release", "--package", "candle-finetune"])
    results: dict[str, list[Result]] = {side: [] for side in options.sides}
    with tempfile.TemporaryDirectory() as scratch:
        chats, batches, count = Path(scratch, "chats.jsonl"), Path(scratch, "batches"), 8 * options.steps
        write_chats(folder, chats, count + options.held_out)
        ours = [command, str(chats), "--model", folder, "--lora", str(RANK), "--steps", str(options.steps)]
        ours += ["--held-out", str(options.held_out / (count + options.held_out))]
        ours += ["--evaluate-every", str(options.steps)]
        batches.write_bytes(subprocess.run([*ours, "--show-batches"], capture_output=True, check=True).stdout)
        for number in range(options.rounds):
            for side, rounds in results.items():
                if side in PYTORCH_SIDES:
                    theirs = [sys.executable, __file__, "--model", folder, "--pytorch-on", str(batches)]
                    rounds.append(measure([*theirs, "--sides", side]))
                else:
                    output = Path(scratch, f"{side} {number}")
                    rounds.append(
                        measure([*ours, *FLAGS[side], "--output", str(output)], output / "metrics.jsonl")
                    )
    report(results)


if __name__ == "__main__":
    main()
