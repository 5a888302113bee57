"""From a config to the rows of its episodes. SFT, GRPO and evaluation all come here, so they split alike."""

from collections.abc import Iterable
from typing import Any

from minirlhf.config import EpisodeConfig, EvalConfig, SFTConfig, TaskConfig
from minirlhf.data.images import pictures
from minirlhf.data.row import Row, few
from minirlhf.data.split import Split, split_rows
from minirlhf.errors import UserError, notice, warn
from minirlhf.gui.episode import Episode
from minirlhf.gui.load import load_episodes
from minirlhf.gui.rows import step_rows
from minirlhf.task import warn_unused


def episode_rows(
    config: SFTConfig | TaskConfig, given: Iterable[Any] | None, given_held_out: Iterable[Any] | None = None
) -> Split:
    """Rows to train on, and rows held out. No episode has steps on both sides."""

    def rows_of(episodes: Any) -> list[Row]:
        if config.data_version == 1:  # a run that release 0.1.0 began keeps its rows
            loaded = load_episodes(episodes, mask="none")
        else:
            loaded = _without_failed(load_episodes(episodes))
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
        warn(f"{len(failed)} of {len(episodes)} episodes left out, with success: false: {few(failed)}.")
    return [episode for episode in episodes if episode.success is not False]


def _split(rows: list[Row], config: EpisodeConfig) -> Split:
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
