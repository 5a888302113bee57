"""Messages, from the spellings that people publish into the one chat form that later code knows.

    role               system, user, assistant or tool
    content            text; or, if an image is among them, a list of text and image parts
    reasoning_content  the assistant's thinking, where the row gives it apart
    tool_calls         see tool_calls.py
    tool_call_id, name which call a tool's turn answers
    weight             0 on a turn that must not be trained; otherwise absent

Any other key stays, for a chat template that reads it. Reading this form again changes nothing.
"""

import json
import re
from typing import Any

from minirlhf.data.row import MalformedRow
from minirlhf.data.tool_calls import CALL_KEYS, as_calls
from minirlhf.data.turn import BRACKETS, TAGS, Thought, split_at
from minirlhf.errors import UserError

Message = dict[str, Any]

KEYS = frozenset(("role", "content", "reasoning_content", "tool_calls", "tool_call_id", "weight"))
THINK, END_THINK = TAGS.opener, TAGS.closer  # how a row marks thinking in its text, whatever the model

_CALL = "call"  # stands for a role whose content is tool calls, which join the assistant's turn
_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "bot"), "assistant"),
    **dict.fromkeys(("tool_call", "function_call"), _CALL),
    **dict.fromkeys(("tool", "tool_results", "tool_response", "ipython", "observation"), "tool"),
    **dict.fromkeys(("function", "function_response", "function_call_output"), "tool"),
}
_TEXT_KEYS = ("text", "value", "content")
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_PART_KINDS = {
    **dict.fromkeys(("text", "input_text", "output_text", "refusal"), "text"),
    **dict.fromkeys(("reasoning", "reasoning_text", "thinking"), "reasoning"),
    **dict.fromkeys(("image", "image_url", "input_image"), "image"),
    **dict.fromkeys(("tool_call", "tool_use", "function_call"), "call"),
    "tool_result": "result",
}
# How OpenAI, LLaMA-Factory, ms-swift and axolotl say that a turn is trained, and how torchtune says not.
_TRAINED_KEYS = (
    *("weight", "loss_weight", "loss_scale", "loss", "loss_mask", "step_loss_mask"),
    *("train", "training", "trainable"),
)
_MASKED_KEYS = ("masked", "mask")
_SPAN_KEYS = ("train_detail", "training_detail")  # axolotl's marks on stretches of a turn
_MARKS = frozenset((*_TRAINED_KEYS, *_MASKED_KEYS, *_SPAN_KEYS))
_OBJECTS = re.compile(r"""\s*(\[\s*)?\{\s*["']""")
_TAGGED_RESULT = re.compile(r"<tool_response>(.*?)</tool_response>", re.DOTALL)
_SPEAKER = re.compile(r"""["'](?:role|from)["']\s*:\s*["'](?:system|user|human|assistant|gpt)["']""")
_SPEECH = re.compile(r"""["'](?:content|value)["']\s*:""")


class JsonText(str):
    """A tool's result that the row gave as an object."""


def as_messages(value: Any, where: str) -> list[Message]:
    """Returns a list of messages in any known spelling as a chat in our form."""
    if not isinstance(value, list) or not value:
        raise UserError(f'{where}: expected a list of messages like {{"role": "user", "content": "Hi"}}.')
    chat: list[Message] = []
    for number, item in enumerate(value, 1):
        if _is_plain(item):
            chat.append(item)
            continue
        place = f"{where}, message {number}"
        for message in _read(item, place):
            if message["role"] == _CALL:
                _add_calls(chat, message)
            else:
                chat.append(message)
    return chat


def messages_in(text: str) -> list[Any] | None:
    """Returns the messages that JSON text holds, one or a list, or None if it is any other text."""
    if not _OBJECTS.match(text):
        return None
    try:
        items = json.loads(text, strict=False)
    except (ValueError, RecursionError):
        return None
    said = ("content", "value", "tool_calls", "function_call")
    if isinstance(items, dict):
        if not items.keys() <= {"role", "from", *said}:  # more likely a record that an answer spells out
            return None
        items = [items]
    # One message is enough, so that a fault in another is reported.
    for item in items:
        is_said = isinstance(item, dict) and not item.keys().isdisjoint(said)
        if is_said and _role_of(item.get("role", item.get("from"))):
            return items
    return None


