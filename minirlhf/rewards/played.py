"""What the rewards and the logs see of an episode of several turns."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from minirlhf.data.chat import Message
from minirlhf.data.examples import Prompt
from minirlhf.data.turn import Turn, as_turn
from minirlhf.rewards.score import Score


@dataclass
class Transcript:
    """What happened after the prompt. JSON can hold all of it."""

    messages: list[Message] = field(default_factory=list)  # the model's turns, and the replies to them
    replies: int = 0  # how many of the model's turns were answered
    results: list[str] = field(default_factory=list)  # the text that each call gave, in order
    failures: list[str | None] = field(default_factory=list)  # how each call failed; None if it did not
    cue: list[int] = field(default_factory=list)  # the latest reply's last ids, which may open a thought

    def summary(self) -> str:
        """Returns the turns on one line, with each call as `name(arguments)`."""
        turns = []
        for message in self.messages:
            functions = [call["function"] for call in message.get("tool_calls", ())]
            calls = [f"{function['name']}({function['arguments']})" for function in functions]
            turns.append(" ".join([message["content"], *calls]).strip())
        return " | ".join(turns)


@dataclass(frozen=True)
class Played(Prompt):
    """A prompt as one episode met it, with the environment's observation, and what came of it."""

    transcript: Transcript
    completion_ids: list[int]  # of all turns, sampled or not
    turns: list[Turn]  # the model's
    playing: Any = None  # its turns.Environment, in its final state until the next rollout starts

    @property
    def environment(self) -> Any:
        return self.playing.instance if self.playing else None

    def __reduce__(self) -> tuple[Any, ...]:
        """An environment stays in the process that it runs in."""
        return Played, (self.row, self.prompt, self.ids, self.transcript, self.completion_ids, self.turns)


def is_lost(prompt: Prompt) -> bool:
    """Whether it is an episode whose environment failed, so that no reward may ask it."""
    return isinstance(prompt, Played) and prompt.playing is not None and prompt.playing.is_lost


def with_lost_episodes(prompts: Sequence[Prompt], scores: dict[int, Score]) -> list[Score]:
    """A lost episode counts as failed, or a model that hangs its environment would escape every penalty."""
    kept = {at: score for at, score in scores.items() if not is_lost(prompts[at])}  # get_reward may fail too
    lowest = min([0.0, *(score.reward or 0.0 for score in kept.values())])
    lost = Score(lowest, correct=False if any(s.correct is not None for s in kept.values()) else None)
    return [kept.get(at, lost) for at in range(len(prompts))]


def completion_of(prompt: Prompt, text: str) -> str | list[Message]:
    """Returns a completion as TRL hands it to a reward: text after text, and messages after a chat."""
    if not isinstance(prompt, Played):
        return str(text) if isinstance(prompt.prompt, str) else [{"role": "assistant", "content": str(text)}]
    messages = copy.deepcopy(prompt.transcript.messages)
    for message, turn in zip((one for one in messages if one["role"] == "assistant"), prompt.turns):
        message["content"] = str(turn)  # with its thinking, as it is without tools
    return messages


def parts_of(prompt: Prompt, text: str) -> dict[str, Any]:
    """Returns the last turn's thinking and reply, and the calls of all turns."""
    turn = as_turn(text)
    messages = prompt.transcript.messages if isinstance(prompt, Played) else []
    calls = [call["function"] for message in messages for call in message.get("tool_calls", ())]
    return {"thinking": turn.thinking or "", "reply": turn.reply, "calls": copy.deepcopy(calls)}
