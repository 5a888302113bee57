"""What a call of a policy asks of the memory plan, as fields of `Workload`."""

from collections import Counter

from minirlhf.model.sample import Unit, unit_tokens
from minirlhf.sampling.request import Request

LENGTH_STEP = 64  # lengths are rounded up to this, so that slightly longer ones need no new plan


def needs_of_sampling(request: Request) -> dict[str, int]:
    return {
        "prompt_tokens": rounded(max(map(len, request.prompts), default=1)),
        "answer_tokens": request.sampling.max_tokens,
        "group_size": request.sampling.count,
        "decode_rows": request.needed,
        "later_rows": len(request.earlier) - request.needed,
        "lone_prompts": request.needed if request.sampling.count == 1 else 0,
    }


def rounded(length: int) -> int:
    return length + -length % LENGTH_STEP


def needs_of_pass(units: list[Unit]) -> dict[str, int]:
    prompts = [len(unit[0].prompt_ids) for unit in units]
    totals = [unit_tokens(unit) for unit in units]
    sharing = Counter(tuple(unit[0].prompt_ids) for unit in units)
    return {
        "prompt_tokens": rounded(max(prompts, default=1)),
        "answer_tokens": rounded(max((total - prompt for total, prompt in zip(totals, prompts)), default=1)),
        "row_tokens": rounded(max(totals, default=1)),
        "group_size": max(sharing.values(), default=1),
    }
