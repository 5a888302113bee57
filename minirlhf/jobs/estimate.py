"""Estimates how long a job takes on a GPU, by phase. No torch.

Nobody knows the completions' lengths before a run, so there are three cases: a likely one, a quick one
with short completions that drafts guess well, and a slow one with long completions on a slower card.
"""

import math
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any, NamedTuple

from minirlhf.config import RolloutConfig
from minirlhf.config.run import Advice
from minirlhf.errors import UserError, muted
from minirlhf.jobs.job import Job, token_parts
from minirlhf.jobs.lengths import fitted
from minirlhf.plan.gpus import Gpu
from minirlhf.plan.memory import Planner, gpu_hardware
from minirlhf.plan.rollout_time import Lengths, Sampler
from minirlhf.plan.speed import Speed

USUAL_COMPLETION = 300  # tokens, or USUAL_SHARE of max_completion_length if that is more
USUAL_SHARE = 0.29
WORTH_SAYING = 0.03  # the share of the time that a setting must save


class Case(NamedTuple):
    length_factor: float  # on the mean completion, unless that is known
    speed_factor: float  # on the card's bandwidth and rate
    draft_gain: float  # measured on SmolLM2-1.7B: 1.1 to 1.2 on BioRLHF's questions, 1.5 to 1.8 on GSM8K
    extra_sampling: float  # with dynamic_sampling, the groups that are sampled for each one that is kept


QUICK = Case(0.5, 1.1, 1.5, 1.0)
LIKELY = Case(1.0, 1.0, 1.1, 1.5)
SLOW = Case(1.5, 0.7, 1.0, 3.0)


class Hours(NamedTuple):
    low: float
    likely: float
    high: float


class Outcome(NamedTuple):
    """A run in one case."""

    tokens: float  # GRPO's sampled ones; else those trained on, over all epochs
    seconds: dict[str, float]  # by phase

    @property
    def hours(self) -> float:
        return sum(self.seconds.values()) / 3600


class Rows(NamedTuple):
    """The training rows' mean lengths."""

    prompt: float
    answers: float  # 0 for GRPO
    shared: int  # the prefix that all prompts have in common


