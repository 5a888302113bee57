"""Gathers what a job needs on another machine into one folder, from which it runs as

python -m minirlhf STAGE config.yaml

minirlhf/          this package, from a checkout or an installed wheel
requirements.txt   its dependencies
config.yaml        with paths relative to the folder
data/train.jsonl   inputs from below the working directory keep their place,
inputs/1a2b3c4d/   and the others go here
inputs/rewritten/  episodes, and rows that name image files, with paths that hold in this folder
inputs/shards/     the files of a folder, a glob or a hub data set, numbered in reading order
output/            results: never part of a bundle, so no copy can overwrite them
launch/            free for the launcher's own scripts and logs
"""

import ast
import dataclasses
import glob
import importlib.metadata
import os
import re
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from minirlhf.config import DataConfig, EvalConfig
from minirlhf.config.loading import dump_config
from minirlhf.config.types import FUNCTION_KEYS
from minirlhf.data.dataset import Dataset, held_out_set, training_sets
from minirlhf.launch.remote.inputs import JobInputs, absolute, base_of, walk
from minirlhf.launch.remote.output import with_each_entry
from minirlhf.launch.remote.rsync import push
from minirlhf.launch.remote.ssh import Host

CONFIG, OUTPUT, LAUNCH = "config.yaml", "output", "launch"
PACKAGE = Path(__file__).resolve().parents[2]
INSTALLER = "minirlhf/launch/install.py"
_MATHS_REWARDS = ("math_answer", "accuracy", "accuracy_reward", "reasoning_accuracy_reward")


@dataclass(frozen=True)
class Bundle:
    config: DataConfig  # as the other machine reads it
    files: dict[str, Path]  # place in the folder: file here
    hub_names: list[str]  # to download there: python -m minirlhf.launch.remote.fetch NAME ...
    packages: list[str]  # that the job imports, beyond requirements.txt
    rewritten: dict[str, bytes] = field(default_factory=dict)  # place in the folder: content

    def write(self, folder: Path, link: bool = False) -> None:
        """Lay the bundle out in an empty folder. Links save copying a model twice."""
        _lay_out(self.files, folder, link)
        for place, content in self.rewritten.items():
            (folder / place).parent.mkdir(parents=True, exist_ok=True)
            (folder / place).write_bytes(content)
        (folder / CONFIG).write_text(dump_config(self.config), encoding="utf-8")

    def send(self, host: Host, folder: str) -> None:
        with tempfile.TemporaryDirectory(prefix="minirlhf-") as scratch:
            self.write(Path(scratch), link=True)
            push(host, Path(scratch), folder)

    def size(self) -> int:
        return sum(file.stat().st_size for file in self.files.values()) + sum(
            map(len, self.rewritten.values())
        )


def stage_job(
    config: DataConfig,
    *,
    extra: Sequence[str] = (),
    there: Mapping[str, str] | None = None,
    images: bool = False,
) -> Bundle:
    """The bundle of a training or evaluation config.

    `extra` lists more files and folders, such as a table that a reward function opens. `there` maps
    paths, as the config spells them, that are not to be copied to where the other machine has them.
    `images` says that the rows have some, so the files that they name go along.
    """
    inputs = JobInputs(there or {})
    changes: dict[str, Any] = {"output_dir": OUTPUT}
    if _has_episodes(config):
        for key in ("episodes_path", "eval_dataset_path"):
            if path := getattr(config, key):
                changes[key] = inputs.add_episodes(path, key)
    datasets = _datasets(config)
    places = {key: inputs.add_dataset(dataset, key, images) for key, dataset in datasets.items()}
    changes |= _reading(places, config)
    if path := getattr(config, "fgsea_dir", None):
        changes["fgsea_dir"] = inputs.add(path)
    for key in FUNCTION_KEYS:
        if entries := getattr(config, key, None):
            changes[key] = with_each_entry(entries, inputs.add_function)
    if config.chat_template_path:
        changes["chat_template_path"] = inputs.add_template(config.chat_template_path)

    model, earlier = config.model_name, config.sft_model_path
    adapters = getattr(config, "adapters", [])
    if not earlier and base_of(model):
        model, earlier = "", model
    # An adapter names its base by a path on this machine, so the config has to name the copy.
    folders = [earlier, *(adapters.values() if isinstance(adapters, dict) else adapters)]
    model = model or next(filter(None, map(base_of, folders)), "")
    changes["model_name"] = model and inputs.add_model(model)
    changes["sft_model_path"] = earlier and inputs.add_model(earlier)
    if isinstance(adapters, dict):
        changes["adapters"] = {name: inputs.add_model(folder) for name, folder in adapters.items()}
    elif adapters:
        changes["adapters"] = [inputs.add_model(folder) for folder in adapters]

    for path in extra:
        inputs.add(path)
    sent = dataclasses.replace(config, **changes)
    packages = _packages(config, [*inputs.data_files, *inputs.rewritten], images)
    return Bundle(sent, code_files() | inputs.files, inputs.hub_names, packages, inputs.rewritten)


