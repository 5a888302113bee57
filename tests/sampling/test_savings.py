"""Shared starts, drafts, a small cache, pauses and overlap each save work, and none changes a completion."""

import threading
from concurrent.futures import Future
from dataclasses import replace

import pytest
import torch

from minirlhf.kernels.head import draw
from minirlhf.model.decoder import Decoder, Layer
from minirlhf.plan.memory import Plan
from minirlhf.sampling import cache, drafts, scheduler
from minirlhf.sampling.workspace import Workspace
from minirlhf.turns.conversation import Reply
from tests import tiny
from tests.model import plain
from tests.model.plain import some_ids
from tests.sampling.test_scheduler import PROMPTS, SAMPLING, SEEDS, adapters, assert_same, complete

NO_DRAFTS = replace(SAMPLING, draft_tokens=0)
REPLAYED = pytest.mark.parametrize("capture", [None, lambda step: step], ids=["plain", "replayed"])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    window = {"use_sliding_window": True, "sliding_window": 6, "max_window_layers": 1}
    return tiny.write_model(tmp_path_factory.mktemp("model"), "qwen2", **window)


@pytest.fixture(scope="module")
def model(folder):
    return plain.load(folder)


def counted(model, *arguments, capture=None, **options):
    workspace = Workspace(capture)
    return complete(model, *arguments, workspace=workspace, **options), workspace.counts


@pytest.mark.parametrize("backend", plain.BACKENDS)
@pytest.mark.parametrize("rows", [1, 4, 100])
def test_each_shared_start_is_prefilled_once(folder, backend, rows):
    model, system, examples = plain.load(folder, backend), some_ids(150, 7), some_ids(9, 8)
    prompts = [
        system + examples + [10, 11, 12],
        [*system, 3, 4],
        [5, 5, 5],
        system + examples + [13, 14],
        system,
    ]
    plan = Plan(32, decode_rows=rows)
    apart, apart_counts = counted(model, SAMPLING, replace(plan, share_prefixes=False), prompts)
    shared, counts = counted(model, SAMPLING, plan, prompts)
    assert_same(shared, apart)
    assert apart_counts.prefill_tokens == sum(len(prompt) - 1 for prompt in prompts)
    assert counts.prefill_tokens == 150 + 9 + 2 + 1 + 2 + 1
    wanted = plain.logprobs(model, prompts[0], shared[0].ids, adapters(model), SAMPLING.temperature)
    assert shared[0].logprobs == pytest.approx(wanted.tolist(), abs=1e-4)


@REPLAYED
@pytest.mark.parametrize("backend", plain.BACKENDS)
@pytest.mark.slow
def test_drafts_save_steps_and_change_no_completion(folder, backend, capture):
    model = plain.load(folder, backend)
    cold = replace(NO_DRAFTS, temperature=0.1, max_tokens=30, eos_ids=frozenset([2]))  # so that rows repeat
    plan = Plan(99, decode_rows=2)
    wanted, plain_counts = counted(model, cold, plan)
    got, counts = counted(model, replace(cold, draft_tokens=3), plan, capture=capture)
    assert_same(got, wanted)
    assert [c.entropy for c in got] == pytest.approx([c.entropy for c in wanted], abs=1e-2)
    assert counts.decode_steps < 0.8 * plain_counts.decode_steps


def test_drafts_come_from_the_longest_known_suffix():
    phrases = drafts.Phrases([1, 2, 3, 4, 9, 3, 5])
    assert phrases.guess([7, 2, 3], 2) == [4, 9] and phrases.guess([7, 3], 1) == [5]
    phrases.update(0, [1, 2, 3, 4, 9, 3, 5, 20, 21])
    assert phrases.guess([20], 1) == [21]


def test_a_draft_is_the_commonest_continuation_and_in_a_tie_the_latest():
    assert drafts.Phrases([1, 2, 7, 1, 2, 8, 1, 3]).guess([9, 1], 2) == [2, 8]


def test_left_to_itself_drafting_needs_free_slots_and_accepted_guesses():
    assert [drafts.DraftRule(None, "cpu").drafts(slots, 0) for slots in (1, 2, 4)] == [0, 0, 0]
    rule = drafts.DraftRule(None, "cuda")
    assert [rule.drafts(slots, 0) for slots in (4, 16, 32, 64)] == [4, 3, 1, 0]
    rule.note([1, 0] * 16, 10)
    assert rule.drafts(4, 11) == 4
    rule.note([0] * 32, 20)
    assert (rule.drafts(4, 21), rule.drafts(4, 20 + drafts.REST_STEPS)) == (0, 4)


@REPLAYED
def test_a_full_cache_makes_rows_give_way_and_changes_no_completion(model, capture, monkeypatch):
    endless = replace(NO_DRAFTS, max_tokens=90, eos_ids=frozenset())
    wanted, roomy = counted(model, endless, prompts=PROMPTS[:2], seeds=SEEDS[:2])
    sizes, allocate = [], cache.Cache.allocate
    monkeypatch.setattr(cache.Cache, "allocate", lambda c, n: (allocate(c, n), sizes.append(c.capacity))[0])
    plan = Plan(99, decode_rows=6, cache_tokens=250)
    got, counts = counted(model, endless, plan, PROMPTS[:2], SEEDS[:2], capture=capture)
    assert_same(got, wanted)
    assert max(sizes) <= 250 and counts.prefill_tokens > roomy.prefill_tokens


