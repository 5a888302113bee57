"""Chooses a job's task, and loads its prompts and rewards. All are checked before any weight loads.

A task's package is imported only when it is chosen, so a plain job loads neither bio/ nor gui/.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

from minirlhf.config import DataConfig, EpisodeConfig, EvalConfig, TaskConfig
from minirlhf.data.forms import content
from minirlhf.data.limits import LeftOut
from minirlhf.data.rows import Row
from minirlhf.data.source import Source
from minirlhf.errors import UserError
from minirlhf.jobs.rewards import Function, load_rewards
from minirlhf.rewards.combined import Rewards
from minirlhf.task import Task
from minirlhf.turns.episodes import Turns, load_turns, rows_for_environment


@dataclass(frozen=True)
class LoadedTask:
    task: Task
    train: list[Row]
    held_out: list[Row]
    rewards: Rewards
    turns: Turns | None = None  # the tools and environments, if there are any
    left_out: int = 0  # rows that an evaluation does not score, as a model was trained on their prompts


def choose_task(config: DataConfig, rows: Iterable[Any] | None = None) -> Task:
    """Returns the task that the config or the `rereadable` rows ask for."""
    if isinstance(config, EpisodeConfig) and _has_episodes(config, rows):
        from minirlhf.gui.task import GuiTask

        return GuiTask()
    if isinstance(config, TaskConfig) and _has_biology_keys(config):
        return _biology()
    return Task()


def trained_task(source: Source) -> Task:
    """Returns the task that an adapter or an export was trained on, as far as using it depends on that."""
    if "use_som" not in source.inherited:
        return Task()
    from minirlhf.gui.task import GuiTask

    return GuiTask()


def load_task(
    config: TaskConfig,
    rows: Iterable[Any] | None = None,
    functions: Sequence[Function] | Function | None = None,
    eval_rows: Iterable[Any] | None = None,
) -> LoadedTask:
    """`rows`, dicts or episodes, replace the config's data; `functions` come after reward_funcs."""
    rows = rows_for_environment(config) if rows is None else rereadable(rows)
    task = choose_task(config, rows)
    train, held_out = task.prompts(config, rows, eval_rows)
    evaluating = isinstance(config, EvalConfig)
    if evaluating and not held_out:
        train, held_out = [], train
    if not config.environment_factory:  # an environment may write the whole prompt
        train = train if evaluating else _with_prompts(train, config)
        held_out = _with_prompts(held_out, config)
    splits = [held_out] if evaluating else [part for part in (train, held_out) if part]

    given = [functions] if callable(functions) else list(functions or [])
    no_reward_named = not (config.reward_funcs or given or task.default_rewards)
    if no_reward_named and any("applicable_verifiers" in row for row in splits[0]):
        task = _biology()
    modules: dict[Path, ModuleType] = {}  # a file with both tools and rewards runs once
    turns = load_turns(config, modules, task.environment_factory([*train, *held_out]))
    rewards = load_rewards(config, task, splits, given, turns, modules)
    train, held_out = (task.as_asked(config, part, rewards) for part in (train, held_out))
    return LoadedTask(task, train, held_out, rewards, turns)


def _with_prompts(rows: list[Row], config: TaskConfig) -> list[Row]:
    left_out, kept = LeftOut(rows, config), []
    for row in rows:
        with left_out.if_faulty(row):
            content(row, config.prompt_column)
            kept.append(row)
    if rows:
        left_out.report(kept)
    return kept


def rereadable(rows: Iterable[Any] | None) -> Iterable[Any] | None:
    """Returns `rows` in a form that `choose_task` can look into without using any up."""
    if isinstance(rows, Iterator):
        return list(rows)
    return [rows] if _is_episode(rows) else rows


def _biology() -> Task:
    from minirlhf.bio.task import BiologyTask

    return BiologyTask()


def _has_biology_keys(config: TaskConfig) -> bool:
    has_verifiers = config.active_verifiers is not None or config.verifier_weights is not None
    return has_verifiers or bool(config.fgsea_dir or config.hold_out_tissues)


def _has_episodes(config: EpisodeConfig, rows: Iterable[Any] | None) -> bool:
    """Whether the data is GUI episodes. Rows passed in Python come before the config's paths."""
    if rows is None:
        found = bool(config.episodes_path)
    else:
        found = isinstance(rows, Iterable) and _is_episode(next(iter(rows), None))
    if config.use_som and not found:
        raise UserError("use_som is for GUI episodes. Give them with --episodes PATH, or remove it.")
    return found


def _is_episode(value: object) -> bool:
    """Whether it has steps with actions. No isinstance: text jobs never import gui/."""
    if not isinstance(value, Mapping):
        return hasattr(value, "steps")
    steps: Any = value.get("steps")
    is_row = any(key in value for key in ("prompt", "messages", "text", "completion", "output"))
    is_episode = not is_row and isinstance(steps, list)
    return is_episode and any(isinstance(step, Mapping) and "action" in step for step in steps)
