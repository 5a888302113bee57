"""The time estimate, for BioRLHF's GRPO job: 577 prompts of 60 tokens on Mistral-7B in NF4."""

import json
import math
import random
from dataclasses import replace
from statistics import fmean

import pytest

from minirlhf.errors import UserError
from minirlhf.jobs import check
from minirlhf.jobs.estimate import Estimate
from minirlhf.jobs.job import load_job
from minirlhf.plan.gpus import GPUS
from minirlhf.plan.rollout_time import SIGMA, Lengths, overlapped_work
from tests.config.test_shipped import MISTRAL
from tests.tiny_tokenizer import write_tokenizer

GRPO = (
    "reward_funcs=final_number num_generations=16 generation_batch_size=16 batch_size=8 num_iterations=2 "
    "beta=0.02 max_completion_length=1024 use_4bit=true draft_tokens=0"
)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("estimate")
    write_tokenizer(folder, chat=False)
    (folder / "config.json").write_text(json.dumps(MISTRAL))
    questions = [f"{number:03}"[::-1] + "1" * 56 for number in range(577)]
    files = {
        "grpo": [{"prompt": question, "answer": 1} for question in questions],
        "examples": [{"prompt": "2" * 900 + question, "answer": 1} for question in questions[:64]],
        "sft": [{"prompt": question, "completion": "2" * 139} for question in questions],
        "dpo": [{"prompt": question, "chosen": "2" * 69, "rejected": "3" * 69} for question in questions],
    }
    for name, rows in files.items():
        (folder / f"{name}.json").write_text(json.dumps(rows))
    return folder


def keys(folder, data="grpo"):
    return [f"model_name={folder}", f"dataset_path={folder}/{data}.json", "prompt_template="]


def estimate(folder, changes="", gpu="a40", data="grpo", processes=1):
    settings = dict(pair.split("=") for pair in f"{GRPO} {changes}".split())
    job = load_job(check.config_of([*keys(folder, data), *map("=".join, settings.items())]))
    return Estimate(replace(job, source=replace(job.source, adapter_rank=64)), GPUS[gpu], processes)


def test_the_lengths_are_those_of_a_simulation():
    draw, lengths = random.Random(0), Lengths(300, 1024)
    groups = [
        [min(1024, draw.lognormvariate(math.log(300) - SIGMA**2 / 2, SIGMA)) for _ in range(16)]
        for _ in range(2000)
    ]
    assert lengths.mean == pytest.approx(fmean(map(fmean, groups)), rel=0.01)
    assert lengths.longest(16) == pytest.approx(fmean(map(max, groups)), rel=0.01)
    assert Lengths(300, 8).mean == pytest.approx(8)


def test_the_schedule_of_overlapping_rollouts():
    """The first rollout takes 10 steps. The second waits for its row of 20, which began at step 2."""
    work = overlapped_work([2, 10, 20, 3, 50, 50], rows=2, slots=2, max_staleness=1)
    assert (work.steps.total(), work.prefilled_again) == (22, 8)
    # With slots to spare, the third rollout still may not begin before the first is complete.
    work = overlapped_work([2, 10, 20, 3, 50, 50], rows=2, slots=9, max_staleness=1)
    assert (+work.steps, work.prefilled_again) == ({4: 2, 3: 1 + 10, 2: 7}, 10)


def test_the_job_on_an_a40(folder):
    """By hand: 577 rollouts of 730 steps of 12 ms, and 4 training passes of 0.8 s and 3 of 0.37 s."""
    outcome = estimate(folder).outcome()
    assert outcome.tokens == pytest.approx(577 * 16 * 298, rel=0.01)
    by_hand = {"sampling": 730 * 0.012, "log-probs": 3 * 0.37, "training": 4 * 0.8}
    assert outcome.seconds == pytest.approx({phase: 577 * each for phase, each in by_hand.items()}, rel=0.06)


@pytest.mark.parametrize("gpu", GPUS)
def test_each_card_gives_a_range(folder, gpu):
    low, likely, high = estimate(folder, gpu=gpu).hours()
    assert 0 < low < likely < high


@pytest.mark.parametrize(
    ("change", "phase", "least", "most"),
    [
        ("draft_tokens=null", "sampling", 0.9, 0.99),
        ("generation_batch_size=64", "sampling", 0.3, 0.5),
        ("overlap_rollouts=true", "sampling", 0.4, 0.5),
        ("dynamic_sampling=true", "sampling", 1.5, 1.5),
        ("beta=0", "log-probs", 0.33, 0.34),
        ("num_iterations=1", "training", 0.5, 0.5),
        ("kernels=formula", "sampling", 2, 5),
    ],
)
def test_a_setting_moves_its_phase(folder, change, phase, least, most):
    before, after = (estimate(folder, changes).outcome().seconds[phase] for changes in ("", change))
    assert least <= round(after / before, 3) <= most


def test_overlap_slots_the_next_rollouts_rows_on_a_gpu(folder):
    assert estimate(folder).speed().plan.decode_rows == 16
    assert estimate(folder, "overlap_rollouts=true").speed().plan.decode_rows == 48


def test_a_start_that_prompts_share_is_counted_once(folder):
    shared, apart = (
        estimate(folder, f"num_generations=2 max_completion_length=16 {change}", data="examples").outcome()
        for change in ("", "share_prefixes=false")
    )
    assert shared.seconds["training"] < 0.4 * apart.seconds["training"]


def test_the_advice_gives_the_hours_that_it_promises(folder):
    advice, hours = estimate(folder, "kernels=formula generation_batch_size=256").best_advice()
    assert (advice.key, advice.value) == ("kernels", "auto")
    assert hours == estimate(folder, "generation_batch_size=256").outcome().hours


@pytest.mark.parametrize("stage", ["sft", "dpo"])
def test_check_prints_it_for_the_other_stages(folder, capsys, stage):
    check.main([*keys(folder, stage), "batch_size=1", "--gpu", "A40"])
    text = capsys.readouterr().out
    assert "memory plan" in text and "This is an estimate" in text and "about 115,000" in text


def test_a_known_length_replaces_the_guess(folder, capsys):
    check.main([*keys(folder), *GRPO.split(), "--gpu", "h100", "--mean-completion", "100"])
    text = capsys.readouterr().out
    assert "about 923,000 sampled" in text and "guess" not in text and "To shorten it most" in text


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--gpu a41", "must be one of a40, a100"),
        ("--gpu a40 --mean-completion nan", "from 1 to"),
        ("--mean-completion 9", "needs --gpu"),
        ("--gpu t4 --gpu-memory 2", "needs at least"),
    ],
)
def test_refusals(folder, flags, message):
    with pytest.raises(UserError, match=message):
        check.main([*keys(folder), *GRPO.split(), *flags.split()])
