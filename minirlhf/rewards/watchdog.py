"""Calls the user's code in the main thread, and gets control back if it hangs or the run must stop.

Reward functions use signal.alarm, which works in the main thread alone, so they stay there and
SIGALRM stays theirs. Our own signal ticks from two sources: a thread, for code that waits, and the
CPU-time timer, for code that holds the GIL (a regex that backtracks), when no thread can run.
"""

import math
import signal
import sys
import threading
import time
from collections.abc import Callable
from types import FrameType
from typing import Any, TypeVar

Result = TypeVar("Result")
TICK_SECONDS = 0.2
CLEAN_UP_SECONDS = 1.0  # for the user's `finally` blocks, before the next interruption


class Interrupted(BaseException):
    """Not an Exception, so that the user's `except Exception` lets it through."""


class TimedOut(Interrupted):
    pass


class PollRaised(Interrupted):
    """Its cause is what `poll` raised."""


def can_interrupt() -> bool:
    return hasattr(signal, "SIGVTALRM") and threading.current_thread() is threading.main_thread()


def watched(call: Callable[[], Result], seconds: float, poll: Callable[[], None]) -> Result:
    """`call()`, unless TimedOut or PollRaised ends it."""
    if not can_interrupt():
        return call()
    watch, done = _Watch(time.monotonic() + seconds, poll), threading.Event()
    ticker = threading.Thread(target=_tick, args=(threading.get_ident(), done), daemon=True)
    tracer, handler = sys.gettrace(), signal.signal(signal.SIGVTALRM, watch.on_tick)
    timer = signal.setitimer(signal.ITIMER_VIRTUAL, TICK_SECONDS, TICK_SECONDS)
    ticker.start()
    try:
        return watch.run(call)
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, *timer)
        done.set()
        ticker.join()
        # By default the signal kills, and a last tick may still be on its way.
        signal.signal(signal.SIGVTALRM, handler if callable(handler) else lambda *_: None)
        if watch.interruption:  # whether or not the call swallowed it
            sys.settrace(tracer)
            raise watch.interruption


def _tick(thread: int, done: threading.Event) -> None:
    while not done.wait(TICK_SECONDS):
        signal.pthread_kill(thread, signal.SIGVTALRM)


class _Watch:
    def __init__(self, deadline: float, poll: Callable[[], None]) -> None:
        self.deadline, self.poll = deadline, poll
        self.interruption: Interrupted | None = None
        self.raised_at = -math.inf

    def run(self, call: Callable[[], Result]) -> Result:
        return call()

    def on_tick(self, _: int, frame: FrameType | None) -> None:
        frames = []  # those inside `run`: anywhere else, an exception would break our own clean-up
        while frame and frame.f_code is not _Watch.run.__code__:
            frames.append(frame)
            frame = frame.f_back
        now = time.monotonic()
        if frame is None or now < self.raised_at + CLEAN_UP_SECONDS:
            return
        if self.interruption:
            # A bare `except:` swallowed it. A trace function can raise from inside that handler.
            for inner in frames:
                inner.f_trace = self._on_trace
            sys.settrace(lambda *_: None)
        else:
            self.interruption = self._reason(now)
        if self.interruption:
            self.raised_at = now
            raise self.interruption

    def _reason(self, now: float) -> Interrupted | None:
        try:
            self.poll()
        except Exception as error:
            raised = PollRaised()
            raised.__cause__ = error
            return raised
        return TimedOut() if now > self.deadline else None

    def _on_trace(self, frame: FrameType, event: str, _: object) -> Any:
        # The first line after the exception is the `except:` itself, or the first line of its block.
        if event == "line" and self.interruption:
            raise self.interruption
        return self._on_trace
