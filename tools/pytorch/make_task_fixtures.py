"""Writes finetune/tests/fixtures/tasks: a tiny encoder of each family, records for each task, and what
transformers, sentence-transformers and TRL make of them in f64.

Its argument is a built candle-finetune, whose batches it trains on.
"""

import itertools
import json
import random
import shutil
import sys
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
import transformers
from make_finetune_fixtures import FOLDER as FIXTURES
from reference import dropout
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from sentence_transformers.sentence_transformer.evaluation import InformationRetrievalEvaluator
from sklearn.metrics import accuracy_score, f1_score
from task_references import LEARNERS, batches_of, losses

FOLDER = FIXTURES / "tasks"
TOPICS = {"sea": "tide wave salt boat", "sky": "cloud star wind rain", "wood": "oak moss fern owl"}
WORDS = [*" ".join(TOPICS.values()).split(), "the", "a", "of", "and"]
LETTERS = "abcdefghijklmnopqrstuvwxyz.,é"
HARD_TEXTS = ["The  TIDE, é and 海. ", "oak<pad>[PAD] <mask> [MASK]owls", "\tstar\n", "wave " * 100]
# As in finetune/tests/finetune/tasks.rs.
LR, SEED = 0.003, 7
FLAGS = f"--steps 20 --lr {LR} --batch-size 6 --held-out 0"
POOLINGS = ["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
SIZES = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2, "num_hidden_layers": 2}
FAMILIES: dict[str, dict[str, Any]] = {
    "bert": SIZES,
    "roberta": SIZES | {"type_vocab_size": 1, "layer_norm_eps": 1e-5},
    "xlm-roberta": SIZES | {"hidden_act": "gelu_new"},
    "distilbert": {"dim": 16, "hidden_dim": 24, "n_heads": 2, "n_layers": 2},
    "mpnet": SIZES,
}


def write_records() -> None:
    draw = random.Random(0)

    def text(topic: str) -> str:
        return " ".join(draw.choices(TOPICS[topic].split() + WORDS, k=draw.choice([2, 3, 5, 9, 30])))

    topics = [draw.sample(list(TOPICS), 2) for _ in range(36)]
    question = [{"role": "user", "content": "Which?"}]
    records: dict[str, list[Any]] = {
        "classes": [{"text": text(own), "label": own} for own, _ in topics],
        "pairs": [{"anchor": text(a), "positive": text(a), "negative": text(b)} for a, b in topics],
        "preferences": [{"prompt": text(a)[:30], "chosen": f" {a}", "rejected": f" {b}."} for a, b in topics],
    }
    for record in records["preferences"][::2]:
        record["prompt"] = question
        record |= {key: [{"role": "assistant", "content": record[key]}] for key in ["chosen", "rejected"]}
    # A text that occurs again is one query, or one document.
    records["pairs"][1]["anchor"] = records["pairs"][0]["anchor"]
    records["pairs"][3]["negative"] = records["pairs"][2]["positive"]
    for name, rows in records.items():
        (FOLDER / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def records_of(name: str) -> list[Any]:
    return [json.loads(line) for line in (FOLDER / f"{name}.jsonl").read_text().splitlines()]


def tokenizer_of(family: str) -> Any:
    def numbered(pieces: list[str]) -> dict[str, int]:
        return {piece: at for at, piece in enumerate(dict.fromkeys(pieces))}

    special, pieces = ["<s>", "<pad>", "</s>", "<unk>", "<mask>"], [*WORDS, *LETTERS, "##s"]
    if family == "roberta":
        letters = list("abcdefghijklmnopqrstuvwxyz.,ĠĊT")
        merges = [("Ġ", "t"), ("Ġ", "w"), ("o", "a")]
        return transformers.RobertaTokenizer(numbered(special + letters + ["Ġt", "Ġw", "oa"]), merges)
    if family == "xlm-roberta":
        scored = [(piece, -1.0) for piece in [*special, "▁", *LETTERS, *(f"▁{word}" for word in WORDS)]]
        return transformers.XLMRobertaTokenizer(scored)
    if family == "mpnet":
        return transformers.MPNetTokenizer(numbered([*special, "[UNK]", *pieces]))
    kind = transformers.BertTokenizer if family == "bert" else transformers.DistilBertTokenizer
    return kind(
        numbered(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *pieces]), do_lower_case=family == "bert"
    )


