"""The shipped Mistral-7B configs load, chain, and fit a 48 GB GPU with every row at its length limit."""

import json
from dataclasses import replace
from pathlib import Path

import pytest

from minirlhf.config import METHODS
from minirlhf.config.loading import load_config
from minirlhf.jobs import check
from minirlhf.jobs.job import load_job
from minirlhf.plan.architecture import read_architecture
from minirlhf.plan.memory import gpu_hardware
from tests.tiny_tokenizer import write_tokenizer

FOLDER = Path(__file__).resolve().parents[2] / "configs"
MISTRAL = {
    "model_type": "mistral",
    "torch_dtype": "bfloat16",
    "vocab_size": 32768,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "sliding_window": None,
    "rms_norm_eps": 1e-5,
    "rope_theta": 1e6,
}
# Each digit is a token of the test tokenizer, and a BOS and an EOS are added.
LONGEST = {
    "sft": {"prompt": "1" * 511, "completion": "2" * 511},
    "dpo": {"prompt": "1", "chosen": "2" * 1021, "rejected": "3" * 1021},
    "grpo": {"prompt": "1" * 511, "answer": 1},
}


def shipped(stage):
    return load_config(METHODS[stage], [str(FOLDER / f"mistral-7b-{stage}.yaml")])


@pytest.fixture
def model(tmp_path):
    write_tokenizer(tmp_path, chat=False)
    (tmp_path / "config.json").write_text(json.dumps(MISTRAL))
    return tmp_path


def test_the_distillation_config_fits_beside_its_teacher(model):
    (model / "rows.json").write_text(json.dumps([LONGEST["grpo"] | {"privileged_context": "1"}] * 64))
    keys = [f"model_name={model}", f"dataset_path={model}/rows.json", "sft_model_path=null", "test_size=0"]
    assert shipped("distill").teacher_model_name_or_path == shipped("grpo").output_dir
    keys += [f"teacher_model_name_or_path={model}", "teacher_use_4bit=false", "prompt_template="]
    job = load_job(check.config_of([str(FOLDER / "mistral-7b-distill.yaml"), *keys]))
    planner = check.planner(job, gpu_hardware(job.config, 45 * 2**30))
    assert planner.work.other_weights > 7e9 and planner.choose().recompute_layers == 0


def test_each_stage_starts_from_the_one_before():
    sft, dpo, grpo = map(shipped, LONGEST)
    assert [sft.output_dir, dpo.output_dir] == [dpo.sft_model_path, grpo.sft_model_path]
    assert sft.model_name == dpo.model_name == grpo.model_name


@pytest.mark.parametrize(("stage", "tokens"), [("sft", 1024), ("dpo", 2046), ("grpo", 1536)])
def test_the_memory_plan_fits(model, stage, tokens):
    (model / "rows.json").write_text(json.dumps([LONGEST[stage]] * 64))
    keys = [f"model_name={model}", f"dataset_path={model}/rows.json", "sft_model_path=null", "test_size=0"]
    job = load_job(check.config_of([str(FOLDER / f"mistral-7b-{stage}.yaml"), *keys, "prompt_template="]))
    frozen = sum(shipped(name).lora_r for name in list(LONGEST)[: list(LONGEST).index(stage)])
    job = replace(job, source=replace(job.source, adapter_rank=frozen))
    planner = check.planner(job, gpu_hardware(job.config, 44 * 2**30))  # a little under 48e9 bytes
    plan = planner.choose()
    assert job.stage == stage and planner.work.nf4 and planner.work.row_tokens == tokens
    assert planner.peak(plan) < 44 * 2**30 and plan.recompute_layers == 0
    if stage == "grpo":
        assert plan.decode_rows == job.sizes(1).rollout == 64


def test_that_shape_is_mistrals(model, shared):
    assert read_architecture(model) == read_architecture(shared / "mistral-7b-v0.3")
