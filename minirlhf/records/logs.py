"""What a run writes as it goes: JSON Lines, TensorBoard events, and the progress on the screen."""

import json
import math
import os
import time
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter
from tqdm import tqdm

from minirlhf.config import RunConfig
from minirlhf.errors import ProgressBar, notice, warn
from minirlhf.files import naming
from minirlhf.records.folder import LOG_FILES
from minirlhf.records.progress import Progress
from minirlhf.records.wandb_log import WandbLog

SHOWN = ("loss", "reward", "kl", "margin", "accuracy")
LONGEST_LINE = 2**24  # bytes
Metrics = Mapping[str, Any]


class Logs:
    """A run's log files, charts and progress bar. It keeps `progress.log_sizes` up to date."""

    def __init__(self, folder: Path, config: RunConfig, progress: Progress, total: int) -> None:
        """Lines that came after the checkpoint are cut off, since their steps come again."""
        self.folder, self.total = folder, total
        self.sizes = progress.log_sizes
        for name in LOG_FILES:
            size = self.sizes.pop(name, 0)
            if (folder / name).exists():
                self.sizes[name] = _cut_back(folder / name, size)
            if self.sizes.get(name, 0) < size:
                warn(f"{folder / name} is shorter than at the checkpoint, so it lacks some earlier steps.")
        self.events: Path | None = folder / f"events.out.tfevents.{time.time():.6f}.minirlhf"
        # At each START but the first, TensorBoard forgets what it has read from that step on.
        next_step = progress.step + 1 if progress.recorded else progress.step
        start = Event(step=next_step, session_log=SessionLog(status=SessionLog.START))
        self._events(Event(file_version="brain.Event:2"), start)
        self.wandb = WandbLog(folder, config) if config.use_wandb else None
        self.bar = ProgressBar("", total, "step", done=progress.step, stays=True)

    def append(self, name: str, rows: Iterable[Metrics]) -> None:
        lines = (json.dumps({key: _plain(value) for key, value in row.items()}, default=str) for row in rows)
        with naming(self.folder / name), open(self.folder / name, "ab") as file:
            file.write("".join(f"{line}\n" for line in lines).encode())
            size = file.tell()
        self.sizes[name] = size  # only once it is closed, which fails on a full disk

    def sync(self) -> None:
        for name in self.sizes:
            with open(self.folder / name, "ab") as file:
                os.fsync(file.fileno())

    def step(self, metrics: Metrics) -> None:
        self.append("metrics.jsonl", [metrics])
        self._chart(metrics)

    def evaluation(self, step: int, metrics: Metrics) -> None:
        self.append("eval.jsonl", [{"step": step, **metrics}])
        if step == 0:  # later ones are part of their step's metrics
            self._chart({"step": step, **metrics})
        totals = {key.removeprefix("eval_"): value for key, value in metrics.items() if "/" not in key}
        shown = [f"{key} {value:.4g}" for key, value in totals.items()]
        notice(f"held out, step {step}: {', '.join(shown)}")

    def show(self, metrics: Metrics, as_line: bool) -> None:
        """Moves the progress bar. Where there is none, it prints a line if `as_line` is true."""
        values = [f"{key} {metrics[key]:.4g}" for key in SHOWN if metrics.get(key) is not None]
        text = ", ".join([*values, f"{metrics['tokens_per_second']:,.0f} tokens/s"])
        if self.bar.is_drawn:
            self.bar.show(metrics["step"], text)
        elif as_line:
            left = tqdm.format_interval(metrics["seconds_left"])
            notice(f"step {metrics['step']}/{self.total}: {text}, {left} left")

    def close(self, hurried: Callable[[], bool]) -> None:
        self.bar.close()
        if self.wandb:
            self.wandb.close(hurried)

    def _chart(self, metrics: Metrics) -> None:
        numbers = {key: value for key, value in metrics.items() if isinstance(_plain(value), int | float)}
        values = [Summary.Value(tag=key, simple_value=numbers[key]) for key in numbers if key != "step"]
        self._events(Event(step=metrics["step"], summary=Summary(value=values)))
        if self.wandb:
            self.wandb.log(numbers)

    def _events(self, *events: Any) -> None:
        if self.events is None:
            return
        try:
            with open(self.events, "ab") as file:
                for event in events:
                    event.wall_time = time.time()
                    RecordWriter(file).write(event.SerializeToString())
        except OSError as error:
            warn(f"TensorBoard logging failed and is off ({error.strerror}). Training goes on.")
            self.events = None


def _cut_back(path: Path, size: int) -> int:
    """Cuts a file to its whole lines within `size` bytes, and returns its new size."""
    with open(path, "r+b") as file:
        size = min(size, file.seek(0, os.SEEK_END))
        tail_start = file.seek(max(0, size - LONGEST_LINE))
        tail = file.read(size - tail_start)
        last_newline = tail.rfind(b"\n")  # a copy from another machine may end in mid-line
        return file.truncate(tail_start + last_newline + 1)


def _plain(value: Any) -> Any:
    """Returns None for NaN and infinity, which JSON lacks."""
    return None if isinstance(value, float) and not math.isfinite(value) else value
