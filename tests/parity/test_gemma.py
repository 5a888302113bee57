"""What Gemma has and no other family does. test_families.py covers its logits, gradients and stages."""

import json

import pytest
import torch
import transformers
from peft import PeftModel
from safetensors.torch import load_file, save_file

from minirlhf import sft
from minirlhf.config import ExportConfig, ModelConfig, SFTConfig
from minirlhf.errors import UserError
from minirlhf.export import export
from minirlhf.model.adapter_files import load_adapter
from minirlhf.model.device import choose_dtype
from minirlhf.model.forward import ForwardPass
from minirlhf.model.sample import Sample
from minirlhf.plan.architecture import read_architecture
from minirlhf.plan.memory import Plan
from minirlhf.policy import Policy
from tests import tiny
from tests.model import plain
from tests.tiny_families import FULL, SLIDING, write_family

pytestmark = pytest.mark.slow

# The sizes of two released models, in the sparse forms of their config.json.
GEMMA3_4B = {"hidden_size": 2560, "intermediate_size": 10240, "num_hidden_layers": 34, "sliding_window": 1024}
GEMMA4_E2B = {
    "hidden_size": 1536,
    "intermediate_size": 6144,
    "num_hidden_layers": 35,
    "num_key_value_heads": 1,
    "layer_types": [*[SLIDING] * 4, FULL] * 7,
    "num_kv_shared_layers": 20,
    "use_double_wide_mlp": True,
}


@pytest.mark.parametrize(("family", "sizes"), [("gemma3_text", GEMMA3_4B), ("gemma4_text", GEMMA4_E2B)])
def test_absent_keys_mean_what_they_do_to_transformers(tmp_path, family, sizes):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": family, **sizes}))
    config, shape = transformers.AutoConfig.from_pretrained(tmp_path), read_architecture(tmp_path)
    with torch.device("meta"):
        theirs = transformers.AutoModelForCausalLM.from_config(config).state_dict()
    del theirs["lm_head.weight"]
    assert shape.tensors() == {name: tuple(tensor.shape) for name, tensor in theirs.items()}
    assert [SLIDING if window else FULL for window in shape.windows] == config.layer_types
    thetas = [config.rope_parameters[kind]["rope_theta"] for kind in (SLIDING, FULL)]
    assert [shape.sliding.theta, shape.full.theta] == thetas and shape.windows[0] == config.sliding_window


@pytest.mark.parametrize("backend", plain.BACKENDS)
def test_the_cap_on_logits_reaches_the_gradients_of_logprobs_and_entropies(tmp_path, backend):
    model = plain.load(write_family(tmp_path, "gemma4_text"), backend)
    prompt, answer = plain.some_ids(9), plain.some_ids(11, 1)
    chunked, whole = (plain.on_device(tiny.random_adapter(model.shape), model.device, True) for _ in range(2))
    plain.backward(
        ForwardPass(model, [chunked], Plan(64, logit_chunk=4)), [Sample(prompt, answer)], 0.7, True
    )

    model.cap = lambda logits: 2 * (logits / 2).tanh()  # its own works in place
    table = (plain.logits(model, prompt + answer, [whole])[len(prompt) - 1 : -1] / 0.7).log_softmax(-1)
    (table[range(len(answer)), answer].sum() - (table.exp() * table).sum()).backward()
    assert all(plain.relative_error(chunked[name].a.grad, whole[name].a.grad) < 1e-4 for name in whole)


def test_trained_tokens_are_scaled_and_capped_as_in_peft(tmp_path):
    base = write_family(tmp_path / "base", "gemma4_text")
    settings = {"max_steps": 2, "learning_rate": 0.05, "bf16": False, "trainable_tokens": ["Q"], "lora_r": 2}
    config = SFTConfig(model_name=base, output_dir=tmp_path / "run", **settings)
    run = sft.train(config, [{"prompt": "Q?", "completion": "Q."}])
    policy = Policy.load(run, bf16=False)
    ids = policy.format.encode("Q and Q", "")
    theirs = PeftModel.from_pretrained(transformers.AutoModelForCausalLM.from_pretrained(base), run)
    merged = export(ExportConfig(sft_model_path=run, output_dir=tmp_path / "merged", dtype="f32"))
    adapters = [load_adapter(str(run), policy.model.shape)]
    got = plain.scored(ForwardPass(policy.model, adapters, Plan(64)), Sample(ids[:1], ids[1:]))
    for model in (theirs, transformers.AutoModelForCausalLM.from_pretrained(merged)):
        table = model(input_ids=torch.tensor([ids])).logits[0].log_softmax(-1)
        torch.testing.assert_close(
            got.detach(), table[range(len(ids) - 1), ids[1:]].detach(), atol=1e-4, rtol=0
        )


def test_idle_keys_in_a_released_file_are_carried_over_and_take_no_cache(tmp_path):
    model = write_family(tmp_path / "model", "gemma4_text")
    tensors = {name: tensor.clone() for name, tensor in load_file(model / "model.safetensors").items()}
    idle = {
        f"model.layers.4.self_attn.{name}.weight": torch.ones(3) for name in ("k_proj", "v_proj", "k_norm")
    }
    save_file(tensors | idle, model / "model.safetensors")
    merged = export(
        ExportConfig(sft_model_path=tiny.write_adapter(tmp_path / "a", model), output_dir=tmp_path / "m")
    )
    assert load_file(merged / "model.safetensors").keys() == tensors.keys() | idle.keys()
    assert read_architecture(model).cached_values == 2 * 2 * (16 + 32)  # two layers of five


@pytest.mark.parametrize(
    ("family", "key", "message"),
    [
        ("gemma4_text", {"enable_moe_block": True}, "Gemma 4 with experts"),
        ("gemma4_text", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        ("gemma4_text", {"num_kv_shared_layers": 4}, "num_kv_shared_layers"),
        ("gemma4_text", {"per_layer_config": {"0": {"head_dim": 8}}}, "per_layer_config"),
        ("gemma3_text", {"rope_scaling": {"rope_type": "yarn", "factor": 2}}, "yarn"),
    ],
)
def test_what_would_be_another_model_is_refused_by_name(tmp_path, family, key, message):
    tiny.edit_json(write_family(tmp_path, family) / "config.json", **key)
    with pytest.raises(UserError, match=message):
        read_architecture(tmp_path)


def test_a_gpu_without_bf16_computes_in_fp32(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (7, 5))
    overflows = read_architecture(write_family(tmp_path, "gemma3_text")).overflows_fp16
    assert choose_dtype(ModelConfig(), torch.device("cuda"), overflows) == torch.float32
