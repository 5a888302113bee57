"""What a policy is made from, checked without its weights: the model, its prompts' form and its tools."""

import dataclasses
import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

from minirlhf.config import ModelConfig, PolicyConfig, SamplingConfig
from minirlhf.config.loading import make_config
from minirlhf.config.peers import with_our_names
from minirlhf.config.types import field_types
from minirlhf.data.beside import Beside, with_room_for
from minirlhf.data.digests import Seen
from minirlhf.data.examples import Prompt, encode_prompts
from minirlhf.data.generation import STOP_KEYS, Stops
from minirlhf.data.image_tokens import largest_image
from minirlhf.data.prompts import PromptFormat, choose_format
from minirlhf.data.rows import Row, as_rows
from minirlhf.data.source import Source, find_source
from minirlhf.errors import UserError, muted, notice
from minirlhf.plan.memory import Workload
from minirlhf.records.folder import newest_adapter, run_of, saved_config, trained_adapter
from minirlhf.turns.episodes import Turns, load_turns

Config = TypeVar("Config")
Model = str | os.PathLike[str] | ModelConfig  # a folder, a hub name or a config
TOOL_KEYS = {"tools", "environment_factory", "max_tool_calling_iterations", "tool_timeout", "tool_threads"}
# What one call of `sample` may set for itself. The other keys chose the weights or the prompts' form.
SAMPLING_KEYS = field_types(SamplingConfig).keys() - field_types(ModelConfig).keys() - {"max_prompt_length"}
# What a run's own config says of how an answer goes on. The rest is saved with its adapter.
RUN_KEYS = ("max_tool_calling_iterations", "tool_timeout", "tool_threads")


@dataclass(frozen=True)
class Spec:
    config: PolicyConfig
    source: Source
    format: PromptFormat
    turns: Turns | None = None  # the tools and environments, if there are any
    # Where the work is known beforehand, a job that does not fit fails before any weight loads.
    work: Workload | None = None
    sequences: Iterable[Sequence[int]] = ()  # that hold its images
    tokens_used: frozenset[int] = frozenset()  # in its training rows
    seen: Seen = dataclasses.field(default_factory=Seen)
    announced: set[tuple[str, ...]] = dataclasses.field(default_factory=set)  # the columns of lone rows

    @staticmethod
    def find(model: Model, keys: Mapping[str, Any], rows: Sequence[Row] = ()) -> "Spec":
        """`keys` are laid over what `model` says. The `rows` may show which prompt template is meant."""
        chosen = typed_keys(PolicyConfig, keys)
        if isinstance(model, ModelConfig):
            config = dataclasses.replace(shared_keys(PolicyConfig, model), **chosen)
        elif isinstance(model, str | os.PathLike):
            config = PolicyConfig(**keys_of_name(os.fspath(model), chosen) | chosen)
        else:
            raise UserError(
                f"name a model, an adapter or a run, by its folder or hub name, not {model!r:.60}."
            )
        source = find_source(config.model_name, config.sft_model_path, config.use_4bit)
        stops = trained_stops(source)
        unset: dict[str, Any] = {key: value for key, value in stops.items() if not getattr(config, key)}
        config = dataclasses.replace(config, **unset | chosen)
        format = choose_format(source.tokenizer, config, source.inherited, rows, config.prompt_column)
        return Spec(config, source, format, load_turns(config))

    def with_adapter(self, name: str | os.PathLike[str] | None) -> "Spec":
        """Returns the spec of the same base under another adapter, or under none, prompted as this one is."""
        if name is None:
            source = dataclasses.replace(self.source, adapter=None, adapter_rank=0, inherited={})
            return Spec(self.config, source, self.format, self.turns)
        folder = Path(name).expanduser()
        source = find_source(self.source.base, str(trained_adapter(folder) or name), self.source.nf4)
        if source.adapter is None:
            raise UserError(f"{name} is a full model, not an adapter. Load it as a policy of its own.")
        format = choose_format(source.tokenizer, self.config, source.inherited)
        return Spec(self.config, source, format, self.turns)

    def with_source(self, source: Source) -> "Spec":
        """Returns the spec of another model, which is prompted in its own way."""
        return Spec(self.config, source, choose_format(source.tokenizer, ModelConfig(), source.inherited))

    def encode(self, rows: Sequence[Row]) -> list[Prompt]:
        """A loop encodes one prompt at a time, so what is to be said of such rows is said of the first."""
        columns = tuple(rows[0]) if len(rows) == 1 else None
        with muted() if columns in self.announced else nullcontext():
            prompts = (self.turns.encode if self.turns else encode_prompts)(rows, self.format, self.config)
        if columns:
            self.announced.add(columns)
        for prompt in prompts:
            self.seen.note_encoded(prompt.ids, prompt.row, self.reading)
        return prompts

    @cached_property
    def reading(self) -> PolicyConfig:
        """The config under which a prompt gets its digest, with an earlier stage's template too."""
        return dataclasses.replace(self.config, prompt_template=self.format.template)

    def as_row(self, prompt: Any) -> Row:
        """Returns a text, a chat or a dict as a row of a data set."""
        return as_rows([prompt if isinstance(prompt, Mapping) else {self.config.prompt_column: prompt}])[0]

    def for_sampling(
        self, prompts: Sequence[list[int]], adapter_parameters: int, beside: Sequence[Beside] = ()
    ) -> "Spec":
        """Returns the spec for work on these prompts alone, under adapters of this size in all."""
        config, shape = self.config, self.source.shape
        self.source.check_ids([*prompts, config.eos_token_ids])
        work = Workload(
            nf4=self.source.nf4,
            prompt_tokens=max(map(len, prompts)),
            answer_tokens=config.max_completion_length,
            group_size=config.num_generations,
            decode_rows=len(prompts) * config.num_generations,
            frozen_parameters=adapter_parameters,
            image_tokens=largest_image(prompts) if shape.vision else 0,
        )
        return dataclasses.replace(self, work=with_room_for(beside, self.source, work), sequences=prompts)

    def for_call(self, keys: Mapping[str, Any]) -> "Spec":
        """Returns the spec under one call's own sampling keys."""
        chosen = typed_keys(PolicyConfig, keys)
        for key in chosen.keys() - SAMPLING_KEYS:
            raise UserError(f"{key} is fixed once a model is loaded. Give it to `load`.")
        config = dataclasses.replace(self.config, **chosen)
        has_own_tools = any(chosen[key] != getattr(self.config, key) for key in chosen.keys() & TOOL_KEYS)
        turns = load_turns(config) if has_own_tools else self.turns
        return dataclasses.replace(self, config=config, turns=turns)


