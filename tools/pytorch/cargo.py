"""Builds the Rust side of a benchmark."""

import json
import subprocess
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent.parent


def build_bench(name: str, cuda: bool = False, package: str = "candle-fused") -> str:
    """The path of the benchmark's executable."""
    command = ["cargo", "build", "--release", "--bench", name, "--message-format=json-render-diagnostics"]
    command += ["--package", package, *(["--features", "cuda"] if cuda else [])]
    output = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, text=True, check=True).stdout
    messages = (json.loads(line) for line in output.splitlines())
    return str(next(message["executable"] for message in messages if message.get("executable")))
