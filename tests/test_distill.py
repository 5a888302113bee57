"""Distillation: its divergence against the plain formula, its teachers, and its runs."""

import json
import os
import shutil
import subprocess
import sys

import pytest
import torch

from minirlhf import distill
from minirlhf.data.beside import shares_weights
from minirlhf.distill import DistillConfig
from minirlhf.errors import UserError
from minirlhf.evaluation.settings import of_training
from minirlhf.exporting.card import stage_record
from minirlhf.jobs import check
from minirlhf.jobs.job import load_job
from minirlhf.launch.remote.rsync import lay_out
from minirlhf.launch.remote.staging import stage_job
from minirlhf.plan.memory import gpu_hardware
from minirlhf.policy import Policy, Sample
from tests import tiny, tiny_families, tiny_vision
from tests.model import plain
from tests.model.plain import relative_error, some_ids
from tests.rewards.test_judge import write_classifier
from tests.run.test_distributed import LOOPBACK, free_port
from tests.test_policy import gradient, learn, weights

EOS_IDS = [2, *range(200, 220)]
KEYS = {"lora_r": 4, "bf16": False, "device": "cpu", "max_completion_length": 6}
ROWS = [{"prompt": f"Name river {number}."} for number in range(8)]
HINTED = [row | {"privileged_context": "Say {Nile}."} for row in ROWS]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    base = tiny.write_model(folder / "base", "mistral", eos_token_id=EOS_IDS)
    return {
        "base": base,
        "adapter": tiny.write_adapter(folder / "adapter", base, seed=5),
        "larger": tiny.write_model(folder / "larger", "qwen3", seed=1, hidden_size=128, vocab_size=320),
    }


@pytest.fixture
def config(models, tmp_path):
    def config(teacher=None, output="run", **keys):
        named = {"teacher_model_name_or_path": models.get(teacher, teacher), "model_name": models["base"]}
        return DistillConfig(**{**KEYS, "batch_size": 4, "output_dir": tmp_path / output, **named, **keys})

    return config


