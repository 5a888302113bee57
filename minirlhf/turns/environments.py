"""Environments in TRL's form: an object for each episode, with `reset`, whose public methods are tools.

Instances are made when they are first needed, and used again in later rollouts. One that hangs, or fails
outside a tool, is closed and never called again, and its episode counts as failed.
"""

import copy
import inspect
import random
import weakref
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy

from minirlhf.data.images import with_full_paths
from minirlhf.data.rows import Row
from minirlhf.errors import UserError
from minirlhf.rewards.function import function_name
from minirlhf.rewards.guard import Failure, Guard, in_a_thread
from minirlhf.rewards.isolation import Isolation, seeded
from minirlhf.turns.metrics import Streak, Warnings
from minirlhf.turns.tools import Tool, as_text

NOT_TOOLS = ("reset", "get_reward", "on_message", "is_done")


@dataclass(eq=False)
class Environment:
    """One of the user's instances, and every call of it that is not a tool's."""

    instance: Any
    guard: Guard
    isolation: Isolation
    streaks: dict[str, Streak]  # by method. All instances of a class share these, and the warnings
    warnings: Warnings
    is_lost: bool = False

    def start(self, row: Row, seed: int, withheld: str | None) -> str | None:
        """Takes on a row's episode, and returns its observation; None if that failed."""
        self.where, self.seed = row.where, seed % 2**31
        parameters = inspect.signature(self.instance.reset).parameters
        takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
        names = [name for name in (*parameters, *(row if takes_all else ())) if name in row]
        self.arguments = {name: with_full_paths(row, name) for name in names if name != withheld}
        if "seed" in parameters:
            self.arguments.setdefault("seed", self.seed)
        return self.reset()

    def reset(self) -> str | None:
        """Goes to the episode's start. The same seed gives the same problem."""
        _seed_generators(self.instance, self.seed)
        arguments = {name: copy.deepcopy(value) for name, value in self.arguments.items()}
        with self.isolation, seeded(self.seed):
            return self.call("reset", lambda seen: "" if seen is None else as_text(seen), arguments)

    def has(self, method: str) -> bool:
        return hasattr(self.instance, method)

    def is_over(self) -> bool:
        is_done = self.has("is_done") and self.call("is_done", then=bool)
        return is_done or self.is_lost

    def call(
        self, method: str, then: Callable[[Any], Any] = lambda result: result, arguments: Any = None
    ) -> Any:
        """Returns `then` of a method's result, or None if the instance is lost."""
        if self.is_lost:
            return None
        streak = self.streaks[method]
        try:
            result = self.guard.call(partial(getattr(self.instance, method), **arguments or {}))
            result = self.guard.call(partial(then, result))
        except Failure as failure:
            self.close()
            message = f"{self.where}: {type(self.instance).__name__}.{method} {failure}."
            if method == "reset" and not streak.has_worked:  # the trial start, before any weight loads
                raise UserError(message) from failure.error
            if streak.is_hopeless_after(["raised"]):
                raise UserError(f"{message} It has failed {len(streak.failures)} times in a row.") from None
            self.warnings.give(method, f"{message} That episode counts as failed.")
            return None
        streak.is_hopeless_after([None])
        return result

    def close(self) -> None:
        was_lost, self.is_lost = self.is_lost, True
        if not was_lost and _can_close(self.instance):
            try:
                Guard(self.guard.key, self.guard.seconds).call(self.instance.close)  # in a stopped run too
            except Failure as failure:
                self.warnings.give("close", f"{type(self.instance).__name__}.close {failure}.")


class Pool:
    """The instances of one environment."""

    def __init__(self, factory: Callable[[], Any], guard: Guard) -> None:
        self.factory, self.guard = factory, guard
        self.isolation = Isolation.of(factory)
        self.environments: list[Environment] = []
        self.taken = 0  # by the rollout in hand
        self._streaks: dict[str, Streak] = defaultdict(Streak)
        self._warnings = Warnings()
        weakref.finalize(self, close_all, self.environments)  # where no run does, as after `generate`
        first = self.take().instance
        self.type = type(first)
        if not callable(getattr(first, "reset", None)):
            raise UserError(f"environment_factory: {self.type.__name__} has no method reset(self, **row).")
        self.methods = {name: Tool.of(getattr(first, name), is_method=True) for name in _tool_names(first)}

    def take(self) -> Environment:
        """Returns an instance that no other episode of this rollout has."""
        if self.taken == len(self.environments):
            try:
                with self.isolation:
                    instance = self.guard.call(self.factory)
            except Failure as failure:  # no episode is at fault, and none can be played without an instance
                name = function_name(self.factory)
                raise UserError(f"environment_factory ({name}) {failure}.") from failure.error
            if any(instance is other.instance for other in self.environments):
                raise UserError("environment_factory gave the same object twice. Make a new one each time.")
            shared = self.guard, self.isolation, self._streaks, self._warnings
            self.environments.append(Environment(instance, *shared))
        self.taken += 1
        return self.environments[self.taken - 1]

    def release_all(self) -> None:
        """Frees the instances for the next rollout."""
        self.environments[:] = [one for one in self.environments if not one.is_lost]
        self.taken = 0

    def tools(self, environment: Environment) -> dict[str, Tool]:
        instance = environment.instance
        return {name: tool._replace(function=getattr(instance, name)) for name, tool in self.methods.items()}

    def rewards(self, environments: list[Any]) -> list[Any]:
        """`get_reward` as a reward function, which does not apply to other environments."""
        ours = {id(one.instance): partial(one.call, "get_reward") for one in self.environments}
        calls: list[Callable[[], Any]] = [ours.get(id(instance), lambda: None) for instance in environments]
        if inspect.iscoroutinefunction(self.type.get_reward):  # they run together
            calls = [in_a_thread(call).result for call in calls]
        return [call() for call in calls]


def _tool_names(instance: Any) -> list[str]:
    names = [name for name, _ in inspect.getmembers(type(instance), inspect.isfunction)]
    ours = (*NOT_TOOLS, "close") if _can_close(instance) else NOT_TOOLS
    return [name for name in names if not name.startswith("_") and name not in ours]


def _can_close(instance: Any) -> bool:
    """True of `close()`, and false of a game's `close(door)`."""
    close = getattr(instance, "close", None)
    return inspect.ismethod(close) and not inspect.signature(close).parameters


def close_all(environments: list[Environment]) -> None:
    for environment in environments:
        environment.close()


def _seed_generators(instance: Any, seed: int) -> None:
    for held in getattr(instance, "__dict__", {}).values():
        if isinstance(held, random.Random | numpy.random.RandomState):
            held.seed(seed)
        elif isinstance(held, numpy.random.Generator):
            held.bit_generator.state = type(held.bit_generator)(seed).state
