"""The tiny models whose results are the fixtures of candle-fused-transformers."""

from dataclasses import dataclass, field
from typing import Any

Config = dict[str, Any]


@dataclass
class Case:
    # The name of the builder in transformers/tests/models/builders.rs.
    family: str
    # A class of transformers, or a model of timm.
    reference: str
    # It has the keys of both sides.
    config: Config = field(default_factory=dict)
    padded: bool = False
    lora: Config | None = None
    # The shape of its input, if that is no text.
    image: list[int] | None = None


SIZES = {
    "vocab_size": 29,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 32,
}
DECODER = SIZES | {
    "num_key_value_heads": 2,
    "hidden_act": "silu",
    "rms_norm_eps": 1e-5,
    "rope_theta": 100.0,
    "tie_word_embeddings": False,
    "attention_bias": False,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": None,
}
TIED = {"tie_word_embeddings": True}
DROPPING = {"attention_dropout": 0.2}
QWEN = DECODER | {"sliding_window": 32, "max_window_layers": 1, "use_sliding_window": False}
EXPERTS = {"decoder_sparse_step": 1, "moe_intermediate_size": 8, "num_experts_per_tok": 2, "num_experts": 3}
MIXTRAL = DECODER | {"num_experts_per_tok": 2, "num_local_experts": 3, "sliding_window": None}
GEMMA = DECODER | TIED | {"head_dim": 8, "hidden_act": "gelu_pytorch_tanh"}
GEMMA3 = GEMMA | {
    # Stock's cache fails on more.
    "num_key_value_heads": 1,
    "hidden_activation": "gelu_pytorch_tanh",
    "query_pre_attn_scalar": 8,
    "rope_local_base_freq": 10.0,
    "sliding_window": 32,
    "sliding_window_pattern": 2,
    "final_logit_softcapping": None,
    "attn_logit_softcapping": None,
}
LLAMA3 = {
    "rope_type": "llama3",
    "factor": 4.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 16,
}
LONGROPE = {"type": "longrope", "short_factor": [1.0, 1.5], "long_factor": [2.0, 5.0]}
BERT = SIZES | {
    "hidden_act": "gelu",
    "hidden_dropout_prob": 0.1,
    "attention_probs_dropout_prob": 0.2,
    "type_vocab_size": 2,
    "initializer_range": 0.02,
    "layer_norm_eps": 1e-12,
    "pad_token_id": 0,
}
DISTILBERT = DROPPING | {
    "vocab_size": 29,
    "dim": 16,
    "n_layers": 2,
    "n_heads": 4,
    "hidden_dim": 24,
    "activation": "gelu",
    "max_position_embeddings": 32,
    "initializer_range": 0.02,
    "pad_token_id": 0,
    "dropout": 0.1,
}
MODERNBERT = (
    SIZES
    | DROPPING
    | {
        "layer_norm_eps": 1e-5,
        "pad_token_id": 0,
        "global_attn_every_n_layers": 2,
        "global_rope_theta": 100.0,
        "local_attention": 4,
        "local_rope_theta": 10.0,
        "embedding_dropout": 0.1,
        "mlp_dropout": 0.15,
        "classifier_dropout": 0.3,
    }
)
LABELS = {
    "id2label": {"0": "a", "1": "b", "2": "c"},
    "label2id": {"a": "0", "b": "1", "c": "2"},
    "classifier_pooling": "mean",
}
T5 = {
    "vocab_size": 29,
    "d_model": 16,
    "d_kv": 6,
    "d_ff": 24,
    "num_layers": 2,
    "num_heads": 3,
    "relative_attention_num_buckets": 8,
    "relative_attention_max_distance": 8,
    "dropout_rate": 0.1,
    "layer_norm_epsilon": 1e-6,
    "initializer_factor": 1.0,
    "is_encoder_decoder": True,
    "pad_token_id": 0,
    "eos_token_id": 1,
}
FLAN = T5 | {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}
WHISPER = DROPPING | {
    "num_mel_bins": 5,
    "max_source_positions": 11,
    "d_model": 16,
    "encoder_attention_heads": 2,
    "encoder_layers": 2,
    "vocab_size": 29,
    "max_target_positions": 12,
    "decoder_attention_heads": 4,
    "decoder_layers": 2,
    "encoder_ffn_dim": 64,
    "decoder_ffn_dim": 64,
    "dropout": 0.1,
    "activation_dropout": 0.15,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "decoder_start_token_id": 1,
}
IMAGES = {"image_size": 12, "patch_size": 4, "num_channels": 3}
VIT = BERT | IMAGES | {"qkv_bias": True, "num_labels": 3}
CLIP = DROPPING | {
    "text_config": SIZES | DROPPING | {"bos_token_id": 1, "eos_token_id": 2},
    "vision_config": SIZES | IMAGES | DROPPING,
    "projection_dim": 8,
}
CLIP_WITHOUT_DROPOUT = {
    "text_config": SIZES | {"bos_token_id": 1, "eos_token_id": 2},
    "vision_config": SIZES | IMAGES,
    "projection_dim": 8,
}
SIGLIP = {"text_config": SIZES | {"bos_token_id": 1, "eos_token_id": 2}, "vision_config": SIZES | IMAGES}
CLASSES = {"id2label": {"0": "a", "1": "b", "2": "c"}}
ROBERTA = BERT | {"position_embedding_type": "absolute"}
DEBERTA = BERT | CLASSES | {"relative_attention": True, "max_relative_positions": -1, "pooler_dropout": 0.25}
DEBERTA_V3 = DEBERTA | {
    "type_vocab_size": 0,
    "position_biased_input": False,
    "pos_att_type": "p2c|c2p",
    "position_buckets": 6,
    "max_position_embeddings": 12,
    "share_att_key": True,
    "norm_rel_ebd": "layer_norm",
    "pooler_hidden_size": 16,
    "pooler_hidden_act": "gelu",
}
DEBERTA_V2 = DEBERTA | {
    "pos_att_type": ["c2p", "p2c"],
    "max_relative_positions": 5,
    "conv_kernel_size": 3,
    "conv_act": "gelu",
}
DINOV2 = (
    IMAGES
    | CLASSES
    | {
        "hidden_size": 16,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "mlp_ratio": 2,
        "hidden_dropout_prob": 0.1,
        "attention_probs_dropout_prob": 0.2,
        "use_mask_token": False,
    }
)
SQUARE, OBLONG = [2, 3, 12, 12], [2, 3, 8, 20]
LORA = {"r": 3, "lora_alpha": 5, "lora_dropout": 0.1, "target_modules": ["q_proj", "v_proj", "lm_head"]}

