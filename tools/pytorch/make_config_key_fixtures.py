"""Writes transformers/tests/fixtures/config-keys: what each key of a config does to a tiny model.

The keys are those of transformers' config class, and any other that its code reads from a config. Each is
left out, and given other values. transformers/tests/models/config_keys.rs must get the same loss and
gradients, or an error that names the key.
"""

import copy
import dataclasses
import inspect
import json
import math
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any
from unittest.mock import patch

import torch
import transformers
from make_transformers_fixtures import FOLDER, build, gradients_of, inputs_of, losses, summary
from transformers_cases import CASES, LINEAR, LLAMA3, YARN, Case, Config

NAMES = [
    *["llama", "qwen2", "qwen2-window", "qwen3", "mistral", "mixtral", "gemma", "gemma3-window", "phi3"],
    *["bert", "bert-classes", "distilbert", "distilbert-classes", "modernbert", "modernbert-classes"],
    *["xlm-roberta", "roberta-classes", "deberta-classes", "deberta-tokens", "t5", "t5-flan", "whisper"],
    *["vit", "clip-config", "siglip", "dinov2", "gemma2", "helium", "olmo", "olmo2", "phi", "qwen2-moe"],
    *["qwen3-moe", "smollm3", "stable-lm", "starcoder2"],
]
# These describe the file, or the form of a result.
NOT_VARIED = re.compile(
    r"_.*|model_type|architectures|dtype|transformers_version|return_dict|output_(attentions|hidden_states)"
    r"|id2label|label2id|num_labels|problem_type|out_(features|indices)|stage_names"
)
# transformers reads these outside a model's own two files.
SHARED_KEYS = ["is_causal", "tie_word_embeddings"]
ROTARY_KEYS = ["rope_scaling", "rope_theta", "partial_rotary_factor"]
OTHER_TEXTS = {
    "feed_forward_proj": ["gated-gelu", "gated-relu", "gelu"],
    "classifier_pooling": ["cls", "mean"],
    "pos_att_type": ["c2p", "P2C"],
    "norm_rel_ebd": ["none", "Layer_Norm|other"],
}
ABSENT = "absent"
MOST_PARAMETERS = 400_000


def other_values(key: str, value: Any, token: int) -> list[Any]:
    if key in OTHER_TEXTS:
        return OTHER_TEXTS[key]
    if key in ("rope_scaling", "rope_parameters") and "full_attention" not in (value or {}):
        return [LINEAR, LLAMA3, YARN, {"rope_type": "dynamic", "factor": 2.0}]
    if key == "layer_types" and value:
        return [value[::-1], ["full_attention"] * len(value), ["sliding_attention"] * len(value)]
    if key.endswith("token_id"):
        return [token, -1, None]
    if "eps" in key:
        return [0.1]
    if isinstance(value, bool):
        return [not value]
    if isinstance(value, int):
        return [2 * value or 2, value // 2, None]
    if isinstance(value, float):
        return [value / 2 or 0.3]
    if "act" in key and (value is None or isinstance(value, str)):
        return ["relu", "gelu", "gelu_new", "silu"]
    if isinstance(value, list):
        return [value[::-1], [0]]
    return [True, False, 2, 8, 0.5] if value is None else []


def keys_in_code(config: Any, model: Any) -> set[str]:
    text = "".join(inspect.getsource(sys.modules[type(each).__module__]) for each in (config, model))
    read = r'(?:(?:get|has)attr\((?:self\.)?config, |kwargs\.(?:get|pop)\()"(\w+)"'
    rotary = ROTARY_KEYS if hasattr(config, "rope_parameters") else []
    return {*re.findall(read, text), *SHARED_KEYS, *rotary}


def changes(config: Config, more_keys: set[str], token: int) -> Iterator[tuple[list[str], Any]]:
    """Each is the path of a key, and its new value."""
    for key in sorted(config.keys() | more_keys):
        value = config.get(key)
        if NOT_VARIED.fullmatch(key):
            continue
        for other in other_values(key, value, token) + [ABSENT] * (key in config):
            if other != value:
                yield [key], other
        if isinstance(value, dict):
            inner_keys = more_keys if key.endswith("_config") else set()
            yield from (([key, *path], other) for path, other in changes(value, inner_keys, token))


def changed(config: Config, path: list[str], value: Any) -> Config:
    config = copy.deepcopy(config)
    part = config
    for key in path[:-1]:
        part = part[key]
    part[path[-1]] = value
    if value == ABSENT:
        del part[path[-1]]
    return config


def is_tiny(case: Case) -> bool:
    kind = getattr(transformers, case.reference)
    with torch.device("meta"):
        return bool(kind(kind.config_class(**copy.deepcopy(case.config))).num_parameters() <= MOST_PARAMETERS)


@contextmanager
def in_f64_throughout() -> Iterator[None]:
    with patch("torch.Tensor.float", torch.Tensor.double), patch("torch.float32", torch.float64):
        yield


def outcome(case: Case, usual_keys: set[str]) -> dict[str, Any]:
    """Without results if transformers refuses the config."""
    try:
        if not is_tiny(case):
            return {}
        model, shapes = build(case)
        # Gemma's norms and softmax would round to f32, which a saturated attention magnifies.
        with in_f64_throughout() if case.family == "gemma3" else nullcontext():
            both_losses = losses(model, case, inputs_of(case))
    except Exception:  # noqa: BLE001 - a bad config fails in any way
        return {}
    # In f64 that happens where a query sees no key.
    if any(weight.grad is not None and weight.grad.isnan().any() for weight in model.parameters()):
        return {}
    summaries = [summary(key, value) for key, value in gradients_of(model, case).items()]
    results = [*both_losses, math.hypot(*(norm for norm, _ in summaries)), sum(dot for _, dot in summaries)]
    if not all(map(math.isfinite, results)):
        return {}
    differing = sorted(usual_keys ^ shapes.keys())
    return {"results": [float(f"{number:.8g}") for number in results]} | (
        {"other_keys": differing} if differing else {}
    )


def fixture(case: Case) -> list[dict[str, Any]]:
    """For the config as transformers writes it today, and then for the keys that only the older one has."""
    model, shapes = build(case)
    newer = json.loads(model.config.to_json_string(use_diff=False))
    newer.pop("_name_or_path")
    token, more_keys = int(inputs_of(case)["ids"][0, 1]), keys_in_code(model.config, model)
    older_keys = (case.config.keys() | more_keys) - newer.keys() | {"tie_word_embeddings"}
    older = [change for change in changes(case.config, more_keys, token) if change[0][0] in older_keys]
    groups = []
    for config, wanted in [(newer, list(changes(newer, more_keys, token))), (case.config, older)]:
        variants = [outcome(dataclasses.replace(case, config=config), set(shapes))]
        for path, value in wanted:
            result = outcome(dataclasses.replace(case, config=changed(config, path, value)), set(shapes))
            variants.append({"path": path, "value": value} | result)
        groups.append({"config": config, "variants": variants})
    return groups


def main() -> None:
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(1)
    (FOLDER / "config-keys").mkdir(exist_ok=True)
    for name in sys.argv[1:] or NAMES:
        text = json.dumps(fixture(CASES[name]), separators=(",", ":"), allow_nan=False)
        (FOLDER / "config-keys" / f"{name}.json").write_text(text + "\n")


if __name__ == "__main__":
    main()
