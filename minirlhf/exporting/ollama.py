"""An Ollama Modelfile for a GGUF export.

Ollama prompts a model with a Go template, and ignores the Jinja one in the file. We render chats of
placeholders with the Jinja template, and write the text that stands between them as a Go template.
"""

import json
import re
from dataclasses import replace
from typing import Any, NamedTuple

from minirlhf.data.call_forms import TAGGED_JSON, Call
from minirlhf.data.handover import for_questions, template_body
from minirlhf.errors import UserError, notice, warn
from minirlhf.exporting.serving import Served, served_template

_PLACEHOLDER = "MINIRLHF0{}0TURN"  # of a system, user, assistant or tool turn, a tool, its name or arguments
_ROLES = {"S": "system", "U": "user", "A": "assistant", "R": "tool"}
_CALL = Call(_PLACEHOLDER.format("N"), {"x": 0})
_FUNCTION = {"name": "f", "description": "Does.", "parameters": {"type": "object", "properties": {}}}
_TOOL = {"type": "function", "function": _FUNCTION}
# Go code for what a Jinja template makes of one tool. Ollama keeps only the required parameters in order.
_PLAIN_PARAMETER = (
    '{{ "- " }}{{ $name }} ({{ if $p.Enum }}{"type": {{ json $p.Type }}, "enum": ['
    "{{ range $k, $v := $p.Enum }}{{ if $k }}, {{ end }}{{ json $v }}{{ end }}]}"
    "{{ else }}{{ $p.Type }}{{ end }}%s){{ with $p.Description }}: {{ . }}{{ end }}\n"
)
_LISTINGS = {
    json.dumps(_TOOL): "{{ json . }}",
    "f: Does.\n": "{{ $f := .Function }}{{ $f.Name }}: {{ $f.Description }}\n"
    "{{ range $name := $f.Parameters.Required }}{{ $p := index $f.Parameters.Properties $name }}"
    + _PLAIN_PARAMETER
    % ""
    + "{{ end }}{{ range $name, $p := $f.Parameters.Properties }}{{ $shown := false }}"
    "{{ range $f.Parameters.Required }}{{ if eq . $name }}{{ $shown = true }}{{ end }}{{ end }}"
    "{{ if not $shown }}" + _PLAIN_PARAMETER % ", optional" + "{{ end }}{{ end }}",
}
_ARGUMENTS = (
    '{{ "{" }}{{ $comma := "" }}{{ range $k, $v := .Function.Arguments }}'
    '{{ $comma }}{{ json $k }}: {{ json $v }}{{ $comma = ", " }}{{ end }}}'
)


class _Rendered(NamedTuple):
    order: str  # the placeholders as they appear
    around: list[str]  # the text before each, and after the last


def modelfile(gguf_name: str, served: Served, opening: str) -> str:
    """`opening` is what the GGUF file's own chat template has in front."""
    lines = [f'FROM "./{gguf_name}"', f'TEMPLATE """{_GoTemplate(served, opening).code()}"""']
    for text in [*served.texts_of(served.end_ids), *served.stops.get("stop_strings", ())]:
        if '"""' in text or text.startswith('"') or text.endswith('"'):  # its syntax has no escapes
            warn(f"a Modelfile cannot hold the stop string {text!r}. Give it to Ollama with each request.")
        else:
            quote = '"""' if set(text) & set('"\r\n') else '"'
            lines.append(f"PARAMETER stop {quote}{text}{quote}")
    lines += ["# Training had no penalty, and one changes even greedy text.", "PARAMETER repeat_penalty 1"]
    return "\n".join(lines) + "\n"


