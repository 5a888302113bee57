"""Everything that rank 0 writes: logs, checkpoints, the best and the final adapter, and the status.

A save needs only memory and output_dir. Whatever it takes from another file is read in `__init__`, since
the model's folder or the hub's cache may be gone by the end of a run.
"""

import copy
import dataclasses
import json
import math
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from minirlhf import saving
from minirlhf.config import AdapterConfig
from minirlhf.config.loading import dump_config
from minirlhf.config.types import as_settings
from minirlhf.data.generation import stops_of
from minirlhf.data.handover import tokenizer_files
from minirlhf.data.hub import model_folder
from minirlhf.data.source import STAGE_FILE, portable_name
from minirlhf.data.tokenizer import GENERATION_FILE, read_tokenizer_files
from minirlhf.errors import UserError, notice, warn
from minirlhf.exporting import card
from minirlhf.exporting.serving import Served
from minirlhf.files import file_digest, read_json, write_atomically
from minirlhf.model.device import device_name, peak_memory
from minirlhf.policy import Policy
from minirlhf.records import checkpoints
from minirlhf.records.folder import (
    ADAPTER_FILES,
    BEST,
    CARD,
    CONFIG_FILE,
    SAVE_FILE,
    SETTINGS,
    RunFolder,
    has_adapter,
    may_write_card,
)
from minirlhf.records.functions import changed_parts
from minirlhf.records.history import read_curves, read_lines
from minirlhf.records.identity import FUNCTIONS
from minirlhf.records.logs import Logs
from minirlhf.records.progress import Progress, merit
from minirlhf.records.verdict import reward_verdict
from minirlhf.rewards.isolation import Isolation
from minirlhf.run.outline import Outline, progress_json

OnLog = Callable[[dict[str, Any]], object]  # the caller's, which gets each line of metrics.jsonl


