"""Picks the files of one split from a data set's folder or hub repository, as `datasets` does."""

import re
from collections import Counter
from collections.abc import Sequence
from pathlib import PurePosixPath
from typing import Any

import yaml

from minirlhf.data.row import few
from minirlhf.errors import UserError, notice, suggest

CARD = "README.md"  # its YAML header may list each config's files
SUFFIXES = (".parquet", ".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".txt")

_NOT_DATA = re.compile(
    r"(config|dataset_infos?|dataset_dict|state)\.json|(readme|license|requirements)\.txt", re.I
)
_NUMBERED = re.compile(r"(?P<split>.+)-\d{5}-of-(?P<count>\d{5}).*")
_SPLIT_WORDS = {
    "train": ("train", "training"),
    "validation": ("validation", "valid", "val", "dev"),
    "test": ("test", "testing", "eval", "evaluation"),
}
# `datasets` would train on files with these names.
_MORE_WORDS = {
    "train": ("trainset",),
    "validation": ("valset", "devset"),
    "test": ("heldout", "holdout", "testset"),
}
UNSPLIT = ""  # the split of files whose names tell none


def suffix_of(name: str) -> str:
    return PurePosixPath(name.lower().removesuffix(".gz")).suffix


def choose_shards(
    names: Sequence[str],
    card: str,
    config: str | None,
    split: str | None,
    where: str,
    layout: dict[str, Any] | None = None,
    by_words: bool = False,
) -> list[str]:
    """Returns the split's files, in order. `names` are all the files, and `card` is the README's text.

    With no `split`, it is the test split, or the only one. A `layout` with data_dir or data_files takes
    the place of the card's. `by_words` is release 0.1.0's rule: any word of a path may name its split.
    """
    files = sorted(filter(_is_data, names), key=natural_order)
    files = [name for name in files if suffix_of(name) != ".txt"] or files
    if not files:
        raise UserError(f"{where} has no data files ({', '.join(SUFFIXES)}). Save its rows as Parquet.")
    layout = layout or _config_entry(card, config, where) or {"data_dir": config != "default" and config}
    folder = f"{PurePosixPath(str(layout.get('data_dir') or ''))}/".removeprefix("./")
    inside = [name.removeprefix(folder) for name in files if name.startswith(folder)]
    if not inside:
        raise UserError(f"{where} has no files in {folder}. Check dataset_config, or remove the key.")
    if layout.get("data_files"):
        splits = _listed(inside, layout["data_files"], split or "test", where)
    else:
        splits = ({} if by_words else _as_datasets_finds(inside, split)) or _by_words(inside, split or "test")

    wanted = split or "test"
    if wanted not in splits and (wanted == "train" or (not split and list(splits) == [UNSPLIT])):
        wanted = UNSPLIT
    if not splits.get(wanted):
        known = ", ".join(name or "train" for name in splits if splits[name])
        raise UserError(
            f"{where} has no split '{split or 'test'}', only: {known}. Set dataset_train_split or "
            "dataset_test_split; test_size holds out a share of the training rows."
        )
    shards = [folder + name for name in splits[wanted]]
    _require_whole(shards, where)
    others = sorted({folder + name for name in inside} - set(shards))
    notice(f"{where}: reading {few(shards)}." + (f" Not among them: {few(others)}." if others else ""))
    return shards


def natural_order(name: str) -> list[Any]:
    """A sort key under which part-2 comes before part-10."""
    return [int(piece) if at % 2 else piece for at, piece in enumerate(re.split(r"([0-9]+)", name))]


def _is_data(name: str) -> bool:
    path = PurePosixPath(name)
    is_hidden = any(part.startswith((".", "__")) for part in path.parts)
    return suffix_of(name) in SUFFIXES and not is_hidden and not _NOT_DATA.fullmatch(path.name)


def _config_entry(card: str, config: str | None, where: str) -> dict[str, Any]:
    """Returns what the card says of the config; nothing if it lists none."""
    header = re.match(r"\s*---\n(.*?)\n---", card, re.DOTALL)
    try:
        settings = yaml.load(header[1], Loader=yaml.BaseLoader) if header else None  # all values are text
    except (yaml.YAMLError, RecursionError):
        raise UserError(f"{where}: the header of its {CARD} is not valid YAML. Name the files.") from None
    listed = settings.get("configs") if isinstance(settings, dict) else None
    if not isinstance(listed, list) or not listed or not all(isinstance(item, dict) for item in listed):
        return {}
    entries = {str(item.get("config_name", "default")): item for item in listed}
    if config is None:
        defaults = [name for name, item in entries.items() if str(item.get("default")).lower() == "true"]
        config = next(iter(defaults or entries)) if defaults or len(entries) == 1 else "default"
    if config not in entries:
        raise UserError(
            f"{where}: set dataset_config to one of {', '.join(entries)}.{suggest(config, entries)}"
        )
    return entries[config]


def _listed(names: list[str], data_files: Any, wanted: str, where: str) -> dict[str, list[str]]:
    """Returns each split's files, where patterns list them."""
    if isinstance(data_files, dict):
        data_files = [{"split": split, "path": path} for split, path in data_files.items()]
    splits: dict[str, list[str]] = {}
    for item in as_list(data_files):
        split, patterns = (item.get("split"), item.get("path")) if isinstance(item, dict) else ("train", item)
        for pattern in map(str, as_list(patterns)):
            matching = [name for name in names if _matches(pattern, name)]
            if not matching and split == wanted and not re.search(r"[*?[]", pattern):
                raise UserError(f"{where} lacks {pattern}, which is listed for the split. Fetch it again.")
            splits.setdefault(str(split), []).extend(matching)
    return {split: list(dict.fromkeys(names)) for split, names in splits.items()}


def _as_datasets_finds(names: list[str], wanted: str | None) -> dict[str, list[str]]:
    """The first rule that finds any split decides: data/SPLIT-00000-of-N, then folders, then file names."""
    splits: dict[str, list[str]] = {}
    for name in names:
        if (numbered := _NUMBERED.fullmatch(name)) and PurePosixPath(name).parent.parts == ("data",):
            splits.setdefault(numbered["split"].removeprefix("data/"), []).append(name)
    if splits or wanted not in (None, *_SPLIT_WORDS):  # another name, such as train_sft, is no keyword
        return splits
    for ending in (r"(?:[-._ 0-9].*)?/", r"[-._ 0-9][^/]*$"):
        for split, words in _SPLIT_WORDS.items():
            keyword = re.compile(rf"(?:^|[-._ 0-9/])(?:{'|'.join(words)}){ending}")
            splits[split] = list(filter(keyword.search, names))
        if any(splits.values()):
            return {split: found for split, found in splits.items() if found}
    return {}


def _by_words(names: list[str], wanted: str) -> dict[str, list[str]]:
    splits: dict[str, list[str]] = {}
    for name in names:
        path, words = PurePosixPath(name), set(re.findall("[a-z]+", name.lower()))
        numbered = _NUMBERED.fullmatch(path.name)
        stem = numbered["split"] if numbered else path.name.partition(".")[0]
        named = (each for each in _SPLIT_WORDS if words & {*_SPLIT_WORDS[each], *_MORE_WORDS[each]})
        split = next(named, UNSPLIT)
        if wanted in (stem, *path.parts[:-1]):
            split = wanted
        elif numbered and split and f"{split}_" in stem:  # train_sft is not train
            split = stem
        splits.setdefault(split, []).append(name)
    return splits


def _require_whole(shards: list[str], where: str) -> None:
    if len(kinds := {suffix_of(name) for name in shards}) > 1:
        raise UserError(
            f"{where} mixes {' and '.join(sorted(kinds))} files, which may hold the same rows. "
            "Name one file, or a pattern such as 'FOLDER/*.parquet'."
        )
    numbered = filter(None, map(_NUMBERED.fullmatch, shards))
    for (stem, count), found in Counter((name["split"], int(name["count"])) for name in numbered).items():
        if found < count:
            raise UserError(
                f"{where} has only {found} of the {count} shards of {stem}. Fetch the others. To use a part "
                f"on purpose, name it by a pattern, such as 'FOLDER/{stem}-*'."
            )


def as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _matches(pattern: str, name: str) -> bool:
    """Whether a glob matches. Unlike in fnmatch, one star stays within a folder."""
    meanings = {"**/": "(?:.*/)?", "**": ".*", "*": "[^/]*", "?": "[^/]"}
    pieces = re.split(r"(\*\*/|\*\*|\*|\?|\[\w(?:-\w|\w)*\])", pattern.removeprefix("./"))
    expression = "".join(meanings.get(p, p) if at % 2 else re.escape(p) for at, p in enumerate(pieces))
    try:
        return re.fullmatch(expression, name) is not None
    except re.error:  # a range such as [9-0]
        return False
