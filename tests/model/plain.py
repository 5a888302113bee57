"""Loads a tiny model on a chosen backend, and runs it the plain way: one sequence, whole logits."""

from functools import partial

import pytest
import torch

from minirlhf.kernels import cpu, cuda
from minirlhf.kernels.attention import Segment
from minirlhf.kernels.backend import Backend
from minirlhf.model.forward import Adapted
from minirlhf.model.loader import load_decoder
from minirlhf.model.lora import Factors
from minirlhf.model.weights import Weights
from minirlhf.plan.architecture import read_architecture

CUDA = pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU"))
DEVICES = ["cpu", CUDA]
BACKENDS = ["formula", "native", CUDA]  # the first two run on the CPU


def native(dtype):
    try:
        return cpu.backend(dtype)
    except OSError as error:
        if "AVX2" not in str(error) and not isinstance(error, FileNotFoundError):
            raise  # there is a compiler, and it rejects our source
        pytest.skip(f"no native kernels: {error}")


def ops_and_device(backend, dtype=torch.float32):
    ops = native(dtype) if backend == "native" else cuda.backend() if backend == "cuda" else Backend()
    return ops, torch.device("cuda" if backend == "cuda" else "cpu")


def load(folder, backend="formula", dtype=torch.float32, nf4=False):
    """With no self-check, which would put a faulty kernel's formula in its place."""
    shape, (ops, device) = read_architecture(folder), ops_and_device(backend, dtype)
    return load_decoder(Weights(folder, shape), shape, ops, device, dtype, nf4)


def on_device(adapter, device, trained=False):
    """A copy of a TrainedAdapter's factors, with gradients of its own."""
    return {
        name: Factors(*(x.detach().to(device, copy=True).requires_grad_(trained) for x in (a, b)), scale)
        for name, (a, b, scale) in adapter.factors.items()
    }


def with_adapters(model, adapters, masks=None, dropout=0.0):
    return partial(Adapted(model, adapters, dropout), masks=masks)


def backward(forward, samples, *scoring):
    """Adds the gradient of the samples' summed scores, and returns the size of each micro-batch."""
    sizes = []

    def use(batch, packed):
        sum(scores.sum() for scores in forward.scores(packed, *scoring) if scores is not None).backward()
        sizes.append(len(batch))

    forward.for_each_batch([s if isinstance(s, tuple) else (s,) for s in samples], use)
    return sizes


def scored(forward, sample, temperature=1.0):
    found = []
    forward.for_each_batch([(sample,)], lambda _, packed: found.append(forward.scores(packed, temperature)))
    return found[0].logprobs


def logits(model, ids, adapters=()):
    """fp32 [T, V] on the CPU."""

    def attend(layer, q, k, v, rotation):
        q, k = model.ops.rotate(q, k, rotation)
        return model.ops.segment_attention(q, k, v, [Segment(len(ids))], 0, model.shape.windows[layer])

    def recur(layer, inputs):
        return model.layers[layer].over_segments(inputs, [Segment(len(ids))])[0]

    tokens, positions = torch.tensor(ids, device=model.device), torch.arange(len(ids), device=model.device)
    hidden = model(tokens, model.context(positions, attend, with_adapters(model, adapters), recur))
    return model.cap(hidden.float() @ model.lm_head.float().T).cpu()


def logprobs(model, prompt, answer, adapters=(), temperature=1.0):
    table = (logits(model, prompt + answer, adapters)[len(prompt) - 1 : -1] / temperature).log_softmax(-1)
    return table[range(len(answer)), answer]


def some_ids(count, seed=0):
    return torch.randint(6, 260, (count,), generator=torch.Generator().manual_seed(seed)).tolist()


def relative_error(got, wanted):
    got, wanted = got.detach().cpu().double(), wanted.detach().cpu().double()
    assert wanted.norm() > 0
    return float((got - wanted).norm() / wanted.norm())
