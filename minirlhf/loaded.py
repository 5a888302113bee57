"""A model that stays in memory and answers one call after another. `minirlhf.generate.load` makes one."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from minirlhf.config import GenerateConfig
from minirlhf.data.chat import Message
from minirlhf.data.prompts import PromptFormat
from minirlhf.data.rows import Row, as_rows
from minirlhf.data.source import Source
from minirlhf.data.turn import as_turn, read_turn
from minirlhf.errors import UserError, notice, warn
from minirlhf.jobs.answering import typed_settings
from minirlhf.jobs.tasks import trained_task
from minirlhf.seeds import derive_seed, held_out_seeds
from minirlhf.spec import Spec

if TYPE_CHECKING:
    from minirlhf.policy import Sample

OnText = Callable[[str], None]  # gets the whole answer so far


class Response(NamedTuple):
    text: str  # the model's last turn
    turns: list[Message]  # all that followed the prompt, with tool calls and their results
    truncated: bool


def as_response(format: PromptFormat, sample: "Sample") -> Response:
    if sample.episode:
        return Response(str(sample.text), sample.episode.transcript.messages, sample.truncated)
    text = format.decode_completion(sample.prompt_ids, sample.completion_ids)
    return Response(text, [read_turn(text, as_turn(sample.text).opened).as_message()], sample.truncated)


class LoadedModel:
    def __init__(self, config: GenerateConfig, spec: Spec) -> None:
        from minirlhf.policy import Policy  # torch is slow to import, so every check comes first

        self.config = config
        self.policy = Policy(spec)
        self._calls = 0

    @property
    def source(self) -> Source:
        return self.policy.spec.source

    @property
    def format(self) -> PromptFormat:
        return self.policy.format

    @property
    def has_tools(self) -> bool:
        return self.policy.spec.turns is not None

    def generate(self, prompts: Any, images: Any = None, **settings: Any) -> list[str]:
        """Returns `num_generations` texts for each prompt, in order.

        A prompt is a text, a chat, or a row as in a data set, and `prompts` is one or a list of them.
        `images` belong to a lone prompt; among several, each row has its own.
        """
        responses = self.respond(self._rows(prompts, images, settings), settings)
        if cut := sum(response.truncated for response in responses):
            notice(f"{cut} of {len(responses)} completions reached max_completion_length.")
        return [response.text for response in responses]

    def act(self, screenshot: Any, goal: str, history: Sequence[Any] = (), **settings: Any) -> Any:
        """Returns the next `minirlhf.gui.Action`, given those so far. It is greedy unless told otherwise."""
        task = trained_task(self.source)
        chat = task.action_prompt(goal, history, self.source)
        keys = {"temperature": 0, **settings, "num_generations": 1}
        (response,) = self.respond(self._rows(chat, [screenshot], keys), keys)
        return task.read_action(response.turns[-1]["content"])  # not its thinking, where it only considers

    def take(self, config: GenerateConfig) -> None:
        """Answers as if it had been loaded with this config, which must be for the same base weights."""
        spec = Spec.find(config, {})
        if spec.source.nf4 != self.source.nf4:
            raise UserError(
                f"{spec.source.adapter} has another use_4bit than the loaded model. Load it anew."
            )
        self.policy, self.config = self.policy.with_adapter(spec), config

    def respond(
        self,
        rows: Sequence[Row],
        settings: Mapping[str, Any],
        on_text: OnText | None = None,
        with_adapter: bool = True,
    ) -> list[Response]:
        """The first call draws as `generate` does. Later ones draw afresh, unless they name a seed."""
        keys = typed_settings(settings)
        next_seed = derive_seed(self.config.seed, self._calls) if self._calls else self.config.seed
        seed = keys.pop("seed", next_seed)
        spec = self.policy.spec.for_call(keys)
        prompts = spec.encode(rows)
        if len(prompts) < len(rows):  # each needs its answer, and a faulty row raises when it is alone
            prompts = [spec.encode([row])[0] for row in rows]
        longest, limit = max(len(prompt.ids) for prompt in prompts), self.source.shape.max_positions
        if longest > limit:
            warn(f"a prompt has {longest} tokens, but the model was built for {limit}.")

        def on_tokens(index: int, so_far: list[int]) -> None:
            assert on_text is not None
            text = self.format.decode_completion(prompts[index // spec.config.num_generations].ids, so_far)
            on_text(text.rstrip("\ufffd"))  # the last character may be waiting for its other bytes

        self._calls += 1
        policy = self.policy if with_adapter else self.policy.with_adapter(None)
        policy.forget_images()
        seeds = held_out_seeds(seed, len(prompts))
        groups = policy.sample(prompts, seed=seeds, on_tokens=on_tokens if on_text else None, **keys)
        return [as_response(self.format, sample) for group in groups for sample in group]

    def _rows(self, prompts: Any, images: Any, settings: Mapping[str, Any]) -> list[Row]:
        column = settings.get("prompt_column", self.config.prompt_column)
        is_many = isinstance(prompts, Iterable) and not isinstance(prompts, str | bytes | Mapping)
        listed = list(prompts) if is_many else [prompts]
        if not listed:
            raise UserError("prompts is empty. Give a text, a chat or a row, or a list of them.")
        if isinstance(listed[0], Mapping) and "role" in listed[0]:  # the turns of one chat
            listed = [listed]
        rows = [dict(item) if isinstance(item, Mapping) else {column: item} for item in listed]
        if images is not None:
            if len(rows) > 1:
                raise UserError(
                    '`images` is for one prompt. Give several as rows: {"prompt": ..., "images": [...]}.'
                )
            rows[0]["images"] = images
        return as_rows(rows)
