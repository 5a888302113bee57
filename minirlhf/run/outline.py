"""What a run has to know of the loop that it serves, and how that loop's state is stored."""

import dataclasses
import json
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias

from minirlhf.config import RunConfig
from minirlhf.config.loading import make_config
from minirlhf.config.run import Intervals, Sizes
from minirlhf.config.types import FUNCTION_KEYS, as_settings
from minirlhf.data.source import Source
from minirlhf.errors import UserError
from minirlhf.jobs.job import Job
from minirlhf.model.sample import Sample
from minirlhf.records import checkpoints
from minirlhf.records.progress import Progress
from minirlhf.saving import OWN_LOOP
from minirlhf.spec import Spec

Outline: TypeAlias = "Job[Any] | OwnLoop"
SAMPLE = "minirlhf.Sample"  # the key that marks one in JSON


@dataclass(frozen=True)
class OwnLoop:
    """What stands for a `Job` where the loop is the user's. That class describes the methods."""

    stage = OWN_LOOP
    config: RunConfig
    policy: Spec
    own_settings: Mapping[str, Any]

    @property
    def source(self) -> Source:
        return self.policy.source

    def settings(self) -> dict[str, Any]:
        ours = as_settings(self.policy.config) | as_settings(self.config) | self.policy.format.settings()
        own = json.dumps(self.own_settings, default=lambda value: type(value).__name__)  # see `functions`
        return {"stage": self.stage, **ours, "settings": json.loads(own)}

    def functions(self) -> dict[str, Any]:
        """Functions and other objects among the settings are known as a reward's bound arguments are."""
        tools = {key: getattr(self.policy.config, key, None) for key in FUNCTION_KEYS}
        return tools | {"settings": partial(dict, **{str(k): v for k, v in self.own_settings.items()})}

    def facts(self) -> dict[str, Any]:
        return {"stage": self.stage}

    def carried_over(self, before: dict[str, Any]) -> dict[str, Any]:
        return before

    def held_out_checksum(self) -> str:
        return ""

    def sizes(self, processes: int) -> Sizes:
        return Sizes(1)

    def total_steps(self, step_size: int) -> int:
        assert self.config.max_steps is not None
        return self.config.max_steps

    def intervals(self, step_size: int) -> Intervals:
        return self.config.intervals(self.total_steps(step_size), epoch_steps=0)


def own_loop(
    policy: Spec, output_dir: Any, settings: Mapping[str, Any] | None, keys: Mapping[str, Any]
) -> OwnLoop:
    if output_dir is None or keys.get("max_steps") is None:
        raise UserError('a run needs its folder and its length: Run(policy, "runs/mine", max_steps=100).')
    config = make_config(RunConfig, {**keys, "output_dir": output_dir})
    if "epoch" in (config.logging_strategy, config.eval_strategy, config.save_strategy):
        raise UserError("a loop of your own has no epochs. Set save_steps, eval_steps or logging_steps.")
    return OwnLoop(config, policy, settings or {})


def progress_json(progress: Progress) -> bytes:
    def plain(value: Any) -> Any:
        if not isinstance(value, Sample):
            raise UserError(
                f"run.state holds a {type(value).__name__}, which a checkpoint cannot. Keep it to numbers, "
                "texts, lists, dicts and samples; tolist() turns a tensor into a list."
            )
        return {SAMPLE: vars(dataclasses.replace(value, episode=None))}

    return json.dumps(vars(progress), default=plain).encode()


def read_progress(checkpoint: Path) -> Progress:
    def revived(value: Any) -> Any:
        if isinstance(value, list) and {*map(type, value)} & {list, dict}:  # most hold only numbers
            return [revived(item) for item in value]
        if not isinstance(value, dict):
            return value
        if SAMPLE in value:
            return Sample(**value[SAMPLE])
        return {key: revived(item) for key, item in value.items()}

    return Progress(**revived(checkpoints.read_state(checkpoint)))
