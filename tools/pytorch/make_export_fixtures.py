"""Writes finetune/tests/fixtures/merging: tiny encoders, PEFT's adapters for them, and what PEFT merges them to."""

import json
import shutil
from pathlib import Path
from typing import Any

import torch
import transformers
from cargo import ROOT
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file

FOLDER = ROOT / "finetune/tests/fixtures/merging"
SIZES = {"vocab_size": 6, "max_position_embeddings": 6, "num_hidden_layers": 1, "num_attention_heads": 1}
LABELS = ["red", "green", "blue"]
# The base's class, the adapter's task, its targets, and what it saves besides a classifier.
CASES: dict[str, tuple[str, str, list[str], list[str]]] = {
    "bare-keys": ("BertModel", "SEQ_CLS", ["query", "word_embeddings"], []),
    "old-names": ("BertForPreTraining", "SEQ_CLS", ["value"], ["pooler", "LayerNorm"]),
    "word-head": ("DistilBertForMaskedLM", "SEQ_CLS", ["q_lin"], ["pre_classifier"]),
    "other-classes": ("RobertaForSequenceClassification", "SEQ_CLS", ["key"], []),
    "embedder": ("MPNetModel", "FEATURE_EXTRACTION", ["q", "o"], []),
}


def shake(model: Any) -> None:
    """Moves all that trains, since norms and adapters start at constants that would hide a mix-up."""
    for weight in model.parameters():
        if weight.requires_grad:
            torch.nn.init.normal_(weight, std=model.config.hidden_size**-0.5)


def write_base(class_name: str, folder: Path, has_old_names: bool) -> None:
    model_class = getattr(transformers, class_name)
    inner = "hidden_dim" if class_name.startswith("Distil") else "intermediate_size"
    model = model_class(model_class.config_class(**SIZES, hidden_size=4, **{inner: 4}))
    shake(model)
    model.save_pretrained(folder)
    tensors = load_file(folder / "model.safetensors")
    if has_old_names:
        for old, new in [("gamma", "weight"), ("beta", "bias")]:
            tensors = {key.replace(f"Norm.{new}", f"Norm.{old}"): one for key, one in tensors.items()}
    if class_name.endswith("Model"):
        tensors["embeddings.position_ids"] = torch.arange(6)[None]
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def adapted(base: Path | str, task: str, targets: list[str], whole: list[str], adapter: Path) -> Any:
    """Saves an adapter with random values, and returns PEFT's model."""
    if task == "SEQ_CLS":
        model = transformers.AutoModelForSequenceClassification.from_pretrained(
            base, id2label=dict(enumerate(LABELS)), ignore_mismatched_sizes=True
        )
        model.config.architectures = [type(model).__name__]
        model.config.save_pretrained(adapter)
    else:
        model = transformers.AutoModel.from_pretrained(base)
    config = LoraConfig(
        task_type=task, r=2, lora_alpha=3, target_modules=targets, modules_to_save=whole or None
    )
    model = get_peft_model(model, config)
    shake(model)
    model.save_pretrained(adapter, save_embedding_layers=False)
    (adapter / "README.md").unlink()
    return model.eval()


def main() -> None:
    torch.manual_seed(0)
    shutil.rmtree(FOLDER, ignore_errors=True)
    for name, (class_name, task, targets, whole) in CASES.items():
        base, adapter = FOLDER / name / "base", FOLDER / name / "adapter"
        write_base(class_name, base, name == "old-names")
        merged = adapted(base, task, targets, whole, adapter).merge_and_unload()
        save_file(merged.state_dict(), FOLDER / name / "merged.safetensors")
        path = adapter / "adapter_config.json"
        config = json.loads(path.read_text()) | {"base_model_name_or_path": "../base"}
        path.write_text(json.dumps(config) + "\n")


if __name__ == "__main__":
    main()
