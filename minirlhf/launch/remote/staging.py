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
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from minirlhf.config import DataConfig, EvalConfig, TrainConfig
from minirlhf.config.loading import dump_config
from minirlhf.config.types import FUNCTION_KEYS, mapped
from minirlhf.data.dataset import Dataset, held_out_set, training_sets
from minirlhf.jobs.job import Job
from minirlhf.launch.remote.inputs import JobInputs, absolute, walk
from minirlhf.launch.remote.rsync import Files
from minirlhf.rewards.by_model import is_model_name

CONFIG, OUTPUT, LAUNCH = "config.yaml", "output", "launch"
PACKAGE = Path(__file__).resolve().parents[2]
INSTALLER = "minirlhf/launch/install.py"
_MATHS_REWARDS = ("math_answer", "accuracy", "accuracy_reward", "reasoning_accuracy_reward")


@dataclass(frozen=True)
class Bundle:
    files: Files
    hub_names: list[str]  # to download there: python -m minirlhf.launch.remote.fetch NAME ...
    packages: list[str]  # that the job imports, beyond requirements.txt

    def size(self) -> int:
        return sum(
            len(file) if isinstance(file, bytes) else file.stat().st_size for file in self.files.values()
        )


def as_placed(config: TrainConfig, job: Job[Any]) -> TrainConfig:
    """Returns the config with its job's folder and start. A run fills in the rest as it did at first."""
    found = {key: getattr(job.config, key) for key in ("output_dir", "model_name", "sft_model_path")}
    return dataclasses.replace(config, **found)


def stage_job(
    config: DataConfig,
    *,
    extra: Sequence[str] = (),
    there: Mapping[str, str] | None = None,
    images: bool = False,
) -> Bundle:
    """Returns the bundle of a training or evaluation config.

    `extra` lists more files and folders, such as a table that a reward function opens. `there` maps
    adapters, as the config spells them, that are not to be copied to where the other machine has them.
    `images` says that the rows have some, so the files that they name go along.
    """
    inputs = JobInputs(there or {})
    places = {key: inputs.add_dataset(dataset, key, images) for key, dataset in _datasets(config).items()}
    changes = {"output_dir": OUTPUT, **_reading(places, config), **_add_models(config, inputs)}
    for key, path in _episodes(config).items():
        changes[key] = inputs.add_episodes(path, key, ["none"] if config.data_version == 1 else [])
    if folder := getattr(config, "fgsea_dir", None):
        changes["fgsea_dir"] = inputs.add_tables(folder, getattr(config, "pathway_db", ""))
    for key in FUNCTION_KEYS:
        if entries := getattr(config, key, None):
            changes[key] = mapped(inputs.add_function, entries)
    if config.chat_template_path:
        changes["chat_template_path"] = inputs.add_template(config.chat_template_path)
    for path in extra:
        inputs.add(path)
    return _bundle(dataclasses.replace(config, **changes), inputs, inputs.files, images)


def stage_in_place(config: DataConfig, folder: str, there: Mapping[str, str], images: bool) -> Bundle:
    """Returns the bundle, to be put in `folder`, of a job that runs offline in this working directory.

    Its inputs stay where they are, but for those from the hub. Code and config are frozen, as the job may
    wait for days.
    """
    inputs, datasets = JobInputs(there), _datasets(config)
    _add_models(config, inputs)
    inputs.files.clear()  # only their names on the hub were wanted
    places = {
        key: f"{glob.escape(folder)}/{inputs.add_dataset(dataset, key, images=False)}"
        for key, dataset in datasets.items()
        if dataset.is_on_hub
    }
    changes = _reading(places, config)
    if (name := config.chat_template_path) and not absolute(name).exists():
        changes["chat_template_path"] = f"{folder}/{inputs.add_template(name)}"

    read = [file for dataset in datasets.values() for file in dataset.files()]
    for name in _episodes(config).values():
        # A capture's video lies beside its database, and either the folder or the database may be named.
        path = absolute(name).parent if name.endswith(".db") else absolute(name)
        read += map(str, (path, *walk(path)))
    return _bundle(dataclasses.replace(config, **changes), inputs, read, images)


def _bundle(config: DataConfig, inputs: JobInputs, read: Iterable[str], images: bool) -> Bundle:
    files = {**code_files(), **inputs.files, CONFIG: dump_config(config).encode()}
    return Bundle(files, inputs.hub_names, _packages(config, read, images))


def adapters_of(config: DataConfig) -> list[str]:
    adapters = getattr(config, "adapters", [])
    return list(adapters.values() if isinstance(adapters, dict) else adapters)


def _add_models(config: DataConfig, inputs: JobInputs) -> dict[str, Any]:
    """Returns the keys that name models and adapters. The first of them decides the base of all."""
    first = next(filter(None, [config.model_name, config.sft_model_path, *adapters_of(config)]), None)
    changes = {
        key: mapped(lambda name: inputs.add_model(name, with_base=name == first), entries)
        for key in ("model_name", "sft_model_path", "adapters")
        if (entries := getattr(config, key, None))
    }
    is_served = getattr(config, "judge_url", None)
    for key in ["teacher_model_name_or_path"] + ["judge_model"] * (not is_served):
        if name := getattr(config, key, None):
            changes[key] = inputs.add_model(name)
    for name in filter(is_model_name, getattr(config, "reward_funcs", [])):
        inputs.add_model(name)  # `add_function` gives its place
    return changes


def _episodes(config: DataConfig) -> dict[str, str]:
    """Returns the sources of GUI episodes that a job reads, by their key."""
    keys = ("episodes_path", "eval_dataset_path") if getattr(config, "episodes_path", None) else ()
    return {key: path for key in keys if (path := getattr(config, key))}


def _datasets(config: DataConfig) -> dict[str, Dataset]:
    """Returns the sets of rows that a job reads, each under the key that will name it over there."""
    held_out = None if _episodes(config) else held_out_set(config)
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


def _packages(config: DataConfig, read: Iterable[str], images: bool) -> list[str]:
    """Returns the optional dependencies that a job imports, if it reads files of these names."""
    suffixes = {Path(file).suffix.lower() for file in read}
    rewards = {name.removeprefix("trl.rewards.") for name in getattr(config, "reward_funcs", [])}
    is_needed = {
        "pyarrow": not suffixes.isdisjoint((".parquet", ".pq", ".arrow")),
        "pillow": images or bool(_episodes(config)),
        "av": ".mp4" in suffixes,
        "math-verify": not rewards.isdisjoint(_MATHS_REWARDS),
        "openai": getattr(config, "judge_url", None),
        "wandb": getattr(config, "use_wandb", False),
    }
    return [package for package in is_needed if is_needed[package]]


def code_files() -> Files:
    """Returns the package, with its requirements.txt."""
    files = {f"minirlhf/{file.relative_to(PACKAGE).as_posix()}": file for file in walk(PACKAGE)}
    return {**files, "requirements.txt": "".join(f"{line}\n" for line in requirements()).encode()}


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
