"""How tools are shown to a model: by its own chat template, or else in the plain format.

The plain format is a few lines of Jinja in front of the model's template. They turn tools, calls and
results into ordinary user and assistant turns, so every stage and every other program that renders
the template gets the same text. docs/tools.md shows it.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from minirlhf.data.habits import habits_of
from minirlhf.data.prompts import PromptFormat

Schema = dict[str, Any]  # {"type": "function", "function": {"name": ..., "parameters": ...}}

PLAIN_FORMAT = r"""
{%- macro plain_menu() %}
    {{- 'Tools:\n' }}
    {%- for tool in tools %}
        {%- set function = tool.function or tool %}
        {%- set parameters = function.parameters or {} %}
        {{- function.name + ': ' + (function.description or '') + '\n' }}
        {%- for name, schema in (parameters.properties or {}).items() %}
            {%- set shape = namespace(entries=[]) %}
            {%- for key, value in schema.items() if key != 'description' %}
                {%- set shape.entries = shape.entries + [(key | tojson) + ': ' + (value | tojson)] %}
            {%- endfor %}
            {%- set is_simple = (shape.entries | length) == 1 and schema.type is string %}
            {%- set described = schema.type if is_simple else '{' + (shape.entries | join(', ')) + '}' %}
            {{- '- ' + name + ' (' + described }}
            {{- ')' if name in (parameters.required or []) else ', optional)' }}
            {{- (': ' + schema.description if schema.description else '') + '\n' }}
        {%- endfor %}
    {%- endfor %}
    {{- 'Call as <tool_call>{"name": ..., "arguments": {...}}</tool_call>\n\n' }}
{%- endmacro %}
{%- set plain = namespace(messages=[], menu=plain_menu() if tools else '', after_result=false) %}
{%- for message in messages %}
    {%- set turn = namespace(role=message.role, content=message.content or '', before='', after='') %}
    {%- set is_result = message.role in ('tool', 'tool_results', 'ipython') %}
    {%- if message.role == 'user' %}
        {%- set turn.before = plain.menu %}
        {%- set plain.menu = '' %}
    {%- endif %}
    {%- set has_text = turn.content if turn.content is string else turn.content[0].text %}
    {%- for call in message.tool_calls or [] %}
        {%- set called = call.function or call %}
        {%- set arguments = called.arguments or {} %}
        {%- set turn.after = turn.after + ('\n' if has_text or turn.after else '')
            + '<tool_call>{"name": ' + called.name | tojson + ', "arguments": '
            + (arguments if arguments is string else arguments | tojson) + '}</tool_call>' %}
    {%- endfor %}
    {%- if is_result %}
        {%- set turn.role = 'user' %}
        {%- set turn.before = ('\n' if plain.after_result else '') + '<tool_response>' %}
        {%- set turn.after = '</tool_response>' %}
    {%- endif %}
    {%- if turn.content is string %}
        {%- set turn.content = turn.before + turn.content + turn.after %}
    {%- else %}
        {%- set turn.content = ([{'type': 'text', 'text': turn.before}] if turn.before else []) + turn.content
            + ([{'type': 'text', 'text': turn.after}] if turn.after else []) %}
    {%- endif %}
    {%- if is_result and plain.after_result %}
        {%- set turn.content = plain.messages[-1].content + turn.content %}
        {%- set plain.messages = plain.messages[:-1] %}
    {%- endif %}
    {%- set plain.messages = plain.messages + [{'role': turn.role, 'content': turn.content}] %}
    {%- set plain.after_result = is_result %}
{%- endfor %}
{%- set messages = plain.messages %}
{%- set tools = none %}
""".lstrip()

# For a template that lists tools and shows results, but expects calls in the text, as SmolLM3's does.
CALLS_IN_TEXT = r"""
{%- set plain = namespace(messages=[]) %}
{%- for message in messages %}
    {%- set turn = namespace(content=message.content or '') %}
    {%- for call in message.tool_calls or [] %}
        {%- set arguments = call.function.arguments or {} %}
        {%- set turn.content = turn.content + ('\n' if turn.content else '')
            + '<tool_call>\n{"name": ' + call.function.name | tojson + ', "arguments": '
            + (arguments if arguments is string else arguments | tojson) + '}\n</tool_call>' %}
    {%- endfor %}
    {%- set plain.messages = plain.messages + [{'role': message.role, 'content': turn.content}] %}
{%- endfor %}
{%- set messages = plain.messages %}
""".lstrip()

# For a base model, which has no template to put the plain format in front of.
BASE_MODEL_CHAT = r"""
{%- for message in messages %}
    {%- if message.role == 'assistant' %}
        {{- 'Assistant:\n' + message.content + eos_token + '\n\n' }}
    {%- else %}
        {{- message.role | capitalize + ':\n' + message.content + '\n\n' }}
    {%- endif %}
{%- endfor %}
{%- if add_generation_prompt %}{{ 'Assistant:\n' }}{% endif %}
""".strip()


def tool_template(template: str | None) -> str:
    """Returns a chat template that shows tools, calls and results: this one, if it already does."""
    template = template or BASE_MODEL_CHAT
    habits = habits_of(template)
    if habits.shows_calls:
        return template
    return (CALLS_IN_TEXT if habits.lists_tools and habits.shows_results else PLAIN_FORMAT) + template


def with_tools(format: PromptFormat, schemas: Sequence[Schema] = ()) -> PromptFormat:
    """Returns the format for a chat with tools. A text prompt is its user turn, with no prompt_template."""
    tokenizer = replace(format.tokenizer, chat_template=tool_template(format.tokenizer.chat_template))
    variables = {**format.variables, "tools": list(schemas)} if schemas else format.variables
    return replace(format, tokenizer=tokenizer, template=None, use_chat_template=True, variables=variables)
