"""One episode. The scheduler calls `respond` whenever the model ends a turn, and gets the reply's ids.

    prompt | sampled turn | reply | sampled turn | reply | ... | sampled turn

Only the sampled turns are trained on. An episode ends at a turn that gets no reply.
"""

import concurrent.futures
import copy
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any, NamedTuple

from minirlhf.data.chat import Message
from minirlhf.data.examples import Prompt
from minirlhf.rewards.played import Played, Transcript
from minirlhf.turns.calls import Call
from minirlhf.turns.dialect import Dialect
from minirlhf.turns.environments import blaming
from minirlhf.turns.runner import Runner
from minirlhf.turns.tools import Result, Tool, make_calls, result_of

LONGEST_TOKEN = 256  # characters; a result of more than this for each token of room is not even encoded


class Reply(NamedTuple):
    ids: list[int]  # none ends the episode


@dataclass
class Conversation:
    prompt: Prompt  # with the environment's observation
    dialect: Dialect
    tools: Mapping[str, Tool]
    runner: Runner
    most_replies: int | None
    environment: Any = None
    reset: Callable[[], object] = lambda: None  # takes the environment back to this episode's start
    replace_result: Callable[[int, str], str] | None = None  # of a call's number and result; for controls

    def __post_init__(self) -> None:
        self.transcript = Transcript()
        self._at_start = Transcript()  # of the scheduler's attempt
        self.has_timed_out = False  # then a call may still be running in the environment
        self._answering: Future[Reply] | None = None

    @property
    def messages(self) -> list[Message]:
        return self.transcript.messages

    def respond(self, turn_ids: Sequence[int], room: int) -> Future[Reply] | None:
        """Starts on the reply to a turn, after which `room` tokens are left. None ends the episode."""
        message, calls = self.dialect.read(turn_ids, len(self.transcript.results))
        self.messages.append(message)
        if self.transcript.replies == self.most_replies:
            return None
        if not calls and not hasattr(self.environment, "on_message"):
            return None
        has_ended = turn_ids[-1] in self.dialect.eos_ids
        self._answering = self.runner.submit(partial(self._reply, calls, has_ended, room))
        return self._answering

    def finish(self, ids: list[int], sampled: list[bool] | None) -> tuple[Played, str]:
        """Returns the episode that ends in these ids, and the text of the model's last turn.

        That text has no calls and no results, so no reward takes a tool's words for the model's.
        """
        mask = sampled or [True] * len(ids)
        turn_starts = [at for at, sampled in enumerate(mask) if sampled and (at == 0 or not mask[at - 1])]
        turns = [message for message in self.messages if message["role"] == "assistant"]
        if len(turn_starts) > len(turns):  # the length limit cut the last turn off, so `respond` never saw it
            last_turn = ids[turn_starts[-1] :]
            turns.append(self.dialect.read(last_turn, len(self.transcript.results))[0])
            self.messages.append(turns[-1])
        prompt = self.prompt
        played = Played(prompt.row, prompt.prompt, prompt.ids, self.transcript, ids, self.environment)
        return played, turns[-1]["content"]

    def restart(self) -> None:
        """Forgets an attempt that the scheduler gave up, as it does when memory runs out."""
        if self._answering:
            concurrent.futures.wait([self._answering])
            self._answering = None
            self.reset()
        self.transcript = copy.deepcopy(self._at_start)

    def state(self) -> dict[str, Any]:
        """Returns what a checkpoint keeps of an episode that has no environment and awaits no reply."""
        return asdict(self.transcript)

    def restore(self, state: Mapping[str, Any]) -> None:
        self._at_start = Transcript(**state)
        self.restart()

    def _reply(self, calls: list[Call], has_ended: bool, room: int) -> Reply:
        replies = self._tool_messages(calls) if calls else self._environment_message()
        if replies:
            self.transcript.replies += 1
        if not replies or self._is_done():
            self.messages.extend(replies)
            return Reply([])
        shown = [reply | {"content": reply["content"][: LONGEST_TOKEN * (room + 1)]} for reply in replies]
        ids = self.dialect.reply_ids(shown, has_ended)
        if (
            len(ids) < room
        ):  # otherwise the scheduler cuts the episode off here, and the model never sees them
            self.messages.extend(replies)
        return Reply(ids)

    def _tool_messages(self, calls: list[Call]) -> list[Message]:
        messages = []
        for call, result in zip(calls, make_calls(calls, self.tools, self.runner)):
            result = self._replaced(result)
            self._count(result)
            name = call.name if call.name.isidentifier() else "unknown"  # a template may show it
            message = {"role": "tool", "name": name, "content": result.text}
            messages.append(message | {"tool_call_id": call.id} if call.id else message)
        return messages

    def _environment_message(self) -> list[Message]:
        """Returns the environment's answer to a turn without calls; nothing if that answer is None."""
        answers = []

        def ask() -> Any:
            answers.append(
                self.runner.call(partial(self.environment.on_message, self.messages[-1]["content"]))
            )
            return answers[0]

        result = result_of(ask, self.runner)
        if answers and answers[0] is None:
            self._count(Result(""))
            return []
        result = self._replaced(result)
        self._count(result)
        return [{"role": "user", "content": result.text}]

    def _replaced(self, result: Result) -> Result:
        if self.replace_result is None or result.failure:
            return result
        return Result(self.replace_result(len(self.transcript.results), result.text))

    def _count(self, result: Result) -> None:
        self.transcript.results.append(result.text)
        self.transcript.failures.append(result.failure)
        self.has_timed_out |= result.failure == "timed_out"

    def _is_done(self) -> bool:
        if not hasattr(self.environment, "is_done"):
            return False
        with blaming(f"{self.prompt.row.where}: {type(self.environment).__name__}.is_done", self.runner):
            return bool(self.runner.call(self.environment.is_done))
