"""Decoding from forked recurrent states, against one whole forward pass a completion."""

from dataclasses import replace

import pytest
import torch

from minirlhf.plan.memory import Plan
from minirlhf.sampling.recurrent_cache import RecurrentCache
from tests.model import plain
from tests.model.plain import some_ids
from tests.sampling.test_savings import Scripted, counted
from tests.sampling.test_scheduler import PROMPTS, SAMPLING, adapters, assert_same, complete
from tests.tiny_families import write_family


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_family(tmp_path_factory.mktemp("model"), "qwen3_5_text")


@pytest.fixture(scope="module")
def model(folder):
    return plain.load(folder)


def assert_as_in_one_pass(model, completions, prompts=PROMPTS, tolerance=1e-4):
    for index, completion in enumerate(completions):
        prompt = prompts[index // SAMPLING.count]
        whole = plain.logprobs(model, prompt, completion.ids, adapters(model), SAMPLING.temperature).tolist()
        sampled = completion.sampled or [True] * len(whole)
        wanted = [value for value, is_sampled in zip(whole, sampled) if is_sampled]
        assert completion.logprobs == pytest.approx(wanted, abs=tolerance)


@pytest.mark.parametrize("backend", plain.BACKENDS)
@pytest.mark.parametrize(("nf4", "slots"), [(False, 100), (True, 4)])
@pytest.mark.slow
def test_cached_equals_recomputed(folder, backend, nf4, slots):
    model = plain.load(folder, backend, nf4=nf4)
    assert_as_in_one_pass(model, complete(model, plan=Plan(16, decode_rows=slots)))


@pytest.mark.parametrize("backend", plain.BACKENDS)
def test_16_bit_sampling_stays_near_the_fp32_scorer(folder, model, backend):
    assert_as_in_one_pass(model, complete(plain.load(folder, backend, torch.bfloat16)), tolerance=0.5)


def test_a_whole_prompt_is_prefilled_once_and_neither_parts_nor_drafts_are_used(model):
    prompts = [some_ids(20), some_ids(20) + some_ids(5, 1), some_ids(20)]
    completions, counts = counted(model, replace(SAMPLING, draft_tokens=3), prompts=prompts, seeds=[1, 2, 3])
    assert counts.prefill_tokens == 19 + 24
    assert_as_in_one_pass(model, completions, prompts)


@pytest.mark.parametrize("cache_tokens", [0, 90])
@pytest.mark.slow
def test_rows_that_pause_for_a_reply_or_give_way_keep_their_past(model, cache_tokens):
    sampling, plan = replace(SAMPLING, max_tokens=40), Plan(99, decode_rows=4, cache_tokens=cache_tokens)
    completions = complete(model, sampling, plan, conversations=[Scripted(number) for number in range(15)])
    assert any(completion.sampled for completion in completions)
    assert_as_in_one_pass(model, completions)


@pytest.mark.parametrize("converses", [False, True])
def test_graphs_give_the_same_completions_while_rows_leave_pause_and_join(model, converses, capsys):
    """A captured step is a closure with fixed arguments, so calling it later is what a replay does."""
    captured = []

    def run(capture):
        conversations = [Scripted(number) for number in range(15)] if converses else None
        return complete(model, plan=Plan(99, decode_rows=7), capture=capture, conversations=conversations)

    completions = run(lambda step: captured.append(step) or step)
    assert len(captured) == 2 and capsys.readouterr().err == ""  # for 7 slots and for 4
    assert any(completion.sampled for completion in completions) == converses
    assert_same(completions, run(None))
    assert_as_in_one_pass(model, completions)


def test_a_graph_that_fails_its_check_leaves_the_states_as_they_were(model, capsys):
    assert_same(complete(model, capture=lambda step: lambda: None), complete(model))
    assert "CUDA graphs failed" in capsys.readouterr().err


def test_unfinished_rows_go_on_where_they_stopped(model):
    earlier = complete(model, needed=1)
    assert any(each.ids and not each.finished for each in earlier)
    assert_same(complete(model, earlier=earlier), complete(model))


def test_states_are_held_only_for_slots_and_their_prompts(model, monkeypatch):
    held, slot = [], RecurrentCache.place
    monkeypatch.setattr(
        RecurrentCache, "place", lambda *given: held.append(len(given[0].states)) or slot(*given)
    )
    prompts = [some_ids(3, seed) for seed in range(12)]
    complete(model, plan=Plan(99, decode_rows=3), prompts=prompts, seeds=range(12))
    assert 3 < max(held) <= 6
