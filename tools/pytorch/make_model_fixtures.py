"""Writes the fixtures of tests/suite/models.rs: a few training steps of two small models, in f64."""

import json

import torch
from bench_step import loss_of, train
from cargo import ROOT
from safetensors.torch import save_file
from torch import Tensor, nn
from transformers import LlamaConfig, LlamaForCausalLM

FIXTURES = ROOT / "tests/fixtures"


def resnet_stem() -> dict[str, Tensor]:
    conv, norm = nn.Conv2d(3, 4, 7, stride=2, padding=3, bias=False), nn.BatchNorm2d(4)
    model = nn.Sequential(conv, norm, nn.ReLU(), nn.MaxPool2d(3, stride=2, padding=1)).double()
    images, targets = torch.randn(3, 2, 3, 12, 12).double(), torch.randn(3, 2, 4, 3, 3).double()
    saved = {"images": images, "targets": targets, "conv.weight": conv.weight.detach().clone()}
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(3):
        nn.functional.mse_loss(model(images[step]), targets[step]).backward()
        gradients = {
            "conv.weight": conv.weight.grad,
            "norm.weight": norm.weight.grad,
            "norm.bias": norm.bias.grad,
        }
        statistics = {"norm.running_mean": norm.running_mean, "norm.running_var": norm.running_var}
        for name, tensor in (gradients | statistics).items():
            assert tensor is not None
            saved[f"{step}.{name}"] = tensor.clone()
        optimizer.step()
        optimizer.zero_grad()
    return saved


def tiny_llama() -> dict[str, Tensor]:
    config = json.loads((FIXTURES / "tiny-llama.json").read_text())
    model: nn.Module = LlamaForCausalLM(LlamaConfig(**config))
    saved = {name: weight.detach().clone() for name, weight in model.named_parameters()}
    tokens = torch.randint(config["vocab_size"], (2, 2, 9)).repeat(10, 1, 1)
    losses = list(train(model.double(), tokens, lr=1e-2))
    return saved | {"tokens": tokens, "losses": torch.tensor(losses, dtype=torch.float64)}


def odd_llama() -> dict[str, Tensor]:
    config = json.loads((FIXTURES / "odd-llama.json").read_text())
    model: nn.Module = LlamaForCausalLM(LlamaConfig(**config))
    saved = {name: weight.detach().clone() for name, weight in model.named_parameters()}
    tokens = torch.randint(config["vocab_size"], (2, 17))
    return saved | {"tokens": tokens, "loss": loss_of(model.double(), tokens).detach()}


if __name__ == "__main__":
    torch.manual_seed(0)
    save_file(resnet_stem(), FIXTURES / "resnet-stem.safetensors")
    save_file(tiny_llama(), FIXTURES / "tiny-llama.safetensors")
    torch.manual_seed(0)
    save_file(odd_llama(), FIXTURES / "odd-llama.safetensors")