class _GoTemplate:
    def __init__(self, served: Served, opening: str) -> None:
        self.served, self.opening = served, opening
        self.jinja = served_template(template_body(replace(served.format, system_prompt=None)), served.format)

    def render(self, turns: str, padding: str = "", tools: int = 0) -> _Rendered:
        """Renders a chat with a turn for each letter. C is a turn with two calls."""
        calling = {"role": "assistant", "content": "", "tool_calls": [_CALL.as_entry()] * 2}
        chat: list[dict[str, Any]] = [
            {"role": _ROLES[turn], "content": padding + _PLACEHOLDER.format(turn)} if turn != "C" else calling
            for turn in turns
        ]
        jinja = replace(self.jinja, variables={**self.jinja.variables, "tools": [_TOOL] * tools or None})
        tokenizer = self.served.format.tokenizer
        bos = tokenizer.bos_text  # Ollama adds it
        text = (self.opening + jinja.prompt(chat, "a test chat")).removeprefix(bos)
        text = text.replace(json.dumps(_CALL.arguments), _PLACEHOLDER.format("G"))
        for number, listing in enumerate(_LISTINGS):
            text = text.replace(listing, _PLACEHOLDER.format(number))
        parts = re.split(_PLACEHOLDER.format("(.)"), text)
        return _Rendered("".join(parts[1::2]), parts[::2])

    def code(self) -> str:
        chat = self.render("UAU")
        if chat.order != "UAU":
            raise UserError("the chat template drops or repeats turns, which a Modelfile cannot follow.")
        start, to_answer, to_question, end = chat.around
        longer = [start, to_answer, to_question, to_answer, to_question, end]
        if self.render("U").around != [start, end] or self.render("UAUAU").around != longer:
            warn(
                "the chat template changes with a chat's length, so Ollama's prompts differ from training's."
            )

        try:
            with_system = self.render("SUAU")
        except UserError:  # the template refuses a system turn
            with_system = chat
        refusal, first_turn, last_turn = "", _text(start), ""
        if with_system.order == "SUAU":
            first_turn = _either("$system", _opening(with_system), first_turn)
        elif with_system.order == "UASU":  # Mistral moves it into the last question
            last_turn = _either("and $system $last", "{{ $system }}" + _text(with_system.around[3]))
        else:  # Go templates cannot raise an error, but this one fails with the sentence in its message
            refusal = _either("$system", '{{ template "This model was trained without a system turn." . }}')

        answer = "{{ .Content }}"
        if self.render("UAU", padding=" ").around[1] == to_answer:  # it trims, and replies often start so
            answer = _either('eq (printf "%.1s" .Content) " "', "{{ slice .Content 1 }}", answer)
        answer, results = _text(to_answer) + answer, ""
        if self._has_tools(with_system):
            first_turn, answer, results = self._with_tools(first_turn, answer)
        format = for_questions(self.served.format)
        default_system = _string(format.system_prompt if format.sends_chat and format.system_prompt else "")
        lines = [
            "{{ $system := or .System " + default_system + ' }}{{ $before := "" }}' + refusal,
            "{{- range $i, $_ := .Messages }}{{ $last := eq (len (slice $.Messages $i)) 1 }}",
            '{{- if eq .Role "user" }}' + _either("$before", _text(to_question), first_turn),
            '{{- "" }}' + last_turn + "{{ .Content }}" + _either("$last", _text(end)),
            '{{- else if eq .Role "assistant" }}' + answer + results,
            '{{- end }}{{ if ne .Role "system" }}{{ $before = .Role }}{{ end }}{{ end }}',
        ]
        return "\n".join(lines)

    def _has_tools(self, with_system: _Rendered) -> bool:
        """True if the model was trained with tools, in a form that Ollama's templates can give."""
        if not self.served.format.used_for:
            return False
        is_chat = for_questions(self.served.format).sends_chat
        is_usual = is_chat and self.served.call_form == TAGGED_JSON and with_system.order == "SUAU"
        if is_usual and re.fullmatch(r"(00|11)UNGNGRR", self.render("UCRR", tools=2).order):
            return True
        notice(
            "A Modelfile cannot give this model's form of tools, so Ollama refuses them. Use llama-server."
        )
        return False

    def _with_tools(self, first_turn: str, answer: str) -> tuple[str, str, str]:
        """Returns the code for the chat's start, for an assistant's turn, and for a tool's."""
        alone, after_system = (_opening(self.render(turns, tools=2)) for turns in ("U", "SU"))
        calling = self.render("UCRR", tools=2)
        *_, to_call, to_arguments, to_next, _, to_result, between, to_answer = calling.around
        to_turn, tag, to_name = to_call.rpartition(TAGGED_JSON.opener)
        call = "{{ .Function.Name }}" + _text(to_arguments) + _ARGUMENTS
        calls = "{{ range $k, $_ := .ToolCalls }}" + _either("$k", _text(to_next), _text(to_name)) + call
        follows_result = 'eq $before "tool"'
        opened = _either("$calls", _either(follows_result, _text(to_answer), _text(to_turn)))
        answer = _either(follows_result, _text(to_answer) + "{{ .Content }}", answer)
        result = _either(follows_result, _text(between), _text(to_result)) + "{{ .Content }}"
        return (
            _either("$.Tools", _either("$system", after_system, alone), first_turn),
            # Ollama takes the plain text with which `if .ToolCalls` begins for the start of a call.
            "{{ $calls := .ToolCalls }}" + opened + _either(".ToolCalls", tag + calls + "{{ end }}", answer),
            '{{ else if eq .Role "tool" }}' + result + _either("$last", _text(to_answer)),
        )


def _opening(chat: _Rendered) -> str:
    """Returns Go code for all that comes before the first question: text, the system turn and the tools."""
    code, before = _text(chat.around[0]), chat.order.partition("U")[0]
    for at, placeholder in enumerate(before):
        if placeholder == "S":
            code += "{{ $system }}" + _text(chat.around[at + 1])
        elif at == before.index(placeholder):  # the first of two tools
            tool = _either("$k", _text(chat.around[at + 1])) + list(_LISTINGS.values())[int(placeholder)]
            code += "{{ range $k, $_ := $.Tools }}" + tool + "{{ end }}" + _text(chat.around[at + 2])
    return code


def _either(condition: str, then: str, otherwise: str = "") -> str:
    return "{{ if " + condition + " }}" + then + (otherwise and "{{ else }}" + otherwise) + "{{ end }}"


def _text(text: str) -> str:
    """Returns Go template code that prints the text, whatever braces it holds."""
    return "{{ " + _string(text) + " }}" if text else ""


def _string(text: str) -> str:
    """Returns a Go string. A quote could end the Modelfile's own string, so it is escaped by number."""
    escaped = (c if c.isprintable() and c not in '"\\' else f"\\U{ord(c):08x}" for c in text)
    return '"' + "".join(escaped).replace("\\U0000000a", "\\n") + '"'
