"""Writes the fixtures of the models: the loss and gradients of tiny models in transformers and timm.

The models run in f64 and in training mode, with the crate's dropout masks. Their weights come from a
formula that the tests share, so a fixture holds only shapes, and two numbers for each gradient.
"""

import copy
import itertools
import json
import math
import sys
import tempfile
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import peft
import timm
import torch
import transformers
from cargo import ROOT
from reference import dropout
from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers_cases import CASES, DECODER_CASES, PEFT_CASES, Case

FOLDER = ROOT / "transformers/tests/fixtures"
SEED = 7
PERIOD = 65521


def table() -> Tensor:
    """SplitMix64, as numbers from -1 to 1 that f32 holds exactly."""
    state = np.arange(1, PERIOD + 1, dtype=np.uint64) * 0x9E3779B97F4A7C15
    state = (state ^ state >> 30) * 0xBF58476D1CE4E5B9
    state = (state ^ state >> 27) * 0x94D049BB133111EB
    return torch.from_numpy((state >> 44).astype(np.float64) / 2**19 - 1)


TABLE = table()


def noise(name: str, shape: list[int]) -> Tensor:
    """As `noise` in tools/fixtures/src/weights.rs."""
    start = 0
    for byte in name.encode():
        start = (start * 257 + byte) % PERIOD
    return TABLE[(torch.arange(math.prod(shape)) + start) % PERIOD].reshape(shape)


def weight(name: str, shape: list[int]) -> Tensor:
    """As `weight` there."""
    if len(shape) > 1:
        return noise(name, shape) * math.sqrt(3 / math.prod(shape[1:]))
    return noise(name, shape) * 0.25 + name.endswith(("weight", "running_var"))


def summary(name: str, values: Tensor) -> list[float]:
    probe = (values * noise(f"probe {name}", list(values.shape))).sum()
    return [float(f"{number.item():.10g}") for number in (values.norm(), probe)]


def saved_tensors(model: Any) -> dict[str, Tensor]:
    """Under the names of a checkpoint, which are not always those of the modules."""
    if not isinstance(model, transformers.PreTrainedModel):
        return {name: tensor for name, tensor in model.state_dict().items() if tensor.is_floating_point()}
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        return load_file(f"{folder}/model.safetensors")


def build(case: Case) -> tuple[Any, dict[str, list[int]]]:
    is_timm = not hasattr(transformers, case.reference)
    if is_timm:
        model = timm.create_model(case.reference, num_classes=3).double()
    else:
        kind = getattr(transformers, case.reference)
        model = kind(kind.config_class(**copy.deepcopy(case.config)))
    shapes = {name: list(tensor.shape) for name, tensor in saved_tensors(model).items()}
    if case.family == "bert_states":
        shapes = {name: shape for name, shape in shapes.items() if not name.startswith("pooler")}
    if case.config.get("tie_word_embeddings") is False and case.family == "t5":
        shapes["lm_head.weight"] = shapes["shared.weight"]
    weights = {name: weight(name, shape) for name, shape in shapes.items()}
    if is_timm:
        model.load_state_dict(weights, strict=False)
        return model, shapes
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(case.config))
        save_file(weights, f"{folder}/model.safetensors")
        eager = {"attn_implementation": "eager", "experts_implementation": "eager"}
        model = kind.from_pretrained(folder, dtype=torch.float64, **eager)
    if case.family == "whisper":
        model.model.encoder.embed_positions.requires_grad_(False)
    return model, shapes


def inputs_of(case: Case) -> dict[str, Any]:
    # Only the encoders have a token for padding, which is 0.
    ids, mask = (noise("ids", [2, 9]) * 14 + 15).long(), torch.ones(2, 9, dtype=torch.long)
    is_decoder = case.reference.endswith("CausalLM")
    if case.padded:
        # transformers gives NaN in f64 for a query that sees no key, so the gaps are short.
        mask[1, slice(2, 4) if is_decoder else slice(7, None)] = 0
    if "bert" in case.family:
        ids[0, 3] = 0
    targets = (noise("targets", [2, 9]) * 14 + 15).long()
    # Without a head, the states stand in for logits.
    if case.family.endswith(("_tokens", "_states")):
        targets %= 3
    image = case.image
    if not hasattr(transformers, case.reference):
        image, targets = [4, 3, 64, 40], torch.tensor([0, 2, 1, 2])
    elif case.family.endswith("_classes") or image and case.family != "whisper":
        targets = torch.arange(2)
    elif case.family != "t5":
        targets = targets.masked_fill(mask == 0, -100)
    return {"ids": ids, "mask": mask, "targets": targets, "image": image}


