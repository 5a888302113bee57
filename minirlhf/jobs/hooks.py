"""The user's own advantage and loss: loaded like rewards, called by keyword, and their results checked."""

import inspect
import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

from minirlhf.config import TrainConfig
from minirlhf.errors import Stopped, UserError, suggest, warn
from minirlhf.rewards.function import load_function
from minirlhf.rewards.guard import describe, user_line
from minirlhf.rewards.isolation import Isolation

ADVANTAGE_ARGUMENTS = ("rewards", "lengths")
LOSS_ARGUMENTS = ("logprobs", "old_logprobs", "ref_logprobs", "advantages", "entropies")


class Hook:
    """One of the user's functions. It is given the arguments that it names, and all if it names none."""

    def __init__(self, key: str, function: Callable[..., Any], offered: tuple[str, ...]) -> None:
        self.key = key
        self.function = function
        self.isolation = Isolation.of(function)
        self.arguments = []
        for name, parameter in inspect.signature(function).parameters.items():
            is_rest = parameter.kind in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
            if name in offered:
                self.arguments.append(name)
            elif parameter.default is parameter.empty and not is_rest:
                hint = suggest(name, offered)
                raise UserError(f"{key} asks for '{name}', but is given only {', '.join(offered)}.{hint}")
        self.arguments = self.arguments or list(offered)

    def __call__(self, **offered: Any) -> Any:
        try:
            with self.isolation:
                return self.function(**{name: offered[name] for name in self.arguments})
        except (Exception, SystemExit) as error:
            if isinstance(error, Stopped | MemoryError) or "out of memory" in str(error):
                raise  # the run saves, or takes the step again under a leaner plan
            raise UserError(f"{self.key} raised {describe(error)}{user_line(error)}.") from error


@dataclass(frozen=True)
class Hooks:
    advantage_func: Hook | None = None
    loss_func: Hook | None = None

    def loss_reads(self, argument: str) -> bool:
        """True if the user's loss names this argument. The costly ones are computed only then."""
        return self.loss_func is not None and argument in self.loss_func.arguments

    def advantages(self, rewards: list[float], lengths: list[int]) -> list[float]:
        """Returns the user's advantages for one group."""
        assert self.advantage_func is not None
        result = self.advantage_func(rewards=list(rewards), lengths=list(lengths))
        try:
            advantages = [float(value) for value in result]
        except (TypeError, ValueError):
            advantages = []
        if len(advantages) != len(rewards) or not all(map(math.isfinite, advantages)):
            raise UserError(
                f"advantage_func must return {len(rewards)} finite numbers for the rewards {rewards!r:.200}, "
                f"but returned {result!r:.200}."
            )
        return advantages

    def loss(self, **tensors: Any) -> Any:
        """Returns the user's loss for each of a micro-batch's tokens."""
        assert self.loss_func is not None
        loss = self.loss_func(**tensors)
        shape = tuple(getattr(loss, "shape", ()))
        if shape != tuple(tensors["logprobs"].shape):
            raise UserError(
                f"loss_func must return a tensor with one loss for each of the {len(tensors['logprobs'])} "
                f"tokens, but returned a {type(loss).__name__} of shape {list(shape)}. Leave the mean to "
                "loss_type."
            )
        if not getattr(loss, "requires_grad", False):
            raise UserError("loss_func returned a loss with no gradient. Compute it from logprobs, in torch.")
        return loss


def load_hooks(config: TrainConfig) -> Hooks:
    modules: dict[Path, ModuleType] = {}

    def load(key: str, offered: tuple[str, ...]) -> Hook | None:
        entry = getattr(config, key, None)
        if entry is None:
            return None
        return Hook(key, entry if callable(entry) else load_function(entry, modules, key), offered)

    hooks = Hooks(load("advantage_func", ADVANTAGE_ARGUMENTS), load("loss_func", LOSS_ARGUMENTS))
    if hooks.loss_func and config.passes.reference:
        warn("loss_func is the whole loss, so beta adds no KL term to it. Use ref_logprobs in the function.")
    return hooks
