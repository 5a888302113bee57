"""Gives each of a job's inputs a place in the job's folder. `staging.py` describes that folder.

Only files that the job reads are taken, never the folder that they lie in. Data that refers to
images is rewritten, as a path in it may be absolute, or lead out of the data's folder.
"""

import ast
import hashlib
import json
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from minirlhf.data.dataset import Dataset
from minirlhf.data.hub import model_files, model_folder
from minirlhf.data.images import image_columns, pictures
from minirlhf.data.rows import Row
from minirlhf.errors import UserError, muted
from minirlhf.files import read_json
from minirlhf.records.folder import SETTINGS, STATUS_FILE, read_status
from minirlhf.rewards.by_model import is_model_name

_RESERVED = ("minirlhf", "requirements.txt", "inputs", "config.yaml", "output", "launch")
_REWRITTEN = "inputs/rewritten"


class JobInputs:
    """Each method records an input's files, and returns what the rewritten config says in its place."""

    def __init__(self, there: Mapping[str, str]) -> None:
        self.there = there  # paths that are not to be copied, and where the other machine has them
        self.files: dict[str, Path | bytes] = {}  # by their place: a file here, or a content
        self.hub_names: list[str] = []

    def add(self, name: str) -> str:
        path = absolute(name)
        if not (path.is_file() or path.is_dir()):
            raise UserError(f"{name}: no such file or folder, so it cannot be copied with the job.")
        return self._record(path, walk(path) if path.is_dir() else [path])

    def add_episodes(self, name: str, key: str, mask: Sequence[str]) -> str:
        """Episodes go as Parquet. A capture's frames go along, but not its video or raw events."""
        from minirlhf.gui.export import as_parquet
        from minirlhf.gui.load import load_episodes

        place = f"{_REWRITTEN}/{key}.parquet"
        self.files[place] = as_parquet(load_episodes(name, mask), self._add_image)
        return place

    def add_dataset(self, dataset: Dataset, key: str, images: bool) -> str:
        """Of a folder, a glob or a hub data set, only the files that were read here go along."""
        rows = dataset.rows() if images else []
        if any(isinstance(picture.source, Path) for row in rows for picture in pictures(row)):
            place = f"{_REWRITTEN}/{key}.jsonl"
            self.files[place] = "".join(map(self._add_row, rows)).encode()
            return place
        files = dataset.files()
        if files == [dataset.name]:
            return self.add(dataset.name)
        # A copy deletes nothing, so another list of shards needs another folder.
        folder = f"inputs/shards/{_digest(repr(files))}"
        for number, file in enumerate(files):
            self.files[f"{folder}/{number:05}-{os.path.basename(file)}"] = absolute(file)
        return f"{folder}/*"

    def add_tables(self, name: str, database: str) -> str:
        from minirlhf.bio.fgsea import read_tissues

        with muted():  # the check has said all there is to say of them
            tissues = read_tissues(absolute(name), database)
        return self._record(absolute(name), [file for tissue in tissues for file in tissue.files])

    def _add_row(self, row: Row) -> str:
        """Takes a row's image files along, and returns the line of JSON that names their copies."""
        values, sources = dict(row), [picture.source for picture in pictures(row)]
        if sources:
            column = image_columns(row)[0]
            paths = [self._add_image(source) if isinstance(source, Path) else source for source in sources]
            values[column] = paths[0] if len(paths) == 1 and not isinstance(row[column], list) else paths
        try:
            return json.dumps(values) + "\n"
        except TypeError as error:
            raise UserError(
                f"{row.where}: rows that name image files are sent as JSON. {error}. "
                "Make that column text, or put every image's bytes into the Parquet file."
            ) from None

    def _add_image(self, path: Path) -> str:
        """Returns the path by which rewritten data finds the image."""
        path = path.parent.resolve() / path.name  # `..` after a link does not lead back
        return os.path.relpath(self._record(path, [path]), _REWRITTEN)

    def add_model(self, name: str, with_base: bool = True) -> str:
        """A folder goes along, and a hub name is noted for download. So is the base of an adapter."""
        if name in self.there:
            return self.there[name]
        path, settings = absolute(name), _adapter_settings(name) if with_base else {}
        if base := settings.get("base_model_name_or_path"):
            settings["base_model_name_or_path"] = self.add_model(base, with_base=False)
        if not path.is_dir():
            self.hub_names += [] if name in self.hub_names or os.path.isabs(name) else [name]
            return name
        place = self._record(path, model_files(path))
        if read_status(path):  # from it, evaluation learns which rows the adapter was trained on
            self.files[f"{place}/{STATUS_FILE}"] = path / STATUS_FILE
        if base:
            self.files[f"{place}/{SETTINGS}"] = json.dumps(settings, indent=2).encode()
        return place

    def add_template(self, name: str) -> str:
        """A chat template is a file, or comes from a model, here or on the hub, whose weights stay behind."""
        if absolute(name).is_file():
            return self.add(name)
        folder = absolute(str(model_folder(name, weights=False)))
        return self._record(folder, model_files(folder, weights=False))

    def add_function(self, name: str) -> str:
        """Takes `file.py:function`, `module.function`, a built-in's name or a reward model's."""
        if is_model_name(name):
            return self.add_model(name)
        file, colon, function = name.rpartition(":")
        if not colon:
            if "." in name:  # the module may lie in the working directory
                for module in _local_modules(Path.cwd(), {name.partition(".")[0]}):
                    self.files[module.relative_to(Path.cwd()).as_posix()] = module
            return name
        place, path = self.add(file), absolute(file)
        for module in _local_modules(path.parent, _imported_names(path)):
            self.files[(Path(place).parent / module.relative_to(path.parent)).as_posix()] = module
        return f"{place}:{function}"

    def _record(self, path: Path, files: Iterable[Path]) -> str:
        inside = path.relative_to(Path.cwd()).parts if path.is_relative_to(Path.cwd()) else ()
        if inside and inside[0] not in _RESERVED and not inside[0].startswith("~"):
            place = Path(*inside)
        else:  # neighbours stay neighbours, and the name stays too: it tells a file's format
            place = Path("inputs", _digest(str(path.parent)), path.name)
        for file in files:
            self.files.setdefault((place / file.relative_to(path)).as_posix(), file)
        return place.as_posix()


