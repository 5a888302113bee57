"""Weights & Biases, in a process of its own, so that no network, login or fault of its holds up training.

A thread would not do: the client waits for its uploads when Python exits, however long they take.
The process reads JSON Lines: the arguments of `wandb.init`, then each step's metrics.
"""

import json
import os
import queue
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from minirlhf.config import RunConfig
from minirlhf.config.types import as_settings
from minirlhf.errors import notice, warn

CONNECT_SECONDS = 20
UPLOAD_SECONDS, HURRIED_SECONDS = 60, 10  # for the last steps; a stop has 30 seconds in all


class WandbLog:
    def __init__(self, folder: Path, config: RunConfig) -> None:
        self.waiting: queue.SimpleQueue[Mapping[str, Any] | None] = queue.SimpleQueue()
        arguments = {
            "project": config.wandb_project,
            "name": config.wandb_run_name,
            "group": config.wandb_run_name or folder.resolve().name,  # joins the parts of a resumed run
            "config": as_settings(config),  # a function by its name: what is bound to it may be a secret
            "dir": os.environ.get("WANDB_DIR") or str(folder),
        }
        self.waiting.put(arguments)
        self.process: subprocess.Popen[bytes] | None = None
        self.thread = threading.Thread(target=self._feed, daemon=True)  # a full pipe blocks its writer
        self.thread.start()

    def log(self, metrics: Mapping[str, Any]) -> None:
        if self.thread.is_alive():
            self.waiting.put(metrics)

    def close(self, hurried: Callable[[], bool]) -> None:
        self.waiting.put(None)
        start = time.monotonic()
        while self.thread.is_alive():
            if time.monotonic() - start > (HURRIED_SECONDS if hurried() else UPLOAD_SECONDS):
                warn("Weights & Biases has not taken every step yet. metrics.jsonl has them all.")
                if process := self.process:
                    self.process = None
                    process.kill()
                return
            self.thread.join(0.2)

    def _feed(self) -> None:
        try:
            command = [sys.executable, "-m", __name__]
            # Its own session keeps Ctrl-C from it, so it can send the last steps.
            process = subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True)
        except OSError as error:
            return _failed(type(error).__name__)
        self.process = process
        assert process.stdin
        with suppress(BrokenPipeError), process.stdin as pipe:
            while (line := self.waiting.get()) is not None:
                pipe.write(json.dumps(line, default=str).encode() + b"\n")
                pipe.flush()
            pipe.write(b"null\n")  # a reward's forked workers may hold the pipe open
        if process.wait() and self.process:
            _failed(f"exit code {process.returncode}")


def _failed(cause: str) -> None:
    warn(f"Weights & Biases logging failed and is off ({cause}). Training goes on.")


def _serve(lines: Iterator[dict[str, Any]]) -> None:
    try:
        run = _start(next(lines))
        for metrics in lines:
            run.log(metrics, step=metrics["step"])
        signal.alarm(2 * UPLOAD_SECONDS)  # if the trainer was killed, nobody else will end this wait
        run.finish()
    except ImportError:
        warn("use_wandb needs wandb (minirlhf's 'wandb' extra): pip install wandb. Training goes on.")
    except Exception as error:  # only its kind: the message may quote the key
        _failed(type(error).__name__)


def _start(arguments: dict[str, Any]) -> Any:
    import wandb

    seconds = float(os.environ.get("WANDB_INIT_TIMEOUT") or CONNECT_SECONDS)
    settings = wandb.Settings(init_timeout=seconds, console="off", quiet=True)
    try:
        return wandb.init(**arguments, settings=settings)
    except Exception as error:  # with no terminal to ask at, a missing login is one too
        reason = f"it cannot log in or connect ({type(error).__name__})"
        notice(f"Weights & Biases logs offline, because {reason}. Upload later with: wandb sync")
        return wandb.init(**arguments, mode="offline", settings=settings)


if __name__ == "__main__":
    _serve(iter(lambda: json.loads(sys.stdin.readline() or "null"), None))
