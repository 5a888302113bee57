"""How near the training pass and a decode step come to what this machine's matmul rate and bandwidth allow.

The machine is measured beside each round, since a shared one drifts. Only useful operations count.
"""

import math
from statistics import median

import numpy
import torch

from benchmarks import harness
from benchmarks.loaded import load, seconds
from minirlhf.config import PROJECTIONS
from minirlhf.model.forward import ForwardPass
from minirlhf.model.lora import TrainedAdapter, fresh_adapter
from minirlhf.model.sample import Sample
from minirlhf.sampling.batch import Feed
from minirlhf.sampling.settings import Sampling
from minirlhf.sampling.workspace import Workspace

ROWS, PROMPT, ANSWER, RANK, ROUNDS, STEPS = 16, 96, 128, 32, 9, 10


def main() -> None:
    options = harness.parser(__doc__).parse_args()
    runtime, source = load(options.model, PROMPT, ANSWER, ROWS, **harness.overrides(options))
    model, shape, gpu = runtime.model, source.shape, runtime.model.device.type == "cuda"
    adapter = TrainedAdapter(fresh_adapter(shape, PROJECTIONS, RANK, 2 * RANK, 0), model.device)
    linear = shape.layers * sum(map(math.prod, shape.projections().values()))
    lora, head = len(adapter.parameters), shape.vocab * shape.width
    per_key = 4 * shape.layers * shape.heads * shape.head_size  # operations for one query and one key

    answers = min(ROWS, (runtime.plan.micro_batch_tokens - PROMPT) // ANSWER)
    samples = [(Sample(list(range(PROMPT)), list(range(n, n + ANSWER))),) for n in range(answers)]
    scored, tokens = answers * ANSWER, answers * ANSWER + PROMPT - 1
    keys_seen = PROMPT**2 / 2 + scored * (PROMPT + ANSWER / 2)
    # Forward and backward: frozen weights take two products, the adapter and attention three.
    training_operations = tokens * (4 * linear + 6 * lora) + scored * 4 * head + 3 * per_key * keys_seen

    def train() -> None:
        forward = ForwardPass(model, [adapter.factors], runtime.plan)
        forward.for_each_batch(samples, lambda _, packed: forward.scores(packed).logprobs.sum().backward())

    with torch.inference_mode():
        sampling = Sampling(source.tokenizer, ROWS, ANSWER)
        graphs = Workspace().prepare(model, [adapter.factors], runtime.plan, ROWS, PROMPT + ANSWER, STEPS)
        cache, own = graphs.batch.cache, (ANSWER - STEPS) // 2
        prompt = cache.allocate(PROMPT)
        kv_slots = [numpy.concatenate([prompt, cache.allocate(own + STEPS)]) for _ in range(ROWS)]
        feeds = [Feed([1], PROMPT + own, PROMPT + own, row, torch.rand(STEPS).numpy()) for row in kv_slots]
    decode_operations = ROWS * (2 * (linear + lora + head) + per_key * (PROMPT + ANSWER / 2))
    cached = 2 * shape.layers * shape.kv_heads * shape.head_size * (PROMPT + ROWS * ANSWER / 2)
    decode_bytes = model.lm_head.itemsize * (linear + head) + model.dtype.itemsize * (lora + cached)

    @torch.inference_mode()
    def decode() -> float:
        """In the middle of the answers."""
        graphs.batch.load(feeds, ROWS)
        return seconds(lambda: [graphs.step(ROWS, 1, sampling) for _ in range(STEPS)]) / STEPS

    size = 8192 if gpu else 2048
    left, right, product = torch.randn(3, size, size, device=model.device).to(model.dtype)
    far = torch.ones(2**27, device=model.device)  # far larger than any cache
    products = [  # the faster counts
        lambda: torch.mm(left, right.T, out=product),
        lambda: model.ops.matmul(left, right, True, product, False),
    ]
    train(), decode()
    rounds = []
    for _ in range(ROUNDS):
        rate = 2 * size**3 / min(median(seconds(way) for _ in range(5)) for way in products)
        bandwidth = far.nbytes / median(seconds(far.sum) for _ in range(5))
        bound, taken = max(decode_operations / rate, decode_bytes / bandwidth), decode()
        reached = training_operations / seconds(train)
        rounds.append(
            (rate / 1e9, bandwidth / 1e9, reached / 1e9, reached / rate, taken, bound, bound / taken)
        )
    rate, bandwidth, reached, share, taken, bound, decode_share = map(median, zip(*rounds))
    print(f"{options.model} on {harness.machine()}, {model.dtype}, {model.ops.name}; medians of {ROUNDS}")
    print(f"Matmul: {rate:.0f} GFLOP/s. Memory: {bandwidth:.1f} GB/s.\n")
    rows = [
        [f"Training pass, {tokens} tokens", f"{reached:.0f} GFLOP/s", f"{rate:.0f} GFLOP/s", f"{share:.0%}"],
        [
            f"Decode step, {ROWS} rows",
            f"{taken * 1e3:.1f} ms",
            f"{bound * 1e3:.1f} ms",
            f"{decode_share:.0%}",
        ],
    ]
    print(harness.table(["Work", "Measured", "Limit", "Share of the limit"], rows))


if __name__ == "__main__":
    main()