def test_the_latest_run_can_teach_itself_but_is_no_named_teacher(config, models, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    first = shutil.copytree(models["adapter"], tmp_path / "runs/sft-0123456")
    (tmp_path / "runs/latest").symlink_to(first.name)
    with pytest.raises(UserError, match=r"would lead to this run.* Write runs/sft-0123456,"):
        load_job(config("runs/latest", "runs/latest"), ROWS)
    unnamed = config(output="runs/latest", sft_model_path="runs/latest", max_steps=1)
    run = distill.train(unnamed, HINTED)
    assert (tmp_path / "runs/latest").resolve() == run.resolve() != first
    assert of_training(unnamed).sft_model_path == str(run / "starting-adapter")


def formula(student, teacher, beta):
    def kl(first, second):
        return (first.exp() * (first - second)).sum(-1)

    if beta in (0, 1):
        return kl(student, teacher) if beta else kl(teacher, student)
    mixture = (beta * teacher.exp() + (1 - beta) * student.exp()).log()
    return beta * kl(teacher, mixture) + (1 - beta) * kl(student, mixture)


@pytest.mark.parametrize("name", ["larger", "adapter"])
@pytest.mark.parametrize(("beta", "kernels"), [(0, "formula"), (0.3, "auto"), (1, "auto")])
def test_divergences_and_their_gradient_are_the_formulas(models, name, beta, kernels):
    """With shared and hinted prompts, tool results between the tokens, a ragged chunk and a padded head."""
    policy = learn(
        Policy.load(models["base"], **KEYS, kernels=kernels, temperature=0.7, micro_batch_tokens=96)
    )
    teacher = policy.with_model(models[name])
    assert (teacher.model is policy.model) == (name == "adapter")
    samples = [
        Sample(some_ids(40, prompt), some_ids(length, length)) for prompt in (1, 2) for length in (70, 1, 9)
    ]
    samples[2].mask = [True, False, False, *[True] * 6]
    for sample in samples[3:]:
        sample.teacher_prompt_ids = some_ids(55, 3)

    def logprobs(model, prompt, sample):
        logits = plain.logits(model.model, prompt + sample.completion_ids, model.adapters)[
            len(prompt) - 1 : -1
        ]
        return (logits[sample.mask or slice(None), : policy.model.shape.vocab] / 0.7).log_softmax(-1)

    wanted = [
        formula(
            logprobs(policy, s.prompt_ids, s),
            logprobs(teacher, s.teacher_prompt_ids or s.prompt_ids, s),
            beta,
        )
        for s in samples
    ]
    torch.testing.assert_close(
        policy.logprobs(samples, teacher=teacher, beta=beta), wanted, atol=2e-5, rtol=0
    )
    policy.forward_backward(
        samples, lambda _, found: torch.cat(found).square().sum(), teacher=teacher, beta=beta
    )
    got = gradient(policy)
    policy.trainer().adapter.gradient.zero_()
    torch.cat(wanted).square().sum().backward()
    assert relative_error(got, gradient(policy)) < 1e-4


def test_a_capped_heads_divergence_is_the_formulas(tmp_path):
    student, teacher = (
        tiny_families.write_family(tmp_path / str(seed), "gemma4_text", seed=seed) for seed in (0, 1)
    )
    policy, sample = Policy.load(student, **KEYS), Sample(some_ids(9), some_ids(5, 1))
    other, ids = policy.with_model(teacher), sample.prompt_ids + sample.completion_ids
    p, q = (plain.logits(own.model, ids)[8:-1] for own in (policy, other))
    assert 1.5 < q.max() <= 2
    (got,) = policy.logprobs([sample], teacher=other)
    torch.testing.assert_close(got, formula(p.log_softmax(-1), q.log_softmax(-1), 1), atol=2e-5, rtol=0)
    torch.testing.assert_close(other.next_logits([ids[:9]], [3, 7]), q[:1, [3, 7]], atol=2e-5, rtol=0)


@pytest.mark.slow
def test_a_teacher_sees_the_images(config, tmp_path):
    student, teacher = (tiny_vision.write_vision_model(tmp_path / str(seed), seed=seed) for seed in (0, 1))
    tiny_vision.write_image(tmp_path / "0.png")
    rows = [row | {"images": [str(tmp_path / "0.png")]} for row in HINTED]
    folder = distill.train(config(teacher, model_name=student, max_steps=1), rows)
    assert tiny.read_lines(folder / "metrics.jsonl")[-1]["grad_norm"] > 0


def test_a_teacher_reads_a_shared_prompt_once(models, monkeypatch):
    policy = Policy.load(models["base"], **KEYS)
    teacher, read = policy.with_model(models["larger"]), []
    monkeypatch.setattr(
        teacher.model, "embed", lambda ids, real=teacher.model.embed: read.append(len(ids)) or real(ids)
    )
    policy.logprobs([Sample(some_ids(200), some_ids(5, seed)) for seed in range(8)], teacher=teacher)
    assert 200 <= sum(read) <= 200 + 8 * 5


def test_a_second_model_samples_as_it_does_alone(models):
    policy = learn(Policy.load(models["base"], **KEYS))
    beside, alone = policy.with_model(models["larger"]), Policy.load(models["larger"], **KEYS)
    assert beside.sample(["Why?"])[0][0].completion_ids == alone.sample(["Why?"])[0][0].completion_ids
    assert policy.runtime.planner.work.other_weights == alone.model.shape.parameters


@pytest.mark.parametrize(
    ("teacher", "rows", "keys"), [("larger", ROWS, {"teacher_use_4bit": True}), (None, HINTED, {})]
)
def test_the_held_out_divergence_falls(config, teacher, rows, keys):
    settings = config(teacher, max_steps=12, **keys)
    folder = distill.train(settings, rows[:6], eval_rows=rows[6:])
    first, last = tiny.read_lines(folder / "eval.jsonl")
    assert last["eval_loss"] < 0.95 * first["eval_loss"]
    assert "Nile" not in (folder / "completions.jsonl").read_text()


def test_the_card_names_the_teacher_and_not_its_path(config, models):
    record = stage_record({}, config("larger"), False, 1, [])
    assert record["settings"]["teacher_model_name_or_path"] == "larger"


def test_rewards_measure_and_teach_nothing(config):
    def brief(completions, **_):
        return [1 / (1 + len(text)) for text in completions]

    measured = distill.train(config("adapter", max_steps=2), ROWS[:6], [brief], eval_rows=ROWS[6:])
    bare = distill.train(config("adapter", "bare", max_steps=2), ROWS[:6])
    assert torch.equal(weights(measured), weights(bare))
    assert all(0 < line["eval_reward"] <= 1 for line in tiny.read_lines(measured / "eval.jsonl"))


def test_a_run_resumes_exactly_within_a_rollout_and_knows_its_teacher_by_content(config, models, tmp_path):
    keys = {"generation_batch_size": 8, "lr_scheduler_type": "constant"}
    whole = distill.train(config("larger", "whole", max_steps=4, **keys), HINTED)
    distill.train(config("larger", max_steps=1, **keys), HINTED)
    with pytest.raises(UserError, match="different run: teacher_model_name_or_path was"):
        distill.train(config("adapter", max_steps=4, **keys), HINTED)
    moved = shutil.copytree(models["larger"], tmp_path / "moved")
    assert torch.equal(weights(distill.train(config(moved, max_steps=4, **keys), HINTED)), weights(whole))


@pytest.mark.parametrize(
    ("prompt", "shown"),
    [
        ("Why?", "<|user|>\nGiven {Nile}: Why?\n"),
        (
            [{"role": r, "content": t} for r, t in [("user", "A"), ("assistant", "B"), ("user", "C")]],
            "Given {Nile}: C\n",
        ),
        ([{"role": "user", "content": [{"type": "text", "text": "Why?"}]}], "Given {Nile}: Why?\n"),
    ],
)
def test_only_the_teacher_sees_the_hint(config, prompt, shown):
    rows = [{"prompt": prompt, "Rule": "{Nile}"}, {"prompt": "No hint.", "Rule": None}]
    job = load_job(config(teacher_prompt_template="Given {rule}: {prompt}"), rows)
    (hinted,) = job.teacher.prompt_ids.values()
    decode = job.source.tokenizer.decode
    assert decode(hinted, skip_special=False).endswith(f"{shown}<|assistant|>\n")
    assert "Nile" not in decode(job.train[0].ids) + str(job.train[0].prompt)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({}, "the teacher would be the student itself"),
        ({"teacher": "base"}, "the teacher would be the student itself"),
        ({"teacher": "/no/such/teacher"}, "teacher_model_name_or_path: /no/such/teacher: no such folder"),
        (
            {"teacher_prompt_template": "{prompt} {hnt}"},
            "teacher_prompt_template names {hnt}, but row 1 has no",
        ),
        ({"teacher_prompt_template": "{privileged_context}"}, "teacher_prompt_template must be a text with"),
        ({"teacher": "adapter", "beta": 1.5}, "beta must be from 0 to 1"),
    ],
)
def test_a_job_with_no_usable_teacher_is_refused(config, keys, message):
    with pytest.raises(UserError, match=message):
        load_job(config(**keys), ROWS)


