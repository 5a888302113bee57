"""Model folders: each spelling of a config, and what is refused, by name."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from minirlhf.errors import UserError
from minirlhf.model.weights import INDEX
from minirlhf.plan.architecture import read_architecture
from tests import tiny
from tests.model import plain

UP = "model.layers.1.mlp.up_proj.weight"


@pytest.fixture
def folder(tmp_path):
    return tiny.write_model(tmp_path, "mistral")


def edit_weights(folder, changes):
    tensors = {name: x.clone() for name, x in load_file(folder / "model.safetensors").items()} | changes
    save_file({name: x for name, x in tensors.items() if x is not None}, folder / "model.safetensors")


@pytest.mark.parametrize(
    ("changes", "field", "value"),
    [
        ({"rope_theta": 1000000}, "rope_theta", 1e6),
        ({"rope_theta": ..., "rope_parameters": {"rope_theta": 5e5}}, "rope_theta", 5e5),
        ({"rope_scaling": None, "rope_parameters": {"rope_theta": 5e5}}, "rope_theta", 5e5),
        ({"sliding_window": None}, "windows", (None, None)),
        ({"sliding_window": ...}, "windows", (4096, 4096)),
        ({"sliding_window": 9, "layer_types": ["sliding_attention", "full_attention"]}, "windows", (9, None)),
        ({"head_dim": 48}, "head_size", 48),
        ({"head_dim": None}, "head_size", 16),
    ],
)
def test_config_spellings(changes, field, value, folder):
    tiny.edit_json(folder / "config.json", **changes)
    assert getattr(read_architecture(folder), field) == value


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"model_type": "gemma2", "architectures": ["Gemma2ForCausalLM"]}, "Gemma2ForCausalLM is not"),
        ({"model_type": "olmoe", "architectures": ...}, "olmoe is not"),
        ({"model_type": "mistral_text", "architectures": ...}, "mistral_text is not"),
        ({"architectures": ["MistralForSequenceClassification"]}, "MistralForSequenceClassification"),
        ({"rope_scaling": {"type": "longrope", "factor": 4}}, "longrope"),
        ({"rope_parameters": {"rope_type": "llama3", "factor": 8}}, "low_freq_factor"),
        ({"rope_scaling": "linear"}, "RoPE"),
        ({"rope_parameters": {"sliding_attention": {"rope_theta": 100.0}}}, "RoPE"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"hidden_act": "gelu"}, "gelu"),
        ({"quantization_config": {"quant_method": "gptq"}}, "stored quantised"),
        ({"num_key_value_heads": 3}, "num_key_value_heads"),
        ({"hidden_size": ...}, "hidden_size"),
        ({"vocab_size": "32000"}, "vocab_size"),
        ({"rms_norm_eps": float("nan")}, "rms_norm_eps"),
        ({"head_dim": 15}, "head_dim"),
        ({"layer_types": ["full_attention"]}, "layer_types"),
        ({"layer_types": ["full_attention", "linear_attention"]}, "layer_types"),
    ],
)
def test_a_config_that_we_cannot_follow_is_refused(changes, named, folder):
    tiny.edit_json(folder / "config.json", **changes)
    with pytest.raises(UserError, match=rf"config\.json: .*{named}"):
        read_architecture(folder)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({UP: None}, f"lack {UP}"),
        ({"lm_head.weight": None}, "lack lm_head.weight"),
        ({UP: torch.zeros(64, 96)}, rf"{UP} is F32 \[64, 96\].*\[96, 64\]"),
        ({UP: torch.zeros(96, 64, dtype=torch.int8)}, f"{UP} is I8"),
        ({"model.layers.0.self_attn.q_proj.bias": torch.zeros(64)}, "q_proj.bias is no part"),
    ],
)
def test_a_wrong_tensor_is_refused(changes, message, folder):
    edit_weights(folder, changes)
    with pytest.raises(UserError, match=message):
        plain.load(folder)


def test_a_missing_or_cut_file_is_named(folder):
    weights = folder / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    with pytest.raises(UserError, match=r"model\.safetensors is missing or damaged"):
        plain.load(folder)
    weights.rename(folder / "consolidated.safetensors")
    with pytest.raises(UserError, match=r"has no model\.safetensors"):
        plain.load(folder)
    (folder / INDEX).write_text(json.dumps({"weight_map": {UP: "model-2.safetensors"}}))
    with pytest.raises(UserError, match=r"model-2\.safetensors is missing"):
        plain.load(folder)


def test_an_old_tied_checkpoint_holds_its_head_once(tmp_path):
    folder = tiny.write_model(tmp_path, tie_word_embeddings=True)
    head = plain.load(folder).embed_tokens
    edit_weights(folder, {"lm_head.weight": head, "model.rotary_emb.inv_freq": torch.ones(8)})
    model = plain.load(folder)
    assert model.lm_head is model.embed_tokens


@pytest.mark.parametrize("backend", plain.BACKENDS)
def test_bf16_stays_near_fp32_past_position_256(backend, folder):
    """Where bf16 can no longer count, so angles worked out in it would be wrong."""
    ids = plain.some_ids(400)
    got = plain.logits(plain.load(folder, backend, torch.bfloat16), ids)
    assert plain.relative_error(got[300:], plain.logits(plain.load(folder), ids)[300:]) < 0.025
