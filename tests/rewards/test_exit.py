"""A process ends even if a reward left a worker hanging. These programs need no torch, so they are quick."""

import subprocess
import sys

import pytest

PROGRAM = """
import concurrent.futures, os, sys, threading, time
from minirlhf import __main__ as command
from minirlhf.rewards import guard, isolation

isolation.EXIT_SECONDS = 0.2

def hang(pool):
    with getattr(concurrent.futures, pool)(1) as workers:
        workers.submit(time.sleep, 1000).result()
"""


def run(ending):
    """The pipe closes only when the pool's own processes are gone too."""
    return subprocess.run(
        [sys.executable, "-c", PROGRAM + ending], capture_output=True, text=True, timeout=60
    )


@pytest.mark.parametrize("pool", ["ThreadPoolExecutor", "ProcessPoolExecutor"])
@pytest.mark.slow
def test_a_command_whose_reward_timed_out_in_a_pool_exits(pool):
    hanging = f"guard.Guard('limit', 0.1).call(lambda: hang({pool!r}))"
    done = run(f"print('said'); command.dispatch = lambda _: {hanging}; command.main()")
    assert (done.returncode, done.stdout) == (1, "said\n") and "still running" in done.stderr


@pytest.mark.slow
def test_a_script_that_left_a_pool_hanging_exits():
    done = run(
        "concurrent.futures.ThreadPoolExecutor(1).submit(time.sleep, 1000)\n"
        "isolation.exit_despite_leftovers(75); time.sleep(1.5); print('went on')"
    )
    assert (done.returncode, done.stdout) == (75, "went on\n")


@pytest.mark.parametrize(("ending", "code"), [("None", 0), ("sys.exit(75)", 75), ("1 / 0", 1)])
def test_a_command_exits_with_its_own_code_and_has_asked_for_the_arena(ending, code, monkeypatch):
    monkeypatch.delenv("MINIRLHF_ALLOCATOR", raising=False)
    leave = (
        "threading.Thread(target=time.sleep, args=[1000]).start(), print(os.environ['MINIRLHF_ALLOCATOR'])"
    )
    done = run(f"command.dispatch = lambda _: ({leave}, {ending}); command.main()")
    assert (done.returncode, done.stdout) == (code, "arena\n")


def test_the_callers_later_threads_may_finish():
    done = run(
        "short = threading.Thread(target=time.sleep, args=[0.1]); short.start()\n"
        "isolation.exit_despite_leftovers(2); short.join()\n"
        "threading.Timer(1.5, print, ['finished']).start()"
    )
    assert (done.returncode, done.stdout) == (0, "finished\n")
