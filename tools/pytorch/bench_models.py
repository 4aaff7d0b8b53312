"""Takes AdamW steps of unedited models, in PyTorch and with the crates in turn."""

import argparse
import json
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any

import timm
import torch
import transformers
from bench_step import fastest_of_pytorch, memory_mib, report, take_turns
from cargo import build_bench
from huggingface_hub import snapshot_download
from safetensors.torch import load_file, save_file
from torch import Tensor

# DeBERTa and ConvNeXt get random weights.
REPOSITORIES = {
    "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "minilm": "sentence-transformers/all-MiniLM-L6-v2",
    "roberta": "FacebookAI/roberta-base",
    "deberta": None,
    "dinov2": "facebook/dinov2-small",
    "siglip": "google/siglip-base-patch16-224",
    "whisper": "openai/whisper-tiny",
    "resnet18": "timm/resnet18.a1_in1k",
    "convnext": None,
}
DEBERTA_V3_XSMALL: dict[str, Any] = {
    "hidden_size": 384,
    "intermediate_size": 1536,
    "num_hidden_layers": 12,
    "num_attention_heads": 6,
    "relative_attention": True,
    "position_buckets": 256,
    "position_biased_input": False,
    "pos_att_type": "p2c|c2p",
    "share_att_key": True,
    "norm_rel_ebd": "layer_norm",
}


def batch_for(name: str) -> dict[str, Tensor]:
    def ids(*shape: int) -> Tensor:
        return torch.randint(1000, 20000, shape)

    match name:
        case "smollm2":
            return {"input": ids(2, 256), "targets": ids(2, 256)}
        case "minilm":
            return {"input": ids(16, 128), "targets": ids(16) % 2}
        case "roberta" | "deberta":
            return {"input": ids(4, 256), "targets": ids(4) % 2}
        case "dinov2":
            return {"input": torch.randn(4, 3, 224, 224), "targets": ids(4) % 2}
        case "siglip":
            return {"input": torch.randn(4, 3, 224, 224), "prompt": ids(4, 64), "targets": torch.arange(4)}
        case "whisper":
            return {"input": torch.randn(2, 80, 3000), "prompt": ids(2, 64), "targets": ids(2, 64)}
    return {"input": torch.randn(8, 3, 224, 224), "targets": ids(8) % 1000}


def loader(name: str) -> Any:
    """Imports the model's code, so that its memory is not counted."""
    return {
        "smollm2": transformers.LlamaForCausalLM,
        "minilm": transformers.BertModel,
        "roberta": transformers.RobertaForSequenceClassification,
        "deberta": transformers.DebertaV2ForSequenceClassification,
        "dinov2": transformers.Dinov2ForImageClassification,
        "siglip": transformers.SiglipModel,
        "whisper": transformers.WhisperForConditionalGeneration,
    }.get(name)


def build(name: str, folder: str, batch: dict[str, Tensor]) -> tuple[Any, Callable[[], Any]]:
    """The model, and a function that gives its logits."""
    x = batch["input"]
    if loader(name) is None:
        architecture = "convnext_atto" if name == "convnext" else name
        network = timm.create_model(architecture, checkpoint_path=f"{folder}/model.safetensors")
        return network, lambda: network(x)
    # transformers has no SDPA for DeBERTa.
    attention = "eager" if name == "deberta" else "sdpa"
    model = loader(name).from_pretrained(folder, dtype=torch.float32, attn_implementation=attention)
    if name == "siglip":
        return model, lambda: model(batch["prompt"], x).logits_per_text
    if name in ("roberta", "deberta", "dinov2"):
        return model, lambda: model(x).logits
    if name == "minilm":
        model.pooler, model.head = None, torch.nn.Linear(384, 2)
        return model, lambda: model.head(model(x).last_hidden_state[:, 0])
    prompt = {"decoder_input_ids": batch["prompt"]} if name == "whisper" else {}
    return model, lambda: model(x, use_cache=False, **prompt).logits


def serve(name: str, folder: str, path: str, precision: str) -> None:
    """PyTorch's side of transformers/benches/models.rs."""
    loader(name)
    imports, batch = memory_mib("VmRSS"), load_file(path)
    model, logits = build(name, folder, batch)
    optimizer = torch.optim.AdamW(model.train().parameters(), lr=1e-5, fused=True)
    for _ in sys.stdin:
        started = time.perf_counter()
        with torch.autocast("cpu", torch.bfloat16, enabled=precision == "mixed"):
            loss: Any = torch.nn.functional.cross_entropy(logits().flatten(0, -2), batch["targets"].flatten())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        step = {"loss": loss.item(), "seconds": time.perf_counter() - started}
        print(json.dumps(step | {"peak_mib": memory_mib("VmHWM") - imports}), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=list(REPOSITORIES), default=list(REPOSITORIES))
    parser.add_argument("--steps", type=int, default=12, help="the first two are not timed")
    parser.add_argument("--pytorch-on", nargs=4, help=argparse.SUPPRESS)
    parser.add_argument("--precisions", nargs="+", choices=["f32", "mixed"], default=["f32", "mixed"])
    parser.add_argument("--worker", help="a built transformers/benches/models.rs")
    options = parser.parse_args()
    if options.pytorch_on:
        return serve(*options.pytorch_on)
    if options.steps < 3:
        parser.error("--steps must be 3 or more")
    worker = options.worker or build_bench("models", package="candle-fused-transformers")
    torch.manual_seed(0)
    for name in options.models:
        with tempfile.TemporaryDirectory() as folder:
            batch = f"{folder}/batch"
            save_file(batch_for(name), batch)
            if repository := REPOSITORIES[name]:
                folder = snapshot_download(repository, allow_patterns=["config.json", "model.safetensors"])
            elif name == "deberta":
                loader(name)(transformers.DebertaV2Config(**DEBERTA_V3_XSMALL)).save_pretrained(folder)
            else:
                save_file(timm.create_model("convnext_atto").state_dict(), f"{folder}/model.safetensors")
            programs = {"PyTorch": [sys.executable, __file__, "--pytorch-on"], "ours": [worker]}
            commands = {
                f"{side} {precision}": [*program, name, folder, batch, precision]
                for side, program in programs.items()
                for precision in options.precisions
            }
            results = take_turns(commands, ["step"] * options.steps)
        print(f"\n{name}")
        for side, steps in results.items():
            report(side, steps, fastest_of_pytorch(results))


if __name__ == "__main__":
    main()
