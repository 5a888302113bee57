"""The one path into the user's rewards, tools and environments. Control comes back from a hang or an error.

The main thread makes its calls itself, since rewards use signal.alarm, as math-verify does, and a signal of
our own interrupts them. Any other thread leaves its call to a daemon thread, which it can abandon.
"""

import _thread
import asyncio
import inspect
import signal
import sysconfig
import threading
import time
import traceback
from collections.abc import Awaitable, Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any, TypeVar

from minirlhf.errors import Stopped, UserError

Result = TypeVar("Result")
TICK_SECONDS = 0.25
_TICK: Any = getattr(signal, "SIGVTALRM", 0)  # Windows has none
_LOOP_LOCK = threading.Lock()


class Failure(Exception):
    """A call raised `error`, or else took too long. The message follows the function's name."""

    def __init__(self, message: str, error: BaseException | None) -> None:
        super().__init__(message)
        self.error = error
        self.kind = None if error is None else (type(error), user_line(error))  # alike for the same fault


class _Interrupted(BaseException):
    """The time is up, or `poll` raised its argument. The user's `except Exception` lets it through."""

    # A bare `except:` drops it. That brings the next tick at once, while the code is outside its `try`.
    if _TICK:
        __del__ = staticmethod(partial(_thread.interrupt_main, _TICK))


class _Ticker:
    """Signals the main thread while that has a call to check."""

    check: Callable[[], None] | None = None

    def run(self, main_thread: int) -> None:
        while True:
            time.sleep(TICK_SECONDS)
            if self.check:
                signal.pthread_kill(main_thread, _TICK)

    def on_tick(self, *_: object) -> None:
        if self.check:
            self.check()


@dataclass
class Guard:
    key: str  # of the config, which sets `seconds`
    seconds: float
    poll: Callable[[], None] = lambda: None  # may raise, to stop a call that the main thread waits for

    def call(self, function: Callable[[], Any]) -> Any:
        """Returns the result of a sync or async function, or raises a Failure."""
        try:
            can_signal = _TICK and on_main_thread()
            result = self._watch(function) if can_signal else self._wait(in_a_thread(function))
            return self._await(result) if inspect.isawaitable(result) else result
        except _Interrupted as interrupted:
            late = f"was still running{user_line(interrupted)} after {self.key}={self.seconds:g} seconds"
            reason: Exception = interrupted.args[0] if interrupted.args else Failure(late, None)
        except BaseException as error:
            is_ctrl_c = isinstance(error, KeyboardInterrupt) and on_main_thread()
            if is_ctrl_c or isinstance(error, Stopped | UserError):
                raise
            raise Failure(f"raised {describe(error)}{user_line(error)}", error) from error
        raise reason  # out here, so that the interruption is dropped now and not as Python exits

    def _check(self, deadline: float) -> None:
        try:
            if on_main_thread():
                self.poll()
        except Exception as error:
            raise _Interrupted(error) from None
        if time.monotonic() > deadline:
            raise _Interrupted

    def _watch(self, function: Callable[[], Any]) -> Any:
        """A thread ticks for code that waits, and the CPU-time timer for code that holds the GIL."""
        ticker = _ticker()
        outer = ticker.check  # calls nest: a reward calls each environment's
        earlier = signal.signal(_TICK, ticker.on_tick)
        timer = signal.setitimer(signal.ITIMER_VIRTUAL, TICK_SECONDS, TICK_SECONDS)
        try:
            ticker.check = partial(self._check, time.monotonic() + self.seconds)
            return function()
        finally:
            ticker.check = outer
            signal.setitimer(signal.ITIMER_VIRTUAL, *timer)
            if callable(earlier):  # otherwise ours stays, since by default a late tick would kill the process
                signal.signal(_TICK, earlier)

    def _wait(self, future: Future[Any]) -> Any:
        deadline = time.monotonic() + self.seconds
        try:
            while not wait([future], min(TICK_SECONDS, self.seconds)).done:
                self._check(deadline)
        finally:
            future.cancel()
        return future.result()

    def _await(self, awaitable: Awaitable[Any]) -> Any:
        """All calls share one event loop, since HTTP clients and semaphores bind to the first they meet."""
        unbegun = [awaitable]

        async def outcome() -> Any:
            return await unbegun.pop()

        with _LOOP_LOCK:
            loop = _event_loop()
        try:
            return self._wait(asyncio.run_coroutine_threadsafe(outcome(), loop))
        except _Interrupted as interrupted:
            if interrupted.args or not unbegun:
                raise
        with _LOOP_LOCK:  # another call blocks that loop, so later ones get a new one, and this one its own
            if _event_loop() is loop:
                _event_loop.cache_clear()
        return self._wait(in_a_thread(lambda: asyncio.run(outcome())))


def in_a_thread(function: Callable[[], Result]) -> Future[Result]:
    """No ThreadPoolExecutor: Python waits for its threads at exit, and a hung call would fill one."""
    future: Future[Result] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(function())
        except BaseException as error:  # SystemExit too, or the caller would wait in vain
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}".rstrip(": .")


def user_line(error: BaseException) -> str:
    """The deepest place in the traceback that is neither ours nor a library's, as words to append."""
    theirs = (str(Path(__file__).parents[1]) + "/", sysconfig.get_path("stdlib"), "<frozen")
    frames = [f for f in traceback.extract_tb(error.__traceback__) if not f.filename.startswith(theirs)]
    frames = [f for f in frames if "-packages" not in f.filename] or frames[:1]
    return f" at {frames[-1].filename} line {frames[-1].lineno}" if frames else ""


def on_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


@cache
def _ticker() -> _Ticker:
    ticker = _Ticker()
    in_a_thread(partial(ticker.run, threading.get_ident()))
    return ticker


@cache
def _event_loop() -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()

    def run() -> None:
        while True:
            with suppress(SystemExit, KeyboardInterrupt):  # a task's. Whoever awaits it gets it too
                loop.run_forever()

    in_a_thread(run)
    return loop
