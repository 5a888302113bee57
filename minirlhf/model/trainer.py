"""The trained adapter's gradient, summed over micro-batches and processes, and its update by AdamW.

AdamW is Loshchilov and Hutter's (2019), on the adapter's one fp32 vector. A step that is not finite never
reaches the weights.
"""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from minirlhf.config import AdapterConfig
from minirlhf.errors import UserError
from minirlhf.model import overflow
from minirlhf.model.distributed import ProcessGroup
from minirlhf.model.forward import ForwardPass
from minirlhf.model.layout import Packed
from minirlhf.model.lora import TrainedAdapter
from minirlhf.model.sample import Sample, Unit

MOST_SKIPS = 3  # steps in a row
LossFn = Callable[..., Any]  # (samples, logprobs) -> a loss, or a loss and its metrics


class Backward:
    """One try at a call of `forward_backward`, on one process. It adds to the adapter's gradient."""

    def __init__(self, loss_fn: LossFn, with_entropies: bool, scale: float) -> None:
        self.loss_fn = loss_fn
        self.with_entropies = with_entropies
        self.scale = scale
        self.batches: list[tuple[list[Sample], Tensor, dict[str, Any]]] = []  # samples, log-probs, metrics

    def run(self, forward: ForwardPass, units: Sequence[Unit], temperature: float) -> None:
        forward.for_each_batch(units, partial(self._add_batch, forward, temperature))

    def _add_batch(
        self, forward: ForwardPass, temperature: float, samples: list[Sample], packed: Packed
    ) -> None:
        logprobs, entropies = forward.scores(packed, temperature, self.with_entropies)  # each [N]
        scores = [logprobs] if entropies is None else [logprobs, entropies]
        reached: list[Tensor] = []  # their gradients, which show what a backward pass has gone through
        for flat in scores:
            flat.register_hook(reached.append)
        lengths = [sample.length for sample in samples]
        result = self.loss_fn(list(samples), *(list(flat.split(lengths)) for flat in scores))
        if reached:
            raise UserError("loss_fn ran a backward pass. Just return the loss: forward_backward does that.")
        loss, metrics = _loss_and_metrics(result)
        if loss.requires_grad:
            (loss if self.scale == 1 else loss * self.scale).backward()
        if not reached:
            raise UserError(
                "loss_fn returned a loss with no gradient. Compute it from the logprobs that it is given, "
                "in torch, with no detach(), item() or torch.tensor() on the way."
            )
        self.batches.append((samples, logprobs.detach(), {**metrics, "loss": loss.detach()}))

    def metrics(self) -> list[tuple[str, float]]:
        """Returns each micro-batch's metrics. This waits for the device, once."""
        named = [pair for _, _, metrics in self.batches for pair in metrics.items()]
        tensors = [value.float() for _, value in named if isinstance(value, Tensor)]
        numbers = iter(torch.stack(tensors).tolist() if tensors else [])
        return [(name, next(numbers) if isinstance(value, Tensor) else value) for name, value in named]

    def logprobs(self) -> dict[Sample, Tensor]:
        return {
            sample: own
            for samples, flat, _ in self.batches
            for sample, own in zip(samples, flat.split([sample.length for sample in samples]))
        }


def _loss_and_metrics(result: Any) -> tuple[Tensor, dict[str, Any]]:
    loss, metrics = result if isinstance(result, tuple) and len(result) == 2 else (result, {})
    if not (isinstance(loss, Tensor) and loss.numel() == 1):
        found = f"a tensor of shape {list(loss.shape)}" if isinstance(loss, Tensor) else f"{loss!r:.60}"
        raise UserError(
            f"loss_fn must return a tensor with one number, but returned {found}. Add up the micro-batch's "
            "terms, and divide by a count over the whole step."
        )
    try:
        single = {
            k: v.detach().reshape(()) if isinstance(v, Tensor) else float(v) for k, v in metrics.items()
        }
    except (AttributeError, RuntimeError, TypeError, ValueError):
        raise UserError(f"loss_fn's metrics must be a dict of single numbers, not {metrics!r:.80}.") from None
    return loss.reshape(()), single


