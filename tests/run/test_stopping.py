import functools
import os
import signal
import subprocess
import sys
import time

import pytest

from benchmarks.tiny_runs import arguments, finish, outcome, start
from minirlhf import grpo, sft
from minirlhf.errors import EXIT_STOPPED, Stopped, UserError
from minirlhf.policy import Policy
from minirlhf.records import checkpoints
from minirlhf.rewards.combined import Rewards
from minirlhf.run import stopping
from tests.run import faults
from tests.run.faults import before, saved, send, status

pytestmark = pytest.mark.slow

EVALUATED = {"test_size": 0.2, "eval_steps": 3, "logging_steps": 3}


@pytest.fixture(scope="module")
def undisturbed():
    return {}


@pytest.mark.parametrize(
    ("stage", "owner", "function", "call", "number", "step"),
    [
        ("grpo", Policy, "sample", 2, signal.SIGTERM, 0),
        ("grpo", Policy, "sample", 4, signal.SIGTERM, 4),
        ("grpo", Rewards, "score", 1, signal.SIGUSR1, 0),
        ("grpo", Policy, "logprobs", 4, signal.SIGINT, 4),
        ("grpo", Policy, "forward_backward", 5, signal.SIGUSR1, 4),
        ("grpo", Policy, "optim_step", 1, signal.SIGINT, 1),
        ("grpo", grpo, "evaluate", 2, signal.SIGTERM, 3),
        ("grpo", grpo, "evaluate", 3, signal.SIGTERM, 6),
        ("dpo", Policy, "forward_backward", 3, signal.SIGTERM, 2),
        ("sft", sft, "evaluate", 2, signal.SIGTERM, 3),
        ("sft", checkpoints, "write_folder", 2, signal.SIGTERM, 5),
    ],
)
def test_a_signal_in_any_phase_saves_and_loses_nothing(
    stage, owner, function, call, number, step, train, out, tmp_path, undisturbed
):
    run, handler = functools.partial(train, stage, save_steps=5, **EVALUATED), signal.getsignal(number)
    with before(owner, function, call, send(number)), pytest.raises(Stopped, match=number.name):
        run()
    assert (status(out)["status"], status(out)["step"]) == ("stopped", step)  # the phase did not run on
    assert max(saved(out), default=0) == step and signal.getsignal(number) == handler
    if stage not in undisturbed:
        undisturbed[stage] = outcome(run(output=tmp_path / "whole"))
    assert outcome(run()) == undisturbed[stage]


def test_a_rollout_in_use_is_not_sampled_again(train):
    with before(Policy, "forward_backward", 2, send()), pytest.raises(Stopped):
        train("grpo", max_steps=4)
    with before(Policy, "sample", 1, lambda: pytest.fail("sampled again")):
        assert status(train("grpo", max_steps=4))["status"] == "finished"


def test_the_stop_file(train, out, monkeypatch):
    monkeypatch.setattr(stopping, "FILE_SECONDS", 0)
    with (
        before(Policy, "forward_backward", 3, (out / "STOP").touch),
        pytest.raises(Stopped, match="the file"),
    ):
        train()
    assert saved(out) == [2] and not (out / "STOP").exists()

    (out / "STOP").touch()  # while this process was starting
    with pytest.raises(Stopped):
        train()
    (out / "STOP").touch()
    os.utime(out / "STOP", (0, 0))  # left by an earlier job
    assert status(train())["status"] == "finished"


def test_a_real_command_stops_in_time_with_its_own_exit_code(jobs, out, tmp_path):
    stage, *rest = arguments(jobs, "grpo", out, max_steps=10**6)
    with open(tmp_path / "log", "w") as log:
        process = subprocess.Popen([sys.executable, "-m", f"minirlhf.{stage}", *rest], stderr=log)
    try:
        faults.wait_until(lambda: faults.has_trained(out) or process.poll(), seconds=300)
        process.send_signal(signal.SIGUSR1)
        assert process.wait(30) == EXIT_STOPPED == 75
    finally:
        process.kill()
    assert saved(out) == [status(out)["step"]]
    assert (tmp_path / "log").read_text().endswith("stopped: by SIGUSR1. Run the same command to resume.\n")


