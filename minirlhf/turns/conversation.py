"""One episode. The scheduler calls `respond` whenever the model ends a turn, and gets the reply's ids.

    prompt | sampled turn | reply | sampled turn | reply | ... | sampled turn

Only the sampled turns are trained on. An episode ends at a turn that gets no reply.
"""

import concurrent.futures
import copy
import inspect
import itertools
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import nullcontext
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any, NamedTuple

from minirlhf.data.call_forms import Call
from minirlhf.data.chat import Message
from minirlhf.data.examples import Prompt
from minirlhf.data.prompts import CUE_TOKENS
from minirlhf.data.turn import Turn
from minirlhf.rewards.guard import Guard, in_a_thread
from minirlhf.rewards.played import Played, Transcript
from minirlhf.turns.dialect import Dialect
from minirlhf.turns.environments import Environment
from minirlhf.turns.tools import Result, Tool, make_call, result_of, with_types


class Reply(NamedTuple):
    ids: list[int]  # none ends the episode


@dataclass
class Conversation:
    prompt: Prompt  # with the environment's observation
    tools: Mapping[str, Tool]
    environment: Environment | None
    dialect: Dialect
    guard: Guard
    slots: threading.Semaphore | None  # one for each episode whose tools may run; None: on the main thread
    most_replies: int | None
    replace_result: Callable[[int, str], str] | None = None  # of a call's number and result; for controls

    def __post_init__(self) -> None:
        self.transcript = Transcript()
        self._at_start = Transcript()  # of the scheduler's attempt
        self._answering: Future[Reply] | None = None

    @property
    def messages(self) -> list[Message]:
        return self.transcript.messages

    def respond(self, turn_ids: Sequence[int], room: int) -> Future[Reply] | None:
        """Starts on the reply to a turn, after which `room` tokens are left. None ends the episode."""
        turn = self._read(self.transcript.cue, turn_ids)
        self.messages.append(turn.as_message())
        environment = self.environment
        if self.transcript.replies == self.most_replies or (environment and environment.is_lost):
            return None
        if not (turn.calls or (environment and environment.has("on_message"))):
            return None

        def reply() -> Reply:
            with self.slots or nullcontext():  # no call's clock runs while it waits for a slot
                return self._reply(turn, turn_ids[-1] in self.dialect.eos_ids, room)

        if self.slots is None:
            self._answering = Future()
            self._answering.set_result(reply())
        else:
            self._answering = in_a_thread(reply)
        return self._answering

    def finish(self, ids: list[int], sampled: list[bool] | None) -> tuple[Played, Turn]:
        """Returns the episode that ends in these ids, and the model's last turn."""
        runs = itertools.groupby(zip(ids, sampled or itertools.repeat(True)), key=lambda pair: pair[1])
        parts = [[], *([token for token, _ in run] for _, run in runs)]  # a turn follows each reply
        turns = [self._read(reply, turn_ids) for reply, turn_ids in zip(parts[::2], parts[1::2])]
        if len(turns) > sum(message["role"] == "assistant" for message in self.messages):
            self.messages.append(turns[-1].as_message())  # the length limit cut it off before `respond`
        row, chat, prompt_ids = self.prompt.row, self.prompt.prompt, self.prompt.ids
        return Played(row, chat, prompt_ids, self.transcript, ids, turns, self.environment), turns[-1]

    def restart(self) -> None:
        """Forgets an attempt that the scheduler gave up, as it does when memory runs out."""
        if self._answering:
            concurrent.futures.wait([self._answering])
            self._answering = None
            if self.environment:
                self.environment.reset()
        self.transcript = copy.deepcopy(self._at_start)

    def state(self) -> dict[str, Any]:
        """Returns what a checkpoint keeps of an episode that has no environment and awaits no reply."""
        return asdict(self.transcript)

    def restore(self, state: Mapping[str, Any]) -> None:
        self._at_start = Transcript(**state)
        self.restart()

    def _read(self, reply_ids: Sequence[int], turn_ids: Sequence[int]) -> Turn:
        """`reply_ids` are those before the turn; the first turn has none."""
        before, prompt = (reply_ids, "") if reply_ids else (self.prompt.ids, self.prompt.prompt)
        turn = self.dialect.read(before, turn_ids, prompt, len(self.transcript.results))
        turn.calls = [with_types(call, self.tools) for call in turn.calls]
        return turn

    def _reply(self, turn: Turn, has_ended: bool, room: int) -> Reply:
        transcript, environment = self.transcript, self.environment
        replies, is_over = [], False
        for message, result in self._calls_made(turn.calls) if turn.calls else self._message_answered(turn):
            text = result.text if result else ""
            if result and not result.failure and self.replace_result:
                text = self.replace_result(len(transcript.results), text)
            is_over = result is None or (environment is not None and environment.is_over())
            if not is_over:
                text = self.dialect.cut(text, room)
            transcript.results.append(text)
            transcript.failures.append(result.failure if result else None)
            replies += [message | {"content": text}] if result else []
            if is_over:  # the turn's other calls are not made, or one turn could hold many guesses
                break
        transcript.replies += bool(replies)
        ids = [] if is_over else self.dialect.reply_ids(replies, has_ended)
        if len(ids) < room or is_over:  # or else the scheduler cuts the episode off, and the model sees none
            self.messages.extend(replies)
        transcript.cue = ids[-CUE_TOKENS:]
        return Reply(ids)

    def _calls_made(self, calls: Sequence[Call]) -> Iterator[tuple[Message, Result | None]]:
        """Yields each call's result. Async functions run together, and the others when their turn comes."""
        may_end = self.environment and self.environment.has("is_done")
        pending: list[Callable[[], Result]] = []
        for call in calls:
            make, tool = partial(make_call, call, self.tools, self.guard), self.tools.get(call.name)
            is_async = tool and not tool.is_method and inspect.iscoroutinefunction(tool.function)
            pending.append(in_a_thread(make).result if is_async and not may_end else make)
        for call, get_result in zip(calls, pending):
            result = get_result()
            if self.environment and result.failure == "timed_out" and self.tools[call.name].is_method:
                self.environment.close()
            name = call.name if call.name.isidentifier() else "unknown"  # a template may show it
            yield {"role": "tool", "name": name, **({"tool_call_id": call.id} if call.id else {})}, result

    def _message_answered(self, turn: Turn) -> Iterator[tuple[Message, Result | None]]:
        assert self.environment is not None
        result = result_of(partial(self.environment.instance.on_message, turn.reply), self.guard)
        if result and result.failure == "timed_out":
            self.environment.close()
        yield {"role": "user"}, result