def test_another_tokenizer_is_refused_by_name(config, models, tmp_path):
    other = tiny.write_model(tmp_path / "other")
    content = json.loads((other / "tokenizer.json").read_text())
    vocab = content["model"]["vocab"]
    vocab["x"], vocab["y"] = vocab["y"], vocab["x"]
    (other / "tokenizer.json").write_text(json.dumps(content))
    message = f"the teacher {other} has another tokenizer than .*: its token .* is 'y', not 'x'"
    with pytest.raises(UserError, match=message):
        load_job(config(other), ROWS)
    policy = Policy.load(models["base"], **KEYS)
    with pytest.raises(UserError, match=message):
        policy.logprobs([Sample([1], [2])], teacher=policy.with_model(other))


def test_the_plan_counts_a_teachers_weights_unless_they_are_shared(config):
    def counted(*teacher, **keys):
        job = load_job(config(*teacher, **keys), HINTED)
        planner = check.planner(job, gpu_hardware(job.config, 2**34))
        return planner.work, planner.estimate(planner.choose())["teacher and reward models"]

    assert counted()[0].other_weights == counted("adapter")[0].other_weights == 0
    (plain_work, plain_bytes), (nf4_work, nf4_bytes) = (
        counted("larger"),
        counted("larger", teacher_use_4bit=True),
    )
    assert plain_work.other_weights == nf4_work.other_weights + nf4_work.other_nf4_weights
    assert plain_bytes - nf4_bytes == pytest.approx(3.5 * nf4_work.other_nf4_weights, rel=0.01)


