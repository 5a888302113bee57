"""Turns the names in reward_funcs into one weighted reward."""

import re
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

from minirlhf.config import TaskConfig
from minirlhf.data.rows import Row
from minirlhf.errors import UserError, suggest
from minirlhf.rewards.builtin import BUILT_IN, OURS
from minirlhf.rewards.by_model import RewardModel, is_model_name
from minirlhf.rewards.combined import Reward, Rewards, ScoreBatch, UserFunction, one_by_one
from minirlhf.rewards.function import function_name, import_function, load_function
from minirlhf.rewards.isolation import Isolation
from minirlhf.rewards.judge import LocalJudge
from minirlhf.rewards.recipes import TRL_REWARDS
from minirlhf.rewards.served_judge import ServedJudge
from minirlhf.rewards.trainer_state import TrainerState
from minirlhf.task import Task
from minirlhf.turns.episodes import Turns

Function = Callable[..., Any]


def load_rewards(
    config: TaskConfig,
    task: Task,
    splits: list[list[Row]],
    given: list[Function],
    turns: Turns | None,
    modules: dict[Path, ModuleType],
) -> Rewards:
    """`given` functions come after reward_funcs, and the task's and the environments' own after both."""
    entries: list[str | Function] = [*config.reward_funcs, *given] or [*task.default_rewards]
    weights = [1.0] * len(entries) if config.reward_weights is None else config.reward_weights
    if len(weights) != len(entries):
        raise UserError(
            f"reward_weights has {len(weights)} numbers for {len(entries)} reward functions. Give one each; "
            "the biology verifiers take verifier_weights."
        )
    if unknown := [entry for entry in entries if not _may_be_reward(entry, task)]:
        problems = [f"{entry!r:.80} is not a reward.{_hint(str(entry))}" for entry in unknown]
        raise UserError(f"reward_funcs: {' '.join(problems)} Use {_CHOICES}.")
    state = TrainerState()
    has_environments = bool(turns and turns.pools)
    user_function = partial(UserFunction, splits=splits, state=state, has_environments=has_environments)
    functions: list[Reward] = []
    for entry, weight in zip(entries, weights):
        name, scorer = _scorer(entry, len(functions), config, task, splits, user_function, modules)
        taken = [function.name for function in functions] + ["verifiers"]
        names = (f"{name}_{number}" if number > 1 else name for number in range(1, len(taken) + 2))
        isolation = Isolation.of(scorer.function) if isinstance(scorer, UserFunction) else nullcontext()
        functions.append(Reward(next(n for n in names if n not in taken), weight, scorer, isolation))

    own = task.own_rewards(config, splits, alone=not entries)
    functions += own
    for name, function in turns.reward_functions().items() if turns else ():
        functions.append(Reward(name, 1.0, user_function(name, function), Isolation()))
    constants = task.constant_answers() if own else []
    if config.needs_rewards and not functions:
        raise UserError(f"No reward is set. Set reward_funcs to {_CHOICES}.")
    if config.judge_criteria and "judge" not in entries:
        raise UserError("judge_criteria is set, but nothing reads it. Add judge to reward_funcs.")
    if functions and not any(function.weight for function in functions):
        raise UserError("reward_weights are all 0, so every completion would score the same.")
    return Rewards(functions, config.reward_timeout, state, config.answer_column, constants)


_CHOICES = (
    f"any of {', '.join(OURS)}, judge, action, TRL's names, a reward model and path/to/file.py:function"
)


def _scorer(
    entry: str | Function,
    position: int,
    config: TaskConfig,
    task: Task,
    splits: list[list[Row]],
    user_function: Callable[[str, Function], ScoreBatch],
    modules: dict[Path, ModuleType],
) -> tuple[str, ScoreBatch]:
    if callable(entry):
        return function_name(entry), user_function(function_name(entry), entry)
    if entry.startswith("trl.rewards.") and entry.rpartition(".")[2] in TRL_REWARDS:
        entry = entry.rpartition(".")[2]
    if entry in task.built_in_rewards:
        return entry, one_by_one(task.built_in_rewards[entry](config, splits))
    if entry == "action":
        raise UserError("The action reward is for GUI episodes. Give them with --episodes PATH.")
    if entry == "judge":
        return entry, (ServedJudge if config.judge_url else LocalJudge)(config, splits)
    if is_model_name(entry):
        return Path(entry).name, RewardModel(entry, position, config)
    if ":" in entry or entry.endswith(".py"):
        name, function = entry.rpartition(":")[2], load_function(entry, modules)
    else:
        name, function = entry.rpartition(".")[2], import_function(entry)
    return name, user_function(name, function)


def _may_be_reward(entry: object, task: Task) -> bool:
    """Of a file's or a module's function, loading it says what is wrong."""
    if not isinstance(entry, str):
        return callable(entry)
    is_function = bool(re.fullmatch(r".*\.py(:[^:]+)?|\w+(\.\w+)+", entry))
    return entry in (*task.built_in_rewards, "action", "judge") or is_function or is_model_name(entry)


def _hint(entry: str) -> str:
    is_verifier = entry.upper() in ("V1", "V2", "V3", "V4")
    return " Biology verifiers go in active_verifiers." if is_verifier else suggest(entry, BUILT_IN)
