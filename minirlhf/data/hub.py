"""From a name to files: a local folder, or a hub repository of which only what we read is fetched."""

import json
import os
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Literal

from minirlhf.data.image_tokens import PROCESSOR_FILES
from minirlhf.data.tokenizer import TOKENIZER_FILES
from minirlhf.errors import UserError, notice
from minirlhf.files import read_json, read_optional_json, suggest_neighbour, write_atomically

_INDEX = "model.safetensors.index.json"
_WEIGHTS = ("adapter_model.safetensors", "model.safetensors")
_SETTINGS = ("minirlhf.json", *PROCESSOR_FILES, *TOKENIZER_FILES, "config.json", "adapter_config.json")
TIMEOUT_SECONDS = 10
_MOST_LISTED = 1000  # files that the hub's summary of a repository is sure to name


class Repository:
    """One revision of a hub repository: the first that was cached, so that it never changes under a run.

    A record beside the cached files has that revision and its list of files, so the hub is asked only for
    what is missing. Within a `with` block, a failed request gets a message.
    """

    def __init__(self, name: str, kind: Literal["model", "dataset"]) -> None:
        from huggingface_hub import constants  # slow to import, and a folder does not need it

        self.name, self.kind = name, kind
        self.home = Path(constants.HF_HUB_CACHE) / f"{kind}s--{name.replace('/', '--')}"
        self.record, self.main = self.home / "minirlhf.json", self.home / "refs" / "main"
        cached = [path.name for path in self.home.glob("snapshots/*")]
        recorded = read_optional_json(self.record)
        revisions = [recorded.get("revision"), self.main.read_text().strip() if self.main.is_file() else None]
        if kind == "dataset" and len(cached) == 1 and not self.main.parent.exists():  # as 0.1.0 left it
            revisions += cached
        self.revision: str | None = next((each for each in revisions if each in cached), None)
        self.offered: list[str] | None = recorded["files"] if revisions[0] in cached else None
        self.failure: Exception | None = None  # why `names` had to go by the cache

    def __enter__(self) -> "Repository":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        is_ours = isinstance(error, UserError) and not self.failure
        is_disk = isinstance(error, OSError) and error.filename
        # The HTTP library, and so the error classes, differ between versions.
        if isinstance(error, Exception) and not (is_ours or is_disk):
            found = f" Of what is cached: {error}" if isinstance(error, UserError) else ""
            raise UserError(self._explain(self.failure or error) + found) from error

    @property
    def folder(self) -> Path:
        return self.home / "snapshots" / str(self.revision)

    def cached(self) -> list[str]:
        return [path.relative_to(self.folder).as_posix() for path in self.folder.rglob("*") if path.is_file()]

    def names(self) -> list[str]:
        """Returns all its files; where the hub cannot say, those that another program has cached."""
        import huggingface_hub as hub

        if self.offered is not None:
            return self.offered
        try:
            ask = hub.model_info if self.kind == "model" else hub.dataset_info
            info = ask(self.name, revision=self.revision, timeout=TIMEOUT_SECONDS)
            self.revision = self.revision or info.sha
            names = [file.rfilename for file in info.siblings or ()]
            if len(names) >= _MOST_LISTED:
                names = hub.list_repo_files(self.name, repo_type=self.kind, revision=self.revision)
        except Exception as error:
            if not self.folder.is_dir():
                raise
            self.failure = error
            return self.cached()
        self.keep(names)
        return names

    def keep(self, names: list[str]) -> None:
        self.offered = names
        with suppress(OSError):  # a shared cache may be read-only
            record = {"format_version": 1, "revision": self.revision, "files": names}
            write_atomically(self.record, json.dumps(record))
            if not self.main.exists():  # by which other programs find the files offline
                write_atomically(self.main, str(self.revision))

    def fetch(self, name: str) -> Path:
        import huggingface_hub as hub

        if (self.folder / name).is_file():
            return self.folder / name
        return Path(hub.hf_hub_download(self.name, name, repo_type=self.kind, revision=self.revision))

    def _explain(self, error: Exception) -> str:
        """Returns the message for a failed request."""
        from huggingface_hub.errors import GatedRepoError

        # The client wraps a refusal in its error for a missing cache entry.
        refusal = error if _status(error) else error.__cause__
        status, name = _status(refusal), self.name
        if status == 403 or isinstance(refusal, GatedRepoError):
            page = name if self.kind == "model" else f"datasets/{name}"
            return (
                f"{name} is gated or private. Accept its terms at https://huggingface.co/{page}, then set "
                "HF_TOKEN to a token of that account. A fine-grained token needs the permission to read it."
            )
        if status in (401, 404):
            return (
                f"{name} is not found here, and the hub has no such {self.kind} for you (HTTP {status}). "
                f"Check the spelling; if it is private or gated, set HF_TOKEN.{suggest_neighbour(name)}"
            )
        # Only the class is shown: the text can hold a signed address or a proxy's password.
        cause = f"HTTP {status}" if status else type(error).__name__
        return (
            f"{name} is not found here, the cache has no complete copy, and the hub cannot be reached "
            f"({cause}). Download it once where there is a network and HF_HUB_OFFLINE is unset, "
            f"or give a folder.{suggest_neighbour(name)}"
        )


