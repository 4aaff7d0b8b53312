"""Trains all-MiniLM-L6-v2 on WordNet with candle-finetune's defaults, and in PyTorch on the same batches.

The classifier learns the category of a noun's definition, and the embedder finds a noun's definition from its
words. The libraries score both results. WordNet 3.0 is by Princeton University, and Debian ships it as
wordnet-base.
"""

import argparse
import collections
import json
import random
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers
from cargo import build
from huggingface_hub import snapshot_download
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.evaluation import InformationRetrievalEvaluator
from task_references import batches_of, classifier, embedder, losses

CLASSES = 10
TRAINING, HELD_OUT = 3000, 4000
# The command's defaults.
RATES = {"classes": 5e-5, "pairs": 2e-5}


def records_in(path: Path) -> dict[str, list[Any]]:
    nouns = []
    for line in path.read_text().splitlines():
        if not line.startswith(" "):
            fields, gloss = line.split(" | ")[0].split(), line.split(" | ")[1].split(";")[0].strip()
            words = fields[4 : 4 + 2 * int(fields[3], 16) : 2]
            nouns.append((fields[1], ", ".join(words).replace("_", " "), gloss))
    random.Random(0).shuffle(nouns)
    largest = [
        category for category, _ in collections.Counter(noun[0] for noun in nouns).most_common(CLASSES)
    ]
    return {
        "classes": [
            {"text": gloss, "label": largest.index(own)} for own, _, gloss in nouns if own in largest
        ],
        "pairs": [{"anchor": words, "positive": gloss} for _, words, gloss in nouns],
    }


def accuracy(folder: Path, tokenizer: str, rows: list[Any]) -> float:
    pipeline = transformers.pipeline("text-classification", str(folder), tokenizer=tokenizer)
    found = pipeline([row["text"] for row in rows], batch_size=32)
    return sum(
        one["label"].removeprefix("LABEL_") == str(row["label"]) for one, row in zip(found, rows)
    ) / len(rows)


def ndcg(folder: Path, _: str, rows: list[Any]) -> float:
    relevant = collections.defaultdict(set)
    for row in rows:
        relevant[row["anchor"]].add(row["positive"])
    corpus = {row["positive"]: row["positive"] for row in rows}
    evaluator = InformationRetrievalEvaluator(
        {text: text for text in relevant}, corpus, relevant, write_csv=False
    )
    return float(evaluator(SentenceTransformer(str(folder)))["cosine_ndcg@10"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--wordnet", type=Path, default=Path("/usr/share/wordnet"))
    parser.add_argument("--command", help="a built candle-finetune")
    options = parser.parse_args()
    command = options.command or build(["--release", "--package", "candle-finetune"])
    base = snapshot_download(
        "sentence-transformers/all-MiniLM-L6-v2", allow_patterns=["*.json", "model.safetensors"]
    )
    torch.manual_seed(0)
    for task, rows in records_in(options.wordnet / "data.noun").items():
        with tempfile.TemporaryDirectory() as scratch:
            data, ours, theirs = (Path(scratch, name) for name in ["data.jsonl", "ours", "theirs"])
            data.write_text("".join(json.dumps(row) + "\n" for row in rows[:TRAINING]))
            arguments = [str(data), "--model", base, "--held-out", "0"]
            subprocess.run(
                [command, *arguments, "--output", str(ours)], stdout=subprocess.DEVNULL, check=True
            )
            learner = (
                classifier(Path(base), torch.float32, num_labels=CLASSES)
                if task == "classes"
                else embedder(Path(base), torch.float32)
            )
            losses(learner, batches_of(command, arguments), RATES[task])
            learner[0].save_pretrained(str(theirs))
            folders = {"candle-finetune": next(ours.glob("step-*")), "PyTorch": theirs}
            score = accuracy if task == "classes" else ndcg
            for name, folder in (folders | ({"before": Path(base)} if task == "pairs" else {})).items():
                print(
                    f"{task}: {name}: {score.__name__} {100 * score(folder, base, rows[TRAINING:][:HELD_OUT]):.2f}"
                )


if __name__ == "__main__":
    main()