def command_line(models, tmp_path, rows):
    (tmp_path / "rows.json").write_text(json.dumps(rows))
    return [f"model_name={models['base']}", f"dataset_path={tmp_path}/rows.json", "max_completion_length=6"]


def test_check_tells_the_stage_and_counts_the_teachers_hours(models, tmp_path, capsys):
    argv = command_line(models, tmp_path, HINTED)
    for keys in (
        [],
        [f"teacher_model_name_or_path={models['larger']}", "reward_funcs=length", "reward_target_length=3"],
    ):
        check.main([*argv, *keys, "--gpu", "a40"])
        said = capsys.readouterr().out
        assert "Stage: distill" in said and "\n  teacher: " in said and "teacher and reward models" in said
    with pytest.raises(UserError, match="--stage"):
        check.main([*argv, "reward_funcs=length", "reward_target_length=3"])


def test_a_launcher_sends_the_other_models_along(config, models, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    classifier = write_classifier(tmp_path / "rm")
    command_line(models, tmp_path, ROWS)
    keys = {
        "reward_funcs": ["judge", str(classifier)],
        "judge_criteria": ["Good?"],
        "dataset_path": "rows.json",
    }
    here = config("adapter", judge_model=models["larger"], **keys)
    lay_out(stage_job(here).files, tmp_path / "sent")
    stamps = {model.key: load_job(here).settings()[model.key] for model in load_job(here).beside}
    monkeypatch.chdir(tmp_path / "sent")
    there = load_job(check.config_of(["config.yaml"]))
    names = [name for model in there.beside for name in (model.source.base, model.source.adapter) if name]
    assert len(names) == 4 and not any(map(os.path.isabs, names))
    assert stamps.items() <= there.settings().items() and shares_weights(
        there.teacher.model.source, there.source
    )

    keys["reward_funcs"] = ["judge", "org/rm"]
    bundle = stage_job(
        config("org/teacher", judge_model="org/served", judge_url="http://localhost/v1", **keys)
    )
    assert bundle.hub_names == ["org/teacher", "org/rm"] and "openai" in bundle.packages


@pytest.mark.slow
def test_two_processes_train_as_one_does(models, tmp_path):
    argv = [*command_line(models, tmp_path, HINTED), f"teacher_model_name_or_path={models['larger']}"]
    argv += [
        "max_steps=2",
        "test_size=0.25",
        "bf16=false",
        "kernels=formula",
        "device=cpu",
        "logging_steps=1",
        "learning_rate=5e-4",  # the default follows one device's share of the step
    ]
    command = [sys.executable, "-m", "minirlhf.distill", *argv, "batch_size=2", f"output_dir={tmp_path}/two"]
    shared = {**os.environ, **LOOPBACK, "MASTER_PORT": free_port(), "WORLD_SIZE": "2"}
    ranks = [subprocess.Popen(command, env={**shared, "RANK": rank}) for rank in "01"]
    try:
        distill.main([*argv, "batch_size=4", f"output_dir={tmp_path}/one"])
        assert [rank.wait(200) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    for one, two in zip(
        *(tiny.read_lines(tmp_path / run / "metrics.jsonl") for run in ("one", "two")), strict=True
    ):
        for key in one.keys() & {"loss", "grad_norm", "eval_loss"}:
            assert two[key] == pytest.approx(one[key], rel=1e-3)
    assert "eval_loss" in one