def _digest(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:8]


def absolute(name: str) -> Path:
    return Path(os.path.abspath(os.path.expanduser(name)))


def _adapter_settings(name: str) -> dict[str, Any]:
    """Returns nothing for a full model. The job's check has left a hub adapter's settings in the cache."""
    from huggingface_hub import try_to_load_from_cache  # slow to import

    path = absolute(name) / SETTINGS if absolute(name).is_dir() else try_to_load_from_cache(name, SETTINGS)
    return read_json(path) if isinstance(path, str | Path) and os.path.isfile(path) else {}


def walk(folder: Path) -> Iterator[Path]:
    """Yields a folder's files. Hidden ones stay behind: that is where secrets live."""
    for root, folders, files in os.walk(folder, followlinks=True):
        folders[:] = sorted(name for name in folders if not name.startswith(".") and name != "__pycache__")
        yield from (Path(root, name) for name in sorted(files) if not name.startswith("."))


def _local_modules(folder: Path, names: set[str]) -> set[Path]:
    """Returns the folder's modules and packages of these names, and those there that they import in turn."""
    found: set[Path] = set()
    waiting = list(names)
    while waiting:
        name = waiting.pop()
        candidates = [] if name in _RESERVED else [folder / f"{name}.py", *walk(folder / name)]
        for file in candidates:
            if file.suffix == ".py" and file.is_file() and file not in found:
                found.add(file)
                waiting += _imported_names(file)
    return found


def _imported_names(file: Path) -> set[str]:
    """Returns the first part of each name that a file imports."""
    try:
        tree = ast.parse(file.read_bytes())
    except (SyntaxError, ValueError):  # importing it says so, with the line
        return set()
    names = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom) and node.module:
            names.append(node.module)
    return {name.partition(".")[0] for name in names}
