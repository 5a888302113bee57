"""Checks the samples that a caller hands to a policy."""

from collections.abc import Iterable
from typing import Any

from minirlhf.data.image_tokens import ImageToken
from minirlhf.errors import UserError
from minirlhf.model.sample import Sample, Unit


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
