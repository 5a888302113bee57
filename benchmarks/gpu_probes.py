"""What `benchmarks.gpu` asks of a card with models in memory: right results at real sizes, and their times.

With no GPU, each probe rehearses itself on a tiny model.
"""

import subprocess
import sys
from dataclasses import replace
from functools import partial
from statistics import fmean, median

import torch

from benchmarks import harness, seed_job
from benchmarks.loaded import seconds
from minirlhf.config import ModelConfig
from minirlhf.errors import collected_warnings
from minirlhf.kernels import cuda
from minirlhf.model import device as machine
from minirlhf.model.forward import ForwardPass
from minirlhf.model.products import trial_inputs, ways_to_multiply
from minirlhf.model.sample import Sample
from minirlhf.plan.gpus import Gpu
from minirlhf.plan.memory import Plan, Planner
from minirlhf.plan.speed import Speed
from minirlhf.sampling.batch import Decoding
from minirlhf.sampling.graphs import cuda_capture
from minirlhf.sampling.scheduler import complete
from minirlhf.sampling.settings import Sampling
from minirlhf.sampling.workspace import Workspace

ON_GPU = torch.cuda.is_available()
SMALL = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 4, "vocab_size": 1024}
SMALL |= {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 32}
SMALL |= {"linear_num_key_heads": 1, "linear_num_value_heads": 2}
ROWS = (16, 32, 64, 128, 256) if ON_GPU else (4,)
STEPS = 16 if ON_GPU else 2  # of decoding, in one timing


class Loaded:
    """A random model, with the kernels and the plan that a run would choose."""

    def __init__(self, name: str, **changes: int) -> None:
        config = ModelConfig(kernels="auto" if ON_GPU else "formula")
        shape = seed_job.architecture(name, **changes if ON_GPU else SMALL)
        device = machine.choose_device(config)
        dtype = machine.choose_dtype(config, device)
        chosen = []
        nf4 = seed_job.is_quantised(shape)
        start_up = seconds(lambda: chosen.append(machine.choose_backend(config, shape, device, dtype, nf4)))
        ops = chosen[0] if ON_GPU else replace(chosen[0], bitsandbytes_linear=cuda.bitsandbytes_linear)
        print(f"{name}, {dtype}, {ops.name}. The self-check took {start_up:.0f} s.")
        work = seed_job.workload(shape, rows=64)
        self.planner = Planner(shape, work, machine.measure_hardware(config, device, dtype, ops))
        self.plan = self.planner.choose()
        self.model = seed_job.random_model(shape, ops, device, dtype)
        self.adapters = seed_job.random_adapters(self.model)
        seed_job.apply_plan(self.model, self.plan)


def check_results(name: str) -> None:
    """Fails if a kernel or a graph fails its self-check at this model's sizes, or the sampler is astray."""
    with collected_warnings() as warnings:
        loaded = Loaded(name, num_hidden_layers=4)
        with torch.inference_mode():
            for rows in ROWS:  # the first step of a size checks each way to multiply, and then the graph
                decode_seconds(loaded, rows, timings=1)
        for drafts in (0,) if loaded.model.shape.delta else (0, 3):
            check_kept_graphs(loaded, drafts)
    if warnings:
        sys.exit(f"{len(warnings)} warnings, which are above.")


