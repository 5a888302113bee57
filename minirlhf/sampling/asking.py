"""Reads the prompts and seeds that a caller hands to `Policy.sample`."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from numbers import Integral
from typing import Any

from minirlhf.data.examples import Prompt
from minirlhf.data.rows import Row
from minirlhf.errors import UserError
from minirlhf.model.sample_checks import ids_problem
from minirlhf.sampling.request import Asked
from minirlhf.seeds import derive_seed
from minirlhf.spec import Spec


class Encoded(list[int]):
    """A prompt's ids. They remember their row, since tools can be added only to that."""

    def __init__(self, prompt: Prompt) -> None:
        super().__init__(prompt.ids)
        self.prompt = prompt


def encode(spec: Spec, prompt: Any) -> Encoded:
    return Encoded(spec.encode([spec.as_row(prompt)])[0])


def ask(spec: Spec, prompts: Any, seed: int | Sequence[int] | Callable[[int], list[int]]) -> list[Asked]:
    """Returns each prompt with its seed. `seed` is one for all, one for each, or makes as many as asked."""
    is_list = isinstance(prompts, Iterable) and not isinstance(prompts, str | Mapping)
    listed = list(prompts) if is_list else []
    if not is_list or any(isinstance(item, int) or _is_message(item) for item in listed):
        raise UserError("`sample` takes a list of prompts. For a single one, write sample([prompt]).")
    if isinstance(seed, Integral):
        seeds = [derive_seed(int(seed), index) for index in range(len(listed))]
    else:
        seeds = seed(len(listed)) if callable(seed) else list(seed)  # type: ignore[arg-type]
    if len(seeds) != len(listed):
        raise UserError(
            f"seed has {len(seeds)} numbers for {len(listed)} prompts. Give one, or one for each."
        )
    return [Asked(_as_prompt(spec, item, index), seeds[index]) for index, item in enumerate(listed)]


def _is_message(item: Any) -> bool:
    return isinstance(item, Mapping) and "role" in item


def _as_prompt(spec: Spec, item: Any, index: int) -> Prompt:
    if isinstance(item, Prompt):
        return item
    if isinstance(item, Encoded) and item == item.prompt.ids:
        return spec.encode([item.prompt.row])[0] if spec.turns else item.prompt
    if isinstance(item, str | Mapping) or (isinstance(item, list) and any(map(_is_message, item))):
        return encode(spec, item).prompt
    shape = spec.source.shape
    if problem := ids_problem(item, shape.vocab, shape.vision is not None):
        raise UserError(f"prompts[{index}] has ids that {problem}")
    if spec.turns:
        raise UserError(
            "tools are described inside the prompt, so give its text or chat, or what `encode` returned."
        )
    return Prompt(Row({}, f"prompts[{index}]"), "", list(item))
