"""From a config to the rows of its episodes. SFT, GRPO and evaluation all come here, so they split alike."""

from collections.abc import Iterable
from dataclasses import dataclass, fields, replace
from typing import Any, TypeVar

from minirlhf import gui
from minirlhf.config import EPISODE_MODEL, EpisodeConfig, EvalConfig, ModelConfig, SFTConfig, TaskConfig
from minirlhf.data.images import pictures
from minirlhf.data.prompts import PromptFormat
from minirlhf.data.row import Row
from minirlhf.data.source import Source, stage_settings
from minirlhf.data.split import split_rows
from minirlhf.errors import UserError, notice, warn
from minirlhf.gui.episode import Episode
from minirlhf.gui.rows import step_rows
from minirlhf.task import warn_unused

Config = TypeVar("Config", bound=EpisodeConfig)
FIRST_MAX_LENGTH = 32768  # what release 0.1.0 made of max_length's default, for episodes
MODES = {False: "coordinates", True: "Set-of-Marks"}


def settle(config: Config, source: Source | None = None) -> Config:
    """A training config with what episodes change filled in: the model, the action mode, the length."""
    if not (config.model_name or config.sft_model_path):
        config = replace(config, model_name=EPISODE_MODEL)
    if isinstance(config, SFTConfig) and config.data_version == 1 and config.max_length in (None, 1024):
        config = replace(config, max_length=FIRST_MAX_LENGTH)
    start = config.sft_model_path or config.model_name
    earlier = source.inherited if source else stage_settings(start)
    trained = earlier.get("use_som")
    use_som = bool(trained) if config.use_som is None else config.use_som
    if trained is not None and trained != use_som:
        warn(f"{start} was trained to act by {MODES[bool(trained)]}, and goes on by {MODES[use_som]}.")
    system = config.system_prompt
    if system is None and trained == use_som:  # another task's or mode's would hide the grammar
        system = earlier.get("system_prompt")
    return replace(config, use_som=use_som, system_prompt=system)


@dataclass(frozen=True)
class _EpisodeFormat(PromptFormat):
    use_som: bool = False

    def describe(self) -> str:
        return (
            f"Each step of an episode is a chat about its screenshot; actions are by {MODES[self.use_som]}."
        )

    def settings(self) -> dict[str, Any]:
        return super().settings() | {"use_som": self.use_som}


def with_action_mode(format: PromptFormat, config: ModelConfig) -> PromptFormat:
    """The same format, which also saves a settled config's action mode with the adapter."""
    values = {field.name: getattr(format, field.name) for field in fields(format)}
    values |= {"system_prompt": config.system_prompt, "use_som": bool(getattr(config, "use_som", False))}
    return _EpisodeFormat(**values)


def episode_rows(
    config: SFTConfig | TaskConfig, given: Iterable[Any] | None, given_held_out: Iterable[Any] | None = None
) -> tuple[list[Row], list[Row]]:
    """Rows to train on, and rows held out. No episode has steps on both sides."""

    def rows_of(episodes: Any) -> list[Row]:
        if config.data_version == 1:  # a run that release 0.1.0 began keeps its rows
            loaded = gui.load_episodes(episodes, mask="none")
        else:
            loaded = _without_failed(gui.load_episodes(episodes))
        return step_rows(loaded, bool(config.use_som), config.system_prompt, config.prompt_column)

    for key in ("fgsea_dir", "hold_out_tissues"):
        if getattr(config, key, None):
            raise UserError(f"{key} is for biology questions, but the data is GUI episodes. Remove it.")
    evaluating = isinstance(config, EvalConfig)
    if evaluating and given is not None:
        warn_unused(config, "episodes were passed in Python", "eval_dataset_path", "test_size")
        return [], rows_of(given)
    held_out = []
    if given_held_out is not None:
        warn_unused(config, "eval_rows were passed in Python", "eval_dataset_path", "test_size")
        held_out = rows_of(given_held_out)
    elif config.eval_dataset_path:
        warn_unused(config, "eval_dataset_path is set", "test_size")
        held_out = rows_of(config.eval_dataset_path)
    if held_out and evaluating:
        return [], held_out  # the training episodes may be on another machine
    rows = rows_of(config.episodes_path if given is None else given)
    return (rows, held_out) if held_out else _split(rows, config)


def _without_failed(episodes: list[Episode]) -> list[Episode]:
    """Their actions are no model to imitate, and no truth to score against."""
    failed = [episode.id for episode in episodes if episode.success is False]
    if len(failed) == len(episodes):
        raise UserError(f"{episodes[0].source}: every episode has success: false. Add some that succeeded.")
    if failed:
        names = ", ".join(failed[:3] + ["..."] * (len(failed) > 3))
        warn(f"{len(failed)} of {len(episodes)} episodes left out, as they have success: false: {names}.")
    return [episode for episode in episodes if episode.success is not False]


def _split(rows: list[Row], config: EpisodeConfig) -> tuple[list[Row], list[Row]]:
    if not config.test_size:
        return rows, []
    # Not by id, which repeats across files. An episode that is in the data twice stays on one side.
    contents: dict[int, list[str]] = {}
    for row in rows:
        contents.setdefault(row["episode"], [row["goal"]]).append(pictures(row)[0].digest)
    keys = {episode: "\n".join(content) for episode, content in contents.items()}
    if len(set(keys.values())) < 2:
        raise UserError(
            "test_size holds out whole episodes, but there is only one. Add episodes, or set test_size=0."
        )
    train, held_out = split_rows(rows, config, lambda row: keys[row["episode"]])
    count = len({row["episode"] for row in held_out})
    notice(f"Holding out {count} of {len(keys)} episodes, with {len(held_out)} steps.")
    return train, held_out
