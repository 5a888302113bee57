"""The keys of any run, and what every training method adds to them."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal, NamedTuple

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from minirlhf.config.checked import Checked, Share
from minirlhf.config.data import DataConfig
from minirlhf.config.policy import AdapterConfig
from minirlhf.errors import UserError
from minirlhf.seeds import step_rows

Schedule = Literal["cosine", "cosine_with_min_lr", "linear", "constant", "constant_with_warmup"]
Strategy = Literal["steps", "epoch", "no"]
MAX_STEP_SIZE = 2**20  # rows or completions in a step or a rollout
StepSize = Annotated[int, Field(ge=1, le=MAX_STEP_SIZE)]
EVALUATIONS = 10  # of a run that looks for its best adapter, unless eval_steps is set


class Intervals(NamedTuple):
    """The steps between two log lines, two evaluations and two checkpoints. 0 is never."""

    log: int
    evaluation: int
    save: int


@dataclass(frozen=True, kw_only=True)
class RunConfig(Checked):
    """A run's length, its schedule, its logs and its checkpoints."""

    output_dir: str = "runs/latest"  # that value gives a run a folder of its own, and links to it
    max_steps: PositiveInt | None = None  # takes the place of num_epochs; -1 is unset, as in TRL
    lr_scheduler_type: Schedule = "cosine"
    min_lr_rate: Share | None = None  # where cosine_with_min_lr ends, as a share of learning_rate
    warmup_ratio: Share = 0.0
    warmup_steps: NonNegativeInt = 0  # takes the place of warmup_ratio
    logging_steps: int | float = 1  # below 1, this and the next two are a share of the run
    eval_steps: int | float = 0  # held-out rows are scored at the start, at the end and this often
    save_steps: int | float = 500  # 0 never saves by steps
    logging_strategy: Strategy = "steps"
    eval_strategy: Strategy | None = None  # unset: by eval_steps
    save_strategy: Literal["steps", "epoch", "best", "no"] = "steps"  # "no" saves only on a stop or an error
    save_minutes: NonNegativeFloat = 30.0  # 0 never saves by the clock
    save_total_limit: PositiveInt | None = 3
    load_best_model_at_end: bool = False  # the result is the adapter with the best held-out score
    early_stopping_patience: PositiveInt | None = None  # end with the best adapter after so many worse scores
    early_stopping_threshold: NonNegativeFloat = 0.0  # the gain that counts as better
    allow_changed_functions: bool = False  # resume although a reward's, loss's or tool's code has changed
    use_wandb: bool = False
    wandb_project: str = "minirlhf"
    wandb_run_name: str | None = None

    def check(self) -> None:
        super().check()
        self.expect("logging_steps", self.logging_steps > 0, "above 0")
        for key in ("logging_steps", "eval_steps", "save_steps"):
            steps = getattr(self, key)
            self.expect(key, steps >= 0 and (steps < 1 or steps == int(steps)), "a count, or a share below 1")
        needs_scores = self.keeps_best or self.save_strategy == "best"
        self.expect("eval_strategy", not needs_scores or self.eval_strategy != "no", "on, to find the best")
        if (self.lr_scheduler_type == "cosine_with_min_lr") != (self.min_lr_rate is not None):
            key = "lr_scheduler_type" if self.min_lr_rate is None else "min_lr_rate"
            raise UserError(f"{key}: cosine_with_min_lr and min_lr_rate go together. Set both or neither.")

    @property
    def keeps_best(self) -> bool:
        return self.load_best_model_at_end or self.early_stopping_patience is not None

    def intervals(self, total_steps: int, epoch_steps: int) -> Intervals:
        def every(steps: float, strategy: str | None) -> int:
            if strategy in ("steps", None):
                return math.ceil(round(steps * total_steps, 6)) if steps < 1 else int(steps)
            return epoch_steps if strategy == "epoch" else 0

        evaluation = self.eval_steps
        if not evaluation and self.eval_strategy == "steps":
            evaluation = self.logging_steps  # as in transformers
        elif not evaluation and (self.keeps_best or self.save_strategy == "best"):
            evaluation = 1 / EVALUATIONS
        return Intervals(
            every(self.logging_steps, self.logging_strategy),
            every(evaluation, self.eval_strategy),
            every(self.save_steps, self.save_strategy),
        )

    def scheduled(self, peak: float, step: int, total_steps: int) -> float:
        """Returns the rate after `step` finished steps. As in transformers, a warm-up starts at 0."""
        if self.lr_scheduler_type == "constant":
            return peak
        warm_up = self.warmup_steps or math.ceil(self.warmup_ratio * total_steps)
        if step < warm_up:
            return peak * step / warm_up
        progress = (step - warm_up) / max(1, total_steps - warm_up)
        if self.lr_scheduler_type == "linear":
            return peak * (1 - progress)
        if self.lr_scheduler_type in ("cosine", "cosine_with_min_lr"):
            floor = self.min_lr_rate or 0.0
            return peak * (floor + (1 - floor) * (1 + math.cos(math.pi * progress)) / 2)
        return peak


