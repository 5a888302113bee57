"""Weights and None, and how a function that misbehaves is named."""

import asyncio
import math
import re
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from minirlhf.errors import Stopped, UserError
from minirlhf.rewards import guard
from tests.rewards.scoring import rewards, score

TEXTS = ["fine", "bad", "fine"]


@pytest.fixture(autouse=True)
def quick_ticks(monkeypatch):
    monkeypatch.setattr(guard, "TICK_SECONDS", 0.02)


def test_none_means_does_not_apply_and_not_zero():
    def first():
        return [1, None, None]

    def second():
        return [0.5, 0, None]

    scores = score(TEXTS, [first, second], reward_weights=[2, -1])
    assert [entry.reward for entry in scores] == [1.5, 0, None]
    assert scores[1].parts == {"first": None, "second": 0}


def test_a_weight_of_zero_logs_a_function_without_training_on_it():
    (result,) = score(["2"], lambda: [0.25], reward_funcs=["final_number"], reward_weights=[0, 1])
    assert (result.reward, result.parts["final_number"], result.correct) == (0.25, 1, True)


@pytest.mark.parametrize(
    ("result", "message"),
    [
        ([1, math.nan, 1], r"returned nan, not a finite number or None.* 2\.$"),
        ([1, 1, -math.inf], r"returned -inf.* 3\.$"),
        ([1e39, 1, 1], r"returned 1e\+39.* 1\.$"),
        ([1, "0.5", 1], "returned '0.5'"),
        ([1, 1], "returned 2 values for 3 completions"),
        (1.0, "returned 1.0, not a list"),
        (None, "returned None, not a list"),
        ({1: 1, 2: 1, 3: 1}, "returned {1"),
    ],
)
def test_a_bad_result_names_the_function(result, message):
    def broken():
        return result

    with pytest.raises(UserError, match=f"^Reward 'broken' {message}"):
        score(TEXTS, broken, reward_funcs=["final_number"])


@pytest.mark.parametrize("failure", [KeyError("x"), SystemExit(0)], ids=repr)
def test_a_function_that_raises_is_named_with_its_line_and_row(tmp_path, failure):
    def fragile(completions):
        if "bad" in completions:
            raise failure.with_traceback(None)
        return [1] * len(completions)

    (path := tmp_path / "rows.csv").write_text("prompt,answer\na,1\nb,2\nc,3\n")
    with pytest.raises(UserError) as caught:
        score(TEXTS, fragile, rows=None, dataset_path=str(path))
    assert str(caught.value).startswith(f"Reward 'fragile' raised {type(failure).__name__}")
    place = f"at {__file__} line {fragile.__code__.co_firstlineno + 2}"
    assert str(caught.value).endswith(f"{place}, on {path} line 3 with the completion 'bad'.")


def test_no_row_is_blamed_for_a_failure_of_another_kind():
    def in_groups(completions):
        assert len(completions) > 1
        assert "bad" not in completions

    with pytest.raises(UserError, match="No completion that was tried alone did the same"):
        score(TEXTS, in_groups)


def sleep():
    time.sleep(1000)


def backtrack():
    re.match(r"(a+)+b", "a" * 99)


def swallow_everything():
    while True:
        try:  # noqa: SIM105
            time.sleep(1000)
        except:  # noqa: E722
            pass


@pytest.mark.parametrize("hang", [sleep, backtrack, swallow_everything])
@pytest.mark.slow
def test_a_function_that_hangs_is_named_with_its_row(hang):
    def stuck(completions):
        return [hang() if text == "bad" else 1 for text in completions]

    with pytest.raises(UserError, match=r"'stuck' was still running at .*test_combined.py.* 2 with .*'bad'"):
        score(TEXTS, stuck, reward_timeout=0.5)
    assert signal.getitimer(signal.ITIMER_VIRTUAL) == (0, 0)


def test_a_coroutine_that_hangs_is_named_with_its_row():
    async def stuck(completions):
        await asyncio.sleep(1000 * ("bad" in completions))
        return [1] * len(completions)

    with pytest.raises(UserError, match=r"'stuck' was still running.* 2 with the completion 'bad'"):
        score(TEXTS, stuck, reward_timeout=0.5)


def test_a_stop_reaches_a_function_that_hangs():
    def stuck():
        started.append(True)
        sleep()

    def poll():
        if started:
            raise Stopped("SIGTERM")

    started = []
    with pytest.raises(Stopped, match="SIGTERM"):
        score(TEXTS, stuck, poll=poll)
    assert started == [True]


def test_a_function_may_use_its_own_alarm():
    def ring(*_):
        raise TimeoutError

    def guarded():
        before = signal.signal(signal.SIGALRM, ring)
        try:
            signal.setitimer(signal.ITIMER_REAL, 0.1)
            sleep()
        except TimeoutError:
            return [0]
        finally:
            signal.signal(signal.SIGALRM, before)

    assert rewards(["a"], guarded) == [0]


def test_another_thread_scores_and_has_a_timeout_too():
    released = threading.Event()
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(rewards, ["2"], reward_funcs=["final_number"]).result() == [1]
        with pytest.raises(UserError, match="was still running after reward_timeout"):
            pool.submit(rewards, ["2"], lambda: released.wait(600), reward_timeout=0.1).result()
    released.set()
