"""Keeps the user's code from changing our work through settings that the whole process shares.

Every call into it runs inside `with isolation:`, which puts our settings back afterwards. The user's
code keeps its own: a file that changes the folder when it is loaded finds that folder at each call.
"""

import inspect
import multiprocessing
import os
import random
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from functools import cache, partial
from typing import Any, NamedTuple

import numpy

from minirlhf.errors import STOP_SIGNALS
from minirlhf.rewards.guard import on_main_thread

MODULE_ATTRIBUTE = "__isolation__"  # where a user's file keeps the isolation that it was loaded in
EXIT_SECONDS = 5.0  # for leftover threads and processes to end by themselves


class Setting(NamedTuple):
    read: Callable[[], Any]
    write: Callable[[Any], object]
    lasts: bool = True  # the user's value comes back for their next call


class Isolation:
    """A context manager for calls into the user's code. One thread at a time may enter it.

    The folder and the default dtype belong to all threads at once. So where the user's code runs in other
    threads, the main thread stays inside for as long as they run.
    """

    def __init__(self) -> None:
        self._theirs: dict[Setting, Any] = {}  # the settings that the user's code has changed
        self._ours: list[dict[Setting, Any]] = []  # one for each `with` that is open

    @staticmethod
    def of(function: object) -> "Isolation":
        """Returns the isolation in which the function's file was loaded, or else a new one."""
        while isinstance(function, partial):
            function = function.func
        return getattr(inspect.getmodule(function), MODULE_ATTRIBUTE, None) or Isolation()

    def __enter__(self) -> None:
        settings = _settings(on_main_thread(), sys.modules.get("torch"))
        self._ours.append({setting: _read(setting) for setting in settings})
        for setting, value in self._theirs.items():
            _write(setting, value)

    def __exit__(self, *_: object) -> None:
        self._theirs = {}
        for setting, ours in self._ours.pop().items():
            if (theirs := _read(setting)) != ours:
                _write(setting, ours)
                if setting.lasts:
                    self._theirs[setting] = theirs


def _read(setting: Setting) -> Any:
    """Returns None for a setting that cannot be read, such as a folder that has been deleted."""
    with suppress(OSError, RuntimeError, AssertionError):  # torch asserts on a device that it lacks
        return setting.read()


def _write(setting: Setting, value: Any) -> None:
    if value is not None:
        with suppress(FileNotFoundError):  # a folder that is gone
            setting.write(value)


@cache
def _settings(has_signals: bool, torch: Any) -> list[Setting]:
    """`torch` is None in `minirlhf check` and the launchers, which never load it."""
    settings = [Setting(os.getcwd, os.chdir)]
    for name in ("stdout", "stderr"):
        settings.append(Setting(partial(getattr, sys, name), partial(setattr, sys, name)))
    if has_signals and hasattr(signal, "SIGALRM"):
        for number in (*STOP_SIGNALS, signal.SIGHUP, signal.SIGPIPE):
            settings.append(Setting(partial(signal.getsignal, number), partial(signal.signal, number), False))
        # SIGALRM's handler stays the user's, but an alarm that they forgot would go off in our code.
        alarm = partial(signal.getitimer, signal.ITIMER_REAL)
        settings.append(Setting(lambda: alarm()[0] > 0, lambda was_set: was_set or signal.alarm(0), False))
    return settings + _torch_settings(torch) if torch else settings


def _torch_settings(torch: Any) -> list[Setting]:
    def default_device() -> Any:
        return torch.empty(0).device  # torch 2.5's get_default_device fails once the default has been unset

    def set_default_device(device: Any) -> None:
        torch.set_default_device(None if device.type == "cpu" else device)  # "cpu" would slow every op

    def current_gpu() -> int:
        return int(torch.cuda.current_device()) if torch.cuda.is_initialized() else 0

    return [
        Setting(torch.get_default_dtype, torch.set_default_dtype),
        Setting(default_device, set_default_device),
        Setting(current_gpu, torch.cuda.set_device),
        Setting(torch.is_grad_enabled, torch.set_grad_enabled, lasts=False),
        Setting(torch.get_num_threads, torch.set_num_threads),
        Setting(torch.get_float32_matmul_precision, torch.set_float32_matmul_precision),
        Setting(torch.are_deterministic_algorithms_enabled, torch.use_deterministic_algorithms),
    ]


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """For the user's code that draws from the global generators: it gets the same numbers in every run."""
    with ExitStack() as restoring:
        restoring.callback(random.setstate, random.getstate())
        restoring.callback(numpy.random.set_state, numpy.random.get_state())
        random.seed(seed)
        numpy.random.seed(seed % 2**32)
        if torch := sys.modules.get("torch"):
            restoring.callback(torch.set_rng_state, torch.get_rng_state())
            torch.default_generator.manual_seed(seed)
        yield


def exit_despite_leftovers(code: int, is_exiting: bool = False) -> None:
    """Makes sure that the threads and processes which are running now cannot keep this process alive.

    Python waits for them when it exits, so a judge's client that hangs in a pool would hold the GPU for
    ever. Nothing happens before then. If they do hold up the exit, the process ends with `code`.
    """
    running: list[Any] = [*threading.enumerate(), *multiprocessing.active_children()]
    leftovers = [one for one in running if not one.daemon and one is not threading.main_thread()]

    def end() -> None:
        if not is_exiting:  # as Python begins to exit, it dismisses each pool's idle workers
            pool = ThreadPoolExecutor(1)
            pool.submit(threading.current_thread).result().join()
            time.sleep(1)  # so that a command's own code comes first
        time.sleep(EXIT_SECONDS)
        if any(leftover.is_alive() for leftover in leftovers):
            for child in multiprocessing.active_children():
                child.kill()
            for stream in (sys.stdout, sys.stderr):
                with suppress(OSError, ValueError):  # it may be closed
                    stream.flush()
            os._exit(code)

    if leftovers:
        threading.Thread(target=end, daemon=True).start()