def logits_of(model: Any, case: Case, inputs: dict[str, Any]) -> Any:
    ids, mask = inputs["ids"], inputs["mask"]
    image = noise("image", inputs["image"]) if inputs["image"] else None
    match case.family:
        case "t5":
            return model(ids, mask, ids.flip(0)).logits
        case "whisper":
            return model(image, decoder_input_ids=ids).logits
        case "vit" | "dinov2":
            return model(image).logits
        case "siglip":
            return model(ids, image, interpolate_pos_encoding=True).logits_per_text
        case "clip" | "clip_from_config":
            # The order of the draws is that of Candle's model, which starts with the image too.
            return model(ids, image).logits_per_text
    return model(image) if image is not None else model(ids, attention_mask=mask)[0]


def with_adapter(model: Any, case: Case, folder: Path) -> Any:
    model = peft.get_peft_model(model, peft.LoraConfig(**(case.lora or {})))
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            parameter.data.copy_(weight(f"adapter {name}", list(parameter.shape)).float())
    # By default PEFT adds the frozen table or head, if that is a target.
    model.save_pretrained(folder, save_embedding_layers=folder.parent.name == "peft" and "auto")
    (folder / "README.md").unlink()
    config = json.loads((folder / "adapter_config.json").read_text())
    config |= {"base_model_name_or_path": None, "target_modules": sorted(config["target_modules"])}
    (folder / "adapter_config.json").write_text(json.dumps(config, indent=2) + "\n")
    return model


def gradients_of(model: Any, case: Case) -> dict[str, Tensor]:
    """They take the parameters' places, and so get their names in a checkpoint."""
    for tensor in itertools.chain(model.parameters(), model.buffers()):
        if tensor.is_floating_point():
            tensor.data = torch.full_like(tensor, torch.nan) if tensor.grad is None else tensor.grad
    if case.lora:
        named = peft.get_peft_model_state_dict(model, save_embedding_layers=False)
        return {name.removeprefix("base_model.model."): tensor for name, tensor in named.items()}
    return {name: tensor for name, tensor in saved_tensors(model).items() if not tensor.isnan().all()}


def losses(model: Any, case: Case, inputs: dict[str, Any]) -> tuple[float, float]:
    """The held-out loss, and the training loss, whose gradients the model then has."""
    draws = itertools.count()

    def loss() -> Tensor:
        logits = logits_of(model, case, inputs)
        return torch.nn.functional.cross_entropy(logits.flatten(0, -2), inputs["targets"].flatten())

    def same_masks(x: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
        return dropout(x, float(np.float32(p)), SEED, next(draws)) if training and p > 0 else x

    def drop_path(layer: Any, x: Tensor) -> Tensor:
        return x * same_masks(x.new_ones(len(x), 1, 1), layer.drop_prob, layer.training)

    model.eval()
    held_out_loss = loss().item()
    model.train()
    with (
        patch("torch.nn.functional.dropout", same_masks),
        patch("transformers.models.dinov2.modeling_dinov2.Dinov2DropPath.forward", drop_path),
    ):
        training_loss = loss()
    torch.autograd.backward(training_loss)
    return held_out_loss, training_loss.item()


def fixture(name: str, case: Case) -> dict[str, Any]:
    (model, shapes), inputs = build(case), inputs_of(case)
    model = with_adapter(model, case, FOLDER / name) if case.lora else model
    held_out_loss, training_loss = losses(model, case, inputs)
    statistics = {key: summary(key, value) for key, value in model.named_buffers() if "running_" in key}
    return {
        "family": case.family,
        "config": json.loads(model.config.to_json_string()) if name in DECODER_CASES else case.config,
        "padded": case.padded,
        "has_adapter": case.lora is not None,
        "ids": inputs["ids"].tolist(),
        "mask": inputs["mask"].tolist(),
        "targets": inputs["targets"].flatten().tolist(),
        "image": inputs["image"],
        "shapes": shapes,
        "held_out_loss": held_out_loss,
        "loss": training_loss,
        "statistics": statistics,
        "gradients": {key: summary(key, value) for key, value in gradients_of(model, case).items()},
    }


def main() -> None:
    cases = CASES | DECODER_CASES | PEFT_CASES
    for name in sys.argv[1:] or cases:
        text = json.dumps(fixture(name, cases[name]), separators=(",", ":"), allow_nan=False)
        folder = ROOT / "finetune/tests/fixtures" if name in DECODER_CASES else FOLDER
        (folder / f"{name}.json").write_text(text + "\n")


if __name__ == "__main__":
    main()
