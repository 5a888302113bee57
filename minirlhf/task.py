"""What a task gives to training and evaluation: rows, rewards, blind answers and its part of the report.

`Task` itself is the plain case, a file of prompts scored by `reward_funcs`. `bio/task.py` and
`gui/task.py` each replace a few of its methods, and `jobs/tasks.py` chooses among the three.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from minirlhf.config import DataConfig, EvalConfig, ModelConfig, TaskConfig, TrainConfig
from minirlhf.data.chat import Message
from minirlhf.data.dataset import held_out_set, read_dataset
from minirlhf.data.prompts import PromptFormat
from minirlhf.data.rows import Row, as_rows
from minirlhf.data.source import Source
from minirlhf.data.split import Split, split_rows
from minirlhf.errors import UserError, muted, warn
from minirlhf.evaluation.blind import BlindPolicy
from minirlhf.evaluation.candidates import Candidate
from minirlhf.evaluation.tables import Section
from minirlhf.rewards.builtin import BUILT_IN, MakeJudge
from minirlhf.rewards.combined import Reward, Rewards

Config = TypeVar("Config", bound=DataConfig)


class Clusters(NamedTuple):
    """The groups of rows that are right or wrong together, and so are resampled together."""

    unit: str  # what one group is, for the report
    of_rows: Sequence[Any]  # each row's group; empty if the rows are independent


class Task:
    built_in_rewards: Mapping[str, MakeJudge] = BUILT_IN  # the names that reward_funcs may use
    default_rewards: Sequence[str] = ()  # used when reward_funcs is empty

    # Settings

    def settle(self, config: Config, source: Source | None = None) -> Config:
        """Returns a training config with the task's own defaults filled in."""
        return config

    def settle_evaluation(self, config: EvalConfig) -> EvalConfig:
        """Returns an evaluation's config likewise."""
        return config

    def prompt_format(self, format: PromptFormat, config: ModelConfig) -> PromptFormat:
        """Returns the format in which the model sees this task's prompts."""
        return format

    # Rows

    def examples(
        self, config: TrainConfig, given: Iterable[Any] | None, given_held_out: Iterable[Any] | None = None
    ) -> Split:
        """Returns the rows with answers, for SFT and DPO. `given` rows replace the config's."""
        rows, held_out = read_given(config, given), _read_held_out(config, given_held_out)
        return (rows, held_out) if held_out else split_rows(rows, config)

    def prompts(
        self, config: TaskConfig, given: Iterable[Any] | None, given_held_out: Iterable[Any] | None = None
    ) -> Split:
        """Returns the rows to sample for, in GRPO and evaluation. `given` rows replace the config's."""
        evaluating = isinstance(config, EvalConfig)
        held_out = _read_held_out(config, given_held_out)
        if evaluating and given is not None:
            keys = ("fgsea_dir", "eval_dataset_path", "test_size", "hold_out_tissues")
            warn_unused(config, "rows were passed in Python", *keys)
            return [], as_rows(given)
        if evaluating and held_out:
            return [], held_out  # the training rows may be on another machine
        return self.split_prompts(config, given, held_out)

    def split_prompts(self, config: TaskConfig, given: Iterable[Any] | None, held_out: list[Row]) -> Split:
        """Reads the training prompts, and holds some out unless `held_out` has eval_dataset_path's."""
        rows = read_given(config, given)
        return (rows, held_out) if held_out else split_rows(rows, config)

    def as_asked(self, config: TaskConfig, rows: list[Row], rewards: Rewards) -> list[Row]:
        """Returns the rows with whatever the task adds to their prompts."""
        return rows

    def describe(self, train: Sequence[Row], held_out: Sequence[Row]) -> str:
        """Returns the lines that `minirlhf check` adds about the rows."""
        return ""

    # Tools

    def environment_factory(self, rows: Sequence[Row]) -> Callable[[], Any] | None:
        """Returns the maker of the task's own environment, for a config that names no tools."""
        return None

    # Rewards

    def own_rewards(self, config: TaskConfig, splits: list[list[Row]], alone: bool) -> list[Reward]:
        """Returns the rewards that come after reward_funcs. `alone` is true if there are no others."""
        return []

    def constant_answers(self) -> list[str]:
        """Returns texts that ignore the question, yet may score well under `own_rewards`."""
        return []

    # Acting, for a loaded model

    def action_prompt(self, goal: str, history: Sequence[Any], source: Source) -> list[Message]:
        """Returns the chat that asks for the next action, as training asked for it."""
        raise UserError(f"{source.adapter or source.base} was not trained on GUI episodes, so it cannot act.")

    def read_action(self, reply: str) -> Any:
        """Returns the action in the model's reply to `action_prompt`."""
        raise NotImplementedError

    # The report

    def trained_prompts(self, config: EvalConfig, evaluated: list[Row]) -> list[Row]:
        """Returns the training rows of a config that is evaluated on others, if they are on this machine."""
        try:
            with muted():
                return self.split_prompts(config, None, evaluated if config.eval_dataset_path else [])[0]
        except UserError:
            return []

    def blind_policies(
        self, config: EvalConfig, rows: Sequence[Row], trained: Sequence[Row]
    ) -> list[BlindPolicy]:
        """Returns ways to answer `rows` that beat a constant answer, yet know nothing of the subject."""
        return []

    def clusters(self, config: EvalConfig, rows: Sequence[Row]) -> Clusters:
        return Clusters("question", [])

    def groups(self, config: EvalConfig, rows: Sequence[Row]) -> dict[str, list[str | None]]:
        """Returns ways to sort the rows, such as by tissue. Each group gets its own scores."""
        return {}

    def report(
        self,
        config: EvalConfig,
        candidates: Sequence[Candidate],
        trained: Sequence[Row],
        results: dict[str, Any],
        samples: Sequence[dict[str, Any]],
    ) -> list[Section]:
        """Adds the task's entries to results.json and samples.jsonl, and returns its part of the report."""
        return []


def read_given(config: DataConfig, given: Iterable[Any] | None) -> list[Row]:
    return read_dataset(config) if given is None else as_rows(given)


def warn_unused(config: DataConfig, reason: str, *keys: str) -> None:
    for key in keys:
        if getattr(config, key):
            warn(f"{key} is not used, because {reason}.")


def _read_held_out(config: DataConfig, given: Iterable[Any] | None) -> list[Row]:
    if given is not None:
        warn_unused(config, "eval_rows were passed in Python", "eval_dataset_path", "test_size")
        return as_rows(given)
    if dataset := held_out_set(config):
        key = "eval_dataset_path" if config.eval_dataset_path else "dataset_test_split"
        warn_unused(config, f"{key} is set", "test_size")
        return dataset.rows()
    return []
