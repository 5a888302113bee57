"""Episodes through the real engine, in GRPO, eval and check, on a tiny model that has learnt to call."""

import asyncio
import random
import time
from pathlib import Path

import pytest
from safetensors.torch import load_file

from minirlhf import distill, grpo, policy
from minirlhf.eval import evaluate
from minirlhf.jobs import check
from minirlhf.sampling import scheduler
from tests import tiny
from tests.turns.callers import ROWS, SETTINGS, teach, twice

pytestmark = pytest.mark.slow

EXAMPLES = Path(__file__).resolve().parents[2] / "examples"


@pytest.fixture(scope="module")
def caller(tmp_path_factory):
    folder = tmp_path_factory.mktemp("caller")
    return teach(tiny.write_model(folder / "model"), folder / "sft")


def varied(completion_ids, **_):
    return [sum(ids) % 7 / 7 for ids in completion_ids]


def train(caller, folder, tools=(twice,), rewards=(varied,), **settings):
    config = grpo.GRPOConfig(**SETTINGS | caller | settings, output_dir=str(folder))
    return grpo.train(config, ROWS, list(rewards), tools=list(tools))


def weights(folder):
    return {name: x.tolist() for name, x in load_file(folder / "adapter_model.safetensors").items()}


def test_a_hinted_teacher_corrects_episodes(caller, tmp_path):
    config = distill.DistillConfig(
        **SETTINGS | caller | {"max_steps": 1}, tools=[twice], output_dir=str(tmp_path)
    )
    distill.train(config, [row | {"privileged_context": "Call twice."} for row in ROWS])
    assert tiny.read_lines(tmp_path / "metrics.jsonl")[-1]["grad_norm"] > 0
    assert any(len(line["turns"]) > 1 for line in tiny.read_lines(tmp_path / "completions.jsonl"))


def test_only_sampled_tokens_count_and_a_paused_row_has_the_log_probs_of_one_pass(caller, tmp_path):
    all_tokens = []

    def counting(completion_ids, **_):
        all_tokens.extend(map(len, completion_ids))
        return varied(completion_ids)

    folder = train(caller, tmp_path, rewards=[counting], max_steps=1, beta=0.1)
    (metrics,) = tiny.read_lines(folder / "metrics.jsonl")
    assert metrics["turns"] > 2 and metrics["tools/failure_frequency"] < 1 and metrics["sampler_gap"] < 1e-5
    replied = sum(all_tokens) - 8 * metrics["completion_length"]
    assert replied < metrics["prefill_tokens"] < replied + 2 * 170  # two prompts, and each reply once
    assert metrics["completion_length"] < sum(all_tokens) / len(all_tokens) - 30 * (metrics["turns"] - 1)
    roles = [
        [turn["role"] for turn in line["turns"]] for line in tiny.read_lines(folder / "completions.jsonl")
    ]
    assert ["assistant", "tool", "assistant", "tool", "assistant"] in roles


def test_neither_the_tools_speed_nor_a_resume_changes_a_bit(caller, tmp_path):
    def dawdling(n: int) -> int:
        time.sleep(random.SystemRandom().uniform(0, 0.03))
        return twice(n)

    async def awaited(n: int) -> int:
        await asyncio.sleep(random.SystemRandom().uniform(0, 0.03))
        return twice(n)

    for tool in (dawdling, awaited):
        tool.__name__, tool.__doc__ = twice.__name__, twice.__doc__

    settings = {"max_steps": 4, "num_iterations": 2, "save_steps": 1}
    unbroken = train(caller, tmp_path / "unbroken", tool_threads=0, **settings)
    train(caller, tmp_path / "resumed", [dawdling], **settings | {"max_steps": 1})
    resumed = train(caller, tmp_path / "resumed", [awaited], allow_changed_functions=True, **settings)
    assert weights(resumed) == weights(unbroken)