def is_broken_chat(text: str) -> bool:
    """Whether text is a list of messages that is not JSON: one cut short, or as Python prints it."""
    opening = _OBJECTS.match(text)
    if not (opening and opening[1] and _SPEAKER.search(text) and _SPEECH.search(text)):
        return False
    try:
        json.JSONDecoder(strict=False).raw_decode(text.lstrip())
    except (ValueError, RecursionError):
        is_followed_by_text = "}]" in text and not text.rstrip().endswith("}]")  # as by a question about it
        return not is_followed_by_text
    return False


def is_trained(message: Message) -> bool:
    return message["role"] == "assistant" and "weight" not in message


def split_thinking(message: Message) -> tuple[str, str]:
    """Returns an answer's reasoning and its reply, whether or not the row gave them apart."""
    if "reasoning_content" in message:
        return message["reasoning_content"], message["content"]
    reasoning, closed, reply = split_at(END_THINK, message["content"])
    if not closed:
        return "", message["content"]
    return reasoning.lstrip().removeprefix(THINK), reply


def with_inline_thinking(message: Message, thought: Thought = TAGS) -> Message:
    """Returns the message with its reasoning as a think block at the start of its content."""
    if "reasoning_content" not in message:
        return message
    inline = dict(message)
    reasoning = inline.pop("reasoning_content").strip("\n")
    inline["content"] = thought.form.format(reasoning) + message["content"].lstrip("\n")
    return inline


def with_thinking_apart(message: Message) -> Message:
    """Returns the message with the think block of its content, if it has one, as its reasoning."""
    reasoning, reply = split_thinking(message)
    if reply == message["content"]:
        return message
    return message | {"content": reply.lstrip("\n"), "reasoning_content": reasoning.strip("\n")}


def _is_plain(item: Any) -> bool:
    """Whether it is in our form already, as most are."""
    is_pair = type(item) is dict and len(item) == 2 and type(item.get("content")) is str
    return is_pair and item.get("role") in ("user", "assistant", "system")


def _role_of(written: Any) -> str | None:
    return _ROLES.get(str(written).strip().lower().replace("-", "_"))


def _read(item: Any, where: str) -> list[Message]:
    """Returns the turns that one item stands for: nearly always one."""
    if not isinstance(item, dict):
        raise UserError(f"{where}: needs the keys role and content, but is not an object.")
    rest = {key: value for key, value in item.items() if value is not None}  # Parquet pads with None
    if rest.keys() == {"human", "assistant"}:  # ms-swift's ShareGPT
        turns = [{"role": role, "content": rest[role]} for role in ("human", "assistant")]
        return as_messages(turns, where)
    if rest.get("type") == "function_call" and "role" not in rest:  # OpenAI's Responses form
        call = {key: rest.pop(key) for key in list(rest) if key in CALL_KEYS}
        rest |= {"role": "function_call", "content": call}

    written_role = _take(rest, "role", "from", "type")
    if written_role is None:
        raise UserError(f"{where}: needs the keys role and content, but has {', '.join(map(str, item))}.")
    role = _role_of(written_role)
    if role is None:
        raise UserError(f"{where}: unknown role {written_role!r}. Use system, user, assistant or tool.")

    content = _take(rest, "content", "value", "text", "parts", "output", "refusal")
    reasoning = _take(rest, *_REASONING_KEYS) or ""
    if not isinstance(reasoning, str):
        raise UserError(f"{where}: reasoning must be text, but is {reasoning!r:.80}.")
    calls = as_calls(rest.pop("tool_calls", None), where) + as_calls(rest.pop("function_call", None), where)
    if "call_id" in rest:
        rest.setdefault("tool_call_id", rest.pop("call_id"))
    is_wanted = _take_marks(rest, where) if role in ("assistant", _CALL) else _drop_marks(rest)

    message = {"role": role, "content": "", "reasoning_content": reasoning, "tool_calls": calls, **rest}
    if not is_wanted:
        message["weight"] = 0
    results: list[Message] = []
    if role == _CALL:
        _read_call_turn(content, message, where)
    elif _is_parts(content, role):
        results = _read_parts(content, message, where)
    elif content is not None or not (calls or reasoning):
        message["content"] = _as_text(content, role, where)
    if results and not message["content"]:
        return results
    if role == "tool":
        return [_finished(message | {"content": result}, where) for result in _results(message["content"])]
    return [*results, _finished(message, where)]