class Trainer:
    """The optimizer's state. `mean` and `mean_square` are Adam's moments, each as long as the adapter."""

    def __init__(
        self, adapter: TrainedAdapter, config: AdapterConfig, processes: ProcessGroup, fp16: bool
    ) -> None:
        self.adapter = adapter
        self.config = config
        self.processes = processes
        self.mean = torch.zeros_like(adapter.parameters)
        self.mean_square = torch.zeros_like(adapter.parameters)
        self.updates = torch.zeros((), dtype=torch.long)
        # Small gradients vanish in fp16, so there the loss is scaled up for the backward pass.
        self.loss_scale = overflow.FP16_SCALE if fp16 else None
        self.trial_scale: float | None = None  # the step in hand's, which a stop may abandon
        self.pending: list[Backward] = []  # the calls whose gradient awaits the next update
        self.metrics: Counter[str] = Counter()  # theirs, added up
        self.skips = 0
        self.most_skips = MOST_SKIPS

    @property
    def tensors(self) -> dict[str, Tensor]:
        """What a checkpoint holds, by name."""
        moments = {"mean": self.mean, "mean_square": self.mean_square}
        return {"parameters": self.adapter.parameters, **moments, "updates": self.updates}

    def accumulate(self, step: int, backward_at: Callable[[float], Backward]) -> dict[str, float]:
        """Adds the gradient of `backward_at(loss scale)`, and returns its metrics. A failure adds nothing."""
        gradient = self.adapter.gradient
        earlier = gradient.to("cpu", copy=True) if self.pending else None  # no plan has room for it on a GPU
        try:
            backward = overflow.scaled(self, step, backward_at) if self.loss_scale else backward_at(1.0)
            metrics = self.summed(backward)
        except BaseException:
            gradient.zero_()
            raise
        finally:
            if earlier is not None:
                gradient += earlier.to(gradient.device)
        self.pending.append(backward)
        self.metrics.update(metrics)
        return metrics

    def step(self, rate: float) -> dict[str, Any]:
        """Sums the gradient over the processes, takes a step unless it is not finite, and returns metrics."""
        self.processes.all_reduce(self.adapter.gradient)
        metrics: dict[str, Any] = {**self.metrics, "grad_norm": self.gradient_norm()}
        pending, scale = self.pending, self.trial_scale
        self.forget_gradient()
        if math.isfinite(metrics["loss"] + metrics["grad_norm"]):
            self.update(rate, metrics["grad_norm"])
            self.skips = 0
            self.loss_scale = scale
        else:
            self.skips += 1
            overflow.report_skip(self, "gradient" if math.isfinite(metrics["loss"]) else "loss", pending)
            metrics = dict.fromkeys(metrics) | {"skipped": 1.0}
        return metrics | {"learning_rate": rate}

    def forget_gradient(self) -> None:
        self.pending = []
        self.metrics = Counter()
        self.trial_scale = None

    def update(self, rate: float, norm: float) -> None:
        """Clips the gradient, whose norm is `norm`, and takes one step at the learning rate `rate`."""
        config, parameters, gradient = self.config, self.adapter.parameters, self.adapter.gradient
        beta1, beta2 = config.adam_beta1, config.adam_beta2
        denominator = torch.empty_like(gradient)  # first: running out of memory halfway would tear the state

        if 0 < config.max_grad_norm < norm + 1e-6:
            gradient *= config.max_grad_norm / (norm + 1e-6)

        self.updates += 1
        self.mean.lerp_(gradient, 1 - beta1)
        self.mean_square.mul_(beta2)
        self.mean_square.addcmul_(gradient, gradient, value=1 - beta2)
        # Both moments start at zero, so each falls short by this factor.
        correction1 = 1 - beta1 ** int(self.updates)
        correction2 = 1 - beta2 ** int(self.updates)

        torch.sqrt(self.mean_square, out=denominator)
        denominator.div_(math.sqrt(correction2))
        denominator.add_(config.adam_epsilon)
        parameters.mul_(1 - rate * config.weight_decay)
        parameters.addcdiv_(self.mean, denominator, value=-rate / correction1)

    def gradient_norm(self) -> float:
        pieces = self.adapter.gradient.split(2**20)  # `norm` loses digits on a long CPU vector
        squares = torch.stack([piece.square().sum() for piece in pieces])
        return math.sqrt(squares.sum().item())

    def summed(self, backward: Backward) -> dict[str, float]:
        totals = {"loss": 0.0}
        for part in self.processes.gather(backward.metrics()):
            for name, value in part:
                totals[name] = totals.get(name, 0.0) + value
        return totals
