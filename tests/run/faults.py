"""Things that go wrong in a run, at a chosen moment. Child processes import this, so it needs no pytest."""

import json
import os
import resource
import signal
import time
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import torch

from minirlhf.errors import Stopped
from minirlhf.model import distributed
from minirlhf.model.distributed import ProcessGroup
from minirlhf.model.trainer import Trainer
from minirlhf.policy import Policy


def status(folder):
    return json.loads((folder / "run.json").read_text())


def saved(folder):
    return sorted(int(path.name.partition("-")[2]) for path in folder.glob("checkpoint-*"))


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def before(owner, name, call, action):
    """A patch that runs `action` just before that call of the function, counting from 1."""
    real, calls = getattr(owner, name), []

    def wrapper(*args, **options):
        calls.append(None)
        if len(calls) == call:
            action()
        return real(*args, **options)

    return mock.patch.object(owner, name, wrapper)


def send(number=signal.SIGTERM):
    return lambda: signal.raise_signal(number)


@contextmanager
def stopped_after(steps):
    with before(Policy, "optim_step", steps, send()):
        try:
            yield
        except Stopped:
            return
    raise AssertionError("the run did not stop")


@contextmanager
def gradients():
    """Yields a list that collects each step's gradient."""
    found, real = [], Trainer.update

    def update(optimizer, *args):
        found.append(optimizer.adapter.gradient.clone())
        real(optimizer, *args)

    with mock.patch.object(Trainer, "update", update):
        yield found


def relative_gap(found, expected):
    assert expected.norm() > 0
    return float((found - expected).norm() / expected.norm())


# The rest is called at the start of a child process, and lasts for its life.


def record_exchanges(path):
    """Saves the gradients, the size of each all-reduce, and how many samples each share held."""
    record = {"gradients": [], "reduced": [], "shares": []}

    def note(owner, name, key, value):
        real = getattr(owner, name)

        def wrapper(*args):
            record[key].append(value(real, *args))
            torch.save(record, path)
            return real(*args)

        setattr(owner, name, wrapper)

    note(Trainer, "update", "gradients", lambda _, optimizer, *rest: optimizer.adapter.gradient.clone())
    note(torch.distributed, "all_reduce", "reduced", lambda _, tensor: tensor.numel())
    note(ProcessGroup, "share", "shares", lambda share, *args: len(share(*args)))


def signal_in_step(step, number):
    before(Policy, "forward_backward", step, send(number)).start()


def raise_in_step(step):
    before(Policy, "forward_backward", step, lambda: 1 / 0).start()


def work_for_ever_in_step(step):
    """Like a long rollout, it polls but never reaches an exchange."""

    def forward_backward(policy, *args, real=Policy.forward_backward, **options):
        while policy.steps + 1 == step:
            policy.processes.poll()
            time.sleep(0.01)
        return real(policy, *args, **options)

    Policy.forward_backward = forward_backward


def stall_in_step(step, marker):
    """Like a process on a hung disk, it neither polls nor dies. `marker` tells the test."""
    before(Policy, "forward_backward", step, lambda: (marker.touch(), time.sleep(1000))).start()


def be_impatient():
    distributed.GRACE_SECONDS = 0.5


def fill_disk_in_step(step, size):
    """The system itself refuses to write more than `size` bytes to a file."""
    before(
        Policy, "forward_backward", step, lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))
    ).start()


def lose_screen_in_step(step):
    """Ctrl-C on `minirlhf ... 2>&1 | tee log` ends tee too."""

    def interrupt():
        reader, writer = os.pipe()
        os.dup2(writer, 2)
        os.close(reader)
        signal.raise_signal(signal.SIGINT)

    before(Policy, "forward_backward", step, interrupt).start()


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)


def has_trained(folder):
    path = Path(folder, "metrics.jsonl")
    return path.exists() and path.stat().st_size > 0
