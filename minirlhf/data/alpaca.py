"""Recognises rows in Alpaca's `### Instruction:` form, and finds the template that they were written in."""

from collections import Counter
from collections.abc import Sequence

from minirlhf.data.forms import INSTRUCTION, RESPONSE, sft_columns
from minirlhf.data.row import Row

ALPACA_TEMPLATE = f"{INSTRUCTION}\n{{prompt}}\n\n{RESPONSE}\n"


def template_of(rows: Sequence[Row], prompt_column: str, completion_column: str) -> str | None:
    """Returns the `### Instruction:` template, as most rows spell it, or None if most are in other forms."""
    sample = rows[:: len(rows) // 1000 + 1]
    found = (_alpaca_template(row, prompt_column, completion_column) for row in sample)
    templates = Counter(filter(None, found))
    if 2 * templates.total() <= len(sample):
        return None
    template, count = templates.most_common(1)[0]
    return template if 2 * count > templates.total() else ALPACA_TEMPLATE


def _alpaca_template(row: Row, prompt_column: str, completion_column: str) -> str | None:
    columns = sft_columns(row, prompt_column, completion_column)
    if columns in (("instruction", "output"), ("instruction", "completion")):
        return ALPACA_TEMPLATE
    text = next(filter(None, (row.get(name) for name in (*columns[:1], prompt_column, "chosen"))), None)
    if not isinstance(text, str):
        return None
    preamble, _, rest = text.partition(INSTRUCTION)
    question, found, answer = rest.partition(RESPONSE)
    if not found or not question.strip() or "{prompt}" in preamble:
        return None
    before, _, after = question.partition(question.strip())
    newline = "\n" if answer.startswith("\n") else ""  # a space belongs to the answer's first token
    return f"{preamble}{INSTRUCTION}{before}{{prompt}}{after}{RESPONSE}{newline}"
