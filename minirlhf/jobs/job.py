"""A training job, read and checked up to the point where it needs weights. No torch.

The loops start here, and so do `minirlhf check` and the launchers, so all find the same mistakes.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Generic, TypeVar

from minirlhf.config import DistillConfig, PolicyConfig, SamplingConfig, TaskConfig, ToolConfig, TrainConfig
from minirlhf.config.run import Intervals, Sizes
from minirlhf.config.types import FUNCTION_KEYS, as_settings
from minirlhf.data.beside import Beside, with_room_for
from minirlhf.data.digests import SEEN_KEY, Seen, recorded_in, shown_in
from minirlhf.data.examples import Example, Pair, Prompt, encode_dpo, encode_prompts, encode_sft
from minirlhf.data.image_tokens import largest_image
from minirlhf.data.prompts import PromptFormat, choose_format
from minirlhf.data.row import Row
from minirlhf.data.source import Source, find_source, stage_settings
from minirlhf.errors import UserError, notice, warn
from minirlhf.jobs import upgrade
from minirlhf.jobs.checksums import fingerprint_rows, rows_checksum
from minirlhf.jobs.hooks import Hooks, load_hooks
from minirlhf.jobs.lengths import fitted, shortened, within_context
from minirlhf.jobs.placing import placed_job
from minirlhf.jobs.seen import as_prompted, seen_by, unseen
from minirlhf.jobs.tasks import choose_task, load_task, rereadable
from minirlhf.jobs.teacher import Teacher, find_teacher
from minirlhf.plan.memory import Hardware, Workload, lora_parameters
from minirlhf.records.folder import stored_settings
from minirlhf.records.unnamed import weights_stamp
from minirlhf.rewards.by_model import ModelReward, find_models
from minirlhf.rewards.combined import Rewards
from minirlhf.spec import Spec, shared_keys
from minirlhf.task import Task
from minirlhf.turns.episodes import Turns, load_turns

Rows = Iterable[Any]  # of dicts, or of GUI episodes
Item = TypeVar("Item", Prompt, Example, Pair)
ENCODERS: dict[str, Any] = {"examples": encode_sft, "pairs": encode_dpo, "prompts": encode_prompts}
STEP_KEYS = ("batch_size", "gradient_accumulation_steps")  # which change with the number of GPUs


@dataclass(frozen=True)
class Job(Generic[Item]):
    config: TrainConfig
    source: Source
    format: PromptFormat
    train: list[Item]
    held_out: list[Item]
    task: Task
    hooks: Hooks
    turns: Turns | None = None  # the tools and environments of sampled episodes
    rewards: Rewards | None = None
    given_rewards: Sequence[Callable[..., Any]] = ()  # in Python, beside the config's
    rows_read: Sequence[Row] = ()  # the training rows, with those that were left out
    checksum: str = ""  # of the training rows, with those that the memory has no room for
    fitted_length: int | None = None  # of the longest rows that it has room for, if that leaves some out
    seen: frozenset[bytes] = frozenset()  # digests of the prompts that it and the stages before it train on
    teacher: Teacher | None = None

    def check(self) -> None:
        """Raises if the rows or the config do not suit the model."""
        shape = self.source.shape
        for item in (*self.train, *self.held_out):
            self.source.check_ids(token_parts(item), item.row.where)
        self.source.check_ids([getattr(self.config, "eos_token_ids", [])], "eos_token_ids")
        if eos := getattr(self.config, "eos_token", None):
            ending = token_parts(self.train[0])[-1][-2:]  # the turn's end, and the EOS if that differs
            if self.source.tokenizer.vocabulary.find(eos) not in ending:
                raise UserError(
                    f"eos_token is {eos!r}, but this model's answers do not end with it. Remove the key, or "
                    "name a chat template that ends a turn with it, as chat_template_path."
                )
        shape.require_targets(self.config.lora_target_modules)
        work = self.workload(Sizes(1, 1))
        if (longest := work.row_tokens or 0) > shape.max_positions:
            warn(f"rows may reach {longest} tokens, but the model was built for {shape.max_positions}.")

    @property
    def stage(self) -> str:
        return self.config.stage

    @property
    def adapter_rank(self) -> int:
        """The rank of the adapter that it will save."""
        is_continued = self.config.continue_adapter and self.source.adapter
        return self.source.adapter_rank + (0 if is_continued else self.config.lora_r)

    @cached_property
    def reward_models(self) -> dict[ModelReward, Beside]:
        return find_models(self.rewards, self.source)

    @property
    def beside(self) -> list[Beside]:
        """The other models that it runs."""
        return [*([self.teacher.model] if self.teacher else []), *self.reward_models.values()]

    def sizes(self, processes: int) -> Sizes:
        return self.config.sizes(processes)

    def total_steps(self, step_size: int) -> int:
        return self.config.total_steps(len(self.train), step_size)

    def intervals(self, step_size: int) -> Intervals:
        epoch = replace(self.config, max_steps=None, num_epochs=1).total_steps(len(self.train), step_size)
        return self.config.intervals(self.total_steps(step_size), epoch)

    def settings(self) -> dict[str, Any]:
        """Returns all that decides the result, beside the weights that it starts from."""
        settings = {"stage": self.stage} | as_settings(self.config) | self.format.settings()
        named = [model for model in self.beside if getattr(self.config, model.key, True)]
        return settings | {
            **{model.key: weights_stamp(model.source) for model in named},
            "use_4bit": self.source.nf4,
            "dataset_path": self.checksum,
            "fitted_length": self.fitted_length,
        }

    def functions(self) -> dict[str, Any]:
        """Returns the user's functions by key, as the config has them."""
        named = {key: getattr(self.config, key) for key in FUNCTION_KEYS if hasattr(self.config, key)}
        return named | {"rewards": list(self.given_rewards)}

    def facts(self) -> dict[str, Any]:
        """Returns what the model card says of it, beside its settings."""
        return {"stage": self.stage, "rows": len(self.train), "held_out_rows": len(self.held_out)}

    def carried_over(self, before: dict[str, Any]) -> dict[str, Any]:
        """Returns the identity that an earlier release stored, in today's terms."""
        return upgrade.carried_over(self, before)

    def held_out_checksum(self) -> str:
        return fingerprint_rows(item.row for item in self.held_out)

    def workload(self, sizes: Sizes, processes: int = 1) -> Workload:
        """What one process has to hold, with its share of a step and of a rollout."""
        config, shape = self.config, self.source.shape
        step_size, rollout_size = (math.ceil(size / processes) for size in sizes)
        later_rows = config.passes.rollouts_ahead * rollout_size
        sampled, group = 0, 1
        if isinstance(config, SamplingConfig):
            sampled, group = config.max_completion_length, config.num_generations
            rollout_size = max(rollout_size, min(len(self.held_out), 2 * group))
        parts: list[list[list[int]]] = [*map(token_parts, self.train + self.held_out)]
        prompts, totals = [len(row[0]) for row in parts], [sum(map(len, row)) for row in parts]
        observed = self.turns.observation_tokens if self.turns else 0
        trainable = self.source.token_ids(config.trainable_tokens, "trainable_tokens")
        token_rows = len(trainable) * shape.width * (1 if shape.tied else 2)
        frozen = self.source.adapter_parameters
        trained = lora_parameters(shape, config.lora_target_modules, config.lora_r)
        names_experts = any("experts" in name for name in config.lora_target_modules)
        work = Workload(
            nf4=self.source.nf4,
            prompt_tokens=max(prompts) + observed,
            answer_tokens=sampled + max(total - prompt for total, prompt in zip(totals, prompts)),
            row_tokens=sampled + max(totals) + observed,
            group_size=group,
            decode_rows=rollout_size if sampled else 0,
            later_rows=later_rows,
            lone_prompts=len(self.held_out) if sampled else 0,
            step_samples=step_size,
            trained_parameters=(frozen if config.continue_adapter and frozen else trained) + token_rows,
            trains_experts=names_experts or (config.continue_adapter and self.source.adapts_experts),
            frozen_parameters=frozen,
            micro_batch_tokens=config.micro_batch_tokens,
            may_recompute=config.gradient_checkpointing is not False,
            image_tokens=largest_image(ids for row in parts for ids in row) if shape.vision else 0,
        )
        return with_room_for(self.beside, self.source, work)

    def spec(self, sizes: Sizes, step: int, processes: int) -> Spec:
        """Returns what the policy is made from, for the steps from `step` on."""
        steps = range(step, self.total_steps(sizes.step))
        every_row = self.sequences(range(len(self.train)))
        used = frozenset(token for ids in every_row for token in ids if token >= 0)
        config = shared_keys(PolicyConfig, self.config)
        work = self.workload(sizes, processes)
        sequences = self.sequences(self._rows(sizes, steps))
        return Spec(config, self.source, self.format, self.turns, work, sequences, used, Seen(self.seen))

    def introduce(self, sizes: Sizes, processes: int, parameters: int) -> None:
        unit = f"completions, {sizes.rollout} to a rollout" if sizes.rollout else "rows"
        sharers = f", {processes} processes" if processes > 1 else ""
        notice(
            f"data: {len(self.train):,} rows, {len(self.held_out):,} held out. {self.format.describe()}\n"
            f"{self.stage}: {self.total_steps(sizes.step):,} steps of {sizes.step} {unit}, "
            f"{parameters:,} trained parameters{sharers}"
        )
        asked = getattr(self.config, "generation_batch_size", None) or sizes.step
        if sizes.rollout not in (0, asked):
            reason = "whole steps and groups, for each process"
            notice(f"generation_batch_size is rounded up to {sizes.rollout}: {reason}.")
        if self.config.eval_steps and not self.held_out and self.config.eval_strategy != "no":
            warn("eval_steps has no effect, as no rows are held out. Set test_size or eval_dataset_path.")

    def sequences(self, rows: Iterable[int]) -> Iterator[list[int]]:
        """The ids of these training rows, and of all held-out rows."""
        for item in (*(self.train[row] for row in rows), *self.held_out):
            yield from token_parts(item)

    def _rows(self, sizes: Sizes, steps: range) -> Iterator[int]:
        """Yields each row that these steps take, once."""
        seen: set[int] = set()
        for batch in self.config.rows_taken(len(self.train), sizes, steps):
            yield from sorted(set(batch) - seen)
            seen.update(batch)
            if len(seen) == len(self.train):
                return


