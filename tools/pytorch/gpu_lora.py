"""Trains a LoRA with candle-finetune on a GPU, and checks it against the CPU or times it.

The models and the texts are random and are made here, so it needs no download and no Python package.
"""

import argparse
import json
import math
import random
import statistics
import struct
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

Metrics = dict[str, list[float]]


@dataclass
class Shape:
    vocabulary: int
    hidden: int
    wide: int
    layers: int
    heads: int
    kv_heads: int


# Its heads fit the fused attention, and its rows are whole blocks of q8_0.
SMALL = Shape(vocabulary=96, hidden=64, wide=96, layers=2, heads=2, kv_heads=1)
SMOLLM2 = Shape(vocabulary=49152, hidden=576, wide=1536, layers=30, heads=9, kv_heads=3)
# Flags, and how far a loss or a norm may be off. A norm is near 1, so the last is five roundings of bf16.
CHECKED = {
    "--precision f32": 1e-3,
    "--precision f32 --quantize q8_0": 1e-3,
    "--precision mixed": 2e-2,
}
TIMED = ["--precision mixed", "--precision mixed --quantize q8_0"]
# The first steps compile the kernels and fill the memory pool.
UNTIMED_STEPS = 3


def weight_dims(shape: Shape) -> dict[str, list[int]]:
    hidden, wide, kv = shape.hidden, shape.wide, shape.hidden // shape.heads * shape.kv_heads
    block = {
        "input_layernorm": [hidden],
        "self_attn.q_proj": [hidden, hidden],
        "self_attn.k_proj": [kv, hidden],
        "self_attn.v_proj": [kv, hidden],
        "self_attn.o_proj": [hidden, hidden],
        "post_attention_layernorm": [hidden],
        "mlp.gate_proj": [wide, hidden],
        "mlp.up_proj": [wide, hidden],
        "mlp.down_proj": [hidden, wide],
    }
    layers = {"embed_tokens": [shape.vocabulary, hidden], "norm": [hidden]}
    for number in range(shape.layers):
        layers |= {f"layers.{number}.{name}": dims for name, dims in block.items()}
    return {f"model.{name}.weight": dims for name, dims in layers.items()}


def bf16_weight(dims: list[int], draw: random.Random) -> bytes:
    """Ones for a norm, and otherwise values of either sign from 1/128 to 1/32."""
    if len(dims) == 1:
        return b"\x80\x3f" * dims[0]
    values = bytearray(draw.randbytes(2 * math.prod(dims)))
    # A value's second byte has its sign, and all of its exponent but the last bit.
    values[1::2] = values[1::2].translate(b"\x3c\xbc" * 128)
    return bytes(values)


def write_weights(path: Path, shape: Shape) -> None:
    header, end, draw = {}, 0, random.Random(0)
    for name, dims in weight_dims(shape).items():
        start, end = end, end + 2 * math.prod(dims)
        header[name] = {"dtype": "BF16", "shape": dims, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        file.writelines(bf16_weight(dims, draw) for dims in weight_dims(shape).values())


def write_model(folder: Path, shape: Shape) -> None:
    """A Llama whose tokens are the numbers that a text lists."""
    config = {
        "model_type": "llama",
        "architectures": ["LlamaForCausalLM"],
        "vocab_size": shape.vocabulary,
        "hidden_size": shape.hidden,
        "intermediate_size": shape.wide,
        "num_hidden_layers": shape.layers,
        "num_attention_heads": shape.heads,
        "num_key_value_heads": shape.kv_heads,
        "max_position_embeddings": 8192,
        "rms_norm_eps": 1e-5,
        "rope_theta": 100000,
        "tie_word_embeddings": True,
        "eos_token_id": 0,
    }
    words = {"</s>": 0} | {str(number): number for number in range(1, shape.vocabulary)}
    tokenizer = {
        "pre_tokenizer": {"type": "WhitespaceSplit"},
        "model": {"type": "WordLevel", "vocab": words, "unk_token": "</s>"},
    }
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": "</s>"}))
    write_weights(folder / "model.safetensors", shape)


def write_texts(path: Path, lengths: list[int], words: range) -> None:
    draw = random.Random(1)
    texts = (" ".join(map(str, draw.choices(words, k=length))) for length in lengths)
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))


def train(command: str, folder: Path, flags: str) -> Metrics:
    """Runs the command on the model and the texts in `folder`."""
    with tempfile.TemporaryDirectory() as output:
        arguments = [str(folder / "texts.jsonl"), "--model", str(folder / "model"), "--output", output]
        arguments += flags.split()
        ran = subprocess.run([command, *arguments], capture_output=True, text=True, check=False)
        if ran.returncode != 0:
            sys.exit(f"the command has failed with {flags}:\n{ran.stdout}{ran.stderr}")
        metrics: Metrics = {}
        for line in Path(output, "metrics.jsonl").read_text().splitlines():
            for key, value in json.loads(line).items():
                metrics.setdefault(key, []).append(value)
        return metrics


def check(command: str, device: str, folder: Path) -> None:
    write_model(folder / "model", SMALL)
    # So few of the words that a step learns much, and a wrong gradient shows in the next loss.
    write_texts(folder / "texts.jsonl", list(range(20, 80, 5)), range(1, 9))
    recipe = "--lora 8 --steps 4 --batch-size 2 --lr 0.01 --warm-up 0 --held-out 0.2 --evaluate-every 4"
    failures = []
    for flags, tolerance in CHECKED.items():
        expected = train(command, folder, f"{recipe} {flags} --device cpu")
        actual = train(command, folder, f"{recipe} {flags} --device {device}")
        before, after = expected["held_out_loss"]
        if not before - after > 5 * tolerance:
            failures.append(f"{flags}: the CPU has learnt too little to compare")
        for key in ["loss", "gradient_norm", "held_out_loss"]:
            print(f"{flags}, {key}:\n  {device}: {actual[key]}\n  cpu: {expected[key]}", flush=True)
            pairs = zip(actual[key], expected[key], strict=True)
            if not all(abs(own - other) <= tolerance for own, other in pairs):
                failures.append(f"{flags}: {key} differs by more than {tolerance}")
    if failures:
        sys.exit("\n".join(failures))


def time_steps(command: str, device: str, folder: Path, size: str, steps: int) -> None:
    batch, length = map(int, size.split("x"))
    steps += UNTIMED_STEPS
    write_model(folder / "model", SMOLLM2)
    # The command ends each text with one more token.
    write_texts(folder / "texts.jsonl", [length - 1] * batch * steps, range(1, SMOLLM2.vocabulary))
    recipe = f"--lora 16 --steps {steps} --batch-size {batch} --max-length {length} --held-out 0"
    for flags in TIMED:
        metrics = train(command, folder, f"{recipe} {flags} --device {device}")
        seconds, tokens = (statistics.median(metrics[key][UNTIMED_STEPS:]) for key in ["seconds", "tokens"])
        print(f"{size}, {flags}: {seconds * 1e3:.1f} ms, {tokens / seconds:.0f} tokens a second", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["check", "time"])
    parser.add_argument("--command", required=True, help="a built candle-finetune")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--size", default="8x1024", help="batch x length, for the timing")
    parser.add_argument("--steps", type=int, default=9, help="how many are timed")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if options.part == "check":
            check(options.command, options.device, Path(folder))
        else:
            time_steps(options.command, options.device, Path(folder), options.size, options.steps)


if __name__ == "__main__":
    main()
