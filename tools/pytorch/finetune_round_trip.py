"""Tunes a tiny model of each of candle-finetune's families, in full and with LoRA, and loads the result here.

transformers must give the saved folder the held-out loss that the command has reported for it.
"""

import argparse
import copy
import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers
from cargo import finetune_command
from make_finetune_fixtures import FOLDER, MODEL, padded
from transformers_cases import DECODER_CASES, Case

CHATS = str(FOLDER / "runs/chats.jsonl")
TOLERANCE = 1e-4
# ChatML's end token.
END = 3


def write_base(case: Case, folder: Path) -> None:
    config = copy.deepcopy(case.config)
    config.get("text_config", config).update(
        vocab_size=320, max_position_embeddings=256, initializer_range=0.2
    )
    kind = getattr(transformers, case.reference)
    model = kind(kind.config_class(**config))
    # A base that never ends a turn, so that a LoRA trains rows too: the first feature is large, and speaks against it.
    with torch.no_grad():
        model.get_input_embeddings().weight[:, 0] = 1
        model.get_output_embeddings().weight[END, 0] = -8
    model.save_pretrained(folder)
    for name in ["tokenizer.json", "tokenizer_config.json", "chat_template.jinja"]:
        shutil.copy(MODEL / name, folder)


def trip(command: str, base: Path, output: Path, flags: list[str]) -> float:
    """The relative gap between the two losses."""
    arguments = [
        command,
        CHATS,
        "--model",
        str(base),
        "--output",
        str(output),
        "--held-out-file",
        CHATS,
        *flags,
    ]
    batch = json.loads(
        subprocess.run([*arguments, "--show-batches", "--steps", "1"], capture_output=True, check=True).stdout
    )
    subprocess.run([*arguments, "--steps", "5", "--lr", "0.01"], stdout=subprocess.DEVNULL, check=True)
    lines = map(json.loads, (output / "metrics.jsonl").read_text().splitlines())
    first, *_, last = [line["held_out_loss"] for line in lines if "held_out_loss" in line]
    assert abs(last - first) > 10 * TOLERANCE * first, "the training has changed too little to show"
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(
        output / "step-5", attn_implementation="eager"
    )
    loss = model(padded(batch["input_ids"], 0), labels=padded(batch["labels"], -100)).loss
    return float(abs(loss.item() / last - 1))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--command", help="a built candle-finetune")
    command, gaps = parser.parse_args().command or finetune_command(), []
    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    for name, case in DECODER_CASES.items():
        with tempfile.TemporaryDirectory() as folder:
            write_base(case, base := Path(folder, "base"))
            full = trip(command, base, Path(folder, "full"), [])
            lora = trip(command, base, Path(folder, "lora"), ["--lora", "2"])
            adapter = json.loads(Path(folder, "lora/step-5/adapter_config.json").read_text())
        print(
            f"{name}: {full:.1e} in full, {lora:.1e} with LoRA and rows of {list(adapter['trainable_token_indices'] or [])}"
        )
        gaps += [full, lora]
    sys.exit(not all(gap <= TOLERANCE for gap in gaps))


if __name__ == "__main__":
    main()