def token_parts(item: Prompt | Example | Pair) -> list[list[int]]:
    """The prompt's ids, then each answer's."""
    if isinstance(item, Pair):
        return [item.prompt, item.chosen, item.rejected]
    if isinstance(item, Example):
        start = item.trained.index(True)
        return [item.ids[:start], item.ids[start:]]
    return [item.ids]


def load_job(
    config: TrainConfig,
    rows: Rows | None = None,
    rewards: Sequence[Callable[..., Any]] | None = None,
    *,
    eval_rows: Rows | None = None,
    source: Source | None = None,
    hardware: Hardware | None = None,
    restart: bool = False,
) -> Job[Any]:
    """Reads any method's rows, in the form that its config asks for. The job's config has its real folder.

    `source` stands in for an earlier stage that has not run yet. With no limit set, rows that are too long
    for the `hardware` are left out. A `restart` keeps nothing of the folder's run.
    """
    rows, eval_rows = rereadable(rows), rereadable(eval_rows)
    given = [rewards] if callable(rewards) else list(rewards or ())

    def read(placed: TrainConfig) -> Job[Any]:
        stored = {} if restart else stored_settings(placed.output_dir)
        job = _read_job(placed, stored, rows, given, eval_rows, source)
        if stored:  # a run keeps its rows on any machine
            return shortened(job, stored.get("fitted_length"))
        return fitted(job, hardware) if hardware else job

    return placed_job(config, read)


