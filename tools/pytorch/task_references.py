"""The losses of transformers, sentence-transformers and TRL on the batches that candle-finetune prints."""

import json
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import peft
import torch
import transformers
from make_finetune_fixtures import padded
from torch import Tensor
from transformers.optimization import get_cosine_schedule_with_warmup

Batch = dict[str, Any]
# A model, and its loss on a batch.
Learner = tuple[Any, Callable[[Batch], Tensor]]


def batches_of(command: str, arguments: list[str]) -> list[Batch]:
    printed = subprocess.run([command, *arguments, "--show-batches"], capture_output=True, check=True).stdout
    return [json.loads(line) for line in printed.splitlines()]


def features(rows: list[list[int]], padding: int) -> dict[str, Tensor]:
    return {"input_ids": padded(rows, padding), "attention_mask": padded([[1] * len(row) for row in rows], 0)}


def with_adapter(model: Any, adapter: Path | None) -> Any:
    return peft.PeftModel.from_pretrained(model, adapter, is_trainable=True) if adapter else model


def classifier(folder: Path, dtype: torch.dtype, adapter: Path | None = None, **options: Any) -> Learner:
    base = transformers.AutoModelForSequenceClassification.from_pretrained(folder, dtype=dtype, **options)
    model = with_adapter(base, adapter)

    def loss(batch: Batch) -> Any:
        inputs = features(batch["input_ids"], base.config.pad_token_id)
        return model(**inputs, labels=torch.tensor(batch["labels"])).loss

    return model, loss


def embedder(folder: Path, dtype: torch.dtype, adapter: Path | None = None) -> Learner:
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

    model: Any = SentenceTransformer(str(folder), device="cpu").to(dtype)
    # A Dense module does not train in candle-finetune.
    for module in list(model)[1:]:
        module.requires_grad_(False)
    if adapter:
        model[0].auto_model.load_adapter(str(adapter), is_trainable=True)
    criterion = MultipleNegativesRankingLoss(model)

    def loss(batch: Batch) -> Any:
        columns = [batch[f"{name}_input_ids"] for name in ["anchor", "positive", "negative"]]
        return criterion([features(rows, model.tokenizer.pad_token_id) for rows in columns if rows], None)

    return model, loss


def preferences(folder: Path, dtype: torch.dtype, adapter: Path | None = None) -> Learner:
    import datasets
    import trl

    def load() -> Any:
        return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)

    options: Any = trl.DPOConfig(
        tempfile.mkdtemp(), bf16=False, use_cpu=True, gradient_checkpointing=False, report_to=[]
    )
    trainer: Any = trl.DPOTrainer(
        with_adapter(load(), adapter),
        None if adapter else load(),
        args=options,
        train_dataset=datasets.Dataset.from_list([{"prompt": "a", "chosen": " b", "rejected": " c"}]),
        processing_class=transformers.AutoTokenizer.from_pretrained(folder),
    )

    def loss(batch: Batch) -> Any:
        ids, labels = (batch[f"chosen_{key}"] + batch[f"rejected_{key}"] for key in ["input_ids", "labels"])
        inputs = features(ids, 0) | {"completion_mask": (padded(labels, -100) >= 0).long()}
        return trainer.compute_loss(trainer.model, inputs)

    return trainer.model, loss


LEARNERS = {"classes": classifier, "pairs": embedder, "preferences": preferences}


def losses(learner: Learner, batches: list[Batch], lr: float) -> list[float]:
    """Under candle-finetune's default recipe."""
    model, loss_of = learner
    trained = [weight for weight in model.train().parameters() if weight.requires_grad]
    optimizer, found = torch.optim.AdamW(trained, lr=lr, weight_decay=0), []
    schedule = get_cosine_schedule_with_warmup(optimizer, len(batches) // 20, len(batches))
    for batch in batches:
        loss = loss_of(batch)
        torch.autograd.backward(loss)
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        found.append(loss.item())
    return found
