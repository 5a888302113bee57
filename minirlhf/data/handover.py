"""The tokenizer files of an adapter or an exported model, with a chat template as in training.

Other programs know nothing of `prompt_template` or `system_prompt`, but they all apply a chat template.
"""

import json
from pathlib import Path

from minirlhf.data.chat import ChatTemplate
from minirlhf.data.prompts import PromptFormat
from minirlhf.data.sandbox import literal
from minirlhf.data.tokenizer import BASE_TEMPLATE_MARK, read_chat_template, read_tokenizer_files
from minirlhf.data.tool_format import tool_template, with_tools
from minirlhf.data.vocabulary import tokenizer_json
from minirlhf.errors import UserError, warn
from minirlhf.files import read_json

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
    settings = read_json(folder / "tokenizer_config.json") if "tokenizer_config.json" in files else {}
    for name in ("chat_template.jinja", "chat_template.json"):
        files.pop(name, None)
    settings.pop("chat_template", None)
    if template:
        settings["chat_template"] = template  # older programs look here alone
        files["chat_template.jinja"] = template.encode()
    return files | {"tokenizer_config.json": json.dumps(settings, indent=2).encode()}


def template_body(format: PromptFormat, yields_to_requests: bool = False) -> str:
    """Returns a chat template that gives the text of training, with its variables and its form of tools.

    llama.cpp sets enable_thinking in every request, so by default a variable holds whatever a request says.
    """
    tokenizer, variables = format.tokenizer, ""
    for name, value in format.variables.items():
        if name.isidentifier():
            setting = f"{{% set {name} = {literal(value)} %}}"
            if yields_to_requests:
                setting = f"{{% if {name} is not defined or {name} is none %}}{setting}{{% endif %}}"
            variables += f"{setting}\n"
    chat = _system_turn(format.system_prompt) if format.system_prompt else ""
    chat += tool_template(tokenizer.chat_template) if format.used_for else tokenizer.chat_template or ""
    if format.sends_chat or "episodes" in format.used_for:
        return variables + chat
    wrapped = format.wrapping_template(_PARTS_AS_TEXT if tokenizer.imaging else "")
    if not format.used_for:
        return wrapped
    has_tools = "tools or messages | selectattr('role', 'equalto', 'tool') | list"
    return f"{variables}{{% if {has_tools} %}}\n{chat}{{% else %}}\n{wrapped}{{% endif %}}"


def chat_template(format: PromptFormat) -> str | None:
    """Returns one under which it also gets the same ids. Plain text on a model with none needs none."""
    tokenizer, base = format.tokenizer, format.tokenizer.chat_template
    if not (base or format.template or format.used_for):
        return None
    body = template_body(format, yields_to_requests=True)

    # A rendered chat is tokenized with nothing added, so the template must supply the BOS. After it,
    # SentencePiece leaves out the space that it gives to the start of a text.
    bos = "" if tokenizer.bos_id is None else tokenizer.special_tokens["bos_token"]
    chat = [{"role": "user", "content": QUESTION}]
    try:
        text = ChatTemplate(body, tokenizer.special_tokens).prompt(chat, "a test question")
        wanted = for_questions(format).encode(QUESTION, "a test question")
    except UserError as error:
        warn(f"{error} The chat template is saved unchanged.")
        return base
    opening = next(
        (start for start in ("", bos, f"{bos} ") if tokenizer.encode(start + text) == wanted), None
    )
    if opening is None:
        warn("the saved chat template gives the text of training, but other token ids at its start.")
        opening = "" if text.startswith(bos) else bos
    if body == base and not opening:
        return base
    kept = json.dumps(base).replace("#", "\\u0023")  # nothing in it may end the comment
    return f"{BASE_TEMPLATE_MARK}{kept} #}}{{{{ {literal(opening)} }}}}{body}"


def for_questions(format: PromptFormat) -> PromptFormat:
    """Returns the format in which training would have shown a question that comes with no tools."""
    return with_tools(format) if "episodes" in format.used_for else format


def _system_turn(text: str) -> str:
    return (
        "{% if not messages | selectattr('role', 'equalto', 'system') | list %}"
        f"{{% set messages = [{{'role': 'system', 'content': {literal(text)}}}] + messages %}}"
        "{% endif %}\n"  # trim_blocks takes this newline, and so spares the next template's first
    )
