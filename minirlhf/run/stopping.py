"""Requests to stop: SIGTERM, SIGUSR1, Ctrl-C, a closed terminal, or a file named STOP in the run's folder.
The end of torchrun is one too, since its processes would otherwise train on unseen.

A signal only sets a flag. The work polls, at least once a layer, so it is never cut in mid-update.
"""

import os
import signal
import threading
import time
from contextlib import ExitStack, suppress
from pathlib import Path

from minirlhf.errors import STOP_SIGNALS

STOP_FILE = "STOP"
FILE_SECONDS = 0.2  # between two looks at a folder that may be on a network


class StopRequest:
    def __init__(self, folder: Path) -> None:
        self.file = folder / STOP_FILE
        self.reason: str | None = None
        self._looked = 0.0
        self._torchrun = os.getppid() if "TORCHELASTIC_RUN_ID" in os.environ else None

    def listen(self, stack: ExitStack) -> None:
        """Takes the signals over until the stack is closed."""
        if threading.current_thread() is threading.main_thread():
            numbers = list(STOP_SIGNALS)
            if signal.getsignal(signal.SIGHUP) == signal.SIG_DFL:  # nohup has it ignored
                numbers.append(signal.SIGHUP)
            for number in numbers:
                earlier = signal.signal(number, self._note)
                stack.callback(signal.signal, number, earlier or signal.SIG_DFL)
            os.register_at_fork(after_in_child=self._forked)

    def _forked(self) -> None:
        """A reward function's worker must still die when it is told to terminate."""
        if signal.getsignal(signal.SIGTERM) == self._note:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)

    def _note(self, number: int, _: object) -> None:
        self.reason = signal.Signals(number).name

    def is_asked(self) -> bool:
        if self.reason is None and time.monotonic() > self._looked + FILE_SECONDS:
            self._looked = time.monotonic()
            if self.file.exists():
                self.reason = f"the file {self.file}"
            elif self._torchrun not in (None, os.getppid()):  # an orphan gets a new parent
                self.reason = "the end of torchrun"
        return self.reason is not None

    def pass_on(self) -> None:
        """Tells the other processes, which may be minutes from their next exchange."""
        with suppress(OSError):
            self.file.touch()

    def clear(self, only_stale: bool = False) -> None:
        """Removes the stop file. It is stale if it is older than this process: an earlier run's."""
        with suppress(OSError):
            if not only_stale or self.file.stat().st_mtime < _process_start():
                self.file.unlink()


def _process_start() -> float:
    """Returns when this process started, rounded up. Only Linux tells; elsewhere it is the present."""
    try:
        fields_after_name = Path("/proc/self/stat").read_text().rpartition(")")[2].split()
        ticks_after_boot = int(fields_after_name[19]) + 2
        boot = time.time() - time.clock_gettime(time.CLOCK_BOOTTIME)
        return boot + ticks_after_boot / os.sysconf("SC_CLK_TCK")
    except (OSError, AttributeError):
        return time.time()
