"""Our decoder against transformers', from the same files."""

import json

import pytest
import torch
from transformers import BitsAndBytesConfig, TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from minirlhf.plan.memory import Plan
from minirlhf.sampling.scheduler import complete
from minirlhf.sampling.settings import Sampling
from tests import tiny
from tests.model import plain
from tests.parity.peers import their_model

LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,  # one wave keeps its speed, two are blended, five are slowed
}
YARN = {"rope_type": "yarn", "rope_theta": 100.0, "factor": 16.0, "original_max_position_embeddings": 16}
MODELS = {
    "llama-yarn": (
        "llama",
        {"rope_scaling": {"type": "yarn", "factor": 4.0}, "max_position_embeddings": 128},
    ),
    "qwen3-yarn": (
        "qwen3",
        {"rope_parameters": YARN | {"beta_fast": 2.0, "beta_slow": 0.5, "truncate": False}},
    ),
    "ministral": ("ministral", {"sliding_window": 7, "layer_types": ["full_attention", "sliding_attention"]}),
    "ministral3": (
        "ministral3",
        {"rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 0.5, "llama_4_scaling_beta": 0.3}},
    ),
    "smollm3": ("smollm3", {"num_hidden_layers": 4, "pad_token_id": 0}),
    "smollm3-window": (
        "smollm3",
        {"no_rope_layers": [0, 1], "use_sliding_window": True, "sliding_window": 7, "pad_token_id": 0},
    ),
    "mistral": ("mistral", {"rope_theta": 1e6}),
    "mistral-window": ("mistral", {"sliding_window": 7}),
    "llama-tied-llama3": ("llama", {"tie_word_embeddings": True, "rope_scaling": LLAMA3}),
    "llama-biases": ("llama", {"attention_bias": True, "mlp_bias": True, "num_key_value_heads": 4}),
    "qwen2": ("qwen2", {"sliding_window": 7, "use_sliding_window": False}),
    "qwen2-window": ("qwen2", {"sliding_window": 7, "use_sliding_window": True, "max_window_layers": 1}),
    "qwen3-wide-heads": ("qwen3", {"head_dim": 32, "num_key_value_heads": 1}),
}
IDS = plain.some_ids(70)


@torch.no_grad()
def their_logits(model):
    return model(torch.tensor([IDS], device=model.device)).logits[0].cpu()


@pytest.fixture(scope="module", params=MODELS)
def peer(request, tmp_path_factory):
    """The folder, transformers' logits, and its greedy tokens."""
    family, settings = MODELS[request.param]
    folder = tiny.write_model(tmp_path_factory.mktemp("model"), family, **settings)
    model, loading = their_model(folder, output_loading_info=True)
    assert not any(loading.values())
    greedy = model.generate(torch.tensor([IDS[:11]]), do_sample=False, max_new_tokens=12, eos_token_id=None)
    return folder, model, their_logits(model), greedy[0, 11:].tolist()


@pytest.mark.parametrize("backend", plain.BACKENDS)
@pytest.mark.slow
def test_logits_and_greedy_tokens(peer, backend):
    folder, _, wanted, greedy = peer
    model = plain.load(folder, backend)
    torch.testing.assert_close(plain.logits(model, IDS), wanted, atol=1e-4, rtol=0)
    (completion,) = complete(model, [], [IDS[:11]], [0], Sampling(None, 1, 12, temperature=0), Plan(64))
    assert completion.ids == greedy


def test_shards_and_config_as_transformers_saves_them(peer, tmp_path):
    _, model, wanted, _ = peer
    model.save_pretrained(tmp_path, max_shard_size="100KB")
    assert len(list(tmp_path.glob("model-*.safetensors"))) > 2
    assert "rope_theta" in json.loads((tmp_path / "config.json").read_text())["rope_parameters"]
    (tmp_path / "consolidated.safetensors").write_text("Mistral's own copy, which must not be opened")
    torch.testing.assert_close(plain.logits(plain.load(tmp_path), IDS), wanted, atol=1e-4, rtol=0)


@pytest.mark.parametrize("device", plain.DEVICES)
@pytest.mark.parametrize("family", ["mistral", "qwen2"])
def test_nf4_is_that_of_transformers_with_bitsandbytes(family, device, tmp_path):
    folder = tiny.write_model(tmp_path, family, intermediate_size=128)
    nf4 = BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=torch.float32,
    )
    # In eval mode, on some CPUs, bitsandbytes would switch to a bf16 kernel.
    wanted = their_logits(their_model(folder, quantization_config=nf4, device_map=device).train())
    backend = "cuda" if device == "cuda" else "formula"
    got = plain.logits(plain.load(folder, backend, nf4=True), IDS)
    torch.testing.assert_close(got, wanted, atol=1e-4, rtol=0)
    assert (got - plain.logits(plain.load(folder, backend), IDS)).abs().max() > 0.1


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p"),
    [(0.7, 0, 1.0), (1.0, 5, 1.0), (1.5, 0, 0.8), (0.7, 9, 0.9), (1.0, 99, 0.01)],
)
@pytest.mark.parametrize("backend", plain.BACKENDS)
def test_tokens_are_drawn_as_after_transformers_warpers(temperature, top_k, top_p, backend):
    ops, device = plain.ops_and_device(backend)
    logits, draws = torch.randn(1, 40, generator=torch.Generator().manual_seed(0)), 4000
    warped = TemperatureLogitsWarper(temperature)(None, logits)
    warped = TopKLogitsWarper(top_k)(None, warped) if top_k else warped
    wanted = TopPLogitsWarper(top_p)(None, warped).softmax(-1)[0]
    # Evenly spaced numbers in place of random ones, with the two extremes that torch.rand can give.
    uniform = torch.linspace(0, 1 - 2**-24, draws)[:, None]
    drawn = ops.draw(logits.expand(draws, -1).to(device), uniform.to(device), temperature, top_k, top_p)
    tokens, logprobs, _ = (x.cpu() for x in drawn)
    shares = tokens[:, 0].bincount(minlength=40) / draws
    torch.testing.assert_close(shares, wanted, atol=2 / draws, rtol=0)
    assert not shares[wanted == 0].any()
    torch.testing.assert_close(logprobs, (logits[0] / temperature).log_softmax(-1)[tokens])