class Sizes(NamedTuple):
    """Rows or completions, over all processes."""

    step: int
    rollout: int = 0  # 0 for a method that does not sample


class Passes(NamedTuple):
    """What a method does beside one training pass a step. The memory plan and the estimate go by it."""

    reference: bool = False  # it scores each sample with the reference
    old_logprobs: bool = False  # it scores a rollout's later steps before its first update
    iterations: int = 1  # over one rollout
    rollouts_ahead: int = 0  # whose completions may begin early
    resamplings: int = 0  # the most times that a group is replaced


class Advice(NamedTuple):
    """A setting that may shorten a run."""

    key: str
    value: Any
    price: str  # what it changes beside the time


@dataclass(frozen=True, kw_only=True)
class TrainConfig(RunConfig, AdapterConfig, DataConfig):
    """What the methods share. Each says here what the rest of the package needs to know of it."""

    stage: ClassVar[str]  # its command
    row_form: ClassVar[Literal["examples", "pairs", "prompts"]]
    earlier_defaults: ClassVar[Mapping[str, Any]] = {}  # release 0.1.0's, with which its runs go on

    prompt_column: str = "prompt"
    batch_size: StepSize | None = 8  # x gradient_accumulation_steps x processes = rows or completions a step
    gradient_accumulation_steps: PositiveInt = 1
    num_epochs: PositiveFloat = 1.0

    def check(self) -> None:
        super().check()
        key, most = "gradient_accumulation_steps", MAX_STEP_SIZE // (self.batch_size or 1)
        self.expect(key, self.gradient_accumulation_steps <= most, f"at most {most:,}")

    @property
    def passes(self) -> Passes:
        return Passes()

    def sizes(self, processes: int) -> Sizes:
        return Sizes((self.batch_size or 8) * self.gradient_accumulation_steps * processes)

    def total_steps(self, rows: int, step_size: int) -> int:
        return self.max_steps or math.ceil(self.num_epochs * math.ceil(rows / step_size))

    def rows_taken(self, rows: int, sizes: Sizes, steps: range) -> Iterator[list[int]]:
        """Yields the indices of the rows that these steps may take."""
        for step in steps:
            yield step_rows(rows, sizes.step, self.order_seed, step)

    def caution(self, sizes: Sizes) -> str | None:
        """Returns a warning if a run of these sizes is unlikely to learn."""
        return None

    def advice(self, sizes: Sizes) -> list[Advice]:
        same = "The maths stays the same."
        return [
            Advice("kernels", "auto", same),
            Advice("cuda_graphs", True, same),
            Advice("share_prefixes", True, same),
            Advice("micro_batch_tokens", None, same),
            Advice("bf16", True, "It then computes in 16 bits."),
            Advice("use_4bit", True, "The base is then rounded to NF4."),
        ]
