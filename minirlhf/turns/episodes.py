"""A job's tools and environments, loaded and checked. `Turns.start` starts a batch of episodes."""

import copy
import threading
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

from minirlhf.config import EvalConfig, SamplingConfig, SFTConfig, TaskConfig, ToolConfig, TrainConfig
from minirlhf.config.types import Function
from minirlhf.data.cells import Cells
from minirlhf.data.chat import Message
from minirlhf.data.examples import Example, Prompt, encode_prompts, encode_sft
from minirlhf.data.forms import Forms, as_turns, prompt_source
from minirlhf.data.prompts import PromptFormat
from minirlhf.data.rows import Row, column
from minirlhf.data.tool_format import Schema, with_tools
from minirlhf.errors import UserError, notice, suggest
from minirlhf.rewards.function import load_function
from minirlhf.rewards.guard import Guard
from minirlhf.rewards.played import Transcript
from minirlhf.turns.conversation import Conversation
from minirlhf.turns.dialect import Dialect
from minirlhf.turns.environments import Pool, close_all
from minirlhf.turns.metrics import ENOUGH_CALLS, Streak, Warnings, call_metrics, failure_warning
from minirlhf.turns.tools import Tool

ReplaceResult = Callable[[int, int, str], str]  # of an episode's index, a call's number in it, and its result
BLANK_PROMPT = [{"role": "user", "content": ""}]
EVALUATED_EPISODES = 100  # of an environment with no data set


class Turns:
    def __init__(
        self,
        config: ToolConfig,
        functions: Sequence[Callable[..., Any]],
        factories: Mapping[str | None, Callable[[], Any]],
    ) -> None:
        """`factories` has the environments by name, or a lone one under None."""
        self.config = config if isinstance(config, SamplingConfig) else SamplingConfig()  # SFT calls nothing
        self.guard = Guard("tool_timeout", self.config.tool_timeout)
        self.slots = threading.Semaphore(self.config.tool_threads) if self.config.tool_threads else None
        self.pools = {name: Pool(factory, self.guard) for name, factory in factories.items()}
        tools = [Tool.of(function) for function in functions]
        self.tools = {tool.schema["function"]["name"]: tool for tool in tools}
        for methods in [pool.methods for pool in self.pools.values()] or [{}]:
            names = [*(tool.schema["function"]["name"] for tool in tools), *methods]
            if twice := [name for name in names if names.count(name) > 1]:
                raise UserError(f"Two tools are named '{twice[0]}'. Rename one.")
        self.observation_tokens = 0  # that the first row's observation adds; for the memory plan
        self._unjudged: list[Transcript] = []
        self._streak, self._warnings = Streak(), Warnings()

    def schemas(self, row: Row) -> list[Schema]:
        """Returns the tools that a row's episodes may call."""
        pool = self._pool(row)
        return [tool.schema for tool in (self.tools | (pool.methods if pool else {})).values()]

    def reward_functions(self) -> dict[str, Callable[..., Any]]:
        """Returns the environments' own rewards, by the names of their classes."""
        pools = [pool for pool in self.pools.values() if hasattr(pool.type, "get_reward")]
        return {pool.type.__name__: pool.rewards for pool in pools}

    def encode(self, rows: Sequence[Row], format: PromptFormat, config: SamplingConfig) -> list[Prompt]:
        """Returns the rows' prompts as chats that show the tools. Observations are added by `start`."""
        if format.template:
            notice("With tools or an environment every prompt is a chat, so prompt_template does not apply.")
        format.used_for.add("episodes")
        originals, shown = {}, [self._with_schemas(row) for row in rows]
        for described, row in zip(shown, rows):
            originals[id(described)] = row
            if self.pools and row.get(prompt_source(Cells(row), config.prompt_column)) is None:
                described[config.prompt_column] = BLANK_PROMPT  # the observation will be all of it
        prompts = []
        for prompt in encode_prompts(shown, with_tools(format), config):
            chat = as_turns(Forms(config).prompt(prompt.row).prompt, "user")
            prompts.append(Prompt(originals[id(prompt.row)], chat, prompt.ids))
        # One trial start, so that a fault of the template or of `reset` shows before any weight loads.
        (trial,) = self.start(format, prompts[:1], [config.seed], 1)
        self.observation_tokens = len(trial.prompt.ids) - len(prompts[0].ids)
        return prompts

    def encode_sft(self, rows: Sequence[Row], format: PromptFormat, config: SFTConfig) -> list[Example]:
        """Returns SFT's examples, in which a row that lists no tools of its own is shown these."""
        shown = [row if row.get("tools") else self._with_schemas(row) for row in rows]
        format.used_for.add("episodes")
        return encode_sft(shown, with_tools(format), config)

    def start(
        self,
        format: PromptFormat,
        prompts: Sequence[Prompt],
        seeds: Sequence[int],
        count: int,
        replace_result: ReplaceResult | None = None,
        eos_ids: Collection[int] = (),
    ) -> list[Conversation]:
        """Returns `count` conversations for each prompt. The last call's environments are used again.

        `eos_ids` are the sampler's, which an adapter or a single call may have set apart from the config.
        """
        for pool in self.pools.values():
            pool.release_all()
        group = partial(self._group, format, eos_ids or self.config.eos_token_ids, count)
        started = [one for prompt, seed in zip(prompts, seeds, strict=True) for one in group(prompt, seed)]
        for index, conversation in enumerate(started):
            conversation.replace_result = partial(replace_result, index) if replace_result else None
        return started

    def close(self) -> None:
        """Closes the environments' instances. A later rollout would make new ones."""
        for pool in self.pools.values():
            close_all(pool.environments)

    def metrics(self, transcripts: Sequence[Transcript]) -> dict[str, float]:
        """Returns the metrics of a batch of episodes. Warns if nearly all calls fail, and stops if all do."""
        # A small batch makes too few calls to judge by, so they are gathered over several.
        self._unjudged += [transcript for transcript in transcripts if transcript.failures]
        if sum(len(transcript.failures) for transcript in self._unjudged) >= ENOUGH_CALLS:
            judged, self._unjudged = self._unjudged, []
            warning = failure_warning(judged)
            if self._streak.is_hopeless_after([failure for one in judged for failure in one.failures]):
                count = len(self._streak.failures)
                raise UserError(f"No call of the last {count} has worked. Of late, {warning}")
            if warning:
                self._warnings.give("failures", warning)
        return call_metrics(transcripts)

    def _group(
        self, format: PromptFormat, eos_ids: Collection[int], count: int, prompt: Prompt, seed: int
    ) -> list[Conversation]:
        row, pool = prompt.row, self._pool(prompt.row)
        format = with_tools(format.for_row(self._with_schemas(row)))
        dialect = Dialect(format, eos_ids, bool(self.schemas(row)))
        shared = dialect, self.guard, self.slots, self.config.max_tool_calling_iterations
        if pool is None:
            return [Conversation(prompt, self.tools, None, *shared) for _ in range(count)]
        withheld = None if None in self.pools else "environment"  # the column that chose the pool
        members = (pool.take() for _ in range(count))
        started = [(one, one.start(row, seed, withheld)) for one in members]
        texts = dict.fromkeys(text for _, text in started if text is not None)
        observed = {text: self._observed(format, prompt, text) if text else prompt for text in texts}
        if len(observed) > 1:
            self._warnings.give(
                "observations",
                "reset gave a group's members different observations, so their rewards do not compare fairly "
                "and they share no prompt. Give reset a `seed` argument, and draw the problem from it alone.",
            )
        for_lost = next(iter(observed.values()), prompt)  # so that the group still shares its prompt
        return [
            Conversation(observed.get(text or "", for_lost), self.tools | pool.tools(one), one, *shared)
            for one, text in started
        ]

    def _observed(self, format: PromptFormat, prompt: Prompt, observation: str) -> Prompt:
        """Returns the prompt with the observation at the end of its last message, as in TRL."""
        *history, last = as_turns(prompt.prompt, "user")

        def with_text(text: str) -> list[Message]:
            added = text if isinstance(last["content"], str) else [{"type": "text", "text": text}]
            return [*history, last | {"content": last["content"] + added}]

        chat = with_text(observation)
        shown = with_text(format.tokenizer.as_text(observation))
        ids = format.with_images(prompt.row, chat).encode(shown, prompt.row.where)
        limit = self.config.max_prompt_length
        if limit and sum(token >= 0 for token in ids) > limit:
            past = f"{prompt.row.where} past max_prompt_length={limit}"
            self._warnings.give("length", f"an observation takes {past}. It is kept whole.")
        return Prompt(prompt.row, chat, ids)

    def _with_schemas(self, row: Row) -> Row:
        """Returns a copy of the row that lists these tools in its `tools` column."""
        described = copy.copy(row)
        described["tools"] = self.schemas(row)
        return described

    def _pool(self, row: Row) -> Pool | None:
        if not self.pools or None in self.pools:
            return self.pools.get(None)
        name, names = str(column(row, "environment")), [str(name) for name in self.pools]
        if name not in names:
            known = f"only {', '.join(names)}.{suggest(name, names)}"
            raise UserError(f"{row.where}: environment_factory has no '{name}', {known}")
        return self.pools[name]


