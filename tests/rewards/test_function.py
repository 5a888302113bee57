import asyncio
import functools
import sys
from decimal import Decimal

import numpy as np
import pytest

from minirlhf.config import TaskConfig
from minirlhf.errors import UserError
from minirlhf.jobs.tasks import load_task
from tests.rewards.scoring import ROWS, prompts_of, rewards, score


@pytest.fixture(autouse=True)
def own_import_path(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))


def test_a_function_is_called_as_trl_calls_it():
    seen = {}

    def spy(**arguments):
        seen.update(arguments)
        return [0, 0]

    score(["a", "bc"], spy, rows=[{"prompt": "p", "answer": 1}, {"prompt": "q", "level": "hard"}])
    assert {key: seen.pop(key) for key in list(seen) if isinstance(seen[key], list)} == {
        "prompts": ["p", "q"],
        "completions": ["a", "bc"],
        "completion_ids": [[97], [98, 99]],
        "answer": [1, None],
        "level": [None, "hard"],
    }
    assert set(seen) == {"trainer_state", "log_extra", "log_metric"}


def test_a_chat_prompt_gets_its_completion_as_a_message():
    def reward(prompts, completions):
        return [(prompts, completions) == ([chat], [[{"role": "assistant", "content": "Hello"}]])]

    chat = [{"role": "user", "content": "Hi"}]
    assert rewards(["Hello"], reward, rows=[{"prompt": chat}]) == [1]


def test_a_function_that_edits_its_arguments_changes_nothing():
    def careless(prompts, completion_ids, tags):
        for values in (prompts[0], completion_ids[0], tags[0]):
            values.clear()
        return [1]

    task = load_task(TaskConfig(), [{"prompt": [{"role": "user", "content": "Hi"}], "tags": ["x"]}], careless)
    ids = [[5, 6]]
    task.rewards.score(prompts_of(task.train), ["a"], ids)
    assert (ids, task.train[0]["tags"], len(task.train[0]["prompt"])) == ([[5, 6]], ["x"], 1)


def test_a_schedule_sees_the_step():
    task = load_task(
        TaskConfig(), ROWS, lambda trainer_state: [trainer_state.global_step / trainer_state.max_steps]
    )
    task.rewards.state.global_step, task.rewards.state.max_steps = 3, 4
    assert task.rewards.score(prompts_of(task.train[:1]), ["a"], [[1]])[0].reward == 0.75


@pytest.mark.parametrize(
    "result",
    [(1, 0.0), [True, False], np.array([1, 0]), np.array([[1.0], [0.0]]), [np.float32(1), Decimal(0)]],
    ids=repr,
)
def test_any_sequence_of_numbers_will_do(result):
    found = rewards(["a", "b"], lambda: result)
    assert found == [1, 0] and {*map(type, found)} == {float}


def test_partials_instances_and_coroutines_work_and_get_distinct_names():
    def scaled(completions, answer):
        return [answer] * len(completions)

    class Judge:
        async def __call__(self, completions):
            loops.append(asyncio.get_running_loop())
            return [0.5]

    loops = []
    functions = [functools.partial(scaled, answer=7), functools.partial(scaled, answer=1), Judge()]
    task = load_task(TaskConfig(), ROWS, functions)
    for _ in range(2):
        (result,) = task.rewards.score(prompts_of(task.train[:1]), ["a"], [[1]])
        assert result.parts == {"scaled": 7, "scaled_2": 1, "Judge": 0.5}
    assert loops[0] is loops[1]


def test_logged_columns_and_metrics_reach_the_scores():
    def reward(log_extra, log_metric):
        log_extra("confidence", np.array([0.25, 7]))
        log_extra("correct", [True, None])
        log_metric("calls", 1)
        log_metric("calls", 3)
        return [1, 0]

    first, second = score(["a", "b"], reward)
    assert (first.confidence, first.correct, first.metrics) == (0.25, True, {"calls": 2})
    assert (second.confidence, second.correct, second.reasons) == (None, None, {"confidence": "7.0"})


def test_a_file_runs_once_and_may_import_its_neighbours(tmp_path, capsys):
    (tmp_path / "reward_neighbour.py").write_text("BONUS = 2\n")
    source = (
        "from dataclasses import dataclass\nfrom reward_neighbour import BONUS\nprint('ran')\n"
        "@dataclass\nclass Rule:\n    bonus: 'int' = BONUS\n"
        "def one(completions):\n    return [1]\ndef two(completions):\n    return [Rule().bonus]\n"
    )
    (path := tmp_path / "my rewards.py").write_bytes(source.replace("\n", "\r\n").encode("utf-16"))
    assert score(["a"], reward_funcs=[f"{path}:one", f"{path}:two"])[0].parts == {"one": 1, "two": 2}
    assert capsys.readouterr().out == "ran\n"


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("def rewards(completions): pass", "no function 'reward'. Did you mean 'rewards'"),
        ("\ndef reward(:", r"SyntaxError.*r\.py, line 2"),
        ("\n\nimport absent_module", r"ModuleNotFoundError.* at .*r\.py line 3"),
        ("raise SystemExit(1)", "raised SystemExit"),
        ("class reward: pass", "is a class"),
        ("def reward(prompt, completion): pass", "takes 'prompt', which is never passed"),
        ("def reward(completions, answers): pass", "takes 'answers'.*Did you mean 'answer'"),
    ],
)
def test_a_file_that_cannot_work_fails_before_any_completion(tmp_path, source, message):
    (tmp_path / "r.py").write_text(source)
    with pytest.raises(UserError, match=message):
        score([], reward_funcs=[f"{tmp_path}/r.py:reward"])
