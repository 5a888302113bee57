"""How far a run has got, from the run.json and metrics.jsonl in its output folder."""

from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from minirlhf.launch.remote.ssh import Host, quote_path
from minirlhf.launch.remote.state import json_object

_RECENT_STEPS = 50


@dataclass(frozen=True)
class RunReport:
    run: dict[str, Any]  # run.json; empty before the run starts
    recent: list[dict[str, Any]]  # the last lines of metrics.jsonl

    @property
    def status(self) -> str | None:
        """running, stopped, failed or finished. A process that was killed still says running."""
        return self.run.get("status")

    def latest(self, key: str) -> Any:
        records = (*reversed(self.recent), self.run)
        return next((record[key] for record in records if record.get(key) is not None), None)

    def gpu_utilization(self) -> float | None:
        """In percent, over the recent steps."""
        shares = [step["gpu_utilization"] for step in self.recent if step.get("gpu_utilization") is not None]
        return sum(shares) / len(shares) if shares else None

    def describe(self) -> str:
        """Such as: step 12/200, reward 0.41, loss 0.0123, 1:02:03 left, GPU 87% busy."""
        step = self.run.get("step") if self.status == "finished" else self.latest("step")
        if step is None:
            return "no step yet"
        parts = [f"step {step}/{self.latest('total_steps') or '?'}"]
        for key in ("reward", "loss"):
            parts += [f"{key} {value:.4g}"] if isinstance(value := self.latest(key), int | float) else []
        if self.status != "finished" and (left := self.latest("seconds_left")) is not None:
            parts.append(f"{timedelta(seconds=round(left))} left")
        if (busy := self.gpu_utilization()) is not None:
            parts.append(f"GPU {busy:.0f}% busy")
        return ", ".join(parts)


def read_progress(host: Host, output_dir: str) -> RunReport:
    return parse_progress(host.run(progress_script(output_dir)).stdout)


def progress_script(output_dir: str) -> str:
    """Prints run.json on one line, then the metrics. For callers that ask several things at once."""
    folder = quote_path(output_dir)
    return (
        f"cat {folder}/run.json 2>/dev/null | tr -d '\\n'; echo\n"
        f"tail -n {_RECENT_STEPS} {folder}/metrics.jsonl 2>/dev/null; true"
    )


def parse_progress(text: str) -> RunReport:
    run, _, steps = text.partition("\n")
    return RunReport(json_object(run), json_lines(steps))


def json_lines(text: str) -> list[dict[str, Any]]:
    return [record for record in map(json_object, text.split("\n")) if record]
