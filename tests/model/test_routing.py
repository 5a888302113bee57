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


def test_a_sample_that_was_not_sampled_chooses_for_itself(load):
    policy = load()
    written = Sample([7, 8, 9], [10, 11])
    (alone,) = policy.logprobs([written])
    torch.testing.assert_close(policy.logprobs([*sampled(policy), written])[-1], alone)


def test_the_oldest_choices_go_first(load, monkeypatch):
    policy = load()
    first = sampled(policy)
    monkeypatch.setattr(routing, "MOST_BYTES", sum(each.nbytes for each in policy.routing.choices.values()))
    latest = sampled(policy, num_generations=1, max_completion_length=8)
    assert gap(policy, latest) < 1e-4 < gap(policy, first)
