"""Checks candle-finetune's preferences, classifiers and embedders on published models, in full and with LoRA.

Twenty steps in f32 must have the losses of TRL, transformers or sentence-transformers on the same batches. What the
run saves, and what `export` makes of it, must load there and give the loss that `eval` reports. Dropout is off,
since the two draw other masks.
"""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import peft
import torch
import transformers
from cargo import build
from huggingface_hub import snapshot_download
from make_task_fixtures import FOLDER, TOPICS, records_of
from sentence_transformers import SentenceTransformer, util
from task_references import LEARNERS, batches_of, losses

TOLERANCE = 1e-3
ENCODERS = ["sentence-transformers/all-MiniLM-L6-v2"]
DECODER = "HuggingFaceTB/SmolLM2-135M-Instruct"
PEFT_TASKS = {"classes": "SEQ_CLS", "pairs": "FEATURE_EXTRACTION", "preferences": "CAUSAL_LM"}
CLASSES: dict[str, Any] = {
    "classes": transformers.AutoModelForSequenceClassification,
    "pairs": transformers.AutoModel,
    "preferences": transformers.AutoModelForCausalLM,
}
# The command's defaults, in full and with LoRA.
RATES = {"classes": (5e-5, 5e-4), "pairs": (2e-5, 2e-4), "preferences": (5e-6, 5e-5)}
# Of the held-out records, which are one batch.
HELD_OUT = 8


def without_dropout(name: str, folder: Path) -> Path:
    shutil.copytree(
        snapshot_download(name, allow_patterns=["*.json", "vocab.txt", "model.safetensors"]), folder
    )
    config = transformers.AutoConfig.from_pretrained(folder)
    config.update({key: 0.0 for key, value in config.to_dict().items() if "dropout" in key and value})
    config.save_pretrained(folder)
    return folder


def same_start(task: str, base: Path, has_lora: bool, scratch: Path) -> tuple[Path, Path | None]:
    """A new head and new adapters are random, so both sides get the ones that are drawn here."""
    options = (
        {"id2label": dict(enumerate(TOPICS)), "ignore_mismatched_sizes": True} if task == "classes" else {}
    )
    model = CLASSES[task].from_pretrained(base, dtype=torch.float32, **options)
    if task == "classes":
        model.save_pretrained(scratch / "headed")
        transformers.AutoTokenizer.from_pretrained(base).save_pretrained(base := scratch / "headed")
        model.name_or_path = str(base)
    if not has_lora:
        return base, None
    targets = r".*layers?\.\d+\..*(query|value|dense|_lin|\.q|\.v|_proj)"
    config = peft.LoraConfig(r=8, lora_alpha=16, target_modules=targets, task_type=PEFT_TASKS[task])
    peft.get_peft_model(model, config).save_pretrained(str(scratch / "adapter"))
    return base, scratch / "adapter"


def loss_there(task: str, folder: Path, base: Path, batch: Any) -> float:
    """Of the held-out records, from the saved folder alone, by the calls that a user would make."""
    rows = records_of(task)[:HELD_OUT]
    if task == "classes":
        found: Any = transformers.pipeline("text-classification", str(folder))(
            [row["text"] for row in rows], top_k=None
        )
        scores = [
            one["score"] for row, all in zip(rows, found) for one in all if one["label"] == row["label"]
        ]
        return -torch.tensor(scores).log().mean().item()
    if task == "pairs":
        model = SentenceTransformer(str(folder))
        anchors, *others = (
            model.encode([row[key] for row in rows], convert_to_tensor=True) for key in rows[0]
        )
        cosines = util.cos_sim(anchors, torch.cat(others))
        return torch.nn.functional.cross_entropy(20 * cosines, torch.arange(HELD_OUT)).item()

    def leads(folder: Path) -> Any:
        model = CLASSES[task].from_pretrained(folder, dtype=torch.float32)

        def log_prob(ids: list[int], labels: list[int]) -> Any:
            loss = model(torch.tensor([ids]), labels=torch.tensor([labels])).loss
            return -loss.detach() * sum(label >= 0 for label in labels)

        chosen, rejected = (
            torch.stack(list(map(log_prob, batch[f"{side}_input_ids"], batch[f"{side}_labels"])))
            for side in ["chosen", "rejected"]
        )
        return chosen - rejected

    return -torch.nn.functional.logsigmoid(0.1 * (leads(folder) - leads(base))).mean().item()


def gaps(command: str, task: str, base: Path, has_lora: bool, scratch: Path) -> dict[str, float]:
    def run(*arguments: object) -> str:
        return subprocess.run(
            [command, *map(str, arguments)], stdout=subprocess.PIPE, text=True, check=True
        ).stdout

    start, adapter = same_start(task, base, has_lora, scratch)
    flags = ["--batch-size", "4", "--held-out", "0", "--precision", "f32"]
    arguments = [str(FOLDER / f"{task}.jsonl"), "--model", str(adapter or start), "--steps", "20", *flags]
    run(*arguments, "--output", scratch / "followed")
    ours = [
        json.loads(line)["loss"] for line in (scratch / "followed/metrics.jsonl").read_text().splitlines()
    ]
    learner: Any = LEARNERS[task]
    theirs = losses(
        learner(start, torch.float32, adapter), batches_of(command, arguments), RATES[task][has_lora]
    )
    found = {"20 steps": max(abs(a - b) for a, b in zip(ours, theirs, strict=True))}

    # From the published files this time, with a head and adapters of the command's own.
    held_out, output = scratch / "held-out.jsonl", scratch / "run"
    held_out.write_text("".join(json.dumps(row) + "\n" for row in records_of(task)[:HELD_OUT]))
    lora = ["--lora", "4"] * has_lora
    run(FOLDER / f"{task}.jsonl", "--model", base, "--steps", "6", *flags, *lora, "--output", output)
    run("export", output, scratch / "merged", "--quantize", "f32")
    whole = ["--batch-size", str(HELD_OUT)]
    reported = json.loads(run("eval", output, held_out, "--json", *whole))["loss"]
    batch = batches_of(
        command, [str(held_out), "--model", str(base), "--steps", "1", "--held-out", "0", *whole]
    )[0]
    for name, folder in [("saved", output / "step-6"), ("exported", scratch / "merged")]:
        found[name] = abs(loss_there(task, folder, base, batch) - reported)
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--command", help="a built candle-finetune")
    parser.add_argument("--encoders", nargs="*", default=ENCODERS, help="names on the Hub")
    parser.add_argument("--decoders", nargs="*", default=[DECODER])
    options, passes = parser.parse_args(), True
    command = options.command or build(["--release", "--package", "candle-finetune"])
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    cases = [(name, task) for name in options.encoders for task in ["classes", "pairs"]]
    for name, task in cases + [(name, "preferences") for name in options.decoders]:
        for has_lora in [False, True]:
            with tempfile.TemporaryDirectory() as scratch:
                found = gaps(
                    command, task, without_dropout(name, Path(scratch, "base")), has_lora, Path(scratch)
                )
            figures = ", ".join(f"{what} {gap:.1e}" for what, gap in found.items())
            print(f"{name}, {task}, {'LoRA' if has_lora else 'in full'}: {figures}", flush=True)
            passes &= all(gap <= TOLERANCE for gap in found.values())
    sys.exit(not passes)


if __name__ == "__main__":
    main()
