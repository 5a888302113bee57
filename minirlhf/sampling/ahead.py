"""Completions that one call of `Policy.sample` begins, and a later one finishes (APRIL, arXiv 2509.18521).

Prompts that are `ahead` take only the slots that the others leave free, and stop where they are when those
have finished. A later call goes on with them, prefilled again under its own weights. No long answer is
dropped, and a token keeps the log-prob of the policy that sampled it.
"""

from dataclasses import asdict
from typing import Any

from minirlhf.sampling.completion import Completion
from minirlhf.sampling.request import Request
from minirlhf.seeds import derive_seed

Begun = dict[str, dict[str, Any]]  # unfinished completions as JSON holds them, by their seed and member


def begun_by(request: Request, completions: list[Completion]) -> Begun:
    """Returns what a call has written for the prompts that are ahead."""
    return {
        key: {
            "prompt": checksum,
            "completion": asdict(completions[index]),
            "conversation": request.conversations[index].state() if request.conversations else None,
            "age": request.ages[index] + 1,
        }
        for index, (key, checksum) in enumerate(_keys(request))
        if index >= request.needed and completions[index].ids
    }


def go_on_from(request: Request, begun: Begun) -> None:
    for index, (key, checksum) in enumerate(_keys(request)):
        if (saved := begun.get(key)) and saved["prompt"] in (checksum, None):
            request.earlier[index] = Completion(**saved["completion"])
            request.ages[index] = saved["age"]
            if request.conversations:
                request.conversations[index].restore(saved["conversation"])


def _keys(request: Request) -> list[tuple[str, int]]:
    """Returns each completion's key among the begun ones, with a checksum of its prompt."""
    return [
        (f"{seed}/{member}", derive_seed(prompt.ids))
        for prompt, seed in request.asked
        for member in range(request.group_size)
    ]