def test_a_signal_before_the_run_begins_is_a_clean_stop(jobs, out, tmp_path):
    (tmp_path / "slow.py").write_text("import signal\nsignal.raise_signal(signal.SIGUSR1)\n")
    argv = arguments(jobs, "grpo", out, reward_funcs=f"{tmp_path / 'slow.py'}:reward")
    assert finish(start(argv, tmp_path / "log")) == EXIT_STOPPED
    assert "stopped: SIGUSR1" in (tmp_path / "log").read_text()


def test_a_lost_screen_does_not_spoil_a_stop(jobs, out, tmp_path):
    prepare = functools.partial(faults.lose_screen_in_step, 3)
    assert finish(start(arguments(jobs, "sft", out), tmp_path / "log", prepare)) == EXIT_STOPPED
    assert saved(out) == [2] and status(out)["status"] == "stopped"


@pytest.mark.parametrize(("handler", "end"), [(signal.SIG_DFL, EXIT_STOPPED), (signal.SIG_IGN, 0)])
def test_a_closed_terminal_stops_a_run_but_not_under_nohup(handler, end, train):
    earlier, code = signal.signal(signal.SIGHUP, handler), 0
    try:
        with before(Policy, "forward_backward", 2, send(signal.SIGHUP)):
            train(max_steps=2)
    except Stopped:
        code = EXIT_STOPPED
    finally:
        signal.signal(signal.SIGHUP, earlier)
    assert code == end


REWARDS = """
import multiprocessing, os, signal, time

def failing(failure):
    def reward(completions, trainer_state, **_):
        if trainer_state.global_step:
            failure()
        return [len(text) for text in completions]
    return reward

raises = failing(lambda: {}["answer"])
hangs = failing(lambda: time.sleep(1000))
is_signalled = failing(lambda: (os.kill(os.getpid(), signal.SIGTERM), time.sleep(1000)))

def sandbox(ready):
    ready.set()
    time.sleep(60)

def forks(completions, **_):
    context = multiprocessing.get_context("fork")
    worker = context.Process(target=sandbox, args=[ready := context.Event()])
    worker.start()
    ready.wait()
    worker.terminate()
    worker.join(20)
    code = worker.exitcode
    worker.kill()
    assert code == -signal.SIGTERM
    return [len(text) for text in completions]
"""


@pytest.fixture
def rewards(tmp_path):
    (tmp_path / "rewards.py").write_text(REWARDS)
    return tmp_path / "rewards.py"


@pytest.mark.parametrize(("name", "words"), [("raises", "raised KeyError"), ("hangs", "was still running")])
def test_a_failing_reward_is_named_after_a_checkpoint(name, words, train, out, rewards):
    with pytest.raises(UserError, match=rf"Reward '\w+' {words}.*grpo.jsonl line \d+"):
        train("grpo", reward_funcs=f"{rewards}:{name}", reward_timeout=1)
    assert saved(out) == [4] and status(out)["status"] == "failed" and words in status(out)["message"]

    mended = rewards.with_name("mended.py")
    mended.write_text(REWARDS.replace("if trainer_state.global_step", "if False"))
    assert status(train("grpo", reward_funcs=f"{mended}:{name}"))["status"] == "finished"


def test_a_signal_reaches_into_a_slow_reward(train, out, rewards):
    began = time.monotonic()
    with pytest.raises(Stopped):
        train("grpo", reward_funcs=f"{rewards}:is_signalled")
    assert saved(out) == [4] and time.monotonic() - began < 300


def test_a_reward_can_terminate_its_own_workers(jobs, out, tmp_path, rewards):
    argv = arguments(jobs, "grpo", out, reward_funcs=f"{rewards}:forks", max_steps=1)
    assert finish(start(argv, tmp_path / "log")) == 0, (tmp_path / "log").read_text()
