"""What may differ between a graph's replay and the plain step, and when a workspace is built anew."""

import weakref
from dataclasses import replace

import pytest
import torch

from minirlhf.model.forward import ForwardPass
from minirlhf.model.lora import AdapterWithRows
from minirlhf.plan.memory import Plan
from minirlhf.policy import Policy
from minirlhf.sampling.scheduler import complete
from minirlhf.sampling.settings import Sampling
from minirlhf.sampling.workspace import Workspace
from tests import tiny
from tests.model import plain

PLAN = Plan(99, decode_rows=4, keep_cache=True)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return plain.load(tiny.write_model(tmp_path_factory.mktemp("model")))


def sample(model, workspace, rows, adapters=()):
    sampling = Sampling(None, rows, 9, draft_tokens=0)
    return complete(model, adapters, [[5]], [0], sampling, PLAN, workspace=workspace)


@pytest.mark.parametrize(("slot", "fails"), [(2, True), (3, False)], ids=["live", "padding"])
def test_a_replay_may_differ_only_in_its_padding_rows(model, slot, fails):
    def capture(step):
        def replay():
            step()
            workspace.graphs.batch.drawn.logprobs[slot] += 1

        return replay

    workspace = Workspace(capture)
    workspace.prepare(model, [], PLAN, slots=4, span=99, columns=8)
    sample(model, workspace, 3)
    assert workspace.graphs_failed == fails


def test_kept_graphs_hold_their_adapter_so_that_no_other_gets_its_id(model):
    workspace = Workspace(lambda step: step)
    adapter = AdapterWithRows(plain.on_device(tiny.random_adapter(model.shape), "cpu"), {})
    sample(model, workspace, 4, [adapter])
    alive = weakref.ref(adapter)
    del adapter
    assert alive() is not None
    workspace.release()
    assert alive() is None


@pytest.mark.parametrize("work", ["logprobs", "forward_backward"])
def test_the_kept_cache_is_the_first_thing_to_go_when_a_pass_runs_out_of_memory(work, tmp_path, monkeypatch):
    policy = Policy.load(tiny.write_model(tmp_path), lora_r=2, device="cpu", max_completion_length=4)
    policy.workspace = Workspace(lambda step: step)

    def call():
        [group] = policy.sample(["Why?"], num_generations=2)
        getattr(policy, work)(group, *[lambda _, logprobs: torch.cat(logprobs).sum()] * (work != "logprobs"))

    call()  # after which the plan has room for this work
    plan = policy.runtime.plan = replace(policy.runtime.plan, keep_cache=True)
    scores = ForwardPass.scores

    def without_room_for_the_cache(*arguments):
        if policy.workspace.graphs:
            raise torch.OutOfMemoryError
        return scores(*arguments)

    monkeypatch.setattr(ForwardPass, "scores", without_room_for_the_cache)
    call()
    assert policy.runtime.plan == replace(plan, keep_cache=False)
