"""The user's functions: loading one from a file, which arguments a reward takes, and what it logs."""

import functools
import hashlib
import importlib.util
import inspect
import math
import re
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

from minirlhf.data.rows import Row, column
from minirlhf.errors import UserError, suggest, warn
from minirlhf.files import read_text
from minirlhf.rewards.guard import describe, user_line
from minirlhf.rewards.isolation import MODULE_ATTRIBUTE, Isolation
from minirlhf.rewards.score import Score
from minirlhf.rewards.trainer_state import TrainerState

_ARGUMENTS = ("prompts", "completions", "completion_ids", "trainer_state", "log_extra", "log_metric")
_WITHHELD = ("prompt", "completion")  # columns that TRL does not pass


class BadResult(Exception):
    def __init__(self, problem: str, index: int | None = None) -> None:
        super().__init__(problem)
        self.index = index  # of the completion, if one is at fault


def load_function(
    entry: str, modules: dict[Path, ModuleType], key: str = "reward_funcs"
) -> Callable[..., Any]:
    """Returns what `path/to/file.py:function` names. `modules` keeps a file from running twice."""
    file, _, name = entry.rpartition(":")
    if not file.endswith(".py") or not name:
        raise UserError(f"{key}: '{entry}' names no function. Write path/to/file.py:function.")
    path = Path(file).expanduser().absolute()
    if path not in modules:
        modules[path] = _run_file(path, key)
    return _function_in(modules[path], name, f"{key}: {file}")


def import_function(entry: str) -> Callable[..., Any]:
    """Returns what `package.module.function` names. As in TRL, the working directory is searched too."""
    module_name, _, name = entry.rpartition(".")
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    try:
        with Isolation():
            module = importlib.import_module(module_name)
    except (Exception, SystemExit) as error:
        raise UserError(
            f"reward_funcs: importing {module_name} raised {describe(error)}{user_line(error)}. "
            f"A file elsewhere is named as path/to/file.py:{name}."
        ) from error
    return _function_in(module, name, f"reward_funcs: {module_name}")


def _function_in(module: ModuleType, name: str, where: str) -> Callable[..., Any]:
    function = getattr(module, name, None)
    if not callable(function):
        raise UserError(f"{where} has no function '{name}'.{suggest(name, dir(module))}")
    return function


def _run_file(path: Path, key: str) -> ModuleType:
    try:
        source = read_text(path)
    except UserError as error:
        raise UserError(f"{key}: {error}") from None
    name = f"minirlhf_reward_{hashlib.sha256(bytes(path)).hexdigest()[:12]}"
    module = ModuleType(name)
    module.__file__ = str(path)
    module.__spec__ = importlib.util.spec_from_file_location(name, path)
    sys.modules[name] = module  # dataclasses and pickle look a module up by name
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))  # for the files beside it; last, so that they hide no package
    if re.search(r"^(import|from) torch\b", source, re.MULTILINE) and importlib.util.find_spec("torch"):
        importlib.import_module("torch")  # so that the isolation sees its settings before the file does
    isolation = Isolation()
    setattr(module, MODULE_ATTRIBUTE, isolation)
    try:
        with isolation:
            exec(compile(source, str(path), "exec", dont_inherit=True), vars(module))
    except (Exception, SystemExit) as error:
        raise UserError(f"{key}: loading {path} raised {describe(error)}{user_line(error)}.") from error
    return module


def function_name(function: Callable[..., Any]) -> str:
    while isinstance(function, functools.partial):
        function = function.func
    return str(getattr(function, "__name__", type(function).__name__)).strip("<>")


class Signature:
    """A reward function with the `arguments` of TRL's, and the rows' `columns`, that it asks for."""

    def __init__(
        self,
        name: str,
        function: Callable[..., Any],
        splits: Sequence[Sequence[Row]],
        state: TrainerState,
        has_environments: bool = False,
    ) -> None:
        for_all = (*_ARGUMENTS, "environments") if has_environments else _ARGUMENTS  # what ** gets, as in TRL
        self.offered = (*for_all, "completion_parts")
        self.name, self.function, self.state = name, function, state
        if inspect.isclass(function):
            raise UserError(f"Reward '{name}' is a class. Give a function, or an instance of the class.")
        try:
            parameters = list(inspect.signature(function).parameters.values())
        except (TypeError, ValueError):  # compiled code may not tell
            parameters = [inspect.Parameter("columns", inspect.Parameter.VAR_KEYWORD)]
        named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        for parameter in named:
            if parameter.default is parameter.empty:
                self._check_required(parameter, splits)
        self.needs_episodes = has_environments and any(p.name == "environments" for p in named)
        # Every call gets the same columns, whichever rows are in it.
        present = Row(dict.fromkeys(key for rows in splits for row in rows for key in row))
        wanted = [p.name for p in named]
        if any(p.kind is p.VAR_KEYWORD for p in parameters):
            wanted += [*for_all, *present]
        bound = function.keywords if isinstance(function, functools.partial) else {}
        self.arguments = [key for key in self.offered if key in wanted]
        taken = (*self.offered, *_WITHHELD, *bound)
        self.columns = [key for key in dict.fromkeys(wanted) if key in present and key not in taken]
        if hidden := [key for key in self.arguments if key in present]:
            warn(f"reward '{name}' cannot see the column '{hidden[0]}', as an argument has that name.")

    def _check_required(self, parameter: inspect.Parameter, splits: Sequence[Sequence[Row]]) -> None:
        form = f"Write it as {self.name}(prompts, completions, **columns), returning a list."
        if parameter.kind is parameter.POSITIONAL_ONLY or parameter.name in _WITHHELD:
            raise UserError(f"Reward '{self.name}' takes '{parameter.name}', which is never passed. {form}")
        for rows in splits:
            if parameter.name not in self.offered and all(parameter.name not in row for row in rows):
                try:
                    column(rows[0], parameter.name)
                except UserError as error:
                    raise UserError(f"Reward '{self.name}' takes '{parameter.name}', but {error}") from None


def with_logs(
    rewards: list[float | None], extras: dict[str, list[Any]], metrics: dict[str, list[float]]
) -> list[Score]:
    """Returns the rewards as scores, with what their function gave to `log_extra` and `log_metric`."""
    for key, logged in extras.items():
        if len(logged) != len(rewards):
            raise BadResult(f"gave log_extra {len(logged)} values of '{key}' for {len(rewards)} completions")
    means = {key: mean for key, seen in metrics.items() if math.isfinite(mean := sum(seen) / len(seen))}
    scores = []
    for index, reward in enumerate(rewards):
        extra = {key: as_python(logged[index]) for key, logged in extras.items()}
        reasons = {key: str(value) for key, value in extra.items() if value is not None}
        stated, verdict = extra.get("confidence"), extra.get("correct")  # these two feed the statistics
        confidence = float(stated) if isinstance(stated, int | float) and 0 <= stated <= 1 else None
        correct = bool(verdict) if verdict in (0, 1) else None
        scores.append(Score(reward, reasons=reasons, confidence=confidence, correct=correct, metrics=means))
    return scores


def as_python(value: Any) -> Any:
    """Returns a numpy, torch or pandas value as plain Python."""
    return value.tolist() if hasattr(value, "tolist") else value