def test_after_running_out_of_memory_the_episodes_start_afresh(caller, tmp_path, monkeypatch):
    plain = train(caller, tmp_path / "plain", max_steps=1)
    attempts = []

    def failing_once(*arguments, **options):
        attempts.append(scheduler.complete(*arguments, **options))
        if len(attempts) == 1:
            raise MemoryError
        return attempts[-1]

    monkeypatch.setattr(policy, "complete", failing_once)
    retried = train(caller, tmp_path / "retried", max_steps=1)
    episodes = [
        [line["turns"] for line in tiny.read_lines(f / "completions.jsonl")] for f in (plain, retried)
    ]
    assert len(attempts) == 2 and episodes[0] == episodes[1]


def test_a_game_trains_and_is_evaluated_with_no_data_set(caller, tmp_path):
    game = f"{EXAMPLES}/guessing.py:Guessing"
    settings = SETTINGS | {"max_steps": 1, "stop_strings": ["e", "a"], "max_tool_calling_iterations": None}
    config = grpo.GRPOConfig(
        **settings | caller, environment_factory=game, beta=0.1, output_dir=str(tmp_path)
    )
    (metrics,) = tiny.read_lines(grpo.train(config) / "metrics.jsonl")
    assert metrics["turns"] > 1 and metrics["rewards/Guessing"] is not None and metrics["sampler_gap"] < 1e-5
    results = evaluate(config)
    samples = tiny.read_lines(tmp_path / "eval" / "samples.jsonl")
    assert results["questions"] == 100 and "Guess my number" in samples[0]["prompt"][0]["content"]
    assert any(turn["role"] == "user" for sample in samples for turn in sample["turns"])


def test_every_instance_is_closed_when_training_returns(caller, tmp_path):
    still_open = []

    class Sandbox:
        def reset(self):
            still_open.append(self)

        def close(self):
            still_open[:] = [one for one in still_open if one is not self]

    config = grpo.GRPOConfig(
        **SETTINGS | caller | {"max_completion_length": 4}, max_steps=1, output_dir=tmp_path
    )
    grpo.train(config, ROWS, [varied], environment_factory=Sandbox)
    assert not still_open


def test_held_out_episodes_are_the_same_in_training_and_in_eval(caller, tmp_path):
    config = grpo.GRPOConfig(**SETTINGS | caller, max_steps=1, tools=[twice], output_dir=str(tmp_path))
    held_out = [{"prompt": [{"role": "user", "content": text}]} for text in ("No.", "Begun.")]
    last = tiny.read_lines(grpo.train(config, ROWS, [varied], eval_rows=held_out) / "metrics.jsonl")[-1]
    figures = evaluate(config, held_out, [varied])["models"]["grpo"]
    assert last["eval_tools/call_frequency"] > 0 and last["eval_reward"] == pytest.approx(figures["reward"])


def test_check_counts_the_tokens_of_an_observation(tmp_path, capsys):
    check.main([f"{EXAMPLES}/guessing.yaml", f"model_name={tiny.write_model(tmp_path)}"])
    assert "Observation tokens: " in capsys.readouterr().out


def test_check_shows_an_episode_and_runs_a_file_once_and_no_tool(tmp_path, capsys):
    (tmp_path / "mine.py").write_text(
        'print("loaded")\n'
        'def launch(count: int) -> str:\n    """Launches."""\n    print("launched")\n'
        "def reward(completions):\n    return [0] * len(completions)\n"
    )
    (tmp_path / "rows.jsonl").write_text('{"prompt": "Go."}\n')
    (tmp_path / "job.yaml").write_text(
        f"model_name: {tiny.write_model(tmp_path / 'model')}\ndataset_path: rows.jsonl\n"
        "tools: [mine.py:launch]\nreward_funcs: [mine.py:reward]\n"
    )
    check.main([str(tmp_path / "job.yaml")])
    shown = capsys.readouterr().out
    assert '[[[<tool_call>{"name": "launch", "arguments": {"count": 1}}</tool_call></s>]]]\n<|user|>' in shown
    assert "</tool_response>\n<|assistant|>\n[[[(the model's answer)</s>]]]" in shown
    assert shown.count("loaded") == 1 and "launched" not in shown
