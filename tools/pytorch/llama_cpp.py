"""Runs llama.cpp's programs."""

import http.client
import json
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

Messages = list[dict[str, str]]
HOST = "127.0.0.1"
# Without these, it rounds the keys and values to f16.
UNROUNDED = ["--cache-type-k", "f32", "--cache-type-v", "f32", "--flash-attn", "off"]


@dataclass
class Server:
    port: int

    def ask(self, path: str, body: dict[str, Any] | None = None) -> Any:
        connection = http.client.HTTPConnection(HOST, self.port, timeout=300)
        connection.request("POST" if body else "GET", path, json.dumps(body) if body else None)
        response = connection.getresponse()
        if response.status != 200:
            raise ConnectionError(response.read().decode())
        return json.loads(response.read())

    def tokens(self, messages: Messages) -> list[int]:
        """Of a prompt, by the file's own template and tokenizer."""
        prompt = self.ask("/apply-template", {"messages": messages})["prompt"]
        return list(self.ask("/tokenize", {"content": prompt, "add_special": True})["tokens"])

    def log_probs(self, tokens: list[int], vocab_size: int) -> Tensor:
        """Of the token after these."""
        request = {"prompt": tokens, "n_predict": 1, "n_probs": vocab_size, "cache_prompt": False}
        # The server reports nothing for a token that is part of a character, so it is made to pick a letter.
        reply = self.ask("/completion", request | {"grammar": 'root ::= "e"'})
        found = {one["id"]: one["logprob"] for one in reply["completion_probabilities"][0]["top_logprobs"]}
        return torch.tensor([found[token] for token in range(vocab_size)])

    def reply(self, messages: Messages) -> tuple[str, bool]:
        """The likeliest reply, and whether the model has ended it."""
        request = {"messages": messages, "temperature": 0, "max_tokens": 60}
        choice = self.ask("/v1/chat/completions", request)["choices"][0]
        return choice["message"]["content"], choice["finish_reason"] == "stop"


@dataclass
class LlamaCpp:
    folder: Path

    def quantize(self, source: Path, target: Path, kind: str, *flags: str) -> Path:
        arguments = [str(self.folder / "llama-quantize"), *flags, str(source), str(target), kind]
        subprocess.run(arguments, capture_output=True, check=True)
        return target

    @contextmanager
    def serve(self, model: Path, adapter: Path | None = None) -> Iterator[Server]:
        with socket.create_server((HOST, 0)) as vacant:
            server = Server(vacant.getsockname()[1])
        arguments = [str(self.folder / "llama-server"), "--model", str(model), *UNROUNDED]
        arguments += ["--host", HOST, "--port", str(server.port), "--offline", "--jinja", "--no-warmup"]
        arguments += ["--ctx-size", "512", "--parallel", "1", "--threads", "1", "--fit", "off"]
        arguments += ["--lora", str(adapter)] if adapter else []
        with tempfile.TemporaryFile("w+", errors="replace") as log:
            process = subprocess.Popen(arguments, stdout=log, stderr=log)
            try:
                while not is_ready(server):
                    if process.poll() is not None:
                        log.seek(0)
                        raise RuntimeError(f"llama.cpp has refused {model}:\n{log.read()[-3000:]}")
                    time.sleep(0.05)
                yield server
            finally:
                process.kill()
                process.wait()


def is_ready(server: Server) -> bool:
    try:
        server.ask("/health")
    except ConnectionError:
        return False
    return True
