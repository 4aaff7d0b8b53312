"""Writes tests/fixtures/optimizers.json: 50 steps of each optimizer and schedule in f64.

tests/suite/training.rs runs the same cases.
"""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch.optim import SGD, AdamW
from transformers import optimization

STEPS, WARM_UP = 50, 7
PATH = Path(__file__).resolve().parents[2] / "tests/fixtures/optimizers.json"
# The optimizer, the settings of the first group, and what the second changes.
OPTIMIZERS: dict[str, tuple[Any, dict[str, Any], dict[str, Any]]] = {
    "adamw": (AdamW, {"lr": 0.05, "weight_decay": 0.1}, {"lr": 0.02, "weight_decay": 0, "betas": (0.8, 0.9)}),
    "sgd": (SGD, {"lr": 0.05}, {"lr": 0.02, "weight_decay": 0.1}),
    "momentum": (SGD, {"lr": 0.05, "momentum": 0.9, "weight_decay": 0.1}, {"lr": 0.02, "nesterov": True}),
}
SCHEDULES: dict[str, Callable[[Any], Any]] = {
    "constant": optimization.get_constant_schedule,
    "warm-up": lambda optimizer: optimization.get_constant_schedule_with_warmup(optimizer, WARM_UP),
    "linear": lambda optimizer: optimization.get_linear_schedule_with_warmup(optimizer, WARM_UP, 45),
    "cosine": lambda optimizer: optimization.get_cosine_schedule_with_warmup(optimizer, WARM_UP, STEPS),
    "floor": lambda optimizer: optimization.get_cosine_with_min_lr_schedule_with_warmup(
        optimizer, WARM_UP, STEPS, min_lr_rate=0.1
    ),
}


def run(name: str, schedule: str, clips: bool) -> list[float]:
    """The variables after every tenth step."""
    kind, first, second = OPTIMIZERS[name]
    a, b = (torch.tensor(start, dtype=torch.float64, requires_grad=True) for start in ([1, -2], [0.5, 3]))
    optimizer = kind([{"params": [a]}, {"params": [b], **second}], **first)
    scheduler, trail = SCHEDULES[schedule](optimizer), []
    for step in range(STEPS):
        # The second variable has no gradient in every third step.
        loss = (a * (step % 5 + 1)).sin().sum() + (0 if step % 3 == 2 else (a * b).square().sum() / 8)
        loss.backward()
        if clips:
            torch.nn.utils.clip_grad_norm_([a, b], 2.0)
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
        if step % 10 == 9:
            trail += a.tolist() + b.tolist()
    return trail


if __name__ == "__main__":
    lines = [
        f'"{name}, {schedule}": {json.dumps(run(name, schedule, clips=schedule == "cosine"))}'
        for name in OPTIMIZERS
        for schedule in SCHEDULES
    ]
    PATH.write_text("{\n" + ",\n".join(lines) + "\n}\n")