def check_kept_graphs(loaded: Loaded, drafts: int) -> None:
    """Graphs are kept over an update. With a stale adapter, the gap after it would be the stale one."""
    model, adapters = loaded.model, loaded.adapters
    plan = Plan(4096, decode_rows=32, keep_cache=True)
    workspace = Workspace(lambda step: step)  # which only a CPU uses
    prompts, group = [list(range(5, 65)), list(range(5, 100))], 16 if ON_GPU else 2
    stops = frozenset(range(model.shape.vocab // 80))
    sampling = Sampling(None, group, 200 if ON_GPU else 6, eos_ids=stops, draft_tokens=drafts)
    sample = partial(complete, model, adapters, prompts, [1, 2], sampling, plan, workspace=workspace)

    @torch.no_grad()
    def gap(completions):
        forward, gaps = ForwardPass(model, adapters, plan), []

        def score(samples, packed):
            sampled = model.tensor([x for each in samples for x in each.logprobs], torch.float32)
            gaps.extend((forward.scores(packed).logprobs - sampled).abs().tolist())

        units = [
            (Sample(prompts[n // group], c.ids, logprobs=c.logprobs),) for n, c in enumerate(completions)
        ]
        forward.for_each_batch(units, score)
        return fmean(gaps)

    first = sample()
    graphs, before = workspace.graphs, gap(first)
    for factors in adapters[0].values():
        factors.b.detach().normal_(std=0.05)
    if ON_GPU:
        torch.cuda.empty_cache()
        torch.full((2**28,), torch.nan, device=model.device)  # spoils whatever was freed
    stale, after = gap(first), gap(sample())
    print(f"{drafts} drafts: the sampler's gap is {before:.2g}, then {after:.2g}; if stale, {stale:.2g}.")
    if graphs is None or workspace.graphs is not graphs or not (before < stale / 3 and after < stale / 3):
        sys.exit("The graphs were not kept, or the sampler and the trainer disagree.")


FAILED_CAPTURE = """
import torch
from minirlhf.sampling.graphs import cuda_capture
x = torch.ones(1, device="cuda")
try:
    cuda_capture()(lambda: (x + 1).item())
except RuntimeError:
    torch.cuda.empty_cache()
    print("A process goes on after a failed capture:", (x + 1).item() == 2, torch.rand(1, device="cuda") < 1)
"""


def check_failed_capture() -> None:
    if not ON_GPU:
        return print("Skipped: only a GPU can capture.")
    sys.exit(subprocess.run([sys.executable, "-c", FAILED_CAPTURE]).returncode)


def decode_seconds(loaded: Loaded, rows: int, timings: int = 3) -> float:
    """Returns the time of a step, of which the first, which records the graph, is no part."""
    graphs, sampling, load = seed_job.decoding(loaded.model, loaded.adapters, loaded.plan, rows, STEPS)
    taken = []
    for _ in range(1 + timings):
        load()
        taken.append(seconds(lambda: [graphs.step(rows, 1, sampling) for _ in range(STEPS)]))
    return median(taken[1:]) / STEPS


def measured_card(card: Gpu, device: torch.device, dtype: torch.dtype) -> Gpu:
    """Returns the card with the bandwidth and the matmul rate that it shows here."""
    size = 8192 if ON_GPU else 128
    left, right, product = torch.randn(3, size, size, device=device).to(dtype)
    far = torch.ones(4 * size**2, device=device)  # far larger than any cache
    product_seconds = median(seconds(lambda: torch.mm(left, right.T, out=product)) for _ in range(9))
    reading_seconds = median(seconds(far.sum) for _ in range(9))
    return card._replace(bandwidth=far.nbytes / reading_seconds, rate=2 * size**3 / product_seconds)


@torch.inference_mode()
def time_products(loaded: Loaded) -> None:
    """Prints the milliseconds of all of a step's products, with adapters and in one graph, by each way."""
    model, project = loaded.model, Decoding(loaded.model, loaded.adapters)
    ways = {p: ways_to_multiply(model.ops, p, gated=p.kind == "gate_up") for p in model.projections()}
    names = [name for name in ways[model.layers[0].o] if name not in model.products.failed]

    def milliseconds(name: str, rows: int) -> str:
        kinds = {p.kind: p for p in ways}
        inputs = {kind: trial_inputs(model, p, None, rows)[0] for kind, p in kinds.items()}

        def work() -> None:
            for projection, own in ways.items():
                own[name](inputs[projection.kind], projection.bias, project.terms[projection])

        work()
        replay = cuda_capture()(work) if ON_GPU else work
        return f"{1000 * min(seconds(replay) for _ in range(4)):.2f}"

    table = [[rows, *(milliseconds(name, rows) for name in names)] for rows in ROWS]
    print("", harness.table(["Rows", *(f"{name}, ms" for name in names)], table), sep="\n")


def time_work(name: str, card: Gpu) -> None:
    """Times the two pieces of work that `benchmarks.trace` counts, beside their estimates."""
    loaded = Loaded(name)
    model, planner, plan = loaded.model, loaded.planner, loaded.plan
    real_card = measured_card(card, model.device, model.dtype)
    estimated, bound = Speed(planner, plan, card), Speed(planner, plan, real_card)
    print(planner.describe(plan))
    for label, figures in (("Measured", real_card), (f"Assumed for the {card.name}", card)):
        print(f"{label}: {figures.bandwidth / 1e9:,.0f} GB/s and {figures.rate / 1e12:.3g} TFLOP/s")

    times = {}
    context = 0 if model.shape.delta else seed_job.ANSWER / 2
    for rows in ROWS:
        predictions = estimated.decode_step(rows, context), bound.decode_roofline(rows, context)
        try:
            with torch.inference_mode():
                times[f"Decode step, {rows} rows"] = (decode_seconds(loaded, rows), *predictions)
        except torch.OutOfMemoryError:
            print(f"{rows} rows do not fit.")
    for answers, tokens in ((8, 300), (8, 75)) if ON_GPU else ((2, 8),):  # the second may wait for the host
        train = partial(seed_job.train, ForwardPass(model, loaded.adapters, plan), answers, tokens)
        sizes = seed_job.PROMPT + answers * tokens, seed_job.PROMPT + tokens / 2
        predictions = estimated.training(*sizes), bound.training_roofline(*sizes)
        passes = [seconds(train) for _ in range(4)]
        times[f"Training pass, {answers} answers of {tokens} tokens"] = (median(passes[1:]), *predictions)
    header = ["Work", "Measured, ms", "Estimate, ms", "Roofline, ms", "Share of it"]
    table = [
        [work, *(f"{1000 * x:.3g}" for x in row), f"{row[2] / row[0]:.0%}"] for work, row in times.items()
    ]
    print("", harness.table(header, table), sep="\n")
    time_products(loaded)
