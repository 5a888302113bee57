"""The user's reward functions: loaded from a file, called as TRL calls them, and their results checked."""

import functools
import hashlib
import importlib.util
import inspect
import math
import numbers
import re
import sys
from collections.abc import Awaitable, Callable, Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

from minirlhf.data.examples import Prompt
from minirlhf.data.images import with_full_paths
from minirlhf.data.rows import Row, column
from minirlhf.errors import UserError, suggest, warn
from minirlhf.files import read_text
from minirlhf.rewards.guard import describe, user_line
from minirlhf.rewards.isolation import MODULE_ATTRIBUTE, Isolation
from minirlhf.rewards.played import Played, completion_of, parts_of
from minirlhf.rewards.score import Score
from minirlhf.rewards.trainer_state import TrainerState

_ARGUMENTS = ("prompts", "completions", "completion_ids", "trainer_state", "log_extra", "log_metric")
# A completion's entries. They are copies, so that editing them changes no row and no training token.
_EACH: dict[str, Callable[[Prompt, str, Sequence[int]], Any]] = {
    "prompts": lambda prompt, text, ids: _copied(prompt.prompt),
    "completions": lambda prompt, text, ids: completion_of(prompt, text),
    "completion_parts": lambda prompt, text, ids: parts_of(prompt, text),
    "completion_ids": lambda prompt, text, ids: list(getattr(prompt, "completion_ids", ids)),
    "environments": lambda prompt, text, ids: getattr(prompt, "environment", None),
}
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
    function = getattr(modules[path], name, None)
    if not callable(function):
        names = [word for word, value in vars(modules[path]).items() if callable(value) and word[0] != "_"]
        raise UserError(f"{key}: {file} has no function '{name}'.{suggest(name, names)}")
    return function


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
    function = getattr(module, name, None)
    if not callable(function):
        raise UserError(f"reward_funcs: {module_name} has no function '{name}'.{suggest(name, dir(module))}")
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
    except SyntaxError as error:
        raise UserError(f"{key}: {error.filename or path} line {error.lineno}: {error.msg}.") from error
    except (Exception, SystemExit) as error:
        raise UserError(f"{key}: loading {path} raised {describe(error)}{user_line(error)}.") from error
    return module


def function_name(function: Callable[..., Any]) -> str:
    while isinstance(function, functools.partial):
        function = function.func
    return str(getattr(function, "__name__", type(function).__name__)).strip("<>")


class UserFunction:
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
        self.columns = [
            key
            for key in dict.fromkeys(wanted)
            if key in present and key not in (*self.offered, *_WITHHELD, *bound)
        ]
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

    def __call__(
        self, prompts: Sequence[Prompt], texts: Sequence[str], ids: Sequence[Sequence[int]]
    ) -> list[Score] | Awaitable[list[Score]]:
        if self.needs_episodes and not isinstance(prompts[0], Played):
            return [Score(None)] * len(texts)  # a constant answer, which was never played
        extras: dict[str, list[Any]] = {}
        metrics: dict[str, list[float]] = {}
        whole = {
            "trainer_state": self.state,
            "log_extra": lambda column, values: extras.setdefault(str(column), []).extend(values),
            "log_metric": lambda name, value: metrics.setdefault(str(name), []).append(float(value)),
        }
        arguments: dict[str, Any] = {
            key: [_copied(with_full_paths(p.row, key)) for p in prompts] for key in self.columns
        }
        for key in self.arguments:
            arguments[key] = [*map(_EACH[key], prompts, texts, ids)] if key in _EACH else whole[key]
        result = self.function(**arguments)

        async def when_done() -> list[Score]:
            return _scores(await result, len(texts), extras, metrics)

        return when_done() if inspect.isawaitable(result) else _scores(result, len(texts), extras, metrics)


def _scores(
    result: Any, count: int, extras: dict[str, list[Any]], metrics: dict[str, list[float]]
) -> list[Score]:
    values = _as_list(result, count)
    for key, logged in extras.items():
        if len(logged) != count:
            raise BadResult(f"gave log_extra {len(logged)} values of '{key}' for {count} completions")
    means = {key: mean for key, seen in metrics.items() if math.isfinite(mean := sum(seen) / len(seen))}
    columns = [{key: _python(logged[index]) for key, logged in extras.items()} for index in range(count)]
    return [_score(_reward(value, index), columns[index], means) for index, value in enumerate(values)]


def _copied(value: Any) -> Any:
    if isinstance(value, list):
        return [_copied(item) for item in value]
    return {key: _copied(item) for key, item in value.items()} if isinstance(value, dict) else value


def _python(value: Any) -> Any:
    """A numpy, torch or pandas value as plain Python."""
    return value.tolist() if hasattr(value, "tolist") else value


def _as_list(result: Any, count: int) -> list[Any]:
    result = _python(result)
    if isinstance(result, str | bytes | Mapping | set) or not hasattr(result, "__iter__"):
        raise BadResult(f"returned {result!r:.80}, not a list with one number for each completion")
    values = list(result)
    if len(values) != count:
        raise BadResult(f"returned {len(values)} values for {count} completions, not one for each")
    return values


def _reward(value: Any, index: int) -> float | None:
    value = _python(value)
    if isinstance(value, list) and len(value) == 1:  # a row of a [completions, 1] array
        value = value[0]
    if value is None:
        return None
    # The bound is float32's, in which advantages are computed; NaN fails it too.
    if isinstance(value, numbers.Number) and not isinstance(value, complex):
        number: Any = value
        if number == number and abs(number) < 3e38:
            return float(number)
    raise BadResult(f"returned {value!r:.80}, not a finite number or None (for 'does not apply'),", index)


def _score(reward: float | None, extra: dict[str, Any], metrics: dict[str, float]) -> Score:
    """Logged columns are shown beside the sample; a `confidence` and a `correct` also feed the statistics."""
    confidence, correct = extra.get("confidence"), extra.get("correct")
    return Score(
        reward,
        reasons={key: str(value) for key, value in extra.items() if value is not None},
        confidence=float(confidence)
        if isinstance(confidence, int | float) and 0 <= confidence <= 1
        else None,
        correct=bool(correct) if correct in (0, 1) else None,
        metrics=metrics,
    )