def test_the_cache_follows_the_tokens_and_not_the_length_limit(model, monkeypatch):
    sizes, allocate = [], cache.Cache.allocate
    monkeypatch.setattr(cache.Cache, "allocate", lambda c, n: (allocate(c, n), sizes.append(c.capacity))[0])
    completions = complete(model, replace(NO_DRAFTS, max_tokens=5000))
    assert max(sizes) < 2 * sum(len(c.ids) + 32 for c in completions) < 5000


class Scripted:
    """Replies to two turns, after a delay."""

    def __init__(self, number, delay=0.0):
        self.replies, self.delay, self.turns = [some_ids(4, number), some_ids(2, number + 50)], delay, []

    def respond(self, turn_ids, room):
        self.turns.append(turn_ids)
        if not self.replies:
            return None
        future = Future()
        threading.Timer(self.delay, future.set_result, [Reply(self.replies.pop(0))]).start()
        return future


@REPLAYED
@pytest.mark.parametrize("backend", plain.BACKENDS)
def test_a_paused_row_has_the_logprobs_of_one_pass_and_is_prefilled_once(folder, backend, capture):
    model, sampling = plain.load(folder, backend), replace(SAMPLING, max_tokens=30)
    scripts = [Scripted(number) for number in range(15)]
    got, counts = counted(model, sampling, Plan(99, decode_rows=4), conversations=scripts, capture=capture)
    replied = 0
    for index, completion in enumerate(got):
        mask = torch.tensor(completion.sampled or [True] * len(completion.ids))
        whole = plain.logprobs(
            model, PROMPTS[index // 3], completion.ids, adapters(model), sampling.temperature
        )
        assert completion.logprobs == pytest.approx(whole[mask].tolist(), abs=1e-4)
        turns = [token for turn in scripts[index].turns for token in turn]
        assert torch.tensor(completion.ids)[mask].tolist()[: len(turns)] == turns
        replied += int((~mask).sum())
    assert replied > 30 and {c.truncated for c in got} == {False, True}
    assert counts.prefill_tokens <= sum(len(prompt) - 1 for prompt in PROMPTS[:4]) + replied


def test_on_a_cpu_the_order_of_replies_changes_no_bit(model):
    def run(delay):
        return complete(model, conversations=[Scripted(number, delay(number)) for number in range(15)])

    assert run(lambda number: 0.002 * number) == run(lambda number: 0.002 * (15 - number))


@REPLAYED
def test_rows_that_fill_free_slots_go_on_where_they_stopped(model, capture):
    sampling, plan = replace(NO_DRAFTS, max_tokens=40), Plan(99, decode_rows=4)
    first = complete(model, sampling, plan, needed=2, capture=capture)
    assert all(c.finished for c in first[:6]) and any(c.ids and not c.finished for c in first[6:])
    assert_same(complete(model, sampling, plan, earlier=first, capture=capture), complete(model, sampling))


def test_graphs_and_buffers_last_and_follow_the_adapters(model):
    captures, both = [], adapters(model)
    workspace = Workspace(lambda step: captures.append(step) or step)
    plan = Plan(99, decode_rows=4, keep_cache=True)

    def sample(**options):
        return scheduler.complete(model, both, PROMPTS, SEEDS, NO_DRAFTS, plan, **options)

    before = sample(workspace=workspace)
    for factors in both[0].values():
        factors.b.mul_(3)
    after = sample(workspace=workspace)
    assert_same(after, sample())
    assert len(captures) == 1 and after != before
    complete(model, plan=replace(plan, cuda_graphs=False), capture=captures.append)
    assert len(captures) == 1


def test_a_changed_python_layer_switches_the_one_call_step_off(tmp_path, monkeypatch, capsys):
    model = plain.load(tiny.write_model(tmp_path, "llama", intermediate_size=128), "native")
    complete(model)
    assert model.ops.join_layers and not capsys.readouterr().err

    def without_rope(layer, context, real=Layer.rotation):
        return None if layer.index == 1 else real(layer, context)

    monkeypatch.setattr(Layer, "rotation", without_rope)
    first = complete(model)[0]
    assert "differs from this model's Python layers" in capsys.readouterr().err
    wanted = plain.logprobs(model, PROMPTS[0], first.ids, adapters(model), SAMPLING.temperature)
    assert first.logprobs == pytest.approx(wanted.tolist(), abs=1e-4)


def test_min_p_and_the_entropy():
    chances = torch.tensor([0.04, 0.5, 0.3, 0.06, 0.1])
    drawn = draw(
        chances.log().expand(900, -1), torch.linspace(0, 1 - 2**-24, 900)[:, None], 1.0, 0, 1.0, 0.15
    )
    assert drawn.tokens[:, 0].bincount().tolist() == pytest.approx([0, 500, 300, 0, 100], abs=1)
    torch.testing.assert_close(drawn.entropies, -(chances * chances.log()).sum().expand(900, 1))


@pytest.mark.parametrize("backend", plain.BACKENDS)
def test_rows_that_are_equal_so_far_are_computed_once(folder, backend, monkeypatch):
    model, rows = plain.load(folder, backend), []
    cold = replace(NO_DRAFTS, temperature=0.3, count=6, max_tokens=12)  # so that rows part one by one
    plan = Plan(99, decode_rows=99)
    wanted, _ = counted(model, cold, plan, capture=lambda step: step)  # a graph computes every row

    def logits(decoder, hidden, real=Decoder.logits):
        rows.append(len(hidden))
        return real(decoder, hidden)

    monkeypatch.setattr(Decoder, "logits", logits)
    got, _ = counted(model, cold, plan)
    assert_same(got, wanted)
    prefixes = {(*PROMPTS[at // 6], *c.ids[:end]) for at, c in enumerate(got) for end in range(len(c.ids))}
    assert sum(rows) == len(prefixes) < sum(len(each.ids) for each in got)