class Recorder:
    def __init__(
        self, job: Outline, policy: Policy, progress: Progress, folder: RunFolder, on_log: OnLog | None
    ) -> None:
        self.job = job
        self.policy = policy
        self.folder = folder
        self.total = job.total_steps(progress.step_size)
        self.on_log = on_log
        self._source = dataclasses.replace(job.source, base=portable_name(job.source.base))
        self._served = Served(self._source, policy.format, stops_of(policy.config))
        self._served_tokenizer = tokenizer_files(job.source.tokenizer_folder, policy.format)
        self._base_tokenizer = read_tokenizer_files(model_folder(job.source.base, weights=False))
        self._held_out = job.held_out_checksum()
        self._config = job.config if isinstance(job.config, AdapterConfig) else policy.config
        self._identity = copy.deepcopy(progress.identity)
        self._save_steps = job.intervals(progress.step_size).save
        self._best_step = 0  # the last at which this process has replaced best/

        checkpoints.try_writing(folder.path, self._checkpoint_files(progress))
        self._report(progress, "running")
        folder.set_result_aside(self.total)
        settings = as_settings(self._config) | as_settings(job.config) | {"use_4bit": job.source.nf4}
        write_atomically(folder.path / CONFIG_FILE, dump_config(settings))
        self.logs = Logs(folder.path, job.config, progress, self.total)
        self._first_step = progress.step  # where this process began, for the pace
        self._first_seconds = progress.seconds
        self._saved_at = time.monotonic()

    def record(self, progress: Progress, scores: dict[str, float], logged: bool) -> None:
        """Logs the step that just ended, and its evaluation if it had one."""
        if scores:
            self.logs.evaluation(progress.step, scores)
            self._keep_if_best(progress.step, scores)
        if progress.step:
            metrics = self._metrics(progress) | scores
            self.logs.show(metrics, as_line=logged or progress.step == self._first_step + 1)
            if logged:
                self.logs.step(metrics)
            self._report(progress, "running")
            if logged and self.on_log:
                with Isolation():
                    self.on_log(dict(metrics))
        else:
            self._first_seconds = progress.seconds  # the first evaluation is no part of the pace

    def is_save_due(self, step: int) -> bool:
        config = self.job.config
        by_steps = self._save_steps and step % self._save_steps == 0
        by_minutes = config.save_minutes and time.monotonic() - self._saved_at > 60 * config.save_minutes
        by_score = config.save_strategy == "best" and step == self._best_step
        is_asked = (self.folder.path / SAVE_FILE).exists()
        return bool(by_steps or by_score or is_asked or (by_minutes and config.save_strategy != "no"))

    def save(self, progress: Progress, may_prune: bool = True) -> Path | None:
        """Returns this step's checkpoint. Only one that is known to be healthy replaces older ones."""
        if progress.step == 0:  # there is nothing to lose yet, and the config may still change
            return None
        self._forget_state()
        is_healthy = saving.is_proven_healthy(self.policy)
        target = self.folder.path / f"checkpoint-{progress.step}"
        if not target.exists():
            self.logs.sync()
            checkpoints.write_folder(target, self._checkpoint_files(progress))
            if may_prune and is_healthy and not self.policy.trainer().skips:
                checkpoints.prune(self.folder.path, self.job.config.save_total_limit)
        self._report(progress, "running", checkpoint_step=progress.step)
        (self.folder.path / SAVE_FILE).unlink(missing_ok=True)
        self._saved_at = time.monotonic()
        return target

    def finish(self, progress: Progress) -> None:
        if self.job.config.save_strategy == "no":
            self._forget_state()
            saving.is_proven_healthy(self.policy)  # or it raises
        else:
            self.save(progress)  # so that the run can be given more steps
        files = self._best_files(progress.step) if self.job.config.keeps_best else {}
        files = self._served_tokenizer | (files or self._policy_files(progress.step))
        self._write_adapter(files)
        digests = {name: file_digest(self.folder.path / name) for name in files}
        self._report(progress, "finished", sha256=digests, ended_early=progress.step < self.total)
        if verdict := reward_verdict(read_curves(self.folder.path), self._source.usual_rate(self._config)):
            notice(verdict)
        command = self._served.adapter_command(self._source.base, str(self.folder.path), *_serving(files))
        notice(f"To serve it: {command}")

    def _metrics(self, progress: Progress) -> dict[str, Any]:
        runtime, counts = self.policy.runtime, dict(progress.counts)
        pace = (progress.seconds - self._first_seconds) / max(1, progress.step - self._first_step)
        trained = counts.pop("trained_tokens", 0)
        return {
            "step": progress.step,
            "total_steps": self.total,
            **progress.means(),
            **(counts or {"tokens": trained}),  # a loop that samples is measured by that
            "tokens_per_second": counts.get("completion_tokens", trained) / progress.seconds,
            "seconds": progress.seconds,
            "seconds_left": pace * (self.total - progress.step),
            "memory/peak": peak_memory(runtime.model.device),
            "memory/planned": runtime.planned_peak,
        }

    def _keep_if_best(self, step: int, scores: dict[str, float]) -> None:
        """`best/` carries its own score, so it stays right whichever checkpoint a run resumes from."""
        if not math.isfinite(merit(scores)):
            return
        best: dict[str, Any] = {}
        if step > 0:  # at step 0, it could only be an abandoned attempt's
            with suppress(UserError):  # missing or damaged
                best = read_json(self.folder.path / BEST / STAGE_FILE)
        is_comparable = best.get("held_out") == self._held_out  # other rows' scores are not
        if is_comparable and merit(scores) <= merit(best):
            return
        key = "eval_reward" if "eval_reward" in scores else "eval_loss"
        self._best_step = step
        files = self._policy_files(step, {key: scores[key], "held_out": self._held_out})
        files[STAGE_FILE] = files.pop(STAGE_FILE)  # the score last: it must not outrun the weights
        self._write_adapter(files, inside=BEST)

    def _best_files(self, step: int) -> dict[str, bytes]:
        """Returns best/ as the run's result, and says why."""
        best = self.folder.path / BEST
        if not has_adapter(best):  # no score was finite
            return {}
        best_step = read_json(best / STAGE_FILE)["step"]
        ending = f"The held-out score has stopped improving, so the run ends at step {step}. "
        notice(f"{ending if step < self.total else ''}The result is the best adapter, of step {best_step}.")
        if best_step == 0:
            warn("no evaluation beat the model from before training, so the result changes nothing.")
        # With its settings, an adapter counts as whole.
        names = sorted((GENERATION_FILE, *ADAPTER_FILES), key=SETTINGS.__eq__)
        return {name: (best / name).read_bytes() for name in names if (best / name).exists()}

    def _forget_state(self) -> None:
        """What the user's functions have changed as they ran, such as a cache, is no part of the identity."""
        checksums = self._identity[FUNCTIONS]
        checksums |= dict.fromkeys(changed_parts(self.job.functions(), checksums))

    def _checkpoint_files(self, progress: Progress) -> checkpoints.Files:
        yield from self._policy_files(progress.step).items()
        yield saving.optimizer_file(self.policy)
        yield checkpoints.STATE, progress_json(progress)

    def _policy_files(self, step: int, score: dict[str, Any] | None = None) -> dict[str, bytes]:
        """Returns a PEFT adapter's files, with the tokenizer's if those are not the base's."""
        evaluations = read_lines(self.folder.path / "eval.jsonl")
        record = card.stage_record(self.job.facts(), self._config, self._source.nf4, step, evaluations)
        stages = [*self._source.stages, record]
        notes = {"stage": self.job.stage, "step": step, **(score or {}), "stages": stages}
        files = saving.policy_files(self.policy, self._source.base, notes)
        return files if self._served_tokenizer == self._base_tokenizer else self._served_tokenizer | files

    def _write_adapter(self, files: dict[str, bytes], inside: str = "") -> None:
        """Writes an adapter's files in their order, after its model card."""
        path = self.folder.path / inside / CARD
        if may_write_card(path):
            title, stages = self.folder.path.resolve().name, json.loads(files[STAGE_FILE])["stages"]
            write_atomically(path, card.adapter_card(title, self._served, stages, *_serving(files)))
        else:
            notice(f"{path} is your own, so no model card is written over it.")
        for name, content in files.items():
            write_atomically(path.with_name(name), content)

    def _report(self, progress: Progress, status: str, **more: Any) -> None:
        self.folder.report(
            stage=self.job.stage,
            status=status,
            message="",
            step=progress.step,
            total_steps=self.total,
            device=device_name(self.policy.model.device),
            peak_memory_bytes=peak_memory(self.policy.model.device),
            step_size=progress.step_size,
            identity=self._identity,
            usual_rate=self._source.usual_rate(self._config),
            **{"sha256": {}, "ended_early": False} | more,
        )


def _serving(files: dict[str, bytes]) -> tuple[int, bool]:
    """Returns what a server must allow for: an adapter's rank, and whether it has trained embeddings."""
    settings = json.loads(files[SETTINGS])
    return settings["r"], "trainable_token_indices" in settings
