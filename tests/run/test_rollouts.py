"""overlap_rollouts and dynamic_sampling, in whole runs."""

import pytest
import torch

from minirlhf.errors import UserError
from minirlhf.grpo import GRPOConfig
from minirlhf.records import checkpoints
from tests import tiny
from tests.run.faults import stopped_after
from tests.test_grpo import lora_b, low_ids, run

VARIED = {"max_completion_length": 60, "max_steps": 6, "draft_tokens": 0}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return tiny.write_model(tmp_path_factory.mktemp("base"), "mistral", eos_token_id=[2, *range(200, 220)])


def completions(folder):
    return [(line["step"], line["completion"]) for line in tiny.read_lines(folder / "completions.jsonl")]


def test_with_still_weights_overlap_gives_the_same_completions_in_fewer_steps(base, tmp_path):
    apart = run(base, tmp_path / "apart", **VARIED, learning_rate=0)
    overlapped = run(base, tmp_path / "overlapped", **VARIED, learning_rate=0, overlap_rollouts=True)
    assert completions(tmp_path / "overlapped") == completions(tmp_path / "apart")
    assert overlapped[-1]["decode_steps"] < 0.7 * apart[-1]["decode_steps"]
    assert overlapped[-1]["prefill_tokens"] > apart[-1]["prefill_tokens"] > 0
    assert max(line["occupancy"] for line in apart) < 0.8
    assert overlapped[0]["staleness"] == 0 and {line["staleness_max"] for line in overlapped[1:]} <= {1, 2}
    seat_steps = sum(8 * line["completion_length"] / line["occupancy"] for line in apart)
    assert seat_steps == pytest.approx(8 * apart[-1]["decode_steps"])


def test_a_stale_tokens_ratio_is_against_the_policy_that_sampled_it(base, tmp_path):
    gaps = []

    def loss(logprobs, old_logprobs, advantages):
        gaps.append((logprobs - old_logprobs).detach().abs())
        return -logprobs * advantages

    settings = {"overlap_rollouts": True, "max_staleness": 1, "learning_rate": 0.02, "loss_func": loss}
    lines = run(base, tmp_path, **VARIED | {"max_steps": 3}, **settings, micro_batch_tokens=9999)
    assert gaps[0].max() < 1e-4 < gaps[1].max() and max(line["staleness_max"] for line in lines) == 1
    assert any((gap < 1e-4).any() for gap in gaps[1:])  # tokens that came after the update


def count(a: int) -> int:
    """Adds one.

    Args:
        a: A number.
    """
    return a + 1


@pytest.mark.parametrize("more", [{}, {"dynamic_sampling": True, "draft_tokens": 2}, {"tools": [count]}])
@pytest.mark.slow
def test_a_resumed_run_goes_on_with_its_unfinished_rows(base, tmp_path, more):
    settings = VARIED | {"overlap_rollouts": True, "max_steps": 4} | more

    def reward(completion_ids, **_):
        return [float(value > 0.6) for value in low_ids(completion_ids)] if more else low_ids(completion_ids)

    run(base, tmp_path / "whole", reward, **settings)
    with stopped_after(2):
        run(base, tmp_path / "broken", reward, **settings)
    begun = checkpoints.read_state(tmp_path / "broken/checkpoint-2")["policy"]["begun"]
    assert any(not row["completion"]["finished"] for row in begun.values())
    run(base, tmp_path / "broken", reward, **settings)
    assert completions(tmp_path / "broken") == completions(tmp_path / "whole")
    assert torch.equal(lora_b(tmp_path / "broken"), lora_b(tmp_path / "whole"))


def test_overlap_is_refused_with_an_environment():
    with pytest.raises(UserError, match="overlap_rollouts cannot be used with environment_factory"):
        GRPOConfig(overlap_rollouts=True, environment_factory="game.py:Game")


def test_equal_groups_are_replaced_up_to_the_limit(base, tmp_path):
    def rivers_only(prompts, completion_ids, **_):
        return [score * ("river" in prompt) for prompt, score in zip(prompts, low_ids(completion_ids))]

    lines = run(
        base, tmp_path / "some", rivers_only, dynamic_sampling=True, max_resample_times=9, max_steps=3
    )
    logged = tiny.read_lines(tmp_path / "some/completions.jsonl")
    assert all(("sea" in line["prompt"]) == line.get("replaced", False) for line in logged)
    assert len(logged) == 4 * sum(2 + line["replaced_groups"] for line in lines) > 24

    def hopeless(completions, **_):
        return [0.0] * len(completions)

    (line,) = run(base, tmp_path / "all", hopeless, dynamic_sampling=True, max_steps=1)
    assert (line["replaced_groups"], line["grad_norm"]) == (2 * 3, 0)
