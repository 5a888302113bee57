"""Counts a decode step and a training pass of the CUDA code at a real model's shape. It needs no GPU.

The model's tensors are on the meta device, and Triton's launches are recorded in place of being run.
docs/performance.md says what each count means.
"""

import argparse
import json
from dataclasses import replace

import torch
from torch.utils._pytree import tree_leaves

from benchmarks import harness, seed_job
from benchmarks.counting import Tally, Tracer
from minirlhf.config import ModelConfig
from minirlhf.kernels import cuda, delta_rule, stored
from minirlhf.kernels.backend import Backend
from minirlhf.kernels.cuda import attention
from minirlhf.model.decoder import Decoder
from minirlhf.model.families import qwen3_5
from minirlhf.model.forward import ForwardPass
from minirlhf.plan.architecture import Architecture
from minirlhf.plan.experts import ExpertShape
from minirlhf.plan.gpus import GPUS
from minirlhf.plan.memory import Planner, gpu_hardware

FLA_LAUNCHES = {"forward": 7, "backward": 12}  # assumed, each moving as much as the op's inputs take


def stored_bytes(weight: stored.Stored) -> int:
    return sum(part.nbytes for part in tree_leaves(weight) if isinstance(part, torch.Tensor))


def traced_backend(tracer: Tracer, experts: ExpertShape | None) -> Backend:
    ops = cuda.backend()

    def product(x, weight, bias, term, gated):
        adapter = term.a.numel() + term.b.numel() if term else 0
        tracer.tally.operations += 2 * len(x) * (x.shape[1] * stored.shape(weight)[0] + adapter)
        return tracer.as_one_kernel(ops.nf4_linear)(x, weight, bias, term, gated)

    def delta_decode(qkv, gates, weights, states, advances):
        tracer.tally.bytes["_delta_decode"] += sum(part.nbytes for part in states)  # read, and also written
        return ops.delta_decode(qkv, gates, weights, states, advances)

    def grouped_matmul(x, stack, ends, transposed, out, add):
        """The meta device routes nothing, so the rows are taken to choose their experts evenly."""
        unread = 1 - experts.share_read(len(x) / experts.chosen)
        tracer.tally.bytes["_grouped_product"] -= round(unread * stored_bytes(stack))
        tracer.tally.operations += 2 * x.numel() * out.shape[1]
        return ops.grouped_matmul(x, stack, ends, transposed, out, add)

    class Fla(torch.autograd.Function):
        """Stands in for flash-linear-attention, which needs a GPU even to choose its kernels."""

        @staticmethod
        def forward(ctx, *inputs):
            ctx.save_for_backward(*inputs[:-1])
            count_fla(FLA_LAUNCHES["forward"], inputs[:-1])
            return torch.empty_like(inputs[2]), torch.empty_like(inputs[5])

        @staticmethod
        def backward(ctx, *_):
            inputs = ctx.saved_tensors
            count_fla(FLA_LAUNCHES["backward"], inputs)
            return *map(torch.empty_like, inputs), None

    def count_fla(launches, inputs):
        tracer.tally.ops["fla (assumed)"] += launches
        tracer.tally.bytes["fla (assumed)"] += launches * sum(x.nbytes for x in inputs)

    return replace(
        ops,
        delta_rule=Fla.apply,
        delta_decode=delta_decode,
        grouped_matmul=grouped_matmul,
        nf4_linear=product,
        dense_linear=product,
        decode_attention=tracer.as_one_kernel(ops.decode_attention),
    )


def trace(
    shape: Architecture,
    memory: int,
    formulas: bool = False,
    rows: int = seed_job.GROUP_SIZE,
    training: bool = True,
) -> tuple[dict[str, Tally], dict[str, int]]:
    """Returns the count of each piece of work, and what the plan and the sampler decided."""
    hardware = gpu_hardware(ModelConfig(kernels="formula" if formulas else "auto"), memory)
    plan = Planner(shape, seed_job.workload(shape, rows=rows), hardware).choose()
    for routes in (attention.route, qwen3_5._route, delta_rule._chunks):
        routes.cache_clear()  # or an earlier trace would spare this one their copies to the device
    tracer = Tracer()
    tallies = {}
    with tracer.tracing():
        ops = Backend() if formulas else traced_backend(tracer, shape.experts)
        model = seed_job.random_model(shape, ops, torch.device("meta"), torch.bfloat16)
        adapters = seed_job.random_adapters(model)
        seed_job.apply_plan(model, plan)
        with torch.inference_mode():
            graphs, sampling, load = seed_job.decoding(model, adapters, plan, rows, capture=lambda step: step)
            load()
            uses_graphs = graphs.capture is not None  # the sampler drops the capture where it takes no graphs
            cache = [tensor for layer in graphs.batch.cache.layers for tensor in layer]
            tallies["decode"] = tracer.count(
                lambda: graphs.batch.step(rows, 1, sampling, static=uses_graphs), without=cache
            )
            graphs = load = cache = None
        if training:
            forward = ForwardPass(model, adapters, plan)
            tallies["first_train"] = tracer.count(lambda: seed_job.train(forward, tokens=seed_job.ANSWER + 1))
            tallies["train"] = tracer.count(lambda: seed_job.train(forward))
            tallies["train_32x75"] = tracer.count(lambda: seed_job.train(forward, answers=32, tokens=75))

    work = replace(seed_job.workload(shape, seed_job.ANSWER), decode_rows=0)
    planned = Planner(shape, work, hardware).peak(replace(plan, keep_cache=False)) - hardware.overhead
    planned -= 8 * work.trained_parameters  # the trace has no optimizer
    decided = {"rows": rows, "graphs": uses_graphs, "train_planned_bytes": planned}
    return tallies, decided | {"decode_weight_bytes": used_weight_bytes(model, rows)}


