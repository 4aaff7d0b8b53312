"""A tiny model of each family, with the settings and the kind of tokenizer that its published models have."""

import copy
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from cargo import ROOT
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, processors, trainers
from tokenizers import pre_tokenizers as splitters
from transformers_cases import LINEAR, LLAMA3, Config

# They try the corners of a tokenizer.
TEXTS = [
    "Hello, World! I'm sure they'LL come in  1234567 ways, or 3.14.",
    "def f(x):\n\n    return x/2  # camelCase HTTPServer\r\n\tdone...",
    "Ñandú, Привет, 你好，世界 🦙 and <think>so</think> on",
    "the                      sea is here",
]
CORPUS = [(ROOT / "finetune/LICENSE-APACHE").read_text(), *TEXTS * 20]
SPECIAL = ["<unk>", "<s>", "</s>", "<|endoftext|>", "<|begin|>", "<|over|>"]
# llama.cpp does not know this name of the end of a turn, so it must go by the file's keys.
TEMPLATE = """{{ bos_token }}{% for message in messages %}
{{ '<|begin|>' + message.role + '\\n' + message.content + '<|over|>' }}
{% endfor %}
{% if add_generation_prompt %}<|begin|>assistant
{% endif %}"""
END_OF_TURN, VOCAB_SIZE = 5, 704

ENDINGS = "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
LEAD, SPACES = r"[^\r\n\p{L}\p{N}]?", r"\s*[\r\n]+|\s+(?!\S)|\s+"
UPPER, LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
PATTERNS = {
    "llama-bpe": rf"{ENDINGS}|{LEAD}\p{{L}}+|\p{{N}}{{1,3}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{SPACES}",
    "qwen2": rf"{ENDINGS}|{LEAD}\p{{L}}+|\p{{N}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{SPACES}",
    "tekken": rf"{LEAD}{UPPER}*{LOWER}+|{LEAD}{UPPER}+{LOWER}*|\p{{N}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{SPACES}",
    "gpt-4o": rf"{LEAD}{UPPER}*{LOWER}+{ENDINGS}?|{LEAD}{UPPER}+{LOWER}*{ENDINGS}?|\p{{N}}{{1,3}}"
    rf"| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{SPACES}",
}
PATTERNS["dbrx"] = PATTERNS["llama-bpe"]


def added(texts: list[str], kind: str) -> list[AddedToken]:
    """Most of Phi-3's take up the white space after them."""
    kept = ["<unk>", "<s>", "<|endoftext|>"] if kind == "pieces-phi3" else texts
    return [AddedToken(text, rstrip=text not in kept, normalized=False) for text in texts]


def on_bytes(kind: str) -> Tokenizer:
    tokenizer = Tokenizer(models.BPE(ignore_merges=kind in ("llama-bpe", "tekken")))
    steps: list[Any] = [splitters.Split(Regex(PATTERNS[kind]), "isolated")] if kind in PATTERNS else []
    steps += [splitters.Digits(individual_digits=True)] if kind == "smollm" else []
    steps += [splitters.ByteLevel(add_prefix_space=False, use_regex=kind not in PATTERNS)]
    tokenizer.pre_tokenizer, tokenizer.decoder = splitters.Sequence(steps), decoders.ByteLevel()
    alphabet = splitters.ByteLevel.alphabet()
    options = {"special_tokens": SPECIAL, "initial_alphabet": alphabet, "show_progress": False}
    tokenizer.train_from_iterator(CORPUS, trainers.BpeTrainer(vocab_size=690, **options))
    return tokenizer


def on_pieces(kind: str) -> Tokenizer:
    """As transformers converts a SentencePiece model: every way of making a token is a merge."""
    learner = Tokenizer(models.BPE())
    learner.pre_tokenizer = splitters.Metaspace()
    learner.train_from_iterator(CORPUS[:1], trainers.BpeTrainer(vocab_size=425, show_progress=False))
    pieces = [piece for piece, _ in sorted(learner.get_vocab().items(), key=lambda entry: entry[1])]
    pieces += ["▁" * count for count in (2, 4, 3)]
    halves = [(piece[:at], piece[at:]) for piece in pieces for at in range(1, len(piece))]
    merges = [(left, right) for left, right in halves if left in pieces and right in pieces]
    tokens = SPECIAL + [f"<0x{byte:02X}>" for byte in range(256)] + pieces
    vocab = {token: place for place, token in enumerate(tokens)}
    tokenizer = Tokenizer(models.BPE(vocab, merges, unk_token="<unk>", byte_fallback=True))
    tokenizer.add_special_tokens(added(SPECIAL, kind))
    space = [] if kind == "pieces-gemma" else [normalizers.Prepend("▁")]
    if kind == "pieces-first":
        tokenizer.pre_tokenizer = splitters.Metaspace(prepend_scheme="first", split=False)
    else:
        tokenizer.normalizer = normalizers.Sequence([*space, normalizers.Replace(" ", "▁")])
    tokenizer.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback()])
    return tokenizer


