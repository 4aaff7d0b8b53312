"""Times candle-finetune's classifier and embedder beside transformers and sentence-transformers.

The texts have 10 to 200 tokens. transformers gets them sorted into batches of one length, as its
`group_by_length` would, which spares it nearly all padding. sentence-transformers has no such option.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

from bench_lora import UNTIMED_STEPS, Result, measure, report
from cargo import build
from huggingface_hub import snapshot_download
from tokenizers import Tokenizer

SHORTEST, LONGEST = 10, 200
BATCH_SIZES = {"classes": 16, "pairs": 32}
PYTORCH_SIDES = ["PyTorch f32", "PyTorch autocast", "PyTorch compiled"]
FLAGS = {"f32": ["--precision", "f32"], "default": []}


def write_records(folder: str, path: Path, task: str, count: int) -> None:
    """Pieces of Python's language reference."""
    tokenizer, draw = Tokenizer.from_file(f"{folder}/tokenizer.json"), random.Random(0)
    tokenizer.no_truncation()
    tokenizer.no_padding()
    reference = " ".join(topics.values())
    starts = [start for start, _ in tokenizer.encode(reference, add_special_tokens=False).offsets]

    def text() -> str:
        first = draw.randrange(len(starts) - LONGEST)
        return reference[starts[first] : starts[first + draw.randint(SHORTEST, LONGEST) - 2]]

    with path.open("w") as file:
        for _ in range(count):
            of_classes = {"text": text(), "label": draw.randrange(4)}
            print(
                json.dumps(of_classes if task == "classes" else {"anchor": text(), "positive": text()}),
                file=file,
            )


def grouped_by_length(batches: list[Any]) -> list[Any]:
    """The untimed steps and the timed ones each keep their own examples."""
    grouped, size = [], BATCH_SIZES["classes"]
    for part in [batches[:UNTIMED_STEPS], batches[UNTIMED_STEPS:]]:
        rows = [row for batch in part for row in zip(batch["input_ids"], batch["labels"])]
        rows.sort(key=lambda row: len(row[0]))
        groups = [rows[start : start + size] for start in range(0, len(rows), size)]
        random.Random(0).shuffle(groups)
        grouped += [dict(zip(["input_ids", "labels"], map(list, zip(*group)))) for group in groups]
    return grouped


def train_in_pytorch(folder: str, path: str, task: str, side: str) -> None:
    """Prints the metrics of each step, and then the resident size after the imports."""
    import sentence_transformers  # noqa: F401
    import torch
    from task_references import classifier, embedder
    from transformers import BertForSequenceClassification  # noqa: F401

    imports = int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE") / 2**20
    batches = [json.loads(line) for line in Path(path).read_text().splitlines()]
    if task == "classes":
        model, loss_of = classifier(Path(folder), torch.float32, num_labels=4)
        batches, encoder = grouped_by_length(batches), model.bert
    else:
        model, loss_of = embedder(Path(folder), torch.float32)
        encoder = model[0].auto_model
    if side == "PyTorch compiled":
        encoder.encoder.compile(dynamic=True)
    optimizer = torch.optim.AdamW(model.train().parameters(), lr=5e-5, fused=True)
    # Compiled code gets each shape once before it is timed.
    untimed = batches if side == "PyTorch compiled" else []
    for number, batch in enumerate(untimed + batches):
        started = time.perf_counter()
        with torch.autocast("cpu", torch.bfloat16, enabled=side != "PyTorch f32"):
            loss = loss_of(batch)
        torch.autograd.backward(loss)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        tokens = sum(len(row) for key, rows in batch.items() if key.endswith("input_ids") for row in rows)
        if number >= len(untimed):
            print(json.dumps({"seconds": time.perf_counter() - started, "tokens": tokens}))
    print(json.dumps({"imports_mib": imports}))


def compare(options: argparse.Namespace, command: str, folder: str, task: str, scratch: str) -> None:
    records, batches = Path(scratch, f"{task}.jsonl"), Path(scratch, f"{task} batches")
    steps = options.steps or {"classes": 42, "pairs": 10}[task]
    write_records(folder, records, task, BATCH_SIZES[task] * steps)
    ours = [str(records), "--model", folder, "--steps", str(steps), "--held-out", "0"]
    shown = subprocess.run([command, *ours, "--show-batches"], capture_output=True, check=True)
    batches.write_bytes(shown.stdout)
    theirs = [sys.executable, __file__, "--model", folder, "--tasks", task, "--pytorch-on", str(batches)]
    results: dict[str, list[Result]] = {side: [] for side in options.sides}
    for number in range(options.rounds):
        for side, rounds in results.items():
            output = Path(scratch, f"{task} {side} {number}")
            if side in PYTORCH_SIDES:
                rounds.append(measure([*theirs, "--sides", side]))
            else:
                arguments = [command, *ours, *FLAGS[side], "--output", str(output)]
                rounds.append(measure(arguments, output / "metrics.jsonl"))
    print(task)
    report(results)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--model", default="sentence-transformers/all-MiniLM-L6-v2", help="a name or a folder"
    )
    parser.add_argument("--command", help="a built candle-finetune")
    parser.add_argument("--tasks", nargs="+", choices=list(BATCH_SIZES), default=list(BATCH_SIZES))
    sides = [*PYTORCH_SIDES, *FLAGS]
    parser.add_argument("--sides", nargs="+", choices=sides, default=sides)
    parser.add_argument("--steps", type=int, help="they are one epoch")
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--pytorch-on", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.steps is not None and options.steps <= UNTIMED_STEPS:
        parser.error(f"--steps must be above {UNTIMED_STEPS}")
    folder = options.model
    if not Path(folder).is_dir():
        folder = snapshot_download(folder, allow_patterns=["*.json", "model.safetensors"])
    if options.pytorch_on:
        return train_in_pytorch(folder, options.pytorch_on, options.tasks[0], options.sides[0])
    command = options.command or build(["--release", "--package", "candle-finetune"])
    with tempfile.TemporaryDirectory() as scratch:
        for task in options.tasks:
            compare(options, command, folder, task, scratch)


if __name__ == "__main__":
    main()
