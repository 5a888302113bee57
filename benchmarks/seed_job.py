"""The two pieces of work that make up a GRPO run, on random weights in a real model's shape.

Mistral-7B is in NF4, with a frozen adapter of rank 64 and a trained one of rank 32. The Qwens have the
trained one alone, and the dense ones are in 16 bits. `trace` counts this work on the meta device, and `gpu`
times it on a real one.
"""

import json
import math
import tempfile
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy
import torch
from torch import Tensor

from minirlhf.config import PROJECTIONS, GRPOConfig
from minirlhf.grpo import Minibatch
from minirlhf.jobs.hooks import Hooks
from minirlhf.kernels.backend import Backend
from minirlhf.kernels.nf4 import BLOCK, GROUP, Quantised, bitsandbytes
from minirlhf.model.decoder import Decoder
from minirlhf.model.forward import ForwardPass
from minirlhf.model.loader import build_layer
from minirlhf.model.lora import Adapter, Factors
from minirlhf.model.projection import LayerWeights, Projection, load_projection
from minirlhf.model.sample import Sample
from minirlhf.model.trainer import Backward
from minirlhf.plan.architecture import EMBEDDING, HEAD, Architecture, read_architecture
from minirlhf.plan.memory import Plan, Workload, lora_parameters
from minirlhf.sampling.batch import Feed
from minirlhf.sampling.graphs import Capture, Graphs
from minirlhf.sampling.settings import Sampling
from minirlhf.sampling.workspace import Workspace

MISTRAL_7B = {
    "model_type": "mistral",
    "architectures": ["MistralForCausalLM"],
    "vocab_size": 32768,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 32768,
    "rms_norm_eps": 1e-5,
    "rope_theta": 1e6,
    "sliding_window": None,
    "tie_word_embeddings": False,
    "torch_dtype": "bfloat16",
    "bos_token_id": 1,
    "eos_token_id": 2,
}
QWEN_4B = {"hidden_size": 2560, "tie_word_embeddings": True, "rms_norm_eps": 1e-6}
SHAPES = {  # how each one's config.json differs from Mistral-7B's
    "mistral-7b": {},
    "qwen3-4b": QWEN_4B
    | {"model_type": "qwen3", "architectures": ["Qwen3ForCausalLM"], "vocab_size": 151936}
    | {"intermediate_size": 9728, "num_hidden_layers": 36, "head_dim": 128},
    "qwen3.5-4b": QWEN_4B
    | {"model_type": "qwen3_5_text", "architectures": ["Qwen3_5ForCausalLM"], "vocab_size": 248320}
    | {"intermediate_size": 9216, "num_attention_heads": 16, "num_key_value_heads": 4, "head_dim": 256},
    "qwen3-30b-a3b": {"model_type": "qwen3_moe", "architectures": ["Qwen3MoeForCausalLM"]}
    | {"vocab_size": 151936, "hidden_size": 2048, "num_hidden_layers": 48, "num_key_value_heads": 4}
    | {"head_dim": 128, "num_experts": 128, "moe_intermediate_size": 768, "norm_topk_prob": True},
}
TRAINED_RANK = 32
FROZEN_RANK = 64
PROMPT = 60  # tokens
ANSWER = 300
LIMIT = 1024  # of a completion
GROUP_SIZE = 16
STEP_SIZE = 8  # answers


def architecture(name: str = "mistral-7b", **changes: object) -> Architecture:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(MISTRAL_7B | SHAPES[name] | changes))
        return read_architecture(Path(folder))


def is_quantised(shape: Architecture) -> bool:
    return has_frozen_adapter(shape) or shape.experts is not None


def has_frozen_adapter(shape: Architecture) -> bool:
    return shape.family == "mistral"


def workload(shape: Architecture, limit: int = LIMIT, rows: int = GROUP_SIZE) -> Workload:
    return Workload(
        nf4=is_quantised(shape),
        prompt_tokens=PROMPT,
        answer_tokens=limit,
        group_size=GROUP_SIZE,
        decode_rows=rows,
        step_samples=STEP_SIZE,
        trained_parameters=lora_parameters(shape, list(PROJECTIONS), TRAINED_RANK),
        frozen_parameters=lora_parameters(shape, list(PROJECTIONS), FROZEN_RANK) * has_frozen_adapter(shape),
    )