def _read_job(
    config: TrainConfig,
    stored: Mapping[str, Any],
    rows: Rows | None,
    rewards: Sequence[Callable[..., Any]],
    eval_rows: Rows | None,
    source: Source | None,
) -> Job[Any]:
    task = choose_task(config, rows)
    config = task.settle(upgrade.with_earlier_defaults(config, stored), source)
    encode, turns, scorer = ENCODERS[config.row_form], None, None
    start = config.sft_model_path or config.model_name
    reading = as_prompted(config, [source.inherited] if source else map(stage_settings, [start]))
    if isinstance(reading, TaskConfig):
        loaded = load_task(reading, rows, rewards, eval_rows)
        task, train, held_out = loaded.task, loaded.train, loaded.held_out
        turns, scorer = loaded.turns, loaded.rewards
        if config.passes.rollouts_ahead and turns and turns.pools:
            raise UserError(
                "overlap_rollouts cannot be used with these rows: their task brings an environment, and a "
                "checkpoint cannot hold that of an unfinished episode. Remove overlap_rollouts."
            )
        encode = turns.encode if turns else encode
    else:
        if isinstance(config, ToolConfig) and (shown := load_turns(config)):
            encode = shown.encode_sft
        train, held_out = task.examples(reading, rows, eval_rows)

    hooks = load_hooks(config)
    source = source or find_source(config.model_name, config.sft_model_path, config.use_4bit)
    if config.learning_rate is None:  # a stored run keeps the rate of the step that it began with
        began = replace(config, **{key: stored[key] for key in STEP_KEYS if key in stored})
        config = replace(config, learning_rate=type(config).learning_rate or source.usual_rate(began))
    format = choose_format(source.tokenizer, config, source.inherited, train, config.prompt_column)
    format = task.prompt_format(format, config)
    seen = shown_in(train, reading) | _seen_before(source, config, rows)
    held_out = unseen(held_out, train, seen, reading)
    limited = within_context(config, source.shape.max_positions)
    items = encode(train, format, limited), encode(held_out, format, limited) if held_out else []
    checksum = rows_checksum([item.row for item in items[0]])
    job = Job(config, source, format, *items, task, hooks, turns, scorer, rewards, train, checksum)
    job = replace(job, seen=frozenset(seen))
    if isinstance(config, DistillConfig):
        job = replace(job, teacher=find_teacher(config, source, format, task, turns, items[0] + items[1]))
    job.check()
    return job


def _seen_before(source: Source, config: TrainConfig, rows: Rows | None) -> set[bytes]:
    if SEEN_KEY in source.inherited or not source.adapter:
        return recorded_in(source.inherited)
    return seen_by(source.adapter, config, rows) or set()
