"""Writes finetune/tests/fixtures: a tiny chat model, and what transformers makes of it.

Given a built candle-finetune, it also trains the model in PyTorch on that command's batches.
"""

import json
import subprocess
import sys
from pathlib import Path
from typing import Any

import torch
from cargo import ROOT
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from torch import Tensor
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast
from transformers.optimization import get_cosine_schedule_with_warmup

FOLDER = ROOT / "finetune/tests/fixtures"
MODEL, CHATS = FOLDER / "model", FOLDER / "chats.jsonl"
SPECIAL = [
    "<s>",
    "</s>",
    "<|im_start|>",
    "<|im_end|>",
    "<|start_header_id|>",
    "<|end_header_id|>",
    "<|eot_id|>",
]
# As in finetune/tests/finetune/command.rs.
STEPS, LR, DECAY = 20, 0.02, 0.1
FLAGS = f"--steps {STEPS} --lr {LR} --weight-decay {DECAY} --batch-size 2 --accumulate 2 --held-out 0"
FLAGS += " --skip-refused"


def write_model() -> None:
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=320, special_tokens=SPECIAL, initial_alphabet=alphabet)
    tokenizer.train_from_iterator([CHATS.read_text(), "\n\n " * 30], trainer)
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    template = (FOLDER / "templates/smollm.jinja").read_text()
    PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>", chat_template=template
    ).save_pretrained(MODEL)
    # Truncation and padding, which the command must turn off.
    tokenizer.enable_truncation(5)
    tokenizer.enable_padding(length=300)
    tokenizer.save(str(MODEL / "tokenizer.json"), pretty=False)
    torch.manual_seed(0)
    sizes: dict[str, Any] = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2}
    sizes |= {"vocab_size": 320, "num_hidden_layers": 2, "bos_token_id": 0, "eos_token_id": 1}
    model: Any = LlamaForCausalLM(LlamaConfig(tie_word_embeddings=True, **sizes))
    model.save_pretrained(MODEL, max_shard_size="21KB")


def masks() -> dict[str, Any]:
    tokenizer, found = AutoTokenizer.from_pretrained(MODEL), {}
    for path in sorted((FOLDER / "templates").iterdir()):
        if "endgeneration" not in path.read_text():
            continue
        options = {"chat_template": path.read_text(), "return_assistant_tokens_mask": True}
        chats = map(json.loads, CHATS.read_text().splitlines())
        encoded = [
            tokenizer.apply_chat_template(chat["messages"], chat.get("tools"), **options) for chat in chats
        ]
        found[path.stem] = [[chat["input_ids"], chat["assistant_masks"]] for chat in encoded]
    return found


def padded(rows: list[list[int]], value: int) -> Tensor:
    return torch.nn.utils.rnn.pad_sequence([torch.tensor(row) for row in rows], True, value)


def losses(
    folder: Path | str, batches: list[Any], lr: float, decay: float, dtype: torch.dtype
) -> list[float]:
    """The losses of candle-finetune's default recipe, on the batches that --show-batches prints."""
    model: Any = LlamaForCausalLM.from_pretrained(folder, dtype=dtype)
    matrices, others = (
        [p for p in model.parameters() if (p.dim() > 1) == wanted] for wanted in (True, False)
    )
    groups = [{"params": matrices, "weight_decay": decay}, {"params": others, "weight_decay": 0}]
    optimizer, found = torch.optim.AdamW(groups, lr=lr), []
    schedule = get_cosine_schedule_with_warmup(optimizer, len(batches) // 20, len(batches))
    for batch in batches:
        loss = model(padded(batch["input_ids"], 0), labels=padded(batch["labels"], -100)).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        found.append(loss.item())
    return found


def main() -> None:
    write_model()
    (FOLDER / "masks.json").write_text(json.dumps(masks(), separators=(",", ":")) + "\n")
    for command in sys.argv[1:]:
        arguments = [command, str(CHATS), "--model", str(MODEL), "--show-batches", *FLAGS.split()]
        batches = [json.loads(line) for line in subprocess.check_output(arguments).splitlines()]
        (FOLDER / "losses.json").write_text(
            json.dumps(losses(MODEL, batches, LR, DECAY, torch.float64)) + "\n"
        )


if __name__ == "__main__":
    main()