CASES = {
    "llama": Case("llama", "LlamaForCausalLM", DECODER | TIED),
    "llama-3-padded": Case("llama", "LlamaForCausalLM", DECODER | DROPPING | {"rope_scaling": LLAMA3}, True),
    "llama-lora": Case("llama", "LlamaForCausalLM", DECODER, lora=LORA | {"modules_to_save": ["model.norm"]}),
    "qwen2": Case("qwen2", "Qwen2ForCausalLM", QWEN),
    "qwen2-window": Case(
        "qwen2", "Qwen2ForCausalLM", QWEN | TIED | {"use_sliding_window": True, "sliding_window": 3}, True
    ),
    "qwen3": Case("qwen3", "Qwen3ForCausalLM", QWEN | DROPPING | {"head_dim": 8}),
    "mistral": Case("mistral", "MistralForCausalLM", DECODER | {"sliding_window": None}),
    "mistral-window": Case("mistral", "MistralForCausalLM", DECODER | {"sliding_window": 3}, True),
    "mixtral": Case("mixtral", "MixtralForCausalLM", MIXTRAL),
    "mixtral-window": Case("mixtral", "MixtralForCausalLM", MIXTRAL | {"sliding_window": 3}, True),
    "gemma": Case("gemma", "GemmaForCausalLM", GEMMA),
    "gemma3": Case("gemma3", "Gemma3ForCausalLM", GEMMA3 | {"final_logit_softcapping": 2.0}),
    "gemma3-window": Case(
        "gemma3", "Gemma3ForCausalLM", GEMMA3 | {"sliding_window": 3, "query_pre_attn_scalar": 5}, True
    ),
    "phi3": Case("phi3", "Phi3ForCausalLM", DECODER | {"partial_rotary_factor": 0.5}),
    "phi3-short": Case(
        "phi3",
        "Phi3ForCausalLM",
        DECODER | {"rope_scaling": LONGROPE, "original_max_position_embeddings": 16},
    ),
    "phi3-long": Case(
        "phi3", "Phi3ForCausalLM", DECODER | {"rope_scaling": LONGROPE, "original_max_position_embeddings": 4}
    ),
    "bert": Case("bert", "BertForMaskedLM", BERT, True),
    "bert-untied": Case("bert", "BertForMaskedLM", BERT | {"tie_word_embeddings": False}, True),
    "distilbert": Case("distilbert", "DistilBertForMaskedLM", DISTILBERT, True),
    "modernbert": Case("modernbert", "ModernBertForMaskedLM", MODERNBERT, True),
    "modernbert-classes": Case(
        "modernbert_classes", "ModernBertForSequenceClassification", MODERNBERT | LABELS, True
    ),
    "t5": Case("t5", "T5ForConditionalGeneration", T5, True),
    "t5-flan": Case("t5", "T5ForConditionalGeneration", FLAN),
    "whisper": Case("whisper", "WhisperForConditionalGeneration", WHISPER, image=[2, 5, 22]),
    "vit": Case("vit", "ViTForImageClassification", VIT, image=SQUARE),
    "clip": Case("clip", "CLIPModel", CLIP, image=SQUARE),
    "clip-config": Case("clip_from_config", "CLIPModel", CLIP_WITHOUT_DROPOUT, image=SQUARE),
    "siglip": Case("siglip", "SiglipModel", SIGLIP, image=SQUARE),
    "siglip-resized": Case("siglip", "SiglipModel", SIGLIP, image=OBLONG),
    "dinov2": Case("dinov2", "Dinov2ForImageClassification", DINOV2, image=OBLONG),
    "dinov2-gated": Case(
        "dinov2",
        "Dinov2ForImageClassification",
        DINOV2 | {"use_swiglu_ffn": True, "drop_path_rate": 0.2},
        image=SQUARE,
    ),
    "bert-classes": Case(
        "bert_classes", "BertForSequenceClassification", BERT | CLASSES | {"classifier_dropout": 0.3}, True
    ),
    "bert-states": Case("bert_states", "BertModel", BERT, True),
    "bert-tokens": Case("bert_tokens", "BertForTokenClassification", BERT | CLASSES, True),
    "distilbert-classes": Case(
        "distilbert_classes", "DistilBertForSequenceClassification", DISTILBERT | CLASSES, True
    ),
    "distilbert-tokens": Case(
        "distilbert_tokens", "DistilBertForTokenClassification", DISTILBERT | CLASSES, True
    ),
    "modernbert-tokens": Case(
        "modernbert_tokens", "ModernBertForTokenClassification", MODERNBERT | CLASSES, True
    ),
    "xlm-roberta": Case("xlm_roberta", "XLMRobertaForMaskedLM", ROBERTA, True),
    "roberta-classes": Case(
        "xlm_roberta_classes", "RobertaForSequenceClassification", ROBERTA | CLASSES, True
    ),
    "xlm-roberta-tokens": Case(
        "xlm_roberta_tokens", "XLMRobertaForTokenClassification", ROBERTA | CLASSES, True
    ),
    "deberta-classes": Case("debertav2_classes", "DebertaV2ForSequenceClassification", DEBERTA_V3, True),
    "deberta-tokens": Case("debertav2_tokens", "DebertaV2ForTokenClassification", DEBERTA_V2, True),
    "resnet18": Case("resnet18", "resnet18"),
    "resnet50": Case("resnet50", "resnet50"),
    "convnext-atto": Case("convnext_atto", "convnext_atto"),
    "convnext-v2-atto": Case("convnext_atto", "convnextv2_atto"),
    "convnext-tiny": Case("convnext_tiny", "convnext_tiny"),
    "mobilenetv4-small": Case("mobilenetv4_small", "mobilenetv4_conv_small"),
    "mobilenetv4-hybrid": Case("mobilenetv4_hybrid", "mobilenetv4_hybrid_medium"),
    # These have only the rules that all models get.
    "qwen2-moe": Case(
        "qwen2_moe",
        "Qwen2MoeForCausalLM",
        QWEN | EXPERTS | {"shared_expert_intermediate_size": 8, "norm_topk_prob": False},
    ),
    "qwen3-moe": Case(
        "qwen3_moe", "Qwen3MoeForCausalLM", QWEN | EXPERTS | {"head_dim": 8, "norm_topk_prob": True}
    ),
    "gemma2": Case("gemma2", "Gemma2ForCausalLM", GEMMA3 | {"attn_logit_softcapping": 2.0}),
    "olmo": Case("olmo", "OlmoForCausalLM", DECODER),
    "olmo2": Case("olmo2", "Olmo2ForCausalLM", DECODER),
    "phi": Case(
        "phi",
        "PhiForCausalLM",
        DECODER | {"layer_norm_eps": 1e-5, "partial_rotary_factor": 0.5, "qk_layernorm": False},
    ),
    "stable-lm": Case(
        "stable_lm",
        "StableLmForCausalLM",
        DECODER | {"layer_norm_eps": 1e-5, "partial_rotary_factor": 0.5, "use_cache": True},
    ),
    "starcoder2": Case(
        "starcoder2", "Starcoder2ForCausalLM", DECODER | TIED | {"norm_epsilon": 1e-5, "use_bias": True}
    ),
    "helium": Case("helium", "HeliumForCausalLM", DECODER | {"head_dim": 4, "mlp_bias": False}),
    "smollm3": Case("smollm3", "SmolLM3ForCausalLM", DECODER | {"no_rope_layers": [1, 0]}),
}

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 8}
LINEAR = {"rope_type": "linear", "factor": 3.0}
ODD_LLAMA = {"head_dim": 12, "hidden_act": "gelu", "attention_bias": True, "mlp_bias": True}
# For candle-finetune's `CausalLm`. These fixtures have the config as today's transformers writes it.
DECODER_CASES = {
    "decoders/llama": Case("llama", "LlamaForCausalLM", DECODER | ODD_LLAMA | {"rope_scaling": LLAMA3}),
    "decoders/llama-yarn": Case("llama", "LlamaForCausalLM", DECODER | DROPPING | {"rope_scaling": YARN}),
    "decoders/qwen2": Case("qwen2", "Qwen2ForCausalLM", QWEN | {"head_dim": 4, "rope_scaling": YARN}),
    "decoders/qwen3": Case("qwen3", "Qwen3ForCausalLM", QWEN | TIED | {"head_dim": 16, "rope_scaling": YARN}),
    "decoders/mistral": Case("mistral", "MistralForCausalLM", DECODER | TIED | {"rope_scaling": LINEAR}),
    "decoders/mixtral": Case("mixtral", "MixtralForCausalLM", MIXTRAL | {"rope_scaling": LLAMA3}),
    "decoders/gemma": Case("gemma", "GemmaForCausalLM", GEMMA),
    "decoders/gemma3": Case(
        "gemma3",
        "Gemma3ForCausalLM",
        GEMMA3 | {"num_key_value_heads": 2, "sliding_window": 3, "rope_scaling": LINEAR},
    ),
    "decoders/phi3": Case(
        "phi3",
        "Phi3ForCausalLM",
        DECODER | {"rope_scaling": LONGROPE, "original_max_position_embeddings": 16},
    ),
    "decoders/phi4-mini": Case(
        "phi3",
        "Phi3ForCausalLM",
        DECODER
        | {"num_attention_heads": 2, "partial_rotary_factor": 0.5, "resid_pdrop": 0.1}
        | {"rope_scaling": LONGROPE, "original_max_position_embeddings": 6},
    ),
    "decoders/smollm3": Case(
        "smollm3",
        "SmolLM3ForCausalLM",
        DECODER
        | DROPPING
        | {"no_rope_layers": [1, 0], "use_sliding_window": True, "sliding_window": 3, "rope_scaling": YARN},
    ),
    "decoders/gemma2": Case(
        "gemma2",
        "Gemma2ForCausalLM",
        GEMMA3 | {"sliding_window": 3, "attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
    ),
    "decoders/gemma3-vision": Case(
        "gemma3",
        "Gemma3ForConditionalGeneration",
        {
            "text_config": GEMMA3 | {"sliding_window": 3, "rope_scaling": LINEAR},
            "vision_config": SIZES | {"image_size": 4, "patch_size": 2, "num_hidden_layers": 1},
            "mm_tokens_per_image": 1,
        },
    ),
    "decoders/olmo2": Case("olmo2", "Olmo2ForCausalLM", DECODER | DROPPING | {"attention_bias": True}, True),
    "decoders/qwen3-moe": Case(
        "qwen3_moe",
        "Qwen3MoeForCausalLM",
        DECODER
        | EXPERTS
        | {"num_hidden_layers": 3, "mlp_only_layers": [1], "num_experts": 24, "head_dim": 8},
    ),
}

TIED_LLAMA = DECODER | TIED
Q_LORA = LORA | {"target_modules": ["q_proj"]}
KEEPS_TIES = {"ensure_weight_tying": True}
TABLE = {"modules_to_save": ["embed_tokens"]}
# Adapters as PEFT saves them by default, on a model whose head is tied.
PEFT_CASES = {
    f"peft/{name}": Case("llama", "LlamaForCausalLM", TIED_LLAMA, lora=lora)
    for name, lora in {
        "head": LORA,
        "table": Q_LORA | TABLE,
        "table-tied": Q_LORA | TABLE | KEEPS_TIES,
        "table-target": LORA | {"target_modules": ["embed_tokens"]},
        "table-target-tied": LORA | KEEPS_TIES | {"target_modules": ["embed_tokens"]},
        "tokens": Q_LORA | {"trainable_token_indices": [20, 3, 11]},
    }.items()
}
