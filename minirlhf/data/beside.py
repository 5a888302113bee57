"""A model that works beside the policy: a teacher, a judge or a reward model. Reads no weights."""

import functools
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from minirlhf.data.hub import model_folder
from minirlhf.data.source import Source, find_source
from minirlhf.errors import UserError, muted
from minirlhf.plan import layer_memory
from minirlhf.plan.memory import Workload


class Beside(NamedTuple):
    key: str  # that names it, and under which a run's identity has its weights' checksum
    source: Source
    added_tokens: int = 0  # the most that it reads beyond the policy's prompt and completion
    teaches: bool = False


def find_beside(key: str, name: str, use_4bit: bool | None, policy: Source) -> Source:
    """`name` is a model or an adapter. On the policy's base it takes the policy's precision, to share it."""
    try:
        with muted():  # its notices would read as if they were about the policy
            found = find_source(name, None, use_4bit)
    except UserError as error:
        raise UserError(f"{key}: {error}") from None
    alike = replace(found, nf4=policy.nf4)
    return alike if use_4bit is None and shares_weights(alike, policy) else found


def shares_weights(first: Source, second: Source) -> bool:
    folders = {model_folder(source.base, weights=False).resolve() for source in (first, second)}
    return len(folders) == 1 and first.nf4 == second.nf4


def require_same_tokenizer(student: Source, teacher: Source) -> None:
    if difference := _difference(student.tokenizer.vocabulary, teacher.tokenizer.vocabulary):
        raise UserError(
            f"the teacher {teacher.adapter or teacher.base} has another tokenizer than {student.base}: "
            f"{difference}. Choose a teacher of the student's own series; or let this one answer with "
            "`minirlhf generate`, and run SFT on its answers."
        )


@functools.lru_cache(maxsize=4)  # every step asks
def _difference(student: Any, teacher: Any) -> str:
    """Compares two vocabularies, token by token."""
    for index in range(max(student.size, teacher.size)):
        ours, theirs = (own.decode([index]) if index < own.size else None for own in (student, teacher))
        if ours != theirs:
            return f"its token {index} is {theirs!r}, not {ours!r}"
    return ""


def weight_counts(source: Source) -> dict[str, int]:
    """Returns the fields of `Workload` for a second model's weights."""
    linear, unquantised = layer_memory.projection_weights(source.shape)
    in_nf4 = linear + layer_memory.expert_weights(source.shape) - unquantised if source.nf4 else 0
    return {"other_weights": source.shape.parameters - in_nf4, "other_nf4_weights": in_nf4}


def with_room_for(models: Sequence[Beside], policy: Source, work: Workload) -> Workload:
    """Returns the policy's work with these models' weights, adapters and passes."""
    counts: Counter[str] = Counter()
    for _, source, added_tokens, teaches in models:
        shape, row = source.shape, work.prompt_tokens + work.answer_tokens + added_tokens
        adapter = source.adapter_parameters
        taught = work.step_samples * work.answer_tokens if teaches else 0
        counts["other_values"] += layer_memory.reading_values(shape, row, taught) + 3 * adapter  # with fp32
        counts.update({} if shares_weights(source, policy) else weight_counts(source))
    return replace(work, **counts)  # type: ignore[arg-type]
