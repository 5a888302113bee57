"""The keys of each training method, with what it needs of its rows and of the machine."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from types import MappingProxyType
from typing import Annotated, Literal

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt

from minirlhf.config.data import EpisodeConfig, TaskConfig
from minirlhf.config.defaults import LEAST_COMPLETIONS, usual_completions
from minirlhf.config.model import MAX_GROUP_SIZE, ToolConfig
from minirlhf.config.peers import takes_peer_keys
from minirlhf.config.run import MAX_STEP_SIZE, Advice, Passes, Sizes, StepSize, TrainConfig
from minirlhf.config.types import Function
from minirlhf.errors import UserError
from minirlhf.seeds import rollout_rows

TRL_BATCH_SIZE = 8  # which a config that sets only gradient_accumulation_steps counts on
RowLength = Annotated[int, Field(ge=2)]
FewTimes = Annotated[int, Field(ge=1, le=64)]


@takes_peer_keys
@dataclass(frozen=True, kw_only=True)
class SFTConfig(TrainConfig, EpisodeConfig, ToolConfig):
    stage = "sft"
    row_form = "examples"
    earlier_defaults = MappingProxyType({"max_length": 1024})

    learning_rate: NonNegativeFloat | None = 1e-4
    disable_dropout: bool = False
    completion_column: str = "completion"  # a dotted name reaches inside a column
    dataset_text_field: str | None = None  # the column of whole texts; unset: as the row's form says
    max_length: RowLength | None = None  # longer rows are left out, not cut; unset: as model and memory allow
    response_template: str | None = None  # in `text` rows, the answer starts after this
    eos_token: str | None = None  # as in TRL's recipes; refused unless the model's answers end with it
    completion_only_loss: bool = True  # false trains on every token

    def check(self) -> None:
        super().check()
        self.expect("response_template", self.response_template != "", "some text")


@takes_peer_keys
@dataclass(frozen=True, kw_only=True)
class DPOConfig(TrainConfig):
    stage = "dpo"
    row_form = "pairs"
    earlier_defaults = MappingProxyType({"learning_rate": 1e-5, "max_length": 1024})

    chosen_column: str = "chosen"
    rejected_column: str = "rejected"
    max_length: RowLength | None = None  # prompt and longer answer; unset: what model and memory allow
    max_prompt_length: PositiveInt | None = None
    beta: PositiveFloat = 0.1
    loss_type: Literal["sigmoid", "ipo", "hinge"] = "sigmoid"
    label_smoothing: Annotated[float, Field(ge=0, lt=0.5)] = 0.0  # the chance of a wrong label; sigmoid only
    sft_weight: NonNegativeFloat = 0.0  # weight of the chosen answers' mean negative log-likelihood

    def check(self) -> None:
        super().check()
        if self.loss_type != "sigmoid":
            self.expect("label_smoothing", self.label_smoothing == 0, f"0 with the {self.loss_type} loss")

    @property
    def passes(self) -> Passes:
        return Passes(reference=True)


@dataclass(frozen=True, kw_only=True)
class RolloutConfig(TrainConfig, TaskConfig):
    """What the methods that learn from their own samples share."""

    row_form = "prompts"

    batch_size: StepSize | None = None  # completions a step, per process; unset: 8 prompts and 64 or more
    generation_batch_size: StepSize | None = None  # completions a rollout; unset: one optimizer step's
    eval_temperature: NonNegativeFloat = 0.0  # held-out prompts are answered greedily
    log_completions: bool = True  # print samples; completions.jsonl gets them either way

    def check(self) -> None:
        super().check()
        fits = self.sizes(1).rollout <= MAX_STEP_SIZE
        self.expect("num_generations", fits, "a divisor of the completions in a step, at this size")

    def sizes(self, processes: int) -> Sizes:
        """A rollout has whole steps, whole groups, and a group or more for each process."""
        step = self.batch_size * self.gradient_accumulation_steps * processes if self.batch_size else 0
        step = step or self._unset_step(processes)
        if not self.generation_batch_size:  # a part of a group would be a step on one prompt, or less
            step += -step % self.num_generations
        unit = math.lcm(step, self.num_generations)
        wanted = max(self.generation_batch_size or step, self.num_generations * processes)
        return Sizes(step, unit * math.ceil(wanted / unit))

    def _unset_step(self, processes: int) -> int:
        usual = usual_completions(self.num_generations)
        step = processes * max(usual, TRL_BATCH_SIZE * self.gradient_accumulation_steps)
        rollout = self.generation_batch_size or step
        return rollout if rollout % step else step  # so that no rollout is rounded up for it

    def total_steps(self, rows: int, step_size: int) -> int:
        completions = self.num_epochs * rows * self.num_generations
        return self.max_steps or math.ceil(completions / step_size) * self.passes.iterations

    def steps_a_rollout(self, sizes: Sizes) -> int:
        return sizes.rollout // sizes.step * self.passes.iterations

    def rows_taken(self, rows: int, sizes: Sizes, steps: range) -> Iterator[list[int]]:
        if self.passes.rollouts_ahead or self.passes.resamplings:  # these take further rows
            yield list(range(rows))
            return
        each = self.steps_a_rollout(sizes)
        for number in range(steps.start // each, math.ceil(steps.stop / each)):
            yield rollout_rows(rows, sizes.rollout // self.num_generations, self.order_seed, number)


@takes_peer_keys
@dataclass(frozen=True, kw_only=True)
class GRPOConfig(RolloutConfig):
    stage = "grpo"
    earlier_defaults = MappingProxyType({"learning_rate": 1e-6, "batch_size": 8})

    num_generations: Annotated[int, Field(ge=2, le=MAX_GROUP_SIZE)] = 8  # G
    num_iterations: PositiveInt = 1  # passes over a rollout
    loss_type: Literal["grpo", "dapo", "dr_grpo", "cispo"] = "dapo"
    beta: NonNegativeFloat = 0.0  # weight of the KL to the reference
    use_bias_correction_kl: bool = False  # multiply the KL by the token ratio
    epsilon: NonNegativeFloat = 0.2
    epsilon_high: NonNegativeFloat | None = None  # upper clip; for cispo, the cap on the ratio itself
    importance_sampling_level: Literal["token", "sequence"] = "token"
    scale_rewards: Literal["group", "batch", "none"] = "group"
    mask_truncated_completions: bool = False
    use_sampler_logprobs: bool = False  # saves a pass, but puts rounding noise into the ratio
    overlap_rollouts: bool = False  # free slots begin the next rollouts' rows, which is off-policy
    max_staleness: FewTimes = 2  # with overlap_rollouts: how many rollouts ahead a row may begin
    dynamic_sampling: bool = False  # replace groups whose rewards are all equal, as in DAPO
    max_resample_times: FewTimes = 3  # with dynamic_sampling: how often one group may be replaced
    entropy_coef: float = 0.0  # weight of a bonus for the mean entropy of a token
    advantage_func: Function | None = None  # path/to/file.py:function, in place of the group's z-scores
    loss_func: Function | None = None  # path/to/file.py:function, in place of the clipped loss and the KL

    def check(self) -> None:
        super().check()
        if self.overlap_rollouts and self.environment_factory:
            raise UserError(
                "overlap_rollouts cannot be used with environment_factory, since a checkpoint cannot hold "
                "the environment of an unfinished episode. Remove one of them."
            )
        self.expect("temperature", self.temperature > 0, "above 0, or a group's completions are all alike")

    @property
    def trusts_sampler(self) -> bool:
        """True if the sampler's log-probs serve as the old ones."""
        return self.use_sampler_logprobs or self.overlap_rollouts

    @property
    def passes(self) -> Passes:
        return Passes(
            reference=bool(self.beta),
            old_logprobs=not self.trusts_sampler,
            iterations=self.num_iterations,
            rollouts_ahead=self.max_staleness if self.overlap_rollouts else 0,
            resamplings=self.max_resample_times if self.dynamic_sampling else 0,
        )

    def advice(self, sizes: Sizes) -> list[Advice]:
        stale = "More steps then learn from samples of an older policy."
        return [
            *super().advice(sizes),
            Advice("draft_tokens", None, "The maths stays the same."),
            Advice("overlap_rollouts", True, stale),
            Advice("generation_batch_size", 4 * sizes.rollout, stale),
            Advice("use_sampler_logprobs", True, "The ratio then has the sampler's rounding noise."),
            Advice("beta", 0.0, "Nothing then holds the policy near its reference."),
            Advice("num_iterations", 1, "Each rollout is then learnt from once."),
        ]

    @property
    def share_of_usual_step(self) -> float:
        """Only rewards are so noisy that a narrow step needs a lower rate. A teacher's signal is not."""
        return min(1.0, self.sizes(1).step / LEAST_COMPLETIONS)

    def caution(self, sizes: Sizes) -> str | None:
        usual = usual_completions(self.num_generations)
        if sizes.rollout > usual / 4:
            return None
        return (
            f"a rollout has only {sizes.rollout} completions, of {sizes.rollout // self.num_generations} "
            f"prompt(s). Many steps will have no gradient, and a GPU samples {usual} in about the same time. "
            "Raise batch_size, or leave it unset."
        )


@takes_peer_keys
@dataclass(frozen=True, kw_only=True)
class DistillConfig(RolloutConfig):
    stage = "distill"
    needs_rewards = False  # any that are set only measure

    teacher_model_name_or_path: str | None = None  # a model or an adapter; unset: the starting model
    teacher_use_4bit: bool | None = None  # unset: as the student on the same base, else as it was trained
    teacher_prompt_template: str = "{prompt}\n\n{privileged_context}"  # may name any of a row's columns
    beta: float = 1.0  # 1 is the reverse KL, 0 the forward KL, and the generalised JSD lies between
    batch_size: StepSize | None = 16  # every completion has a gradient, so a step needs fewer than GRPO's

    def check(self) -> None:
        super().check()
        self.expect("beta", 0 <= self.beta <= 1, "from 0 to 1")
        has_prompt = "{prompt}" in self.teacher_prompt_template
        self.expect("teacher_prompt_template", has_prompt, "a text with {prompt}, where the question goes")


METHODS: dict[str, type[TrainConfig]] = {
    method.stage: method for method in (SFTConfig, DPOConfig, GRPOConfig, DistillConfig)
}
