"""Builds the Rust side of a benchmark or a check."""

import json
import subprocess
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent.parent


def build(arguments: list[str]) -> str:
    """The path of the executable that `cargo build` makes."""
    command = ["cargo", "build", "--message-format=json-render-diagnostics", *arguments]
    output = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, text=True, check=True).stdout
    messages = (json.loads(line) for line in output.splitlines())
    return str(next(message["executable"] for message in messages if message.get("executable")))


def build_bench(name: str, cuda: bool = False, package: str = "candle-fused") -> str:
    features = ["--features", "cuda"] if cuda else []
    return build(["--release", "--bench", name, "--package", package, *features])


def finetune_command() -> str:
    return build(["--package", "candle-finetune", "--no-default-features"])
