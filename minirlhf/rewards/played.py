"""What the rewards and the logs see of an episode of several turns."""

import copy
from dataclasses import dataclass, field
from typing import Any

from minirlhf.data.chat import Message
from minirlhf.data.examples import Prompt


@dataclass
class Transcript:
    """What happened after the prompt. JSON can hold all of it."""

    messages: list[Message] = field(default_factory=list)  # the model's turns, and the replies to them
    replies: int = 0  # how many of the model's turns were answered
    results: list[str] = field(default_factory=list)  # the text that each call gave, in order
    failures: list[str | None] = field(default_factory=list)  # how each call failed; None if it did not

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
    environment: Any = None  # in its final state until the next rollout starts

    def __reduce__(self) -> tuple[Any, ...]:
        """An environment stays in the process that it runs in."""
        return Played, (self.row, self.prompt, self.ids, self.transcript, self.completion_ids)


def completion_of(prompt: Prompt, text: str) -> str | list[Message]:
    """Returns a completion as TRL hands it to a reward: text after text, and messages after a chat."""
    if isinstance(prompt, Played):
        return copy.deepcopy(prompt.transcript.messages)
    return text if isinstance(prompt.prompt, str) else [{"role": "assistant", "content": text}]
