"""The folders of runs that name none. Each gets runs/STAGE-CHECKSUM, and runs/latest links to the newest."""

import hashlib
import json
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Any

from minirlhf.config import METHODS, EvalConfig, GenerateConfig, RunConfig
from minirlhf.config.peers import make_config
from minirlhf.config.types import as_settings, field_types
from minirlhf.data.source import Source
from minirlhf.errors import UserError, muted, notice, warn
from minirlhf.files import AnyPath
from minirlhf.records import checkpoints
from minirlhf.records.folder import (
    STATUS_FILE,
    holds_a_run,
    is_live,
    kept_start,
    read_status,
    saved_config,
    stored_run,
)
from minirlhf.records.identity import HARMLESS, STAMP, differences, identity

if TYPE_CHECKING:
    from minirlhf.run.outline import Outline

LATEST = Path(RunConfig.output_dir)
_NAME = r"[a-z]+-[0-9a-f]{7}|earlier-\d+"
_SAMPLES, _SAMPLE_BYTES = 16, 4096  # of a file of weights


def is_unnamed(output_dir: AnyPath) -> bool:
    return os.path.abspath(output_dir) == os.path.abspath(LATEST)


def unnamed_runs() -> list[Path]:
    """Returns their folders, newest first. Release 0.1.0 wrote into runs/latest itself."""
    folders = [path for path in LATEST.parent.glob("*") if re.fullmatch(_NAME, path.name)]
    runs = [path for path in [*folders, LATEST] if not path.is_symlink() and (path / STATUS_FILE).is_file()]
    return sorted(runs, key=lambda run: (run / STATUS_FILE).stat().st_mtime, reverse=True)


def holds_job(run: Path, job: "Outline", now: Mapping[str, Any]) -> bool:
    """True if the folder has a checkpoint or the result of this very job. `now` is the job's identity."""
    if not (stored := stored_run(run)):
        return False
    with muted():
        if differences(job, now, stored):
            return False
    if STAMP not in stored["identity"]:  # 0.1.0's, which more steps continued
        started = saved_config(run)
        names = {key: getattr(job.config, key) for key in ("model_name", "sft_model_path")}
        return all(Path(started.get(key) or "").name == Path(name or "").name for key, name in names.items())
    total = job.total_steps(stored["step_size"])
    is_as_long = stored.get("total_steps", total) == total
    return is_as_long and stored["identity"][STAMP] == weights_stamp(job.source)


def own_folder(job: "Outline") -> Path:
    """Returns the folder that holds the job's run, or else a new one that is named after its identity."""
    now = identity(job)
    if found := next((run for run in unnamed_runs() if holds_job(run, job, now)), None):
        return found
    known_by = [now, weights_stamp(job.source), job.total_steps(job.sizes(1).step)]
    checksums = (hashlib.sha256(json.dumps([known_by, attempt]).encode()).hexdigest() for attempt in count())
    folders = (LATEST.with_name(f"{job.stage}-{checksum[:7]}") for checksum in checksums)
    return next(folder for folder in folders if not stored_run(folder))  # one may have gone on otherwise


def weights_stamp(source: Source) -> str:
    """Tells models apart with no torch and no download: by a hub name, or by samples of the weights."""
    digest = hashlib.sha256()
    for name in filter(None, (source.base, source.adapter)):
        folder = Path(name).expanduser()
        if not folder.is_dir():
            digest.update(name.encode())
        for path in sorted({*folder.glob("*.safetensors")} - {folder / checkpoints.OPTIMIZER}):
            with open(path, "rb") as file:
                for sample in range(_SAMPLES):
                    file.seek(path.stat().st_size * sample // _SAMPLES)
                    digest.update(file.read(_SAMPLE_BYTES))
    return digest.hexdigest()[:12]


def link_latest(run: Path) -> None:
    """Makes runs/latest lead to an unnamed run. An earlier release's output there is moved beside it."""
    latest = run.with_name(LATEST.name)
    if run.parent.name != LATEST.parent.name or not re.fullmatch(_NAME, run.name):
        return
    if latest.is_dir() and not latest.is_symlink():
        if is_live(latest) or not (holds_a_run(latest) or (latest / "results.json").exists()):
            with suppress(OSError):
                latest.rmdir()  # if it is empty
        else:
            aside = next(path for n in count(1) if not (path := run.with_name(f"earlier-{n}")).exists())
            notice(f"What {latest} held is now in {latest.rename(aside)}.")
    new = run.with_name(f".latest-{run.name}")
    try:
        new.unlink(missing_ok=True)
        new.symlink_to(run.name)
        if os.path.lexists(latest) and not latest.is_symlink():
            raise FileExistsError(0, "something else has that name")
        new.replace(latest)
    except OSError as error:  # or a file system without links
        warn(f"{latest} does not lead to this run: {error.strerror}.")
        new.unlink(missing_ok=True)


def folder_of(settings: Mapping[str, Any]) -> str:
    """Returns the output_dir that a training config stands for in `eval`, `generate`, `chat` and `export`.

    Those may change the keys that they share with training, so of the unnamed runs it is the nearest.
    """
    if not is_unnamed(output_dir := str(settings.get("output_dir") or LATEST)):
        return output_dir
    found = {}
    for run in unnamed_runs():
        with suppress(UserError, KeyError), muted():  # it is no run of this config's method
            found[run] = _differing_keys(run, settings)
    found = {run: keys for run, keys in found.items() if "model_name" not in keys}
    if not found:
        return str(LATEST.with_name("untrained"))
    free = {*HARMLESS, *field_types(EvalConfig), *field_types(GenerateConfig)} - {"sft_model_path"}
    fixed = {run: [key for key in keys - free if not key.startswith("unset ")] for run, keys in found.items()}
    nearest = min(found, key=lambda run: (len(fixed[run]), len(found[run])))
    if fixed[nearest]:
        raise UserError(
            "no run was trained with this config. The nearest differs in "
            f"{', '.join(sorted(fixed[nearest]))}; to use it, add output_dir={nearest}"
        )
    return str(nearest)


def _differing_keys(run: Path, settings: Mapping[str, Any]) -> set[str]:
    """A key that the config leaves unset may have been filled in, so that is given as `unset KEY`."""
    status = read_status(run)
    method = METHODS[status["stage"]]
    old = as_settings(make_config(method, saved_config(run)))
    new = as_settings(make_config(method, settings, also=[EvalConfig, GenerateConfig]))
    if new["learning_rate"] is None:
        new["learning_rate"] = status.get("usual_rate")
    if new["sft_model_path"] and kept_start(run, new["sft_model_path"]):
        new["sft_model_path"] = old["sft_model_path"]
    keys = new if STAMP in status["identity"] else new.keys() & settings.keys()  # 0.1.0 had other defaults
    differing = {key for key in keys if new[key] != old[key] and key != "output_dir"}
    others = (settings.keys() - new.keys()) & field_types(EvalConfig).keys()  # as rewards are, in SFT
    return others | {f"unset {key}" if new[key] is None else key for key in differing}