def random_model(shape: Architecture, ops: Backend, device: torch.device, dtype: torch.dtype) -> Decoder:
    """Returns a decoder whose weights are drawn on the device, which takes seconds and no file."""
    functional = bitsandbytes().functional
    table = functional.get_4bit_type("nf4", device="cpu").to(device)
    scale_table = functional.create_dynamic_map().to(device)

    def random_bytes(*size: int) -> Tensor:
        return torch.randint(256, size, dtype=torch.uint8, device=device)

    def quantised(size: tuple[int, int]) -> Quantised:
        blocks = math.prod(size) // BLOCK
        group_scales = torch.full((math.ceil(blocks / GROUP),), 0.005, device=device)
        of_scales = functional.QuantState(
            group_scales, code=scale_table, blocksize=GROUP, dtype=torch.float32
        )
        offset = torch.full((), 0.02, device=device)
        state = functional.QuantState(
            random_bytes(blocks), torch.Size(size), table, BLOCK, "nf4", dtype, offset, of_scales
        )
        return Quantised(random_bytes(blocks * BLOCK // 2, 1), state)

    def projection(layer: int, kind: str) -> Projection:
        draw = quantised if is_quantised(shape) else normal
        matrices = [draw((math.prod(rows), width)) for *rows, width in shape.fused(layer, kind).values()]
        return load_projection(layer, kind, matrices, None, ops, dtype, is_quantised(shape))

    def normal(size: tuple[int, ...]) -> Tensor:
        return torch.empty(size, dtype=dtype, device=device).normal_(std=0.02)

    sizes = shape.tensors()

    def read(name: str) -> Tensor:
        return normal(sizes[name]) + (1 - shape.norm_offset * ("linear_attn" not in name)) * ("norm" in name)

    layers = [
        build_layer(LayerWeights(shape, index, ops, dtype, read, projection)) for index in range(shape.layers)
    ]
    embedding = read(EMBEDDING)
    norm = embedding.new_ones(shape.width)
    return Decoder(shape, ops, embedding, layers, norm, embedding if shape.tied else read(HEAD))


def random_adapters(model: Decoder) -> list[Adapter]:
    """Returns the trained adapter, whose gradients exist already as in a run, and any frozen one."""

    def factor(rows: int, columns: int, trained: bool) -> Tensor:
        values = torch.randn(rows, columns, device=model.device) / 100
        if trained:
            values.requires_grad_().grad = torch.zeros_like(values)
        return values

    return [
        {
            name: Factors(factor(rank, inputs, trained), factor(outputs, rank, trained), 2.0)
            for name, (outputs, inputs) in model.shape.modules().items()
        }
        for rank, trained in ((TRAINED_RANK, True), (FROZEN_RANK, False))
        if trained or has_frozen_adapter(model.shape)
    ]


def apply_plan(model: Decoder, plan: Plan) -> None:
    for projection in model.projections():
        projection.hold_expanded(plan.hold_expanded)


def decoding(
    model: Decoder,
    adapters: list[Adapter],
    plan: Plan,
    rows: int,
    steps: int = 1,
    capture: Capture | None = None,
) -> tuple[Graphs, Sampling, Callable[[], None]]:
    """Returns a batch, its sampling, and how to put its rows in the middle of their answers. No gradients.

    Recurrent rows are at their start instead, since a state has one size.
    """
    sampling = Sampling(None, rows, LIMIT)  # only stop strings need a tokenizer
    own = 0 if model.shape.delta else ANSWER // 2
    shared = 0 if model.shape.delta else PROMPT
    plan = replace(plan, cache_tokens=rows * (shared + own + steps))
    graphs = Workspace(capture).prepare(model, adapters, plan, rows, PROMPT + LIMIT, steps)
    cache = graphs.batch.cache
    feeds = []
    for row in range(rows):
        if row % GROUP_SIZE == 0:
            prompt = cache.allocate(shared)
        kv_slots = numpy.concatenate([prompt, cache.allocate(own + steps)])
        feeds.append(Feed([1], shared + own, shared + own, kv_slots, torch.rand(steps).numpy()))
    return graphs, sampling, lambda: graphs.batch.load(feeds, rows)


def train(forward: ForwardPass, answers: int = STEP_SIZE, tokens: int = ANSWER) -> None:
    """Does what `grpo.loop` does with a step's answers: log-probs, the loss with its KL, and backward."""
    config = GRPOConfig(model_name="random", loss_type="grpo", beta=0.02, num_generations=GROUP_SIZE)
    logprobs = [-1.0] * tokens
    samples = []
    for index in range(answers):
        info = {"advantage": index - 3.5, "old": logprobs, "reference": logprobs}
        ids = list(range(100 + index, 100 + index + tokens))
        samples.append(Sample(list(range(PROMPT)), ids, logprobs=logprobs, info=info))
    policy = SimpleNamespace(
        tensor=partial(forward.model.tensor, dtype=torch.float32)
    )  # all that the loss uses
    minibatch = Minibatch(policy, config, Hooks(), samples, answers, answers * tokens, True)
    Backward(minibatch.loss, False, 1.0).run(forward, [(sample,) for sample in samples], 1.0)
