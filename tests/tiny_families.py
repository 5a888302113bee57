"""Tiny random models of the newer families, in the forms in which they are released."""

import json
import shutil

import torch
from safetensors.torch import load_file, save_file

from tests import tiny

YARN = {"rope_type": "yarn", "rope_theta": 100.0, "factor": 16.0, "original_max_position_embeddings": 16}
SLIDING, FULL = "sliding_attention", "full_attention"
GEMMA4 = {
    "architectures": ["Gemma4ForCausalLM"],
    "sliding_window": 7,
    "global_head_dim": 32,
    "final_logit_softcapping": 2.0,
    "tie_word_embeddings": True,
}
EXPERTS = {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 32}
TEXT = {
    "ministral": {"sliding_window": 7, "layer_types": [FULL, SLIDING]},
    "ministral3": {"rope_parameters": YARN | {"llama_4_scaling_beta": 0.3}},
    "smollm3": {"no_rope_layer_interval": 2, "pad_token_id": 0, "tie_word_embeddings": True},
    "qwen3_5_text": {
        "architectures": ["Qwen3_5ForCausalLM"],
        "num_hidden_layers": 4,
        # With a smaller one, the norm of a random head's tiny output turns one ulp into 2e-4 in the logits.
        "rms_norm_eps": 1e-3,
        "head_dim": 32,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "linear_key_head_dim": 8,
        "linear_value_head_dim": 16,
    },
    "mixtral": {"intermediate_size": 64, "num_local_experts": 4, "sliding_window": 700},
    # Its first layer is dense.
    "qwen3_moe": {"architectures": ["Qwen3MoeForCausalLM"], "mlp_only_layers": [0], **EXPERTS},
    "granitemoe": {
        "architectures": ["GraniteMoeForCausalLM"],
        "num_local_experts": 4,
        "embedding_multiplier": 3.0,
        "attention_multiplier": 0.1,
        "residual_multiplier": 0.6,
        "logits_scaling": 2.0,
        "tie_word_embeddings": True,
    },
    "gemma3_text": {
        "architectures": ["Gemma3ForCausalLM"],
        "sliding_window": 7,
        "sliding_window_pattern": 2,
        "query_pre_attn_scalar": 24,
        "rope_local_base_freq": 50.0,
        "rope_scaling": {"rope_type": "linear", "factor": 8.0},
        "tie_word_embeddings": True,
    },
    # As E2B: the last layers share keys and have a wider MLP, and each layer has its own embedding.
    "gemma4_text": GEMMA4
    | {
        "num_hidden_layers": 5,
        "layer_types": [SLIDING, FULL, SLIDING, SLIDING, FULL],
        "num_kv_shared_layers": 3,
        "use_double_wide_mlp": True,
        "hidden_size_per_layer_input": 32,
    },
}
TEXT["qwen3_5_moe_text"] = TEXT["qwen3_5_text"] | EXPERTS
TEXT["qwen3_5_moe_text"] |= {
    "architectures": ["Qwen3_5MoeForCausalLM"],
    "shared_expert_intermediate_size": 48,
}
# As 12B and 31B: the layers that see the whole text have fewer key heads, whose keys are their values too.
LARGE_GEMMA4 = {
    "num_hidden_layers": 2,
    "layer_types": [SLIDING, FULL],
    "num_kv_shared_layers": 0,
    "hidden_size_per_layer_input": 0,
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
}
TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
# Each of these holds one of those beside a vision tower.
WRAPPED = {
    "mistral3": ("ministral3", {}, TOWER | {"model_type": "pixtral"}),
    "qwen3_5": (
        "qwen3_5_text",
        {},
        {"hidden_size": 16, "intermediate_size": 16, "depth": 1, "num_heads": 2}
        | {"out_hidden_size": 64, "num_position_embeddings": 4},
    ),
    "gemma3": ("gemma3_text", {}, TOWER | {"image_size": 32}),
    "gemma4": (
        "gemma4_text",
        LARGE_GEMMA4,
        TOWER | {"num_key_value_heads": 2, "position_embedding_size": 4, "use_clipped_linears": True},
    ),
    "gemma4_unified": ("gemma4_text", LARGE_GEMMA4, None),
}
WRAPPED["qwen3_5_moe"] = ("qwen3_5_moe_text", *WRAPPED["qwen3_5"][1:])
MIXTURES = ["mixtral", "qwen3_moe", "granitemoe", "qwen3_5_moe_text", "qwen3_5_moe"]
FAMILIES = [*TEXT, *WRAPPED]


def write_family(folder, family, **overrides):
    if family in WRAPPED:
        return _write_wrapped(folder, family, overrides)
    tiny.write_model(folder, family, **TEXT[family] | overrides)
    tensors = load_file(folder / "model.safetensors")
    for name, tensor in tensors.items():
        if name.endswith("A_log"):  # from heads that remember a whole test text to one that forgets at once
            tensor.copy_(torch.linspace(-6, 2.5, len(tensor)))
        elif family.startswith(("qwen3_5", "gemma3")) and "norm" in name and "linear_attn" not in name:
            tensor -= 1
        elif name.endswith("layer_scalar"):
            tensor.copy_(0.8 + tensor / 10)
        elif family == "gemma4_text" and "q_norm" in name:  # its scores are not divided by a head's size
            tensor /= 4
    if family == "gemma4_text":
        vocab = len(tensors["model.embed_tokens.weight"])
        tiny.edit_json(folder / "config.json", vocab_size_per_layer_input=vocab)
    if family in MIXTURES:
        tensors = {key: value for name in tensors for key, value in _as_released(family, name, tensors[name])}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def _as_released(family, name, tensor):
    """Yields a mixture's tensor under its released names. Mixtral and Qwen3 store each expert apart."""
    if family in ("mixtral", "granitemoe"):
        name = name.replace(".mlp.", ".block_sparse_moe.")
    prefix, is_stack, stack = name.removesuffix(".weight").partition(".experts.")
    if not is_stack:
        yield name.replace(".gate.", ".router.layer.") if family == "granitemoe" else name, tensor
    elif family == "granitemoe":
        yield f"{prefix}.{'output' if stack == 'down_proj' else 'input'}_linear.weight", tensor
    elif family == "qwen3_5_moe_text":
        yield f"{prefix}.experts.{stack}", tensor
    else:
        gate, up, down = ("w1", "w3", "w2") if family == "mixtral" else ("gate_proj", "up_proj", "down_proj")
        parts = [down] if stack == "down_proj" else [gate, up]
        for expert, matrix in enumerate(tensor):
            for part, values in zip(parts, matrix.chunk(len(parts))):
                yield f"{prefix}.experts.{expert}.{part}.weight", values.clone()


def _write_wrapped(folder, family, overrides):
    from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

    inner, changes, tower = WRAPPED[family]
    text = write_family(folder / "text", inner, **changes | overrides)
    settings = json.loads((text / "config.json").read_text())
    if family == "gemma4_unified":
        settings["model_type"] = "gemma4_unified_text"
    tied = settings["tie_word_embeddings"]
    config = AutoConfig.for_model(family, text_config=settings, vision_config=tower, tie_word_embeddings=tied)
    whole, decoder = (
        AutoModelForImageTextToText.from_config(config),
        AutoModelForCausalLM.from_pretrained(text),
    )
    whole.model.language_model.load_state_dict(decoder.model.state_dict())
    whole.lm_head.load_state_dict(decoder.lm_head.state_dict())
    whole.save_pretrained(folder)
    for path in text.glob("tokenizer*"):
        shutil.copy(path, folder)
    return folder
