"""The episode that `minirlhf check` shows. Its turns are made up, and no tool is run."""

from collections.abc import Sequence
from typing import Any

from minirlhf.data import summary
from minirlhf.data.call_forms import Call
from minirlhf.data.chat import Message
from minirlhf.data.examples import Prompt
from minirlhf.data.prompts import PromptFormat
from minirlhf.turns.conversation import Conversation
from minirlhf.turns.episodes import Turns

PLACEHOLDERS = {"integer": 1, "number": 1.5, "boolean": True, "array": [], "object": {}}


def describe_episodes(turns: Turns, prompts: Sequence[Prompt], format: PromptFormat) -> str:
    """Returns an episode of the first prompt, and the statistics of all of them."""
    prompt = prompts[0]
    statistics = summary.describe_prompts(prompts, format).rpartition("\n\n")[2]
    if turns.observation_tokens:
        statistics += f"\nObservation tokens: {turns.observation_tokens} more in the first prompt"
    (conversation,) = turns.start(format, [prompt], [turns.config.seed], 1)
    dialect = conversation.dialect
    ids = list(conversation.prompt.ids)
    trained = [False] * len(ids)
    for answer, reply in _script(conversation):
        turn_ids = format.end_once(format.tokenizer.encode(dialect.written(answer)[1]))
        calls = dialect.read(ids, turn_ids, "").calls
        numbered = {"tool_call_id": calls[0].id} if calls and calls[0].id else {}
        reply_ids = dialect.reply_ids([reply | numbered], has_ended=True) if reply else []
        ids += turn_ids + reply_ids
        trained += [True] * len(turn_ids) + [False] * len(reply_ids)
    return (
        f"Tools: {', '.join(conversation.tools) or 'none'}\n"
        f"A made-up episode of {prompt.row.where}, with the trained tokens between {summary.OPEN} and "
        f"{summary.CLOSE}. No tool was run.\n{summary._show(ids, trained, format)}\n\n{statistics}"
    )


def _script(conversation: Conversation) -> list[tuple[Message, Message]]:
    """Returns each of the model's turns, with the reply to it."""
    script: list[tuple[Message, Message]] = []
    if conversation.tools:
        name, tool = next(iter(conversation.tools.items()))
        properties = tool.schema["function"]["parameters"]["properties"]
        call = Call(name, {key: _example(properties[key]) for key in properties})
        calling = {"role": "assistant", "content": "", "tool_calls": [call.as_entry()]}
        script.append((calling, {"role": "tool", "name": name, "content": "(the tool's result)"}))
    if conversation.environment and conversation.environment.has("on_message"):
        message = {"role": "assistant", "content": "(the model's message)"}
        script.append((message, {"role": "user", "content": "(the environment's reply)"}))
    return [*script, ({"role": "assistant", "content": "(the model's answer)"}, {})]


def _example(schema: dict[str, Any]) -> Any:
    return schema["enum"][0] if schema.get("enum") else PLACEHOLDERS.get(str(schema.get("type")), "...")
