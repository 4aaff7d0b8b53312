"""Writes what transformers makes of odd templates, tokenizers and random chats, to finetune/tests/fixtures."""

import json
import random
import tempfile
from pathlib import Path
from typing import Any

from cargo import ROOT
from chat_templates import Reference, random_chat
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers
from transformers import AutoTokenizer

FOLDER = ROOT / "finetune/tests/fixtures"
VALUE = {"b": [1, 2.5e-7, 1e22, 100.0, None, True], "a": {"é🌊": 'it\'s <"x">\n\x7f', "e": {}, "f": []}}
EXPRESSIONS = [
    "none is iterable, 'a' is iterable, missing is iterable, 3 is iterable",
    "none is sequence, 'a' is sequence, value is sequence, true is number",
    "tools is none, tools is iterable, tools | length, documents is none",
    "value | tojson",
    "value | tojson(indent=2)",
    "value | tojson(indent='\t', sort_keys=true)",
    "value | tojson(indent=0)",
    "value | tojson(ensure_ascii=true, separators=(',', ':'))",
    "value | tojson(true, 1)",
    "{1: 'a', none: 2, true: 3} | length, {2: 'a'} | tojson",
    "value",
    "value.b | string",
    "value.b[1], value.b[2] | string, 1 / 3, 7 // 2, (1,)",
    "'a.b.c'.rsplit('.', 1), 'a.b.c'.partition('.')[2], 'abc'.rpartition('x')[2], 'éab'.index('b')",
    "'ab'.removeprefix('a'), 'ab'.removesuffix('a'), ' a\x1f' | trim, 'xax' | trim('x'), none | trim",
    "value.b[1] ~ '', value.b | join(','), value.b ~ ''",
    "value.a.items() | list | length, value.get('c', 1), 'a b'.split()[::-1], ' a '.lstrip()",
]
TEXTS = ["Say 12  3 tides, it's É.\n\n1", " a<s>b <s> c</s><|new|> d<|extra|>e", "e\u0301  🌊"]


def printed_by_jinja() -> dict[str, Any]:
    tokenizer: Any = AutoTokenizer.from_pretrained(FOLDER / "model")
    chat, texts = [{"role": "user", "content": "?"}], {}
    for expression in EXPRESSIONS:
        template = "{{ (" + expression + ") }}"
        texts[template] = tokenizer.apply_chat_template(chat, [], None, template, tokenize=False, value=VALUE)
    return {"value": VALUE, "texts": texts}


def tokenizer_files() -> dict[str, Any]:
    """One as the first Llamas were published, and one of bytes that splits digits."""
    old, of_bytes = Tokenizer(models.BPE(byte_fallback=True, unk_token="<unk>")), Tokenizer(models.BPE())
    old.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    old.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.Fuse(), decoders.Strip(" ", 1)])
    steps = [pre_tokenizers.Digits(True), pre_tokenizers.ByteLevel(False)]
    of_bytes.pre_tokenizer, of_bytes.decoder = pre_tokenizers.Sequence(steps), decoders.ByteLevel()
    for tokenizer in (old, of_bytes):
        trainer = trainers.BpeTrainer(
            vocab_size=70, special_tokens=["<unk>", "<s>", "</s>"], show_progress=False
        )
        tokenizer.train_from_iterator([*TEXTS, "\n\n", "  ", "É é"], trainer)
        tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    return {"old": json.loads(old.to_str()), "bytes": json.loads(of_bytes.to_str())}


def tokenized() -> dict[str, Any]:
    files, cases = tokenizer_files(), []
    kinds: list[tuple[str, str, dict[str, Any]]] = [
        ("old", "llama", {"tokenizer_class": "LlamaTokenizer", "legacy": False}),
        ("old", "llama", {"tokenizer_class": "LlamaTokenizerFast", "legacy": True}),
        ("old", "llama", {"tokenizer_class": "LlamaTokenizer", "add_prefix_space": False}),
        ("old", "llama", {"tokenizer_class": "PreTrainedTokenizerFast"}),
        ("old", "mistral", {"tokenizer_class": "LlamaTokenizer", "legacy": False}),
        ("old", "phi3", {"tokenizer_class": "LlamaTokenizer", "legacy": False}),
        ("old", "gemma2", {"tokenizer_class": "GemmaTokenizer"}),
        ("bytes", "llama", {"tokenizer_class": "LlamaTokenizer"}),
        ("bytes", "llama", {"tokenizer_class": "GPT2Tokenizer"}),
        ("bytes", "olmo2", {"tokenizer_class": "GPT2Tokenizer"}),
        ("bytes", "qwen2", {"tokenizer_class": "LlamaTokenizerFast"}),
        ("bytes", "qwen3", {"tokenizer_class": "Qwen2Tokenizer"}),
    ]
    for file, model_type, settings in kinds:
        added = ["<unk>", "<s>", "</s>", "<|new|>"]
        ids = [0, 1, 2, len(files[file]["model"]["vocab"])]
        decoder = {
            at: {"content": text, "special": True, "normalized": False, "rstrip": text == "<|new|>"}
            for at, text in zip(ids, added, strict=True)
        }
        named = {f"{name}_token": "<unk>" for name in ("unk", "pad", "mask")}
        named |= {"bos_token": "<s>", "eos_token": "</s>"}
        more = {"added_tokens_decoder": decoder, "additional_special_tokens": ["<|extra|>"]}
        own = {"config.json": {"model_type": model_type}, "tokenizer_config.json": settings | named | more}
        with tempfile.TemporaryDirectory() as folder:
            for name, content in (own | {"tokenizer.json": files[file]}).items():
                Path(folder, name).write_text(json.dumps(content))
            tokenizer: Any = AutoTokenizer.from_pretrained(folder)
        cases.append({"tokenizer": file, "files": own, "ids": [tokenizer.encode(text) for text in TEXTS]})
    return {"tokenizers": files, "texts": TEXTS, "cases": cases}


def random_chats() -> dict[str, Any]:
    """With each of the project's templates, and null where that does not print the chat."""
    tokenizer: Any = AutoTokenizer.from_pretrained(FOLDER / "model")
    rng = random.Random(1)
    chats = [random_chat(number, rng, ["<|im_end|>", "</s>", "<|eot_id|>"]) for number in range(30)]
    texts = {}
    for path in sorted((FOLDER / "templates").iterdir()):
        tokenizer.chat_template = path.read_text()
        references = [Reference(tokenizer, chat) for chat in chats]
        texts[path.stem] = [next(iter(each.texts(len(each.messages))), None) for each in references]
    return {"chats": [json.dumps(chat, ensure_ascii=False) for chat in chats], "texts": texts}


def main() -> None:
    for name, make in [
        ("jinja", printed_by_jinja),
        ("tokenizers", tokenized),
        ("random-chats", random_chats),
    ]:
        text = json.dumps(make(), separators=(",", ":"), ensure_ascii=False)
        (FOLDER / f"{name}.json").write_text(text + "\n")


if __name__ == "__main__":
    main()
