"""What only mixtures of experts have: adapters on the experts, NF4, and two ways to store them."""

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file

from minirlhf import grpo, sft
from minirlhf.config import PROJECTIONS, ExportConfig, GRPOConfig, SFTConfig
from minirlhf.config.policy import EXPERT_STACKS
from minirlhf.errors import UserError
from minirlhf.export import export
from minirlhf.kernels import nf4
from minirlhf.model.adapter_files import load_adapter
from minirlhf.model.base_marks import base_marks
from minirlhf.model.forward import ForwardPass
from minirlhf.model.weights import Weights
from minirlhf.plan.architecture import read_architecture
from minirlhf.plan.memory import Plan
from minirlhf.sampling.batch import Decoding
from tests import tiny
from tests.model import plain
from tests.parity.test_families import IDS, SAMPLES, their_logits, their_model
from tests.tiny_families import write_family

pytestmark = pytest.mark.slow

ALL = PROJECTIONS + EXPERT_STACKS


@pytest.fixture(scope="module", params=["mixtral", "qwen3_moe", "granitemoe", "qwen3_5_moe"])
def folder(request, tmp_path_factory):
    return write_family(tmp_path_factory.mktemp("model"), request.param)


@pytest.fixture
def mixtral(tmp_path):
    return write_family(tmp_path / "mixtral", "mixtral")


def assert_close(got, wanted):
    torch.testing.assert_close(got.detach(), wanted.detach(), atol=1e-4, rtol=0)


@pytest.mark.parametrize(("backend", "targets"), [("native", ALL), ("formula", EXPERT_STACKS[:1])])
def test_peft_loads_an_adapter_on_the_experts_and_has_its_gradients(folder, backend, targets, tmp_path):
    adapter = tiny.write_adapter(tmp_path / "ours", folder, targets=targets)
    theirs = PeftModel.from_pretrained(their_model(folder), adapter, is_trainable=True)
    for sample in SAMPLES:
        prompt, answer = sample.prompt_ids, sample.completion_ids
        logits = their_logits(theirs, prompt + answer)[len(prompt) - 1 : -1]
        logits.log_softmax(-1)[range(len(answer)), answer].sum().backward()
    for parameter in theirs.parameters():  # so that PEFT saves the gradients, in its own layout
        if parameter.requires_grad:
            parameter.detach().copy_(parameter.grad)
    theirs.save_pretrained(tmp_path / "gradients")

    model = plain.load(folder, backend)
    ours = plain.on_device(tiny.random_adapter(model.shape, targets=targets), "cpu", trained=True)
    plain.backward(ForwardPass(model, [ours], Plan(60, recompute_layers=1)), SAMPLES)
    wanted = load_adapter(str(tmp_path / "gradients"), model.shape)
    assert wanted.keys() == ours.keys()
    for module, (a, b, _) in ours.items():
        assert plain.relative_error(a.grad, wanted[module].a) < 1e-4, module
        assert plain.relative_error(b.grad, wanted[module].b) < 1e-4, module


def test_an_adapter_on_the_router_is_refused(mixtral, tmp_path):
    settings = LoraConfig(r=2, target_modules=["q_proj"], target_parameters=["gate.weight"])
    get_peft_model(their_model(mixtral), settings).save_pretrained(tmp_path / "adapter")
    with pytest.raises(UserError, match=r"mlp.gate.lora_A.weight has no place"):
        load_adapter(str(tmp_path / "adapter"), read_architecture(mixtral))