@dataclass(frozen=True)
class Estimate:
    job: Job[Any]
    gpu: Gpu
    processes: int = 1
    mean_completion: float | None = None  # in tokens, where the user knows it

    def __post_init__(self) -> None:
        with muted():  # the memory plan counts the rows that the card has no room for
            object.__setattr__(self, "job", fitted(self.job, gpu_hardware(self.job.config, self.gpu.memory)))

    def hours(self) -> Hours:
        """Returns the whole run's hours. Raises UserError if the job does not fit the card."""
        return Hours(*(self.outcome(case).hours for case in (QUICK, LIKELY, SLOW)))

    def outcome(self, case: Case = LIKELY) -> Outcome:
        job, config = self.job, self.job.config
        sizes = job.sizes(self.processes)
        steps = job.total_steps(sizes.step)
        step, rollout = (math.ceil(size / self.processes) for size in sizes)  # one process's share
        if isinstance(config, RolloutConfig):
            return self._with_rollouts(config, case, self.speed(case), steps, step, rollout)
        return self._supervised(self.speed(case), steps, step)

    def speed(self, case: Case = LIKELY) -> Speed:
        """Returns the card's speed under the memory plan that a run would choose."""
        job, gpu = self.job, self.gpu
        work = job.workload(job.sizes(self.processes), self.processes)
        planner = Planner(job.source.shape, work, gpu_hardware(job.config, gpu.memory))
        plan = replace(planner.choose(), cuda_graphs=job.config.cuda_graphs)
        card = gpu._replace(bandwidth=case.speed_factor * gpu.bandwidth, rate=case.speed_factor * gpu.rate)
        return Speed(planner, plan, card)

    def lengths(self, config: RolloutConfig, case: Case = LIKELY) -> Lengths:
        limit = config.max_completion_length
        guess = case.length_factor * max(USUAL_COMPLETION, USUAL_SHARE * limit)
        return Lengths(self.mean_completion or guess, limit)

    def _with_rollouts(
        self, config: RolloutConfig, case: Case, speed: Speed, steps: int, step: int, rollout: int
    ) -> Outcome:
        """`step` and `rollout` are one process's completions."""
        rows, lengths, passes = self._rows(), self.lengths(config, case), config.passes
        sampler = Sampler(speed, lengths, config.draft_tokens, case.draft_gain)
        steps_a_pass = rollout / step
        rollouts = steps / (steps_a_pass * passes.iterations)

        def prompt_tokens(prompts: float) -> float:
            return rows.shared + math.ceil(prompts) * (rows.prompt - rows.shared)

        samplings = min(case.extra_sampling, 1 + passes.resamplings)
        prefill = speed.forward(prompt_tokens(rollout / config.num_generations), rows.prompt / 2)
        alone = first = sampler.rollout(rollout)
        if passes.rollouts_ahead:  # the groups that replace equal ones overlap with nothing
            first = sampler.overlapped_rollout(rollout, passes.rollouts_ahead)
        sampling = samplings * prefill + first + (samplings - 1) * alone

        step_tokens = prompt_tokens(step / config.num_generations) + step * lengths.mean
        context = rows.prompt + lengths.mean_position
        # A rollout's first step gets its old log-probs from its own training pass.
        old_passes = steps_a_pass - 1 if passes.old_logprobs else 0
        reference_passes = steps_a_pass if passes.reference else 0
        seconds = {
            "sampling": rollouts * sampling,
            "log-probs": rollouts * (old_passes + reference_passes) * speed.forward(step_tokens, context),
            "training": steps * (speed.training(step_tokens, context) + speed.update()),
        }
        for key, other, added, teaches in self.job.beside:
            work = replace(speed.planner.work, nf4=other.nf4, trained_parameters=0, frozen_parameters=0)
            planner = replace(speed.planner, shape=other.shape, work=work)
            own = Speed(planner, replace(speed.plan, hold_expanded=False), speed.gpu)
            reads = step // config.num_generations if teaches else step * max(1, len(config.judge_criteria))
            each = own.forward(step_tokens + reads * added, context + added)
            seconds["teacher" if teaches else key] = rollouts * steps_a_pass * each
        if held_out := math.ceil(len(self.job.held_out) / self.processes):
            each = speed.forward(prompt_tokens(held_out), rows.prompt / 2) + sampler.rollout(held_out)
            seconds["held-out rows"] = self._evaluations(steps) * each
        return Outcome(rollouts * samplings * rollout * self.processes * lengths.mean, seconds)

    def _supervised(self, speed: Speed, steps: int, step: int) -> Outcome:
        job, rows = self.job, self._rows()
        row = rows.prompt + rows.answers
        own = row - rows.shared
        seconds = {"training": steps * (speed.training(rows.shared + step * own, row / 2) + speed.update())}
        if job.config.passes.reference:  # the reference is computed once for each row
            seen = min(steps * step, len(job.train) / self.processes)
            seconds["log-probs"] = speed.forward(seen * own, row / 2)
        if job.held_out:
            each = speed.forward(len(job.held_out) * own / self.processes, row / 2)
            seconds["held-out rows"] = self._evaluations(steps) * each
        return Outcome(steps * step * self.processes * row, seconds)

    def _evaluations(self, steps: int) -> int:
        if self.job.config.eval_strategy == "no":
            return 0
        every = self.job.intervals(self.job.sizes(self.processes).step).evaluation
        return 2 + ((steps - 1) // every if every else 0)

    def _rows(self) -> Rows:
        config = self.job.config
        parts = [token_parts(item) for item in self.job.train]
        prompts = [prompt for prompt, *_ in parts]
        has_dropout = config.lora_dropout and not config.disable_dropout
        shared = 0
        if config.share_prefixes and not has_dropout:  # what the first and last in order share, all do
            first, last = min(prompts), max(prompts)
            shared = next((at for at, (a, b) in enumerate(zip(first, last)) if a != b), len(first))
        answers = fmean(sum(map(len, answers)) for _, *answers in parts)
        return Rows(fmean(map(len, prompts)), answers, shared)

    def best_advice(self) -> tuple[Advice, float] | None:
        """Returns the one setting that shortens the likely case most, and the hours with it."""
        tried = []
        for advice in self.job.config.advice(self.job.sizes(self.processes)):
            try:
                config = replace(self.job.config, **{advice.key: advice.value})
                source = replace(self.job.source, nf4=self.job.source.nf4 or advice.key == "use_4bit")
                job = replace(self.job, config=config, source=source)
                tried.append((advice, replace(self, job=job).outcome().hours))
            except UserError:  # it clashes with another key, or does not fit
                continue
        best = min(tried, key=lambda pair: pair[1], default=None)
        return best if best and best[1] < (1 - WORTH_SAYING) * self.outcome().hours else None

    def describe(self) -> str:
        quick, likely, slow = (self.outcome(case) for case in (QUICK, LIKELY, SLOW))
        config = self.job.config
        cards = self.gpu.name if self.processes == 1 else f"{self.processes} x {self.gpu.name}"
        lines = [
            f"Estimated time on {cards}: {duration(likely.hours)} "
            f"({duration(quick.hours)} to {duration(slow.hours)}). This is an estimate, not a measurement."
        ]
        for phase, seconds in likely.seconds.items():
            if seconds:
                low, middle, high = (duration(case.seconds[phase] / 3600) for case in (quick, likely, slow))
                lines.append(f"  {phase}: {middle} ({low} to {high})")
        if isinstance(config, RolloutConfig):
            mean = self.lengths(config).mean
            hint = "" if self.mean_completion else " That is a guess; --mean-completion TOKENS replaces it."
            lines.append(
                f"Tokens in all: about {_rounded(likely.tokens)} sampled, "
                f"if a completion has {mean:.0f} on average.{hint}"
            )
        else:
            lines.append(f"Tokens in all: about {_rounded(likely.tokens)}.")
        lines.append("Loading, reward functions, tools and encoding images are not counted.")
        if best := self.best_advice():
            (key, value, price), hours = best
            written = "null" if value is None else str(value).lower()
            lines.append(f"To shorten it most, set {key}: {written} ({duration(hours)}). {price}")
        else:
            lines.append("No single setting would shorten it much, short of doing less work.")
        return "\n".join(lines)


def duration(hours: float) -> str:
    if hours >= 1:
        return f"{hours:,.1f} h"
    return f"{60 * hours:.0f} min" if hours >= 1 / 60 else f"{math.ceil(3600 * hours)} s"


def _rounded(count: float) -> str:
    """Returns the count to three digits."""
    return f"{float(f'{count:.3g}'):,.0f}"
