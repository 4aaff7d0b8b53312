"""Saves each supported model with transformers or timm, trains it in Rust, and loads what that saves.

Rust trains in full, and with LoRA, which it also merges. transformers, timm and PEFT must then find no key
missing, and give Rust's logits within 1e-4. With --write, what they gave becomes the fixtures with which
transformers/tests/models/round_trip.rs checks the same without Python.
"""

import argparse
import copy
import json
import os
import subprocess
import sys
import tempfile
import warnings
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import peft
import timm
import torch
import transformers
from cargo import ROOT
from make_transformers_fixtures import FOLDER, inputs_of, logits_of, weight
from safetensors.torch import load_file, save_file
from transformers_cases import CASES, Case

TOLERANCE = 1e-4
SAMPLE = 24


@dataclass
class Trip:
    case: str
    targets: list[str]
    # The class that the source is saved from, if it lacks the head.
    source: str | None = None
    modules_to_save: list[str] = field(default_factory=list)
    tokens: dict[str, list[int]] = field(default_factory=dict)
    # Whether the files have a head of their own, whatever the config says.
    own_head: bool = False
    dropout: float = 0.1
    # Whether the files call LayerNorm's parameters gamma and beta.
    old_names: bool = False


QV, QUERY_VALUE, ROWS = ["q_proj", "v_proj"], ["query", "value"], [20, 3, 11]
TRIPS = {
    "llama": Trip("llama", QV, tokens={"embed_tokens": ROWS}),
    "llama-own-head": Trip("llama", QV, own_head=True),
    "llama-own-head-tokens": Trip("llama", QV, own_head=True, tokens={"embed_tokens": ROWS, "lm_head": [3]}),
    "llama-table": Trip("llama", QV, modules_to_save=["embed_tokens"]),
    "llama-head": Trip("llama", [*QV, "lm_head"]),
    "llama-whole-head": Trip("llama", QV, modules_to_save=["lm_head"]),
    "qwen2": Trip("qwen2", QV, tokens={"embed_tokens": ROWS, "lm_head": ROWS[:2]}),
    "qwen3": Trip("qwen3", [*QV, "down_proj", "lm_head"], modules_to_save=["model.norm"]),
    "mistral": Trip("mistral-window", QV),
    "mixtral": Trip("mixtral", QV),
    "gemma": Trip("gemma", QV, tokens={"embed_tokens": ROWS}),
    "gemma3": Trip("gemma3", QV, modules_to_save=["embed_tokens"]),
    "phi3": Trip("phi3-short", ["qkv_proj", "gate_up_proj"]),
    "bert": Trip("bert", ["query", "dense"], tokens={"word_embeddings": ROWS}),
    "bert-table": Trip("bert", QUERY_VALUE, modules_to_save=["word_embeddings"]),
    "bert-classes": Trip("bert-classes", QUERY_VALUE, "BertModel"),
    "bert-classes-from-mlm": Trip("bert-classes", ["query", "dense"], "BertForMaskedLM"),
    "bert-states": Trip("bert-states", QUERY_VALUE, "BertForPreTraining", ["embeddings"]),
    "bert-old-names": Trip("bert", QUERY_VALUE, modules_to_save=["LayerNorm"], old_names=True),
    "bert-tokens": Trip("bert-tokens", QUERY_VALUE, "BertModel"),
    "distilbert": Trip("distilbert", ["q_lin", "v_lin"]),
    "distilbert-classes": Trip("distilbert-classes", ["q_lin", "v_lin"], "DistilBertForMaskedLM"),
    "distilbert-tokens": Trip("distilbert-tokens", ["q_lin", "v_lin"], "DistilBertModel"),
    "modernbert": Trip("modernbert", ["Wqkv", "Wo"]),
    "modernbert-classes": Trip("modernbert-classes", ["Wqkv"], "ModernBertForMaskedLM"),
    "modernbert-tokens": Trip("modernbert-tokens", ["Wqkv"], "ModernBertModel"),
    "xlm-roberta": Trip("xlm-roberta", QUERY_VALUE),
    "roberta-classes": Trip("roberta-classes", ["query", "dense"], "RobertaForMaskedLM"),
    "xlm-roberta-tokens": Trip("xlm-roberta-tokens", QUERY_VALUE, "XLMRobertaModel"),
    "deberta-classes": Trip("deberta-classes", ["query_proj", "value_proj"], "DebertaV2Model"),
    "deberta-tokens": Trip("deberta-tokens", ["query_proj", "value_proj"], "DebertaV2ForMaskedLM"),
    "t5": Trip("t5", ["q", "v"], tokens={"shared": ROWS}),
    "t5-table": Trip("t5", ["q", "v"], modules_to_save=["shared"]),
    "t5-flan": Trip("t5-flan", ["q", "v", "wo"], own_head=True),
    "t5-flan-table": Trip("t5-flan", ["q", "v"], own_head=True, modules_to_save=["shared"]),
    "t5-flan-head": Trip("t5-flan", ["q", "v"], own_head=True, modules_to_save=["shared", "lm_head"]),
    "mixtral-experts": Trip("mixtral", ["q_proj", "w1", "w2", "w3", "gate"], dropout=0.0),
    "whisper-table": Trip("whisper", QV, modules_to_save=["embed_tokens"]),
    "whisper-tokens": Trip("whisper", QV, tokens={"embed_tokens": ROWS}),
    "llama-own-head-table": Trip("llama", QV, own_head=True, modules_to_save=["embed_tokens"]),
    "llama-two-rows": Trip("llama", QV, tokens={"embed_tokens": ROWS, "lm_head": [3]}),
    "llama-head-rows": Trip("llama", QV, tokens={"lm_head": [3]}),
    "bert-decoder": Trip("bert", ["query", "decoder"]),
    "bert-head": Trip("bert", ["query"], modules_to_save=["cls"]),
    "whisper": Trip("whisper", QV),
    "vit": Trip("vit", ["query", "v_proj", "dense"], "ViTModel"),
    "clip": Trip("clip-config", QV),
    "siglip": Trip("siglip", [*QV, "out_proj"]),
    "dinov2": Trip("dinov2", [*QUERY_VALUE, "fc1"], "Dinov2Model"),
    "dinov2-gated": Trip("dinov2-gated", [*QV, "weights_out"]),
    "resnet": Trip("resnet18", ["fc"]),
    "convnext": Trip("convnext-atto", ["fc"]),
    "mobilenetv4": Trip("mobilenetv4-small", ["classifier"]),
}
TASKS = {
    "CausalLM": "CAUSAL_LM",
    "SequenceClassification": "SEQ_CLS",
    "TokenClassification": "TOKEN_CLS",
    "BertModel": "FEATURE_EXTRACTION",
}