def _take(values: dict[str, Any], *keys: str) -> Any:
    """Removes and returns the value of the first key that has one. Other keys stay, to be named as unused."""
    present = [key for key in keys if key in values]
    filled = [key for key in present if values[key] != ""]
    return values.pop((filled or present)[0]) if present else None


def _take_marks(values: dict[str, Any], where: str) -> bool:
    """Removes the keys that say whether a turn is trained, and returns whether it is."""
    is_wanted = True
    for key in sorted(_MARKS.intersection(values)):
        mark = values.pop(key)
        if key in _SPAN_KEYS:
            raise UserError(f"{where}: {key} marks parts of a turn, but a turn is trained whole. Use weight.")
        word = str(mark).strip().lower()
        if word not in ("0", "0.0", "false", "1", "1.0", "true"):
            raise UserError(
                f"{where}: {key} must be 0 or 1, as a turn is trained or not, but is {mark!r:.40}."
            )
        if (word in ("1", "1.0", "true")) == (key in _MASKED_KEYS):
            is_wanted = False
    return is_wanted


def _drop_marks(values: dict[str, Any]) -> bool:
    """Removes the marks that keep another role's turn out of the loss, and returns whether it had none."""
    is_wanted = True
    for key in _MARKS.intersection(values):
        if bool(values[key]) == (key in _MASKED_KEYS):
            del values[key]
            is_wanted = False  # which matters under completion_only_loss: false
        elif key == "weight":  # it asks for training, and stays to be named as unused
            values["weight (outside the assistant's turns)"] = values.pop(key)
    return is_wanted


def _as_text(content: Any, role: str, where: str) -> str:
    if isinstance(content, str):
        return content
    if type(content) in (int, float) and content == content:  # NaN is blank
        return str(content)
    if role == "tool" and isinstance(content, dict | list | bool):
        return JsonText(json.dumps(content, ensure_ascii=False, default=str))
    raise UserError(f"{where}: content must be text, but is {content!r:.80}.")


def _results(content: Any) -> list[Any]:
    """Returns the results in a tool's turn. Hermes' data wraps each in tags, which the template adds too."""
    if not isinstance(content, str) or _TAGGED_RESULT.sub("", content).strip():
        return [content]
    return [result.strip("\n") for result in _TAGGED_RESULT.findall(content)] or [content]


def _is_parts(content: Any, role: str) -> bool:
    """Whether it is a list of content parts. A tool's result may be any other list."""
    if not isinstance(content, list):
        return False
    if role == "tool":
        kinds = [_kind_of(part) if isinstance(part, dict) and "type" in part else None for part in content]
        return bool(kinds) and all(kind in ("text", "image") for kind in kinds)
    return all(isinstance(part, str) or (isinstance(part, dict) and _kind_of(part)) for part in content)


def _kind_of(part: dict[str, Any]) -> str | None:
    return _PART_KINDS.get(str(part.get("type") or ("text" if "text" in part else "")))


