"""How far a student's distribution p lies from a teacher's q, at each token, over the whole vocabulary.

    beta = 0    D = KL(q || p)                                 dD/dz = p - q
    beta = 1    D = KL(p || q)                                 dD/dz = p (log p - log q - D)
    between     D = beta KL(q || m) + (1 - beta) KL(p || m)    dD/dz = (1 - beta) p (log p/m - KL(p || m))

Here m = beta q + (1 - beta) p, and z is the student's logits over the temperature. head.py calls this on one
chunk of tokens at a time, so neither model's [N, V] logits ever exist.
"""

import math

import torch
from torch import Tensor
from torch.linalg import vecdot

from .head import Head


def pick_divergences(
    teacher: Head, beta: float, logits: Tensor, hidden: Tensor, temperature: float, gradient: Tensor | None
) -> Tensor:
    """A `Pick` whose targets are the teacher's hidden states. It returns D, [n], and writes dD/dz."""
    theirs = teacher.logits(hidden, teacher.weight, logits.new_empty(len(hidden), len(teacher.weight)))
    # Models with one tokenizer may pad their heads to different sizes. The padding stands for no token.
    shared = min(logits.shape[1], theirs.shape[1])
    log_p, log_q = ((own[:, :shared] / temperature).log_softmax(-1) for own in (logits, theirs))
    divergences, by_logit = _divergence(log_p, log_q, beta)
    if gradient is not None:
        gradient[:, :shared] = by_logit
        gradient[:, shared:] = 0
    return divergences


def _divergence(log_p: Tensor, log_q: Tensor, beta: float) -> tuple[Tensor, Tensor]:
    """Returns D and dD/dz. Both arguments are overwritten."""
    if beta == 1:
        return _reverse_kl(log_p, log_q)
    q = log_q.exp()
    if beta == 0:
        return vecdot(q, log_q.sub_(log_p)), log_p.exp_().sub_(q)
    log_m = torch.logaddexp(log_p + math.log(1 - beta), log_q + math.log(beta))
    teachers_part = vecdot(q, log_q.sub_(log_m))
    # What goes through m cancels between the two parts, so m counts as a constant.
    students_part, gradient = _reverse_kl(log_p, log_m)
    return beta * teachers_part + (1 - beta) * students_part, gradient.mul_(1 - beta)


def _reverse_kl(log_p: Tensor, log_other: Tensor) -> tuple[Tensor, Tensor]:
    gap = torch.sub(log_p, log_other, out=log_other)
    p = log_p.exp_()
    kl = vecdot(p, gap)
    return kl, gap.sub_(kl[:, None]).mul_(p)