def load_turns(
    config: ToolConfig,
    modules: dict[Path, ModuleType] | None = None,
    default_factory: Callable[[], Any] | None = None,
) -> Turns | None:
    """Returns None for a job of single turns. `modules` are the user's files that have been run already.

    `default_factory` makes the task's own environment, for a config that names no tools and no environment.
    """
    loaded = {} if modules is None else modules

    def load(entry: Function, key: str) -> Callable[..., Any]:
        return entry if callable(entry) else load_function(entry, loaded, key)

    named = config.environment_factory or (None if config.tools else default_factory)
    entries: Mapping[Any, Function] = named if isinstance(named, Mapping) else {None: named} if named else {}
    functions = [load(entry, "tools") for entry in config.tools]
    factories = {name: load(entry, "environment_factory") for name, entry in entries.items()}
    return Turns(config, functions, factories) if functions or factories else None


def rows_for_environment(config: TaskConfig) -> list[dict[str, Any]] | None:
    """Returns blank rows if the config has no data but an environment, which then sets the problems."""
    is_evaluation = isinstance(config, EvalConfig)
    has_data = config.dataset_path or config.datasets or config.fgsea_dir or config.episodes_path
    if not config.environment_factory or has_data or (is_evaluation and config.eval_dataset_path):
        return None
    if isinstance(config.environment_factory, Mapping):
        raise UserError("dataset_path is missing. Its column 'environment' chooses each row's environment.")
    if isinstance(config, TrainConfig) and not config.max_steps:
        raise UserError("max_steps is missing. With no dataset_path, nothing else says when training ends.")
    return [{config.prompt_column: BLANK_PROMPT}] * (EVALUATED_EPISODES if is_evaluation else 1)
