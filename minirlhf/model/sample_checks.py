"""Checks the samples that a caller hands to a policy, and works out the memory that they ask for."""

from collections import Counter
from collections.abc import Iterable
from itertools import groupby
from typing import Any

from minirlhf.data.image_tokens import ImageToken
from minirlhf.errors import UserError
from minirlhf.model.sample import Sample, Unit, unit_tokens

LENGTH_STEP = 64  # lengths are rounded up to this, so that slightly longer ones need no new plan


def checked_units(samples: Any, vocab: int, has_images: bool) -> list[Unit]:
    """Returns each sample, or each tuple of samples, as a unit."""
    if not isinstance(samples, Iterable) or isinstance(samples, str | tuple):
        raise UserError(f"samples must be a list of Sample, or of tuples of them, not {samples!r:.60}.")
    units = [item if isinstance(item, tuple) else (item,) for item in samples]
    for index, unit in enumerate(units):
        for sample in unit or (unit,):
            if problem := _problem(sample, vocab, has_images):
                raise UserError(f"samples[{index}] {problem}")
    return units


def _problem(sample: Any, vocab: int, has_images: bool) -> str | None:
    if isinstance(sample, list):
        return (
            "is a list. Flatten the groups that `sample` returns, or make tuples of those to keep together."
        )
    if not isinstance(sample, Sample):
        return f"must be a Sample(prompt_ids, completion_ids), but is {sample!r:.60}."
    for name in ("prompt_ids", "completion_ids", *["teacher_prompt_ids"] * bool(sample.teacher_prompt_ids)):
        if problem := ids_problem(getattr(sample, name), vocab, has_images):
            return f"has {name} that {problem}"
    if sample.mask is not None and (len(sample.mask) != len(sample.completion_ids) or not any(sample.mask)):
        return "needs a mask with one entry for each of its completion_ids, and at least one that is true."
    return None


def ids_problem(ids: Any, vocab: int, has_images: bool) -> str | None:
    """Returns the end of a sentence about what is wrong with some token ids. An image's are negative."""
    if not isinstance(ids, list) or not set(map(type, ids)) <= {int, ImageToken}:
        return f"are not a list of ints: {ids!r:.60}. Use `encode` for text, and tolist() for a tensor."
    if not ids:
        return "are empty."
    if max(ids) >= vocab or (min(ids) < 0 and not has_images):
        return f"lie outside the model's vocabulary of {vocab}. Encode them with this model's tokenizer."
    return None


def by_temperature(units: list[Unit], default: float) -> list[tuple[float, list[Unit]]]:
    """Returns the units by the temperature that they are scored at. A greedy policy's is 1."""

    def temperature(unit: Unit) -> float:
        found = {(default if sample.temperature is None else sample.temperature) or 1.0 for sample in unit}
        if len(found) > 1:
            raise UserError(f"the samples of a tuple have the temperatures {sorted(found)}. Set one for all.")
        return found.pop()

    return [(value, list(part)) for value, part in groupby(sorted(units, key=temperature), key=temperature)]


def rounded(length: int) -> int:
    return length + -length % LENGTH_STEP


def memory_needs(units: list[Unit]) -> dict[str, int]:
    """Returns the fields of `Workload` for a pass over these units."""
    prompts = [len(unit[0].prompt_ids) for unit in units]
    totals = [unit_tokens(unit) for unit in units]
    sharing = Counter(tuple(unit[0].prompt_ids) for unit in units)
    return {
        "prompt_tokens": rounded(max(prompts, default=1)),
        "answer_tokens": rounded(max((total - prompt for total, prompt in zip(totals, prompts)), default=1)),
        "row_tokens": rounded(max(totals, default=1)),
        "group_size": max(sharing.values(), default=1),
    }