def stage_in_place(config: DataConfig, folder: str, images: bool) -> Bundle:
    """Returns the bundle, to be put in `folder`, of a job that runs offline in this working directory.

    Its inputs stay where they are, but for those from the hub. Code and config are frozen, as the job may
    wait for days.
    """
    inputs = JobInputs({})
    datasets = _datasets(config)
    places = {
        key: f"{glob.escape(folder)}/{inputs.add_dataset(dataset, key, images=False)}"
        for key, dataset in datasets.items()
        if dataset.is_on_hub
    }
    changes = _reading(places, config)
    if (name := config.chat_template_path) and not absolute(name).exists():
        changes["chat_template_path"] = f"{folder}/{inputs.add_template(name)}"

    data_files = [file for dataset in datasets.values() for file in dataset.files()]
    if _has_episodes(config):
        for name in filter(None, (getattr(config, "episodes_path", None), config.eval_dataset_path)):
            # A capture's video lies beside its database, and either the folder or the database may be named.
            path = absolute(name).parent if name.endswith(".db") else absolute(name)
            data_files += map(str, (path, *walk(path)))
    packages = _packages(config, data_files, images)
    return Bundle(dataclasses.replace(config, **changes), code_files() | inputs.files, [], packages)


def _has_episodes(config: DataConfig) -> bool:
    return bool(getattr(config, "episodes_path", None))


def _datasets(config: DataConfig) -> dict[str, Dataset]:
    """Returns the sets of rows that a job reads, each under the key that will name it over there."""
    held_out = None if _has_episodes(config) else held_out_set(config)
    datasets = {"eval_dataset_path": held_out} if held_out else {}
    is_unread = isinstance(config, EvalConfig) and held_out
    for number, dataset in enumerate([] if is_unread else training_sets(config)):
        datasets["dataset_path" if config.dataset_path else f"datasets-{number}"] = dataset
    return datasets


def _reading(places: dict[str, str], config: DataConfig) -> dict[str, Any]:
    """Returns the keys that make a job read these places whole: their split is chosen already."""
    changes: dict[str, Any] = {key: place for key, place in places.items() if key.endswith("_path")}
    changes["datasets"] = [
        part | {"path": place, "data_dir": None, "data_files": None}
        if (place := places.get(f"datasets-{at}"))
        else part
        for at, part in enumerate(config.datasets)
    ]
    if "dataset_path" in places:
        changes |= {"dataset_config": None, "dataset_train_split": "train"}
    if "eval_dataset_path" in places:
        changes["dataset_test_split"] = None
    return changes


def _packages(config: DataConfig, data_files: Sequence[str], images: bool) -> list[str]:
    """Returns the optional dependencies that a job imports."""
    suffixes = {Path(file).suffix.lower() for file in data_files}
    rewards = {name.removeprefix("trl.rewards.") for name in getattr(config, "reward_funcs", [])}
    is_needed = {
        "pyarrow": not suffixes.isdisjoint((".parquet", ".pq", ".arrow")),
        "pillow": images or _has_episodes(config),
        "av": ".mp4" in suffixes,
        "math-verify": not rewards.isdisjoint(_MATHS_REWARDS),
        "wandb": getattr(config, "use_wandb", False),
    }
    return [package for package in is_needed if is_needed[package]]


def code_files() -> dict[str, Path]:
    return {f"minirlhf/{file.relative_to(PACKAGE).as_posix()}": file for file in walk(PACKAGE)}


def send_code(host: Host, folder: str) -> None:
    """The package alone, with its requirements.txt."""
    with tempfile.TemporaryDirectory(prefix="minirlhf-") as scratch:
        _lay_out(code_files(), Path(scratch), link=True)
        push(host, Path(scratch), folder)


def _lay_out(files: Mapping[str, Path], folder: Path, link: bool) -> None:
    for place, source in files.items():
        (folder / place).parent.mkdir(parents=True, exist_ok=True)
        (os.symlink if link else shutil.copy2)(source, folder / place)
    (folder / "requirements.txt").write_text("".join(f"{line}\n" for line in requirements()))


def requirements() -> list[str]:
    """The core dependencies, from the checkout or else from the installed package's record."""
    project = PACKAGE.parent / "pyproject.toml"
    text = project.read_text(encoding="utf-8") if project.is_file() else ""
    if 'name = "minirlhf"' in text and (block := re.search(r"(?ms)^dependencies = (\[.*?^\])", text)):
        return list(ast.literal_eval(block[1]))  # Python 3.10 has no tomllib
    try:
        return [line for line in importlib.metadata.requires("minirlhf") or [] if "extra ==" not in line]
    except importlib.metadata.PackageNotFoundError:  # itself a bundle
        return (PACKAGE.parent / "requirements.txt").read_text().splitlines()
