"""What `minirlhf check` prints about encoded rows: one in full, their lengths, and their duplicates."""

import itertools
import math
from collections.abc import Hashable, Iterable, Sequence

from minirlhf.data.examples import Example, Pair, Prompt, places
from minirlhf.data.image_tokens import grid_of
from minirlhf.data.prompts import PromptFormat
from minirlhf.data.rows import Row
from minirlhf.errors import printable

OPEN, CLOSE = "[[[", "]]]"


def describe_prompts(items: Sequence[Prompt], format: PromptFormat) -> str:
    first = items[0]
    lines = [
        f"{first.row.where}, as the model sees it:",
        _show(first.ids, [False] * len(first.ids), format),
        "",
        f"Prompts: {len(items)}",
        _lengths("Prompt tokens", (len(item.ids) for item in items)),
        _duplicates((item.row, tuple(item.ids)) for item in items),
    ]
    return "\n".join(lines)


def describe_examples(items: Sequence[Example], format: PromptFormat) -> str:
    first = items[0]
    rows = [list(group) for _, group in itertools.groupby(items, key=lambda item: id(item.row))]
    trained, total = sum(sum(item.trained) for item in items), sum(len(item.ids) for item in items)
    lines = [
        f"{first.row.where}, with the trained tokens between {OPEN} and {CLOSE}:",
        _show(first.ids, first.trained, format),
        "",
        f"Examples: {len(items)}, from {len(rows)} rows; {trained} of {total} tokens are trained",
        _lengths("Tokens", (len(item.ids) for item in items)),
        _lengths("Trained tokens", (sum(item.trained) for item in items)),
        _duplicates((group[0].row, tuple(tuple(item.ids) for item in group)) for group in rows),
    ]
    return "\n".join(lines)


def describe_pairs(items: Sequence[Pair], format: PromptFormat) -> str:
    first = items[0]
    lines = [f"{first.row.where}, with the scored tokens between {OPEN} and {CLOSE}."]
    both = first.scored or [True] * len(first.chosen + first.rejected)
    for name, answer, start in (("Chosen", first.chosen, 0), ("Rejected", first.rejected, len(first.chosen))):
        scored = [False] * len(first.prompt) + both[start : start + len(answer)]
        lines += [f"{name}:", _show(first.prompt + answer, scored, format), ""]
    longer = sum(len(item.chosen) > len(item.rejected) for item in items)
    shorter = sum(len(item.chosen) < len(item.rejected) for item in items)
    lines += [
        f"Pairs: {len(items)}",
        _lengths("Prompt tokens", (len(item.prompt) for item in items)),
        _lengths("Chosen tokens", (len(item.chosen) for item in items)),
        _lengths("Rejected tokens", (len(item.rejected) for item in items)),
        _duplicates((p.row, (tuple(p.prompt), tuple(p.chosen), tuple(p.rejected))) for p in items),
        f"The chosen answer is the longer one in {longer} of {len(items)} pairs ({longer / len(items):.0%}), "
        f"and the shorter one in {shorter}.",
    ]
    if max(longer, shorter) > 0.75 * len(items):
        lines.append("Length alone separates most pairs, so the model may learn length in place of content.")
    return "\n".join(lines)


def _show(ids: Sequence[int], trained: Sequence[bool], format: PromptFormat) -> str:
    text = ""
    for (image, marked), run in itertools.groupby(zip(ids, trained), key=lambda t: (min(t[0], 0), t[1])):
        decode = format.tokenizer.decode_after if text else format.tokenizer.decode
        piece = decode([index for index, _ in run], skip_special=False)
        if image:
            piece = "<image of {} rows by {} columns of tokens>".format(*grid_of(image))
        text += OPEN + piece + CLOSE if marked else piece
    return printable(text)


def _lengths(name: str, lengths: Iterable[int]) -> str:
    ordered = sorted(lengths)
    ranks = {"min": 0, "median": 50, "90%": 90, "99%": 99, "max": 100}
    at = {label: ordered[max(math.ceil(rank * len(ordered) / 100), 1) - 1] for label, rank in ranks.items()}
    return f"{name}: " + ", ".join(f"{label} {length}" for label, length in at.items())


def _duplicates(keyed_rows: Iterable[tuple[Row, Hashable]]) -> str:
    seen, repeats = set(), []
    for row, key in keyed_rows:
        if key in seen:
            repeats.append(row)
        seen.add(key)
    return f"Rows that repeat an earlier one: {len(repeats)}" + (f" ({places(repeats)})" if repeats else "")