def write_model(family: str) -> None:
    """A classifier without dropout. Two have the files of sentence-transformers, and one only a vocab.txt."""
    folder, tokenizer = FOLDER / family, tokenizer_of(family)
    options = {"vocab_size": len(tokenizer), "max_position_embeddings": 72, "initializer_range": 0.3}
    config = transformers.AutoConfig.for_model(family, **FAMILIES[family], **options)
    config.update({key: 0.0 for key, value in config.to_dict().items() if "dropout" in key and value})
    config.update({"id2label": dict(enumerate(TOPICS))})
    model = transformers.AutoModelForSequenceClassification.from_config(config)
    for weight in model.parameters():
        weight.data += 0.1 * torch.randn_like(weight) * (weight.dim() == 1)
    tokenizer.model_max_length = 70
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    after_encoder: list[Any] = {
        "bert": [modules.Pooling(16, POOLINGS), modules.Dense(96, 8), modules.Normalize()],
        "distilbert": [modules.Pooling(16, "cls")],
    }.get(family, [])
    if after_encoder:
        SentenceTransformer(modules=[modules.Transformer(str(folder)), *after_encoder]).save(
            str(folder), create_model_card=False
        )
        model.save_pretrained(folder)
    if family == "distilbert":
        (folder / "vocab.txt").write_text(
            "\n".join(tokenizer.convert_ids_to_tokens(range(len(tokenizer)))) + "\n"
        )
        (folder / "tokenizer.json").unlink()
        older = {
            "word_embedding_dimension": 16,
            "pooling_mode_cls_token": True,
            "pooling_mode_mean_tokens": False,
        }
        (folder / "1_Pooling/config.json").write_text(json.dumps(older) + "\n")
    else:
        (folder / "tokenizer.json").write_text(
            json.dumps(json.loads((folder / "tokenizer.json").read_text())) + "\n"
        )


def masks_of_crate() -> Any:
    """A stand-in for `F.dropout`, which starts at the stream's first draw."""
    draws = itertools.count()

    def drop(x: Any, p: float = 0.5, training: bool = True, inplace: bool = False) -> Any:
        return dropout(x, p, SEED, next(draws)) if training and p > 0 else x

    return drop


def with_dropout(family: str) -> dict[str, Any]:
    """The outputs under the crate's masks, for two texts of one length, whose tokens lie as they do when packed."""
    ids, found = torch.arange(5, 23).reshape(2, 9), {}
    config = transformers.AutoConfig.from_pretrained(FOLDER / family).to_dict()
    of_body = {key: 0.25 for key in config if "dropout" in key}
    # The classifier's last layer has only the first tokens, and so draws other masks for its hidden states.
    of_head = {key: 0.25 for key in of_body if "classif" in key or "attention" in key}
    kinds: list[tuple[str, Any, dict[str, float]]] = [
        ("states", transformers.AutoModel, of_body),
        ("logits", transformers.AutoModelForSequenceClassification, of_head),
    ]
    for name, kind, rates in kinds:
        model = kind.from_pretrained(
            FOLDER / family, dtype=torch.float64, attn_implementation="eager", **rates
        )
        with patch("torch.nn.functional.dropout", masks_of_crate()):
            output = model.train()(ids)[0]
        found[name] = {"rates": rates, "values": output[..., :3].flatten().tolist()}
    return found


def scores_of(family: str) -> dict[str, Any]:
    classes, pairs = records_of("classes"), records_of("pairs")
    pipeline = transformers.pipeline("text-classification", str(FOLDER / family))
    predicted = [found["label"] for found in pipeline([row["text"] for row in classes], truncation=True)]
    actual = [row["label"] for row in classes]
    relevant: dict[str, set[str]] = {}
    for row in pairs:
        relevant.setdefault(row["anchor"], set()).add(row["positive"])
    corpus = {row[key]: row[key] for row in pairs for key in ["positive", "negative"]}
    evaluator = InformationRetrievalEvaluator(
        {text: text for text in relevant}, corpus, relevant, write_csv=False
    )
    retrieval = evaluator(SentenceTransformer(str(FOLDER / family)))
    return {
        "classes": {
            "accuracy": accuracy_score(actual, predicted),
            "macro_f1": f1_score(actual, predicted, average="macro"),
        },
        "pairs": {
            name: retrieval[f"cosine_{name}"] for name in ["accuracy@1", "recall@10", "mrr@10", "ndcg@10"]
        },
    }


def losses_of(command: str, task: str, model: Path) -> list[float]:
    batches = batches_of(command, [str(FOLDER / f"{task}.jsonl"), "--model", str(model), *FLAGS.split()])
    learner: Any = LEARNERS[task]
    return losses(learner(model, torch.float64), batches, LR)


def main() -> None:
    shutil.rmtree(FOLDER, ignore_errors=True)
    FOLDER.mkdir()
    torch.manual_seed(0)
    write_records()
    expected: dict[str, Any] = {"texts": HARD_TEXTS}
    for family in FAMILIES:
        write_model(family)
        tokenizer = transformers.AutoTokenizer.from_pretrained(FOLDER / family)
        vectors: Any = SentenceTransformer(str(FOLDER / family)).double().encode(HARD_TEXTS)
        expected[family] = {
            "tokens": tokenizer(HARD_TEXTS, truncation=True)["input_ids"],
            "embeddings": np.ravel(vectors).tolist(),
            "dropout": with_dropout(family),
            "scores": scores_of(family),
            "losses": {task: losses_of(sys.argv[1], task, FOLDER / family) for task in ["classes", "pairs"]},
        }
    expected["preferences"] = losses_of(sys.argv[1], "preferences", FIXTURES / "model")
    rounded = json.loads(json.dumps(expected), parse_float=lambda text: float(f"{float(text):.8g}"))
    (FOLDER / "expected.json").write_text(json.dumps(rounded, separators=(",", ":")) + "\n")


if __name__ == "__main__":
    main()
