"""The tokenizer files of an adapter or an exported model, with a chat template as in training.

Other programs know nothing of `prompt_template` or `system_prompt`, but they all apply a chat template.
"""

import json
from collections.abc import Callable
from pathlib import Path

from minirlhf.data.chat import ChatTemplate
from minirlhf.data.prompts import PromptFormat
from minirlhf.data.sandbox import literal
from minirlhf.data.tokenizer import BASE_TEMPLATE_MARK, read_chat_template, read_tokenizer_files
from minirlhf.data.tool_format import with_tools
from minirlhf.data.vocabulary import tokenizer_json
from minirlhf.errors import UserError, warn
from minirlhf.files import read_optional_json

QUESTION = "Why is the sky blue?"
_PARTS_AS_TEXT = (
    "{% set text %}{% if message['content'] is string %}{{ message['content'] }}{% else %}"
    "{% for part in message['content'] %}"
    "{{ part['text'] if part['type'] == 'text' else '<|vision_start|><|image_pad|><|vision_end|>' }}"
    "{% endfor %}{% endif %}{% endset %}{% set message = {'role': message['role'], 'content': text} %}\n"
)


def tokenizer_files(folder: Path, format: PromptFormat) -> dict[str, bytes]:
    files = read_tokenizer_files(folder)
    if "tokenizer.json" in files:
        files["tokenizer.json"] = tokenizer_json(folder / "tokenizer.json").encode()
    template = chat_template(format)
    if template == read_chat_template(folder):
        return files
    settings = read_optional_json(folder / "tokenizer_config.json")
    for name in ("chat_template.jinja", "chat_template.json"):
        files.pop(name, None)
    settings.pop("chat_template", None)
    if template:
        settings["chat_template"] = template  # older programs look here alone
        files["chat_template.jinja"] = template.encode()
    return files | {"tokenizer_config.json": json.dumps(settings, indent=2).encode()}


def template_body(format: PromptFormat) -> str:
    """Returns a chat template that gives the text of training, with its variables and its form of tools.

    This one is for llama.cpp, which sets enable_thinking in every request. So no request changes a variable.
    """
    return _by_request(format, lambda shown: _body(shown, yields_to_requests=False))


def chat_template(format: PromptFormat) -> str | None:
    """Returns one under which it also gets the same ids. Plain text on a model with none needs none."""
    base = format.tokenizer.chat_template
    if not (base or format.template or format.used_for):
        return None
    try:
        template = _by_request(format, _with_opening)
    except UserError as error:
        warn(f"{error} The chat template is saved unchanged.")
        return base
    kept = json.dumps(base).replace("#", "\\u0023")  # nothing in it may end the comment
    return base if template == base else f"{BASE_TEMPLATE_MARK}{kept} #}}{{{{ '' }}}}{template}"


def for_questions(format: PromptFormat) -> PromptFormat:
    """Returns the format in which training would have shown a question that comes with no tools."""
    is_chat = format.sends_chat or "episodes" in format.used_for
    return with_tools(format) if format.used_for and is_chat else format


def _by_request(format: PromptFormat, template_of: Callable[[PromptFormat], str]) -> str:
    """Where only some rows had tools, the others may not have been chats, and a request is treated alike."""
    usual = for_questions(format)
    if usual.sends_chat or not format.used_for:
        return template_of(usual)
    has_tools = "tools or messages | selectattr('role', 'equalto', 'tool') | list"
    with_them = template_of(with_tools(format))
    return f"{{% if {has_tools} %}}\n{with_them}{{% else %}}\n{template_of(usual)}{{% endif %}}"


def _body(format: PromptFormat, yields_to_requests: bool) -> str:
    if not format.sends_chat:
        return format.wrapping_template(_PARTS_AS_TEXT if format.tokenizer.imaging else "")
    body = _system_turn(format.system_prompt) if format.system_prompt else ""
    for name in filter(str.isidentifier, format.variables):
        setting = f"{{% set {name} = {literal(format.variables[name])} %}}"
        if yields_to_requests:
            setting = f"{{% if {name} is not defined or {name} is none %}}{setting}{{% endif %}}"
        body += f"{setting}\n"
    return body + (format.tokenizer.chat_template or "")


def _with_opening(format: PromptFormat) -> str:
    """A rendered chat is tokenized with nothing added, so the template must supply the BOS."""
    tokenizer, body = format.tokenizer, _body(format, yields_to_requests=True)
    bos = tokenizer.bos_text
    chat = [{"role": "user", "content": QUESTION}]
    text = ChatTemplate(body, tokenizer.special_tokens).prompt(chat, "a test question")
    wanted = format.encode(QUESTION, "a test question")
    # After the BOS, SentencePiece leaves out the space that it gives to the start of a text.
    openings = [start for start in ("", bos, f"{bos} ") if tokenizer.encode(start + text) == wanted]
    if not openings:
        warn("the saved chat template gives the text of training, but other token ids at its start.")
    opening = openings[0] if openings else "" if text.startswith(bos) else bos
    return f"{{{{ {literal(opening)} }}}}{body}" if opening else body


def _system_turn(text: str) -> str:
    return (
        "{% if not messages | selectattr('role', 'equalto', 'system') | list %}"
        f"{{% set messages = [{{'role': 'system', 'content': {literal(text)}}}] + messages %}}"
        "{% endif %}\n"  # trim_blocks takes this newline, and so spares the next template's first
    )
