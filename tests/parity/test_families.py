"""The newer families against transformers and PEFT, and through every stage."""

import json

import pytest
import torch
import transformers
from peft import LoraConfig, PeftModel, get_peft_model

from minirlhf import dpo, grpo, sft
from minirlhf.config import PROJECTIONS, DPOConfig, ExportConfig, GRPOConfig, SFTConfig
from minirlhf.export import export
from minirlhf.model.adapter_files import load_adapter
from minirlhf.model.forward import ForwardPass
from minirlhf.model.sample import Sample
from minirlhf.plan.memory import Plan
from minirlhf.sampling.scheduler import complete
from minirlhf.sampling.settings import Sampling
from tests import tiny
from tests.model import plain
from tests.model.plain import some_ids
from tests.tiny_families import FAMILIES, write_family

pytestmark = pytest.mark.slow

IDS = some_ids(150)
SYSTEM = some_ids(30, 1)
# Two prompts with a start in common, each with answers that have one too; and a prompt of one token.
SAMPLES = [
    Sample(SYSTEM + some_ids(40, seed), some_ids(9, 7) + some_ids(count, count))
    for seed in (2, 3)
    for count in (1, 5, 70)
] + [Sample([1], [9]), Sample([1], some_ids(4))]


@pytest.fixture(scope="module", params=FAMILIES)
def folder(request, tmp_path_factory):
    return write_family(tmp_path_factory.mktemp("model"), request.param)


def their_model(folder):
    """In the class that its config names, as TRL loads a model."""
    wrapped = "text_config" in json.loads((folder / "config.json").read_text())
    auto = transformers.AutoModelForImageTextToText if wrapped else transformers.AutoModelForCausalLM
    model, report = auto.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    assert not any(report.values()), report
    return model


def their_logits(model, ids=IDS):
    return model(input_ids=torch.tensor([ids])).logits[0]


@pytest.mark.parametrize("backend", plain.BACKENDS)
def test_logits_and_greedy_tokens(folder, backend):
    model, theirs = plain.load(folder, backend), their_model(folder)
    torch.testing.assert_close(plain.logits(model, IDS), their_logits(theirs).detach(), atol=1e-4, rtol=0)
    wanted = theirs.generate(torch.tensor([IDS[:11]]), do_sample=False, max_new_tokens=12, eos_token_id=None)
    (completion,) = complete(model, [], [IDS[:11]], [0], Sampling(None, 1, 12, temperature=0), Plan(64))
    assert completion.ids == wanted[0, 11:].tolist()


@pytest.fixture(scope="module")
def unshared(folder, tmp_path_factory):
    """PEFT's model, with the gradient of SAMPLES' log-probs taken one whole sequence at a time."""
    adapter = tiny.write_adapter(tmp_path_factory.mktemp("adapter"), folder)
    theirs = PeftModel.from_pretrained(their_model(folder), adapter, is_trainable=True)
    for sample in SAMPLES:
        prompt, answer = sample.prompt_ids, sample.completion_ids
        logits = their_logits(theirs, prompt + answer)[len(prompt) - 1 : -1]
        logits.log_softmax(-1)[range(len(answer)), answer].sum().backward()
    return theirs


@pytest.mark.parametrize(
    ("backend", "plan"),
    [
        ("native", Plan(4096)),
        ("formula", Plan(24)),
        ("native", Plan(24, recompute_layers=3, recompute_prompts=True)),
    ],
    ids=["one pass", "in turns", "recomputed"],
)
def test_gradients_through_shared_prompts_are_those_of_separate_sequences(folder, unshared, backend, plan):
    model = plain.load(folder, backend)
    adapter = plain.on_device(tiny.random_adapter(model.shape), "cpu", trained=True)
    forward = ForwardPass(model, [adapter], plan)
    plain.backward(forward, SAMPLES)
    assert sum(x.requires_grad for x in unshared.parameters()) == 2 * len(adapter)
    for module, factors in adapter.items():
        for part, tensor in zip("AB", factors):
            name = f"base_model.model.{model.shape.names.in_peft(module)}.lora_{part}.default.weight"
            assert plain.relative_error(tensor.grad, unshared.get_parameter(name).grad) < 1e-4, name


def test_pefts_adapter_loads(folder, tmp_path):
    torch.manual_seed(0)
    tower = r".*(visual|vision_tower|multi_modal_projector|embed_vision|per_layer|_gate).*"
    base, targets = their_model(folder), "all-linear"
    if base.config.model_type in ("mixtral", "qwen3_moe"):  # that would take their routers too
        targets = [*PROJECTIONS, "w1", "w2", "w3"]
    settings = LoraConfig(
        r=2, lora_alpha=1, target_modules=targets, exclude_modules=tower, init_lora_weights=False
    )
    theirs = get_peft_model(base, settings)
    theirs.save_pretrained(tmp_path)
    model = plain.load(folder)
    got = plain.logits(model, IDS, [load_adapter(str(tmp_path), model.shape)])
    torch.testing.assert_close(got, their_logits(theirs).detach(), atol=1e-4, rtol=0)


def test_every_stage_runs_and_the_export_has_the_adapters_logits(folder, tmp_path):
    rows = [{"prompt": "Where is it?"}, {"prompt": "And when?"}]
    common = {"max_steps": 1, "batch_size": 2, "lora_r": 2, "learning_rate": 1e-2, "bf16": False}
    config = SFTConfig(model_name=str(folder), lora_dropout=0.1, output_dir=f"{tmp_path}/sft", **common)
    adapter = sft.train(config, [row | {"completion": "Here."} for row in rows])
    config = DPOConfig(sft_model_path=str(adapter), output_dir=f"{tmp_path}/dpo", **common)
    adapter = dpo.train(config, [row | {"chosen": "Here.", "rejected": "No."} for row in rows])
    sampling = {"num_generations": 2, "max_completion_length": 6, "test_size": 0}
    config = GRPOConfig(sft_model_path=str(adapter), output_dir=f"{tmp_path}/grpo", **common, **sampling)
    adapter = grpo.train(config, rows, [lambda completion_ids, **_: [ids[0] for ids in completion_ids]])
    (step,) = tiny.read_lines(adapter / "metrics.jsonl")
    assert step["grad_norm"] > 0 and step["sampler_gap"] < 1e-4

    merged = export(
        ExportConfig(sft_model_path=str(adapter), output_dir=f"{tmp_path}/merged", dtype="float32")
    )
    model = plain.load(folder)
    got = plain.logits(model, IDS, [load_adapter(str(adapter), model.shape)])
    # Rounding the merged weights to fp32 alone moves Qwen3.5's logits by up to 1.5e-4.
    torch.testing.assert_close(their_logits(their_model(merged)).detach(), got, atol=4e-4, rtol=0)
    assert (got - plain.logits(model, IDS)).abs().max() > 0.01