def shared_keys(cls: type[Config], config: object) -> Config:
    """Returns a config of this class, with the values of the keys that another one has too."""
    return cls(**{key: getattr(config, key) for key in field_types(cls) if hasattr(config, key)})


def typed_keys(cls: type[Config], keys: Mapping[str, Any]) -> dict[str, Any]:
    """Returns keyword arguments under our own names, once they are checked as keys of this config class."""
    named = with_our_names((key, value, "") for key, value in keys.items())
    config, default = make_config(cls, named), cls()
    values = {key: getattr(config, key) for key in field_types(cls)}
    return {key: value for key, value in values.items() if key in named or value != getattr(default, key)}


def trained_stops(source: Source) -> Stops:
    """Returns where training ended an answer. Earlier releases kept that in the run's config alone."""
    run = run_of(source.adapter) if source.adapter else None
    is_recorded = source.inherited.keys() & set(STOP_KEYS)
    saved = saved_config(run) if run and not is_recorded else source.inherited
    stops = typed_keys(PolicyConfig, {key: saved[key] for key in STOP_KEYS if key in saved})
    return {key: value for key, value in stops.items() if value}


def keys_of_name(name: str, chosen: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the keys that load a model, an adapter or a run. No code is taken from a folder."""
    folder, run = Path(name).expanduser(), run_of(name)
    if run is None or (folder / "config.json").is_file():
        return {"sft_model_path" if "model_name" in chosen else "model_name": name}
    adapter = newest_adapter(folder)
    saved = saved_config(run)
    for key in ("tools", "environment_factory"):
        if saved.get(key) and key not in chosen:
            notice(
                f"The run was trained with {key}: {saved[key]!r}. That is code, "
                f"so it runs only if you set {key}."
            )
    found = typed_keys(PolicyConfig, {key: saved[key] for key in RUN_KEYS if key in saved})
    return {"sft_model_path": str(adapter), **found}