def model_folder(name: str, weights: bool = True) -> Path:
    """The folder of a model or an adapter. A complete cached copy is used without asking the hub."""
    if not name:
        raise UserError("model_name is missing. Give a folder or a hub name such as Qwen/Qwen3-0.6B.")
    path = Path(os.path.expanduser(name))
    if path.is_dir():
        return path
    if path.exists():
        raise UserError(f"{name} is a file. Give the folder that holds the model, such as {path.parent}.")

    from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]

    try:
        validate_repo_id(name)
    except ValueError:
        raise UserError(f"{name}: no such folder.{suggest_neighbour(path, only_folders=True)}") from None
    with Repository(name, "model") as repository:
        folder = repository.folder
        if repository.offered is None and is_usable(folder, weights) and _has_settings(folder):
            if is_usable(folder, weights=True):
                repository.keep(repository.cached())
            return folder
        offered = repository.names()
        _check_offer(name, offered, weights)
        wanted = [file for file in (_SETTINGS + _WEIGHTS if weights else _SETTINGS) if file in offered]
        if weights and _INDEX in offered and "model.safetensors" not in offered:
            wanted += shard_names(repository.fetch(_INDEX))
        if missing := [file for file in wanted if not (repository.folder / file).is_file()]:
            notice(f"Fetching {name}{'' if weights else ' without its weights'}.")
        for file in missing:
            repository.fetch(file)
        return repository.folder


def model_files(folder: Path, weights: bool = True) -> list[Path]:
    """Returns the files that are read of a model's or an adapter's folder."""
    names = [*_SETTINGS, *(_WEIGHTS if weights else ())]
    if weights and (folder / _INDEX).is_file():
        names += [_INDEX, *shard_names(folder / _INDEX)]
    return [folder / name for name in names if (folder / name).is_file()]


def is_usable(folder: Path, weights: bool) -> bool:
    present = {path.name for path in folder.glob("*") if path.is_file()}
    if "adapter_config.json" in present:
        return not weights or "adapter_model.safetensors" in present
    if "config.json" not in present or not present & {"tokenizer.json", "tokenizer.model"}:
        return False
    if not weights or "model.safetensors" in present:
        return True
    return _INDEX in present and present.issuperset(shard_names(folder / _INDEX))


def _has_settings(folder: Path) -> bool:
    """Other programs share the cache, and may have skipped small files that only the hub can rule out."""
    if (folder / "adapter_config.json").is_file():
        return (folder / "minirlhf.json").is_file()
    sees = b'"vision_config"' in (folder / "config.json").read_bytes()
    if sees and not any((folder / file).is_file() for file in PROCESSOR_FILES[:2]):
        return False
    return all((folder / file).is_file() for file in ("tokenizer_config.json", "generation_config.json"))


def _check_offer(name: str, offered: Collection[str], weights: bool) -> None:
    if "config.json" not in offered and "adapter_config.json" not in offered:
        raise UserError(
            f"{name} has neither config.json nor adapter_config.json. "
            "Name a model in the transformers format, or a PEFT adapter."
        )
    if weights and not any(file in offered for file in (*_WEIGHTS, _INDEX)):
        raise UserError(
            f"{name} has no model.safetensors, shards of it or adapter_model.safetensors. Other formats are "
            "not read: load it in transformers, call save_pretrained, and give that folder."
        )


def shard_names(index: Path) -> list[str]:
    weight_map = read_json(index).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise UserError(f"{index} has no weight_map. Delete it and download the model again.")
    shards = sorted({str(shard) for shard in weight_map.values()})
    for shard in shards:
        if "/" in shard or "\\" in shard or not shard.endswith(".safetensors"):
            raise UserError(f"{index} names {shard!r}, which is not a safetensors file in its own folder.")
    return shards


def _status(error: BaseException | None) -> int | None:
    return getattr(getattr(error, "response", None), "status_code", None)