def test_two_stages_on_the_experts_in_nf4_and_their_export(folder, tmp_path):
    rows = [{"prompt": "Where is it?"}, {"prompt": "And when?"}]
    common = {"max_steps": 2, "batch_size": 2, "learning_rate": 1e-2, "bf16": False, "use_4bit": True}
    common["lora_target_modules"] = ["all-linear", "experts"]
    config = SFTConfig(model_name=str(folder), lora_r=2, output_dir=f"{tmp_path}/sft", **common)
    adapter = sft.train(config, [row | {"completion": "Here."} for row in rows])
    sampling = {"num_generations": 2, "max_completion_length": 6, "test_size": 0, "lora_r": 3}
    config = GRPOConfig(sft_model_path=str(adapter), output_dir=f"{tmp_path}/grpo", **common, **sampling)
    adapter = grpo.train(config, rows, [lambda completion_ids, **_: [ids[0] for ids in completion_ids]])
    assert all(step["sampler_gap"] < 1e-4 for step in tiny.read_lines(adapter / "metrics.jsonl"))

    merged = export(ExportConfig(sft_model_path=str(adapter), output_dir=f"{tmp_path}/out", dtype="float32"))
    assert load_file(merged / "model.safetensors").keys() == load_file(folder / "model.safetensors").keys()
    model = plain.load(folder, "native", nf4=True)
    factors = load_adapter(str(adapter), model.shape)
    got = plain.logits(model, IDS, [factors])
    assert_close(their_logits(their_model(merged)), got)
    without = {name: own for name, own in factors.items() if ".experts." not in name}
    assert (got - plain.logits(model, IDS, [without])).abs().max() > 0.01


def test_decoding_follows_an_update_of_the_experts_adapter(mixtral):
    model = plain.load(mixtral)
    adapter = tiny.random_adapter(model.shape, targets=EXPERT_STACKS)
    decoding, layer, x = Decoding(model, [adapter.factors]), model.layers[0], model.embed_tokens[:3]
    adapter.parameters.mul_(3)
    with torch.inference_mode():
        decoding.refresh([adapter.factors])
        ways = (decoding, plain.with_adapters(model, [adapter.factors]))
        assert_close(*(layer.mlp(x, None, model.context(torch.arange(3), None, way)) for way in ways))


def test_stacked_experts_are_the_same_model_as_separate_ones(folder, tmp_path):
    their_model(folder).save_pretrained(tmp_path, save_original_format=False)
    assert any(name.endswith("experts.down_proj") for name in load_file(tmp_path / "model.safetensors"))
    both = [plain.load(each, "native", nf4=True) for each in (folder, tmp_path)]
    assert isinstance(both[0].layers[-1].gate_ups.weight(), nf4.Nf4)
    assert torch.equal(*(plain.logits(model, IDS) for model in both))
    marks = [base_marks(Weights(each, both[0].shape), both[0].shape) for each in (folder, tmp_path)]
    assert marks[0] == marks[1]


@pytest.mark.parametrize("backend", ["formula", "native"])
def test_experts_that_are_stored_in_nf4_keep_their_values(mixtral, backend):
    tensors, path = load_file(mixtral / "model.safetensors"), mixtral / "model.safetensors"
    parts = {name: nf4.quantise(tensor) for name, tensor in tensors.items() if ".experts." in name}
    values = {name: nf4.bitsandbytes().functional.dequantize_4bit(*part) for name, part in parts.items()}
    path.unlink()
    save_file(tensors | values, path)
    wanted = plain.logits(plain.load(mixtral), IDS)
    for name, (codes, state) in parts.items():
        tensors[name] = codes
        tensors |= {f"{name}.{key}": value.clone() for key, value in state.as_dict(packed=True).items()}
    path.unlink()
    save_file(tensors, path)
    settings = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}
    tiny.edit_json(mixtral / "config.json", quantization_config=settings)
    assert_close(plain.logits(plain.load(mixtral, backend, nf4=True), IDS), wanted)


def test_a_missing_expert_and_an_absent_target_are_named(mixtral):
    shape = read_architecture(mixtral)
    with pytest.raises(UserError, match=r"has no up_proj. To train its experts, list experts"):
        shape.require_targets(["q_proj", "up_proj"])
    tensors = {name: tensor.clone() for name, tensor in load_file(mixtral / "model.safetensors").items()}
    del tensors["model.layers.1.block_sparse_moe.experts.2.w3.weight"]
    save_file(tensors, mixtral / "model.safetensors")
    with pytest.raises(UserError, match=r"lack model.layers.1.mlp.experts.2.up_proj.weight"):
        Weights(mixtral, shape)
