"""An Ollama Modelfile for a GGUF export.

Ollama prompts a model with a Go template, and ignores the Jinja one in the file. We render chats of
placeholders with the Jinja template, and write the text that stands between them as a Go template.
"""

import re
from dataclasses import dataclass, replace

from minirlhf.data.handover import template_body
from minirlhf.data.prompts import PromptFormat
from minirlhf.errors import UserError, warn
from minirlhf.exporting.serving import Served, served_template

_ROLES = {"S": "system", "U": "user", "A": "assistant"}
_PLACEHOLDER = "MINIRLHF0{}0TURN"


@dataclass(frozen=True)
class _Rendered:
    order: str  # the turns as they appear, by the keys of _ROLES
    around: list[str]  # the text before each, and after the last


def modelfile(gguf_name: str, served: Served, opening: str) -> str:
    """`opening` is what the GGUF file's own chat template has in front."""
    lines = [f'FROM "./{gguf_name}"', f'TEMPLATE """{go_template(served.format, opening)}"""']
    for text in [*served.texts_of(served.end_ids), *served.stops.get("stop_strings", ())]:
        if '"""' in text or text.startswith('"') or text.endswith('"'):  # its syntax has no escapes
            warn(f"a Modelfile cannot hold the stop string {text!r}. Give it to Ollama with each request.")
        else:
            quote = '"""' if set(text) & set('"\r\n') else '"'
            lines.append(f"PARAMETER stop {quote}{text}{quote}")
    lines += ["# Training had no penalty, and one changes even greedy text.", "PARAMETER repeat_penalty 1"]
    return "\n".join(lines) + "\n"


def go_template(format: PromptFormat, opening: str) -> str:
    tokenizer = format.tokenizer
    jinja = served_template(template_body(replace(format, system_prompt=None)), format)
    bos = "" if tokenizer.bos_id is None else tokenizer.special_tokens["bos_token"]  # Ollama adds it

    def render(turns: str, padding: str = "") -> _Rendered:
        chat = [{"role": _ROLES[turn], "content": padding + _PLACEHOLDER.format(turn)} for turn in turns]
        text = (opening + jinja.prompt(chat, "a test chat")).removeprefix(bos)
        parts = re.split(_PLACEHOLDER.format("(.)"), text)
        return _Rendered("".join(parts[1::2]), parts[::2])

    chat = render("UAU")
    if chat.order != "UAU":
        raise UserError("the chat template drops or repeats turns, which an Ollama Modelfile cannot follow.")
    start, to_answer, to_question, end = chat.around
    longer = [start, to_answer, to_question, to_answer, to_question, end]
    if render("U").around != [start, end] or render("UAUAU").around != longer:
        warn(
            "the chat template changes with a chat's length, so Ollama's prompts will differ from training's."
        )

    try:
        with_system = render("SUAU")
    except UserError:  # the template refuses a system turn
        with_system = chat
    refusal, first_turn, last_turn = "", _text(start), ""
    if with_system.order == "SUAU":
        opened = _text(with_system.around[0]) + "{{ $system }}" + _text(with_system.around[1])
        first_turn = "{{ if $system }}" + opened + "{{ else }}" + _text(start) + "{{ end }}"
    elif with_system.order == "UASU":  # Mistral moves it into the last question
        last_turn = "{{ if and $system $last }}{{ $system }}" + _text(with_system.around[3]) + "{{ end }}"
    else:  # Go templates cannot raise an error, but this one fails with the sentence in its message
        refusal = '{{ if $system }}{{ template "This model was trained without a system turn." . }}{{ end }}'

    answer = "{{ .Content }}"
    if render("UAU", padding=" ").around[1] == to_answer:  # it trims, and replies often begin with a space
        answer = (
            '{{ if eq (printf "%.1s" .Content) " " }}{{ slice .Content 1 }}{{ else }}{{ .Content }}{{ end }}'
        )
    default_system = _string(format.system_prompt if format.sends_chat and format.system_prompt else "")
    lines = [
        "{{ $system := or .System " + default_system + " }}{{ $first := true }}" + refusal,
        "{{- range $i, $_ := .Messages }}{{ $last := eq (len (slice $.Messages $i)) 1 }}",
        '{{- if eq .Role "user" }}',
        "{{- if $first }}" + first_turn + "{{ else }}" + _text(to_question) + "{{ end }}",
        "{{- $first = false }}" + last_turn + "{{ .Content }}",
        "{{- if $last }}" + _text(end) + "{{ end }}",
        '{{- else if eq .Role "assistant" }}' + _text(to_answer) + answer,
        "{{- end }}{{ end }}",
    ]
    return "\n".join(lines)


def _text(text: str) -> str:
    """Returns Go template code that prints the text, whatever braces it holds."""
    return "{{ " + _string(text) + " }}" if text else ""


def _string(text: str) -> str:
    """Returns a Go string. A quote could end the Modelfile's own string, so it is escaped by number."""
    escaped = []
    for character in text:
        if character == "\n":
            escaped.append("\\n")
        elif character in '"\\' or not character.isprintable():
            escaped.append(f"\\U{ord(character):08x}")
        else:
            escaped.append(character)
    return '"' + "".join(escaped) + '"'