def used_weight_bytes(model: Decoder, rows: int) -> int:
    """Returns the bytes of the base's matrices that a decoding step needs, as they are stored."""
    total = model.lm_head.nbytes + sum(
        stored_bytes(p.nf4.stored if p.nf4 else p.ready) for p in model.projections()
    )
    for layer in model.layers if model.shape.experts else ():
        stacks = stored_bytes(layer.gate_ups.weight()) + stored_bytes(layer.downs.weight())
        total += layer.router.nbytes + round(stacks * model.shape.experts.share_read(rows))
    return total


def as_numbers(tallies: dict[str, Tally], decided: dict[str, int]) -> dict[str, int]:
    numbers = {}
    for name, tally in tallies.items():
        numbers[f"{name}_ops"] = tally.ops.total()
        numbers[f"{name}_bytes"] = tally.bytes.total()
        numbers[f"{name}_scratch_bytes"] = tally.scratch_bytes
        numbers[f"{name}_operations"] = tally.operations
        numbers[f"{name}_syncs"] = tally.waits
        numbers[f"{name}_peak_bytes"] = tally.peak_bytes
    return numbers | decided


TITLES = {
    "decode": "Decode step, without the cache's bytes",
    "train": "Training micro-batch, 8 answers of 300 tokens",
    "train_32x75": "The same, 32 answers of 75 tokens",
    "first_train": "A step's first micro-batch, which casts the adapters",
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", action="store_true", help="print the counts as one JSON object")
    parser.add_argument("--gpu", choices=list(GPUS), default="a40", help="whose memory the plan is for")
    parser.add_argument("--formulas", action="store_true", help="trace the fall-back, without Triton")
    parser.add_argument("--by-op", action="store_true", help="also list each op's count and bytes")
    parser.add_argument("--shape", choices=list(seed_job.SHAPES), default="mistral-7b")
    parser.add_argument("--rows", type=int, default=seed_job.GROUP_SIZE, help="of the decode step")
    parser.add_argument("--decode-only", action="store_true", help="leave out the training passes")
    options = parser.parse_args()
    if options.rows < 1:
        parser.error("--rows must be 1 or more")
    shape, memory = seed_job.architecture(options.shape), GPUS[options.gpu].memory
    tallies, decided = trace(shape, memory, options.formulas, options.rows, not options.decode_only)
    if options.json:
        print(json.dumps(as_numbers(tallies, decided), indent=2))
        return
    rows = []
    for name, tally in tallies.items():
        gigabytes = [f"{count / 1e9:.2f}" for count in (tally.bytes.total(), tally.scratch_bytes)]
        rest = [f"{tally.operations / 1e12:.2f}", tally.waits, harness.gib(tally.peak_bytes)]
        rows.append([TITLES[name], f"{tally.ops.total():,}", *gigabytes, *rest])
    print(harness.table(["Work", "Ops", "GB moved", "GB of scratch", "TFLOP", "Waits", "Peak"], rows))
    print(f"\nThe decode step has {options.rows} rows, {'in a' if decided['graphs'] else 'with no'} graph.")
    print(f"The weights that it uses take {decided['decode_weight_bytes'] / 1e9:.2f} GB.")
    planned = harness.gib(decided["train_planned_bytes"])
    print(f"The memory plan allows {planned} for 8 answers of 300 tokens, without the optimizer.")
    for name in sorted(tallies.keys() & {"decode", "train"}) if options.by_op else ():
        tally = tallies[name]
        by_op = [[op, count, f"{tally.bytes[op] / 1e9:.3f}"] for op, count in tally.ops.most_common()]
        print(f"\n{TITLES[name]}\n\n{harness.table(['Op', 'Count', 'GB moved'], by_op)}")


if __name__ == "__main__":
    main()
