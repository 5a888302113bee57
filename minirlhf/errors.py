"""How minirlhf speaks to its user: one clear message, an exit code, no traceback, and signs of life."""

import difflib
import errno
import importlib
import io
import os
import re
import signal
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from contextvars import ContextVar
from types import ModuleType
from typing import Any, ClassVar, TextIO, cast

EXIT_ERROR = 2
EXIT_STOPPED = 75  # EX_TEMPFAIL: the run saved its state and the same command continues it
EXIT_INTERRUPTED = 130
STOP_SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGUSR1", "SIGINT") if hasattr(signal, name)]
# Control codes but for a line's end and the tab, and the marks that reverse the text after them.
_STEERING = re.compile(r"(?!\r\n)[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_MUTED = ContextVar("muted", default=False)
_WARNINGS: ContextVar[list[str] | None] = ContextVar("warnings", default=None)


class UserError(Exception):
    """Something the user can fix. The message gives the place, the cause and the remedy."""


class Stopped(Exception):
    """A signal or the stop file ended a run early."""


def printable(text: str) -> str:
    """Returns the text with its control codes spelled out, so that it cannot steer a terminal or a page."""
    return _STEERING.sub(lambda code: ascii(code[0])[1:-1], text)


class _PrintableStream:
    """A command's standard output. Rows, file names and completions reach it from outside."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        self._stream.write(printable(text))
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def notice(message: str) -> None:
    """Tell the user something, once per job however many processes it has."""
    if os.environ.get("RANK", "0") == "0" and not _MUTED.get():
        _say(message)


def _say(message: str) -> None:
    """A closed terminal, a dead `tee` or a log on a full disk must not keep a run from saving."""
    from tqdm import tqdm  # its `write` keeps a progress bar whole

    try:
        tqdm.write(printable(message), file=sys.stderr)
    except OSError as error:
        if error.errno in (errno.EPIPE, errno.EIO):  # gone for good; a failed flush would alter the exit code
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())


def warn(message: str) -> None:
    notice(f"warning: {message}")
    if (collected := _WARNINGS.get()) is not None and not _MUTED.get():
        collected.append(message)


@contextmanager
def collected_warnings() -> Iterator[list[str]]:
    """Yields a list that gets every warning given meanwhile. They are still printed."""
    collected: list[str] = []
    token = _WARNINGS.set(collected)
    try:
        yield collected
    finally:
        _WARNINGS.reset(token)


@contextmanager
def muted() -> Iterator[None]:
    """Drops notices and warnings, for work on the side that the user did not ask for."""
    token = _MUTED.set(True)
    try:
        yield
    finally:
        _MUTED.reset(token)


class ProgressBar:
    """Shows how far long work has come: as a bar on a terminal or in a notebook, else as a line now and then.

    There is never more than one bar, as a notebook cannot redraw two. Work within other work, such as a
    rollout within a run, appears as the label of the outer bar.
    """

    DELAY_SECONDS = 2.0  # shorter work shows nothing
    REDRAW_SECONDS = 0.5
    LINE_SECONDS = 30.0
    _drawn: ClassVar["ProgressBar | None"] = None

    def __init__(self, label: str, total: int, unit: str, done: int = 0, stays: bool = False) -> None:
        """A bar that `stays` appears at once and remains on the screen. Its owner prints the log's lines."""
        from tqdm import tqdm

        self.label, self.total, self.unit, self.stays = label, total, unit, stays
        self._done_before = done
        self._began = time.monotonic()
        self._outer = ProgressBar._drawn
        is_screen = sys.stderr.isatty() or "ipykernel" in sys.modules
        self.is_drawn = is_screen and os.environ.get("RANK", "0") == "0"
        self._due = self._began + (self.DELAY_SECONDS if self.is_drawn else self.LINE_SECONDS)
        owns_screen = self.is_drawn and self._outer is None
        self._bar = tqdm(
            total=total,
            initial=done,
            unit=unit,
            leave=stays,
            delay=0 if stays else self.DELAY_SECONDS,
            miniters=0,
            mininterval=0,
            dynamic_ncols=True,
            bar_format=None if stays else "{percentage:3.0f}%|{bar}| {desc}",
            disable=not owns_screen,
        )
        if owns_screen:
            ProgressBar._drawn = self

    @property
    def is_due(self) -> bool:
        return time.monotonic() >= self._due

    def show(self, done: int, details: str = "", share: float | None = None) -> None:
        """Cheap enough to call at every token. `share` is the part of the work done, if not done / total."""
        if self.stays:
            self._bar.set_postfix_str(details, refresh=False)
            self._bar.update(done - self._bar.n)
            return
        now = time.monotonic()
        if now < self._due:
            return
        self._due = now + (self.REDRAW_SECONDS if self.is_drawn else self.LINE_SECONDS)
        reached = done if share is None else share * self.total
        parts = [f"{self.label}: {done:,}/{self.total:,} {self.unit}s", details, self._time(reached, now)]
        text = printable(", ".join(filter(None, parts)))
        if not self.is_drawn:
            notice(text)
        elif self._outer:
            self._outer._bar.set_description_str(text)
        else:
            self._bar.set_description_str(text, refresh=False)
            self._bar.update(min(reached, self.total) - self._bar.n)

    def close(self) -> None:
        self._bar.close()
        if self._outer and self._outer._bar.desc:
            self._outer._bar.set_description_str("")
        if ProgressBar._drawn is self:
            ProgressBar._drawn = None

    def _time(self, reached: float, now: float) -> str:
        seconds = now - self._began
        if reached - self._done_before <= self.total / 1000:  # too little to go by
            return f"{self._bar.format_interval(seconds)} so far"
        left = seconds * (self.total - reached) / (reached - self._done_before)
        return f"about {self._bar.format_interval(left)} left"


def suggest(word: str, options: Iterable[str]) -> str:
    """A sentence to append to a message about a mistyped name; empty when nothing is near."""
    nearest = difflib.get_close_matches(word, list(options), n=1)
    return f" Did you mean '{nearest[0]}'?" if nearest else ""


def require(module: str, extra: str, purpose: str) -> ModuleType:
    """Import an optional dependency, or say which extra provides it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        package = module.split(".")[0].replace("PIL", "pillow").replace("_", "-")  # as pip knows it
        raise UserError(
            f"{purpose} needs {package} (minirlhf's '{extra}' extra). Run: pip install {package}"
        ) from error


def run_command(main: Callable[[Sequence[str]], object], argv: Sequence[str] | None = None) -> None:
    """Run a command's `main`, turning what the user can act on into a message and an exit code."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # a batch job's locale may be ASCII
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with redirect_stdout(cast(TextIO, _PrintableStream(sys.stdout))):
            main(sys.argv[1:] if argv is None else argv)
    except Stopped as stop:
        notice(f"stopped: {stop}")
        sys.exit(EXIT_STOPPED)
    except UserError as error:
        _say(f"error: {error}")
        sys.exit(EXIT_ERROR)
    except BrokenPipeError:  # `minirlhf ... | head`; silence the flush at exit too
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)
    except OSError as error:
        place = f"{error.filename}: " if error.filename else ""
        _say(f"error: {place}{error.strerror or error}")
        sys.exit(EXIT_ERROR)
    except KeyboardInterrupt:
        sys.exit(EXIT_INTERRUPTED)
