"""Moves a run's results between folders, trusting only what matches its recorded digests.

A copy may have been cut off, or made while training wrote. So downloads land in `.incoming`, and
only whole checkpoints and a verified adapter go from there into `output_dir`.
"""

import json
import re
import shutil
from collections.abc import Callable
from pathlib import Path

from minirlhf.data.tokenizer import TOKENIZER_FILES
from minirlhf.errors import UserError
from minirlhf.files import file_digest, read_json, write_atomically
from minirlhf.records import folder as run_folder
from minirlhf.records.checkpoints import MANIFEST, checkpoints, fault_of, set_aside
from minirlhf.records.folder import BEST, CONFIG_FILE, SETTINGS, STATUS_FILE, read_status
from minirlhf.records.unnamed import link_latest

INCOMING = ".incoming"
Download = Callable[[Path, list[str]], None]  # fills a folder, leaving out the checkpoints of these names


class Damaged(UserError):
    """Files do not match their digests."""


def step_of(checkpoint: str) -> int:
    match = re.fullmatch(r"checkpoint-(\d+)", checkpoint)
    return int(match[1]) if match else -1


def saved_step(folder: Path) -> int:
    """Returns the step of the newest whole checkpoint, or -1."""
    return next((step_of(path.name) for path in reversed(checkpoints(folder)) if not fault_of(path)), -1)


def is_finished(folder: Path) -> bool:
    return read_status(folder).get("status") == "finished" and not _damaged_files(folder)


def _damaged_files(folder: Path) -> list[str]:
    """Returns the files of a finished run that are missing, or not what it wrote."""
    status = read_status(folder)
    digests = status.get("sha256", {}) if status.get("status") == "finished" else {}
    present = {name: file_digest(folder / name) for name in digests if (folder / name).is_file()}
    return [name for name in digests if present.get(name) != digests[name]]


def describe(output_dir: Path) -> str:
    if is_finished(output_dir):
        return f"The trained adapter is in {output_dir}, and matches its digests."
    if (step := saved_step(output_dir)) >= 0:
        return f"{output_dir}/checkpoint-{step} is whole, and the same `run` command resumes from it."
    return f"{output_dir} holds no checkpoint."


def files_for_resume(output_dir: Path) -> dict[str, Path]:
    """Returns what a run needs in order to go on elsewhere, by its place. The user's own files stay."""
    if (step := saved_step(output_dir)) < 0:
        return {}
    patterns = [f"checkpoint-{step}/*", f"{BEST}/*", f"{run_folder.START}/*", STATUS_FILE]
    patterns += [*run_folder.LOG_FILES, *run_folder.ADAPTER_FILES, *TOKENIZER_FILES]
    files = (path for pattern in patterns for path in output_dir.glob(pattern) if path.is_file())
    return {path.relative_to(output_dir).as_posix(): path for path in files}


def _copy(source: Path, target: Path) -> None:
    """A blob mount has no atomic rename, so a checkpoint's manifest is written last instead."""
    if source.is_file():
        shutil.copyfile(source, target)
        return
    target.mkdir()
    for file in sorted(source.iterdir(), key=lambda path: path.name == MANIFEST):
        shutil.copyfile(file, target / file.name)


def mirror(
    source: Path, target: Path, keep: int | None, put: Callable[[Path, Path], object] = _copy
) -> list[str]:
    """Puts what is whole into `target`, and returns the new checkpoints. `keep` is `save_total_limit`."""
    damaged, new = _damaged_files(source), []
    saved = [path for path in checkpoints(source) if _manifest(path)]
    # Logs go before the checkpoints that hold offsets into them, and run.json after all it vouches for.
    for file in sorted(filter(Path.is_file, source.rglob("*"))):
        place = file.relative_to(source)
        is_hidden = any(part.startswith(".") for part in place.parts)
        if (
            not is_hidden
            and step_of(place.parts[0]) < 0
            and str(place) not in (STATUS_FILE, "STOP", *damaged)
        ):
            (target / place).parent.mkdir(parents=True, exist_ok=True)
            put(file, target / place)
    for checkpoint in saved[-keep:] if keep else saved:
        if _manifest(target / checkpoint.name) != _manifest(checkpoint) and not fault_of(checkpoint):
            shutil.rmtree(target / checkpoint.name, ignore_errors=True)
            put(checkpoint, target / checkpoint.name)
            new.append(checkpoint.name)
    if damaged:
        raise Damaged(f"{', '.join(damaged)} in {source}: missing, or not what the run wrote.")
    if (source / STATUS_FILE).is_file():
        put(source / STATUS_FILE, target / STATUS_FILE)
    if new and keep:
        for old in [path for path in checkpoints(target) if step_of(path.name) <= step_of(new[-1])][:-keep]:
            shutil.rmtree(old, ignore_errors=True)
    return new


def _manifest(checkpoint: Path) -> bytes:
    return (checkpoint / MANIFEST).read_bytes() if (checkpoint / MANIFEST).is_file() else b""


def fetch(output_dir: Path, download: Download, base: str | None, keep: int | None = None) -> list[str]:
    """Brings a run's results here, and returns the new checkpoints. `base` is its model, as named here."""
    incoming = output_dir / INCOMING
    shutil.rmtree(incoming, ignore_errors=True)
    for checkpoint in filter(fault_of, checkpoints(output_dir)):
        set_aside(checkpoint)
    download(incoming, [path.name for path in checkpoints(output_dir)])
    run_folder.keep_users_config(output_dir)
    if (output_dir / "config.original.yaml").exists():  # the same command must find the user's own again
        (incoming / CONFIG_FILE).unlink(missing_ok=True)
    if not run_folder.may_write_card(output_dir / run_folder.CARD):
        (incoming / run_folder.CARD).unlink(missing_ok=True)
    new = mirror(incoming, output_dir, keep, put=Path.replace)
    if not any(map(fault_of, checkpoints(incoming))):  # else it may be all that there is of a checkpoint
        shutil.rmtree(incoming, ignore_errors=True)
    run_folder.drop_outdated_result(output_dir)
    if base:
        _name_base(output_dir, base)
    link_latest(output_dir)
    return new


def _name_base(output_dir: Path, base: str) -> None:
    """A local base model went along with the job, and its adapters name that copy, of no use here."""
    status = read_status(output_dir)
    for path in filter(Path.is_file, (output_dir / SETTINGS, output_dir / BEST / SETTINGS)):
        write_atomically(path, json.dumps(read_json(path) | {"base_model_name_or_path": base}, indent=2))
    if status.get("status") == "finished" and SETTINGS in status.get("sha256", {}):
        status["sha256"][SETTINGS] = file_digest(output_dir / SETTINGS)
        write_atomically(output_dir / STATUS_FILE, json.dumps(status, indent=2) + "\n")
