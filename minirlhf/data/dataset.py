"""From `dataset_path` or `datasets` to rows. A data set is a file, a folder, a glob, or a name on the hub."""

import glob
import math
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from minirlhf.config.data import LOADERS
from minirlhf.data.hub import Repository
from minirlhf.data.row import Row, column
from minirlhf.data.rows import read_rows
from minirlhf.data.shards import CARD, SUFFIXES, as_list, choose_shards, natural_order, suffix_of
from minirlhf.errors import UserError, notice
from minirlhf.files import read_text


@dataclass(frozen=True)
class Dataset:
    """One split of a data set."""

    name: str
    config: str | None = None
    split: str | None = "train"  # None: the test split, or the only one
    prompt_column: str = "prompt"  # helps to find a table's header
    data_version: int | None = None
    data_dir: str | None = None
    data_files: Any = None  # a pattern, a list of them, or either for each split

    def rows(self) -> list[Row]:
        return [row for file in self.files() for row in read_rows(file, [self.prompt_column])]

    def files(self) -> list[str]:
        """Returns its files on this machine, in order. Those of a hub data set are fetched once."""
        path = Path(self.name).expanduser()
        if re.search(r"[][+]", self.split or ""):
            raise UserError(
                f"the split {self.split} is a slice or a sum. List it in datasets, with a weight."
            )
        if self.name in LOADERS and (self.data_files or self.data_dir):
            return self._named_files()
        if path.is_dir():
            names = [file.relative_to(path).as_posix() for file in path.rglob("*") if file.is_file()]
            card = read_text(path / CARD) if CARD in names else ""
            return [str(path / name) for name in self._shards(names, card)]
        if self.is_on_hub:
            with Repository(self.name, "dataset") as repository:
                names = repository.names()
                if repository.failure:
                    notice(f"The hub cannot list the files of {self.name}, so its cached files stand for it.")
                card = read_text(repository.fetch(CARD)) if CARD in names else ""
                return [str(repository.fetch(name)) for name in self._shards(names, card)]
        if path.exists() or not re.search(r"[*?[]", self.name):
            return [self.name]
        matches = sorted(filter(os.path.isfile, glob.glob(str(path), recursive=True)), key=natural_order)
        if not matches:
            raise UserError(f"{self.name}: no file matches this pattern.")
        return matches

    @property
    def is_on_hub(self) -> bool:
        """Whether the name has the form owner/name, and nothing here suggests a mistyped path."""
        if not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", self.name) or suffix_of(self.name) in SUFFIXES:
            return False
        return not os.path.exists(self.name.partition("/")[0])

    @property
    def has_splits(self) -> bool:
        return self.is_on_hub or os.path.isdir(os.path.expanduser(self.name))

    def _shards(self, names: list[str], card: str) -> list[str]:
        layout = {key: value for key in ("data_dir", "data_files") if (value := getattr(self, key))}
        return choose_shards(names, card, self.config, self.split, self.name, layout, self.data_version == 1)

    def _named_files(self) -> list[str]:
        named = self.data_files if isinstance(self.data_files, dict) else {"train": self.data_files or ""}
        if self.data_files and self.split not in named:
            raise UserError(f"datasets: data_files has no split '{self.split}', only: {', '.join(named)}.")
        paths = [os.path.join(self.data_dir or "", name) for name in as_list(named.get(self.split, ""))]
        return [file for path in paths for file in Dataset(path, split=self.split).files()]


def training_sets(config: Any) -> list[Dataset]:
    """Returns what `dataset_path` names, or else each of `datasets`."""
    if name := config.dataset_path:
        split, version = config.dataset_train_split, getattr(config, "data_version", None)
        return [Dataset(name, config.dataset_config, split, config.prompt_column, version)]
    datasets = []
    for part in getattr(config, "datasets", ()):
        files = {"data_dir": part.get("data_dir"), "data_files": part.get("data_files")}
        split = part.get("split", "train")
        datasets.append(Dataset(part["path"], part.get("name"), split, config.prompt_column, **files))
    return datasets


def held_out_set(config: Any) -> Dataset | None:
    """Returns what `eval_dataset_path` names, or else `dataset_test_split`, if either does."""
    name, split = config.eval_dataset_path or config.dataset_path, config.dataset_test_split
    is_same = name == config.dataset_path
    dataset_config = config.dataset_config if is_same or not config.dataset_path else None
    split_read = split or ("test" if is_same else None)
    dataset = Dataset(name, dataset_config, split_read, config.prompt_column, config.data_version)
    return dataset if config.eval_dataset_path or (name and split and dataset.has_splits) else None


def read_dataset(config: Any) -> list[Row]:
    """Returns the rows of `dataset_path`, or the mixture of `datasets`."""
    datasets = training_sets(config)
    if not datasets:
        raise UserError("dataset_path is missing. Set it in the config, or pass --dataset FILE.")
    unused = ["dataset_config"] if config.dataset_config else []
    unused += ["dataset_train_split"] if config.dataset_train_split != "train" else []
    if getattr(config, "dataset_test_split", None) and not config.eval_dataset_path:
        unused.append("dataset_test_split")
    if unused and not (config.dataset_path and datasets[0].has_splits):
        notice(f"Not used, as the config names the files themselves: {', '.join(unused)}.")
    sets = [each.rows() for each in datasets]
    return sets[0] if config.dataset_path else _mixed(config.datasets, sets)


def _mixed(parts: list[dict[str, Any]], sets: list[list[Row]]) -> list[Row]:
    """`fraction` is a share of the largest mixture that repeats no row, as in TRL. `weight` repeats rows."""
    if shares := [part["fraction"] for part in parts if "fraction" in part]:
        total = min(len(rows) / share for rows, share in zip(sets, shares) if share)
        counts = [round(share * total) for share in shares]
    else:
        counts = [round(part.get("weight", 1) * len(rows)) for part, rows in zip(parts, sets)]
    if not any(counts):
        raise UserError("datasets: the weights leave no row. Raise one of them.")
    mixture: list[Row] = []
    for part, rows, count in zip(parts, sets, counts):
        for row in rows if part.get("columns") else ():
            kept = {name: column(row, name) for name in part["columns"]}
            row.clear()
            row.update(kept)
        mixture += (rows * math.ceil(count / len(rows)))[:count]
    taken = (f"{count:,} of {rows[0].source.rpartition(' ')[0]}" for rows, count in zip(sets, counts))
    notice(f"The mixture has {len(mixture):,} rows: {', '.join(taken)}.")
    return mixture
