"""Compares published models in Rust with transformers, and loads what Rust saves after a step of training.

An error is the norm of the difference from transformers in f64, over the norm of the result. In f32 it must be
below 1e-4, and in bf16 at most twice PyTorch's own. The models are downloaded, about 3 GB.
"""

import json
import os
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import sentence_transformers
import torch
import transformers
from cargo import ROOT
from huggingface_hub import snapshot_download
from safetensors.torch import load_file, save_file
from torch import Tensor

TOLERANCE = 1e-4
SHORT = "A kernel that is fast and wrong only finds the wrong answer sooner."
LONG = " ".join(f"The ferry left at {hour}, and nobody on the pier waved." for hour in range(30))


@dataclass
class Published:
    name: str
    reference: str
    # What transformers/tests/models/published.rs builds.
    case: str
    # Whether transformers saves it again first, which changes its config.
    is_saved_again: bool = False


MODELS = {
    "minilm": Published("sentence-transformers/all-MiniLM-L6-v2", "BertModel", "bert-states"),
    "roberta": Published("FacebookAI/roberta-base", "RobertaForMaskedLM", "xlm-roberta"),
    "flan-t5": Published("google/flan-t5-small", "T5ForConditionalGeneration", "t5"),
    "flan-t5-again": Published("google/flan-t5-small", "T5ForConditionalGeneration", "t5", True),
    "dinov2": Published("facebook/dinov2-small", "Dinov2Model", "dinov2-states"),
    "siglip": Published("google/siglip-base-patch16-224", "SiglipModel", "siglip"),
    "bert": Published("google-bert/bert-base-uncased", "BertForMaskedLM", "bert"),
    "modernbert": Published("answerdotai/ModernBERT-base", "ModernBertForMaskedLM", "modernbert"),
}


def inputs_of(model: Published, source: str) -> dict[str, Tensor]:
    waves = torch.arange(2 * 3 * 224 * 224).mul(0.013).sin().reshape(2, 3, 224, 224)
    image = waves + 0.3 * torch.randn(waves.shape, generator=torch.Generator().manual_seed(0))
    if model.case == "dinov2-states":
        return {"ids": torch.zeros(1).long(), "mask": torch.ones(1).long(), "image": image}
    # SigLIP's own class needs sentencepiece.
    kind = transformers.PreTrainedTokenizerFast if model.case == "siglip" else transformers.AutoTokenizer
    tokenizer = kind.from_pretrained(source)
    # T5 and SigLIP get texts of one length, and so no mask.
    length = {"t5": 100, "siglip": 64, "bert-states": 256}.get(model.case, 400)
    texts = [LONG, LONG[100:] if model.case in ("t5", "siglip") else SHORT]
    tokenizer.model_input_names = ["input_ids", "attention_mask"]
    encoded = tokenizer(texts, padding=True, truncation=True, max_length=length, return_tensors="pt")
    return {"ids": encoded["input_ids"], "mask": encoded["attention_mask"], "image": image}


@torch.no_grad()
def output_of(model: Published, folder: str | Path, dtype: torch.dtype, inputs: dict[str, Tensor]) -> Any:
    reference = getattr(transformers, model.reference).from_pretrained(folder, dtype=dtype)
    ids, mask, image = inputs["ids"], inputs["mask"], inputs["image"].to(dtype)
    match model.case:
        case "t5":
            return reference(ids, decoder_input_ids=ids.flip(0)).logits
        case "siglip":
            return reference(ids, image).logits_per_text
        case "dinov2-states":
            return reference(image)[0]
    return reference(ids, attention_mask=mask)[0]


def error(found: Tensor, expected: Tensor, mask: Tensor) -> float:
    if found.shape[:2] == mask.shape:
        found, expected = found[mask.bool()], expected[mask.bool()]
    return float((found.double() - expected.double()).norm() / expected.double().norm())


def embedding_error(folder: Path, states: Tensor, mask: Tensor) -> float:
    embeddings = sentence_transformers.SentenceTransformer(str(folder)).encode(
        [LONG, SHORT], convert_to_tensor=True
    )
    return error(torch.nn.functional.normalize((states * mask[..., None]).sum(1)), embeddings, mask)


def errors_of(model: Published, folder: Path) -> dict[str, float]:
    source = snapshot_download(model.name, allow_patterns=["*.json", "*.txt", "*.model", "model.safetensors"])
    inputs = inputs_of(model, source)
    if model.is_saved_again:
        getattr(transformers, model.reference).from_pretrained(source).save_pretrained(folder / "source")
        source = str(folder / "source")
    save_file(inputs, folder / "inputs")
    (folder / "job.json").write_text(json.dumps({"case": model.case, "source": source}))
    command = "cargo test --quiet --package candle-fused-transformers --test models"
    environment = os.environ | {"PUBLISHED_MODEL_FOLDER": str(folder)}
    subprocess.run([*command.split(), "published", "--", "--ignored"], cwd=ROOT, env=environment, check=True)
    ours, exact = load_file(folder / "outputs"), output_of(model, source, torch.float64, inputs)
    pairs = {
        "f32": (ours["f32"], exact),
        "bf16": (ours["bf16"], exact),
        "PyTorch's bf16": (output_of(model, source, torch.bfloat16, inputs), exact),
        "saved": (ours["tuned"], output_of(model, folder / "tuned", torch.float64, inputs)),
        "the step": (ours["tuned"], exact),
    }
    errors = {key: error(*pair, inputs["mask"]) for key, pair in pairs.items()}
    if model.name.startswith("sentence-transformers/"):
        errors["embeddings"] = embedding_error(folder / "tuned", ours["tuned"], inputs["mask"])
    return errors


def main() -> None:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    failed = []
    for name in sys.argv[1:] or MODELS:
        with tempfile.TemporaryDirectory() as folder:
            errors = errors_of(MODELS[name], Path(folder))
        print(f"{name}: " + ", ".join(f"{key} {value:.1e}" for key, value in errors.items()))
        is_exact = all(errors.get(key, 0) < TOLERANCE for key in ("f32", "saved", "embeddings"))
        if not (
            is_exact and errors["bf16"] <= 2 * errors["PyTorch's bf16"] and errors["the step"] > TOLERANCE
        ):
            failed.append(name)
    if failed:
        sys.exit(f"These differ: {', '.join(failed)}")


if __name__ == "__main__":
    main()
