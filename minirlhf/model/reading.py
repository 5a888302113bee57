"""What a teacher, a judge or a reward model makes of some samples. None of them has a gradient.

Each sample leaves only its last hidden states, [length, width]. The head is applied to those later: a chunk
at a time for a teacher, and only a few of its rows for a reward.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from minirlhf.errors import UserError
from minirlhf.kernels.divergence import pick_divergences
from minirlhf.kernels.head import Head
from minirlhf.model.forward import ForwardPass
from minirlhf.model.layout import Packed
from minirlhf.model.sample import Sample, Unit
from minirlhf.plan.architecture import HEAD
from minirlhf.plan.layer_memory import READ_TOKENS, TEACHER_CHUNK


def hidden_states(forward: ForwardPass, samples: Sequence[Sample]) -> list[Tensor]:
    """Returns the states that predict each sample's scored tokens. Shared prefixes are computed once."""
    budget = min(forward.plan.micro_batch_tokens, READ_TOKENS)
    forward = replace(forward, plan=replace(forward.plan, micro_batch_tokens=budget))
    if forward.model.images:
        forward.model.images.add([s.prompt_ids + s.completion_ids for s in samples], forward.poll)
    found: dict[Sample, Tensor] = {}

    def keep(batch: list[Sample], packed: Packed) -> None:
        hidden = forward.hidden(packed, packed.scored)
        found.update(zip(batch, hidden.split([sample.length for sample in batch])))

    with torch.no_grad():
        forward.for_each_batch([(sample,) for sample in samples], keep)
    return [found[sample] for sample in samples]


@torch.no_grad()
def next_logits(forward: ForwardPass, samples: Sequence[Sample], rows: list[int]) -> Tensor:
    """Returns these rows of the head's output at the samples' scored tokens, fp32 [N, rows]."""
    model = forward.model
    weight = model.lm_head[rows].float()  # in 16 bits, many completions would tie
    if HEAD in model.rows:
        weight = model.rows[HEAD].embed(model.tensor(rows), weight)
    logits = torch.cat(hidden_states(forward, samples)).float() @ weight.T
    return logits if model.shape.classifies else model.cap(logits)


class Teaching:
    """A teacher's states for the samples of one call. It is the student's `ForwardPass.teaching`."""

    def __init__(self, teacher: ForwardPass, units: Sequence[Unit], beta: float) -> None:
        if not 0 <= beta <= 1:
            raise UserError(f"beta must be from 0 to 1, but is {beta!r}.")
        samples = [sample for unit in units for sample in unit]
        last = teacher.model.shape.vocab - 1  # a student whose head has more padding may have drawn from that
        read = [
            Sample(
                s.teacher_prompt_ids or s.prompt_ids, [min(i, last) for i in s.completion_ids], mask=s.mask
            )
            for s in samples
        ]
        self.teacher, self.beta = teacher, beta
        self.states = dict(zip(samples, hidden_states(teacher, read)))

    def __call__(self, samples: Sequence[Sample], head: Head) -> tuple[Head, Tensor]:
        """Returns the student's head and its targets, with which `token_logprobs` gives divergences."""
        hidden, theirs = self.teacher.head(torch.cat([self.states[s] for s in samples]), head.temperature)
        pick = partial(pick_divergences, theirs, self.beta)
        return head._replace(pick=pick, chunk=min(head.chunk, TEACHER_CHUNK)), hidden
