"""A mixture trains on its sampler's experts. Here every choice is tipped, as rounding tips a few."""

from dataclasses import replace

import pytest
import torch

from minirlhf.model import routing
from minirlhf.policy import Policy, Sample
from minirlhf.sampling.cache import Cache
from minirlhf.sampling.workspace import Workspace
from tests.tiny_families import write_family

PROMPTS = [
    f"You are a guide to the rivers of the world. {question}" for question in ("Why?", "How far is it?")
]
KEYS = {"lora_r": 2, "bf16": False, "device": "cpu", "max_completion_length": 40, "num_generations": 3}


@pytest.fixture
def load(tmp_path, monkeypatch):
    def load(family="mixtral", **keys):
        policy = Policy.load(write_family(tmp_path, family), **KEYS | keys)
        policy.tipped = lambda experts: (experts + 1) % policy.model.shape.experts.number

        def note_choice(cache, kv_slots, layer, experts, real=Cache.note_choice):
            return real(cache, kv_slots, layer, policy.tipped(experts))

        monkeypatch.setattr(Cache, "note_choice", note_choice)
        return policy

    return load


def sampled(policy, **keys):
    return [sample for group in policy.sample(PROMPTS, **keys) for sample in group]


def gap(policy, samples, **keys):
    wanted = torch.tensor([logprob for sample in samples for logprob in sample.logprobs])
    return (torch.cat(policy.logprobs(samples, **keys)) - wanted).abs().max()


def nll(samples, logprobs):
    return -torch.cat(logprobs).sum()


@pytest.mark.parametrize("family", ["mixtral", "qwen3_moe", "granitemoe", "qwen3_5_moe"])
def test_logprobs_are_the_samplers_until_the_weights_change(load, family):
    policy = load(family)
    samples = sampled(policy)
    assert gap(policy, samples) < 1e-4
    policy.forward_backward(samples, nll)
    assert gap(policy, samples, reference=True) > 1e-3
    policy.optim_step(learning_rate=0)
    assert gap(policy, samples) > 1e-3


@pytest.mark.parametrize("way", ["drafts", "graphs", "preempted", "split"])
def test_the_choices_follow_their_tokens(load, way):
    policy = load(draft_tokens=3 if way == "drafts" else 0)
    policy.workspace = Workspace((lambda step: step) if way == "graphs" else None)
    policy.logprobs(sampled(policy))  # after which the plan has room for this work
    changes = {"preempted": {"cache_tokens": 150}, "split": {"micro_batch_tokens": 48}}
    policy.runtime.plan = replace(policy.runtime.plan, **changes.get(way, {}))
    assert gap(policy, sampled(policy)) < 1e-4


def test_the_gradient_is_that_of_the_model_which_chooses_so(load, monkeypatch):
    policy = load()
    samples, gradient = sampled(policy), policy.trainer().adapter.gradient
    policy.forward_backward(samples, nll)
    replayed = gradient.clone()
    policy.optim_step(learning_rate=0)
    monkeypatch.setattr(routing, "own_choice", lambda layer, experts: policy.tipped(experts))
    policy.forward_backward(samples, nll)
    torch.testing.assert_close(replayed, gradient)


@pytest.mark.parametrize("answer", [[3, 4, 5], [299, 299]])
def test_a_written_answer_and_the_sampled_ones_of_its_prompt_leave_each_other_alone(load, answer):
    policy = load()
    samples = sampled(policy)
    written = Sample(samples[0].prompt_ids, answer)
    apart = [*policy.logprobs(samples), *policy.logprobs([written])]
    torch.testing.assert_close(policy.logprobs([*samples, written]), apart)


def test_tokens_that_the_sampler_has_not_read_choose_for_themselves(load):
    policy, written = load(), Sample([7, 8, 9], [10, 11])
    before = policy.logprobs([written])
    torch.testing.assert_close(policy.logprobs([*sampled(policy), written])[-1:], before)


def test_a_saved_state_goes_on_as_a_loaded_one_does(load, tmp_path):
    policy = load()
    samples = sampled(policy)
    policy.save_state(tmp_path / "state")
    unbroken = policy.logprobs(samples)
    policy.load_state(tmp_path / "state")
    torch.testing.assert_close(policy.logprobs(samples), unbroken)


def test_the_oldest_choices_go_first(load):
    policy = load()
    first = sampled(policy)
    policy.routing.room = 0
    latest = sampled(policy, num_generations=1, max_completion_length=8)
    assert gap(policy, latest) < 1e-4 < gap(policy, first)
    assert not policy.workspace.counts.routing.choices
