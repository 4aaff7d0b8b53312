"""Writes finetune/tests/fixtures/gguf: a file that llama-quantize has made, and what llama.cpp makes of it."""

import argparse
import json
import tempfile
from pathlib import Path

import torch
from cargo import ROOT, finetune_command
from llama_cpp import LlamaCpp
from llama_cpp_cases import SIZES, TEXTS, Case
from llama_cpp_check import Judge, asking
from transformers_cases import LLAMA3

FOLDER = ROOT / "finetune/tests/fixtures/gguf"
CONFIG = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 4, "num_key_value_heads": 2}
SETTINGS = {"rope_scaling": LLAMA3, "tie_word_embeddings": True, "initializer_range": 0.3}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("programs", type=Path, help="the folder with llama-server and llama-quantize")
    parser.add_argument("--command", help="a built candle-finetune")
    options = parser.parse_args()
    torch.manual_seed(0)
    FOLDER.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as name:
        llama, folder = LlamaCpp(options.programs), Path(name)
        judge = Judge(options.command or finetune_command(), llama, folder)
        Case("LlamaForCausalLM", "pieces", SETTINGS).write(folder / "base", SIZES | CONFIG)
        plain = judge.export(folder / "base", "plain", "--quantize", "f32")
        sample = llama.quantize(plain, FOLDER / "sample.gguf", "Q4_K_M")
        with llama.serve(llama.quantize(sample, folder / "wide.gguf", "F32", "--allow-requantize")) as server:
            prompts = [server.tokens(asking(text)) for text in TEXTS]
            firsts = [server.log_probs(tokens, SIZES["vocab_size"])[:8].tolist() for tokens in prompts]
    cases = [{"text": t, "tokens": p, "log_probs": f} for t, p, f in zip(TEXTS, prompts, firsts)]
    (FOLDER / "sample.json").write_text(json.dumps(cases, separators=(",", ":")) + "\n")


if __name__ == "__main__":
    main()