@dataclass
class Case:
    reference: str
    tokenizer: str
    config: Config

    def write(self, folder: Path, sizes: Config) -> None:
        tokenizer = (on_pieces if self.tokenizer.startswith("pieces") else on_bytes)(self.tokenizer)
        tokenizer.add_tokens(added(["<think>", "</think>"], self.tokenizer))
        tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
        config = copy.deepcopy(sizes | self.config)
        if self.reference.endswith("Generation"):
            tower = {
                "hidden_size": 16,
                "intermediate_size": 16,
                "num_attention_heads": 2,
                "num_hidden_layers": 1,
            }
            tower |= {"image_size": 4, "patch_size": 2}
            config = {"text_config": config, "vision_config": tower, "mm_tokens_per_image": 1}
        kind = getattr(transformers, self.reference)
        model = kind(kind.config_class(**config))
        with torch.no_grad():
            for parameter in model.parameters():
                # Norms and biases start at one value, which would hide a mix-up.
                parameter += 0.2 * torch.randn_like(parameter) if parameter.dim() == 1 else 0
            if not self.is_tied():
                # It never ends a turn, so a LoRA trains rows too: the first feature speaks against that.
                model.get_input_embeddings().weight[:, 0] = 8
                model.get_output_embeddings().weight[END_OF_TURN, 0] = -3
        model.save_pretrained(folder)
        tokenizer.save(str(folder / "tokenizer.json"))
        settings = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": "</s>"}
        (folder / "tokenizer_config.json").write_text(json.dumps(settings))
        (folder / "chat_template.jinja").write_text(TEMPLATE)

    def is_tied(self) -> bool:
        return bool(self.config.get("tie_word_embeddings"))


# Rows of 256 values are whole blocks in every type.
SIZES: Config = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 256,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "max_position_embeddings": 1024,
    "rope_theta": 100.0,
    "initializer_range": 0.08,
    "tie_word_embeddings": False,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": None,
}
TIED = {"tie_word_embeddings": True}
YARN = {"rope_scaling": {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}}
LOUD_YARN = {"rope_scaling": YARN["rope_scaling"] | {"attention_factor": 1.5}}
BIASES = {"attention_bias": True, "mlp_bias": True}
GEMMA = TIED | {"head_dim": 64, "query_pre_attn_scalar": 64, "sliding_window": 8}
GEMMA3 = GEMMA | {"num_hidden_layers": 3, "sliding_window_pattern": 3, "rope_local_base_freq": 10.0}
EXPERTS = {"num_experts_per_tok": 2, "num_local_experts": 4}


def long_rope(pairs: int, context: int) -> Config:
    short, long = ([1 + pair * step for pair in range(pairs)] for step in (0.1, 0.7))
    scaling = {"type": "longrope", "short_factor": short, "long_factor": long}
    return {"rope_scaling": scaling, "original_max_position_embeddings": context}


CASES = {
    "llama": Case("LlamaForCausalLM", "llama-bpe", BIASES | {"head_dim": 64, "rope_scaling": LLAMA3}),
    "llama-tied": Case("LlamaForCausalLM", "smollm", TIED | LOUD_YARN),
    "mistral": Case("MistralForCausalLM", "tekken", {"sliding_window": 512, "rope_scaling": LINEAR}),
    "mixtral": Case("MixtralForCausalLM", "pieces-first", EXPERTS),
    "qwen2": Case("Qwen2ForCausalLM", "qwen2", YARN),
    "qwen3": Case("Qwen3ForCausalLM", "qwen2", TIED | {"head_dim": 64}),
    "qwen3-moe": Case(
        "Qwen3MoeForCausalLM", "qwen2", EXPERTS | {"moe_intermediate_size": 256, "norm_topk_prob": True}
    ),
    "gemma": Case("GemmaForCausalLM", "pieces-gemma", TIED | {"head_dim": 64}),
    "gemma2": Case(
        "Gemma2ForCausalLM",
        "pieces-gemma",
        GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
    ),
    "gemma3": Case("Gemma3ForCausalLM", "pieces-gemma", GEMMA3 | {"rope_scaling": LINEAR}),
    "gemma3-vision": Case("Gemma3ForConditionalGeneration", "pieces-gemma", GEMMA3),
    "olmo2": Case("Olmo2ForCausalLM", "dbrx", {}),
    "olmo2-tied": Case("Olmo2ForCausalLM", "gpt-2", TIED),
    # The server's context is past the first one's limit for the short factors, and within the second one's.
    "phi3": Case("Phi3ForCausalLM", "pieces-phi3", long_rope(16, 4)),
    "phi4-mini": Case(
        "Phi3ForCausalLM", "gpt-4o", TIED | long_rope(12, 512) | {"partial_rotary_factor": 0.75}
    ),
    "smollm3": Case("SmolLM3ForCausalLM", "llama-bpe", TIED | {"num_hidden_layers": 4}),
}
