"""Random conversations under every template that TRL has of a supported family.

Each is rendered as transformers renders it, by the served template too, and each turn is read back.
What a template is expected to know is written here by its name, and owes nothing to our probes.
"""

import importlib.util
import random
import re
import tempfile
from dataclasses import replace
from pathlib import Path

import pytest

from minirlhf.config import GenerateConfig
from minirlhf.data.handover import template_body
from minirlhf.data.imaging import TiledImaging
from minirlhf.data.prompts import choose_format
from minirlhf.data.tokenizer import load_tokenizer
from minirlhf.data.tool_format import with_tools
from minirlhf.turns.dialect import Dialect
from minirlhf.turns.tools import Tool, with_types
from tests.data.chat_models import text_of
from tests.turns.scripts import FAMILIES, write_family

TRL = importlib.util.find_spec("trl")
FILES = Path(TRL.origin).with_name("chat_templates").glob("*.jinja") if TRL else ()
NAMES = sorted(file.stem for file in FILES if file.stem.startswith(sum(FAMILIES, ())))
OWN_TOOLS = r"qwen2_5(?!_vl)|qwen3|llama3_[12](?!_v2)|mistral_(large|medium)|gemma4"
OWN_THINKING = r"qwen3(?!_coder|_vl|_instruct_2507(?!_v2))|mistral_(large|medium)|gemma4(?!_v[26])"
BARE_CALLS = r"llama3_[12](?!_v2)"  # one a turn, with nothing beside it
IN_PARTS = r"smolvlm|idefics3"
WORDS = ["tide", "Oban", "7", "3.5", "naïve", "潮", "a<b", "it's", '"so"', "{x}", "two\nlines", "true", "\\n"]
MARKERS = ["</think>", "<think>", "</tool_call>", "<tool_call>", "[TOOL_CALLS]", "[/THINK]", "</parameter>"]


def find(port: str, days: int = 1, exact: bool = False, tags: list[str] | None = None) -> str:
    """Finds the tide.

    Args:
        port: Where.
        days: How far ahead.
        exact: Whether to round.
        tags: Any.
    """


def note(text: str, values: dict[str, float] | None = None) -> str:
    """Keeps a note.

    Args:
        text: What to keep.
        values: By name.
    """


TOOLS = {function.__name__: Tool.of(function) for function in (find, note)}
SCHEMAS = [tool.schema for tool in TOOLS.values()]


def words(draw, more=()):
    return " ".join(draw.choices([*WORDS, *more], k=draw.randint(1, 4)))


def a_call(draw):
    name, text = draw.choice(list(TOOLS)), words(draw, MARKERS)
    optional = {
        "days": draw.randint(-9, 9),
        "exact": draw.random() < 0.5,
        "tags": draw.choice([None, [text]]),
    }
    arguments = {"port": text, **dict(draw.sample(list(optional.items()), draw.randint(0, 3)))}
    if name == "note":
        arguments = {"text": text, "values": {"high": 2.5}}
    function = {"name": name, "arguments": arguments}
    return {"type": "function", "function": function, "id": "".join(draw.choices("abc123", k=9))}


def a_conversation(draw, name, has_tools, thinks):
    is_bare = re.match(BARE_CALLS, name)
    chat = [{"role": "system", "content": words(draw)}] * (draw.random() < 0.3 and "mistral_v3" not in name)
    for _ in range(draw.randint(1, 2)):
        chat.append({"role": "user", "content": words(draw)})
        for calls_left in reversed(range(draw.randint(1, 2) * has_tools + 1)):
            turn = {"role": "assistant", "content": words(draw)}
            if thinks and draw.random() < 0.7 and not (is_bare and calls_left):
                turn["reasoning_content"] = words(draw)
            chat.append(turn)
            if calls_left:
                turn["tool_calls"] = [a_call(draw) for _ in range(1 if is_bare else draw.randint(1, 2))]
                turn["content"] *= not is_bare and draw.random() < 0.3
                for call in turn["tool_calls"]:
                    answered = {"name": call["function"]["name"], "tool_call_id": call["id"]}
                    chat.append({"role": "tool", "content": words(draw), **answered})
    return chat


def as_given_to_transformers(name, message):
    """A template with no key for thinking gets it in the text, and a vision model's gets parts."""
    message = dict(message)
    if "reasoning_content" in message and not re.match(OWN_THINKING, name):
        form = "<|channel>thought\n{}\n<channel|>" if "gemma4" in name else "<think>\n{}\n</think>\n\n"
        message["content"] = form.format(message.pop("reasoning_content")) + message["content"]
    if re.match(IN_PARTS, name):
        message["content"] = [{"type": "text", "text": message["content"]}]
    return message


def format_of(name):
    with tempfile.TemporaryDirectory() as folder:
        write_family(Path(folder), name)
        tokenizer = load_tokenizer(folder)
    if re.match(IN_PARTS, name):  # only its way of handing a turn to the template is needed
        tokenizer = replace(tokenizer, imaging=object.__new__(TiledImaging))
    return replace(choose_format(replace(tokenizer, imaging=None), GenerateConfig(), {}), tokenizer=tokenizer)


def test_the_collection_is_there():
    if not TRL:
        pytest.skip("trl is not installed")
    assert len(NAMES) > 80


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_a_conversation_is_rendered_as_by_transformers_and_read_back(name):
    render = pytest.importorskip("transformers.utils.chat_template_utils").render_jinja_template
    draw, base = random.Random(name), format_of(name)
    for thinks in (True, False, True):
        has_tools = not name.startswith("deepseek")  # its template has no place for them
        variables = {"enable_thinking": thinks}
        trained = replace(
            base, variables=variables, used_for={"tools"} if has_tools else set(), continues=False
        )
        format = with_tools(trained, SCHEMAS) if has_tools else trained
        dialect = Dialect(format, [], has_tools)
        is_own = re.match(OWN_TOOLS, name) or not has_tools
        assert (format.tokenizer.chat_template == base.tokenizer.chat_template) == bool(is_own)
        source, given = (base.tokenizer.chat_template, variables) if is_own else (template_body(trained), {})

        def theirs(messages, is_prompt, source=source, given=given, has_tools=has_tools):
            chats = [[as_given_to_transformers(name, message) for message in messages]]
            keys = {
                "chat_template": source,
                "add_generation_prompt": is_prompt,
                **base.tokenizer.special_tokens,
            }
            return render(chats, tools=SCHEMAS if has_tools else None, **keys, **given)[0][0]

        chat = a_conversation(draw, name, has_tools, thinks)
        assert format.render_finished(chat, "") == theirs(chat, False)
        for at, turn in enumerate(chat):
            if turn["role"] != "assistant":
                continue
            prompt_ids, ids = format.encode_exchange(chat[:at], turn, "")
            assert text_of(format, prompt_ids) == theirs(chat[:at], True)
            assert [token in dialect.eos_ids for token in ids].index(True) == len(ids) - 1
            read = dialect.read(prompt_ids, ids, chat[:at])
            assert (read.thinking or "", read.reply.strip()) == (
                turn.get("reasoning_content", ""),
                turn["content"],
            )
            calls = [with_types(call, TOOLS).as_entry()["function"] for call in read.calls]
            assert calls == [call["function"] for call in turn.get("tool_calls", ())]

            if calls and not turn["content"]:  # an episode goes on with the text that the template gives
                until = at + 1 + len(calls)
                reply = text_of(format, ids[-1:] + dialect.reply_ids(chat[at + 1 : until], True))
                assert theirs(chat[:until], True).endswith(reply)