def is_timm(case: Case) -> bool:
    return not hasattr(transformers, case.reference)


def save_source(trip: Trip, folder: Path) -> dict[str, Any]:
    """Returns what the Rust side needs to know. The values are then replaced by those of the shared formula."""
    case = CASES[trip.case]
    if is_timm(case):
        timm.models.save_for_hf(
            timm.create_model(case.reference, num_classes=3), folder, safe_serialization=True
        )
    else:
        kind, config = getattr(transformers, trip.source or case.reference), copy.deepcopy(case.config)
        for key in ["id2label", "label2id", "num_labels"] if trip.source else []:
            config.pop(key, None)
        kind(kind.config_class(**config)).save_pretrained(folder)
    tensors = load_file(folder / "model.safetensors")
    if trip.own_head:
        tensors["lm_head.weight"] = tensors.get("shared.weight", tensors.get("model.embed_tokens.weight"))
    if trip.old_names:
        tensors = {
            key.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): tensor
            for key, tensor in tensors.items()
        }
    shapes = {key: list(tensor.shape) for key, tensor in tensors.items()}
    tensors |= {key: weight(key, shapes[key]).float() for key in shapes if tensors[key].is_floating_point()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return {
        "case": trip.case,
        "config": json.loads((folder / "config.json").read_text()),
        "shapes": shapes,
        "has_new_head": trip.source is not None,
        "task": next((task for end, task in TASKS.items() if case.reference.endswith(end)), None),
        "targets": trip.targets,
        "modules_to_save": trip.modules_to_save,
        "tokens": trip.tokens,
        "dropout": trip.dropout,
    }


def load(trip: Trip, folder: Path, stage: str) -> Any:
    case, path = CASES[trip.case], folder / ("source" if stage == "lora" else stage)
    if is_timm(case):
        model = timm.create_model(f"local-dir:{path}", pretrained=True).double()
    else:
        options = {"num_labels": 3} if trip.source and stage == "lora" else {}
        model, report = getattr(transformers, case.reference).from_pretrained(
            path, dtype=torch.float64, experts_implementation="eager", output_loading_info=True, **options
        )
        # A model without a head keeps the one that it was pretrained with.
        saved_class = trip.source if case.family == "bert_states" else case.reference
        if stage != "lora" and (report["missing_keys"] or model.config.architectures != [saved_class]):
            raise ValueError(f"it names {model.config.architectures}, and lacks {report['missing_keys']}")
    return (
        peft.PeftModel.from_pretrained(model, folder / stage).base_model.model if stage == "lora" else model
    ).eval()


def check(trip: Trip, folder: Path, name: str, stage: dict[str, Any]) -> float:
    """The largest gap. A sample of Python's logits takes the place of Rust's."""
    case = CASES[trip.case]
    inputs = inputs_of(case)
    logits = logits_of(load(trip, folder, name), case, inputs).detach().flatten(0, -2)
    logits = logits[inputs["targets"].flatten() >= 0].flatten()
    gap = float((logits - torch.tensor(stage["logits"], dtype=torch.float64)).abs().max())
    stage["logits"] = [round(value, 7) for value in logits[:: -(-len(logits) // SAMPLE)].tolist()]
    return gap


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(TRIPS), help="the trips to make; all by default")
    parser.add_argument("--write", action="store_true", help="write the fixtures of the trips that pass")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    failed = []
    with tempfile.TemporaryDirectory() as scratch:
        specs = {name: save_source(TRIPS[name], Path(scratch, name, "source")) for name in args.names}
        for name, spec in specs.items():
            Path(scratch, name, "trip.json").write_text(json.dumps(spec))
        command = "cargo test --package candle-fused-transformers --test models round_trip"
        subprocess.run(
            command.split(), cwd=ROOT, env=os.environ | {"ROUND_TRIP_FOLDER": scratch}, check=False
        )
        for name, spec in specs.items():
            try:
                stages = json.loads(Path(scratch, name, "stages.json").read_text())
                gaps = {key: check(TRIPS[name], Path(scratch, name), key, stages[key]) for key in stages}
            except Exception as error:  # noqa: BLE001 - the other trips go on
                print(f"{name:24}{error!r}")
                failed.append(name)
                continue
            print(f"{name:24}" + "".join(f"{key} {gap:<10.1e}" for key, gap in gaps.items()))
            if not all(gap <= TOLERANCE for gap in gaps.values()):
                failed.append(name)
            elif args.write:
                text = json.dumps(spec | {"stages": stages}, separators=(",", ":"))
                (FOLDER / "round-trips" / f"{name}.json").write_text(text + "\n")
    if failed:
        sys.exit(f"These differ: {', '.join(failed)}")


if __name__ == "__main__":
    main()