def _read_parts(parts: list[Any], message: Message, where: str) -> list[Message]:
    """Fills `message` from its content parts. Returns the tools' turns that were among them."""
    shown, results = [], []
    for written in parts:
        part = {"text": written} if isinstance(written, str) else written
        part = {key: value for key, value in part.items() if value is not None}
        kind = _kind_of(part)
        part.pop("type", None)
        if not _take_marks(part, where) and message["role"] == "assistant":
            raise UserError(f"{where}: one part is marked as not trained. Give the whole turn weight 0.")
        if kind == "image":
            shown.append({"type": "image"})
        elif kind == "call":
            message["tool_calls"] += as_calls(_take(part, "value", "tool_call") or part, where)
        elif kind == "result":
            call_id = part.pop("tool_use_id", None)
            results += _read({"role": "tool", "content": "", "tool_call_id": call_id, **part}, where)
        else:
            keys = ", ".join(part) or "nothing else"
            text = _take(part, *_TEXT_KEYS, *_REASONING_KEYS, "refusal")
            if text is None:
                raise UserError(f"{where}: a {kind} part needs the key text, but has {keys}.")
            if kind == "text":
                shown.append({"type": "text", "text": _as_text(text, "", where)})
            elif message["role"] == "system":  # Mistral's reasoning models are shown so where to think
                shown.append({"type": "text", "text": BRACKETS.form.format(text)})
            else:
                message["reasoning_content"] += _as_text(text, "", where)
            message.update({f"content.{key}": value for key, value in part.items()})  # named as unused

    if all(part["type"] == "text" for part in shown):
        message["content"] = "".join(part["text"] for part in shown)
    elif message["role"] in ("user", "tool"):
        message["content"] = shown
    else:
        raise UserError(f"{where}: an image is in a turn of the {message['role']}. Move it to a user turn.")
    return results


def _read_call_turn(content: Any, message: Message, where: str) -> None:
    """Fills `message` from calls as JSON, which LLaMA-Factory lets follow a think block or stand in tags."""
    if isinstance(content, str):
        if content.lstrip().startswith(THINK):
            message["reasoning_content"], content = split_thinking({"content": content})
        if content.lstrip().startswith("<tool_call>"):
            content = [call for call in re.split("</?tool_call>", content) if call.strip()]
    message["tool_calls"] += as_calls(content, f"{where}: the tool call")
    if not message["tool_calls"]:
        raise UserError(f"{where}: a tool call needs a name and arguments, but is empty.")


def _add_calls(chat: list[Message], calls: Message) -> None:
    """Calls that follow the assistant's text, or each other, are one turn."""
    if not chat or chat[-1]["role"] != "assistant" or "reasoning_content" in calls:
        chat.append(calls | {"role": "assistant"})
        return
    earlier = chat[-1]
    chat[-1] = calls | earlier | {"tool_calls": earlier.get("tool_calls", []) + calls["tool_calls"]}


def _finished(message: Message, where: str) -> Message:
    """Returns the message without empty keys, with bare calls, and with its reasoning given once."""
    for call in message["tool_calls"]:
        others = call.pop("others", {})
        if not _take_marks(others, where):
            message["weight"] = 0
        message.update({f"tool_calls.{key}": value for key, value in others.items()})  # named as unused
    if not message["tool_calls"]:
        del message["tool_calls"]
    reasoning = message.pop("reasoning_content")
    if (reasoning or "tool_calls" in message) and message["role"] not in ("assistant", _CALL):
        raise UserError(f"{where}: only the assistant can think or call tools, not the {message['role']}.")
    if reasoning.strip():
        inline, reply = split_thinking(message)
        reasoning = reasoning.strip().removeprefix(THINK) if END_THINK in reasoning else reasoning
        reasoning = reasoning.removesuffix(END_THINK)
        if inline.strip() not in ("", reasoning.strip()):
            raise MalformedRow(
                f"{where}: it has reasoning and also another think block in its text. Keep one."
            )
        message["content"] = reply if reply == message["content"] else reply.lstrip("\n")
        message["reasoning_content"] = reasoning
    return message
