"""Times the host's share of a training pass. It needs no GPU.

The CUDA code runs on a CPU with Triton's launches stubbed. The model has Mistral-7B's 32 layers and two
adapters, but is so narrow that arithmetic takes no time: what is left is Python and PyTorch's dispatch.
"""

import argparse
import contextlib
import os
import subprocess
import sys
import time
from pathlib import Path
from statistics import median
from unittest import mock

NARROW = {"hidden_size": 8, "intermediate_size": 8, "vocab_size": 128}
NARROW |= {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 8}


TURNS = 15


def serve() -> None:
    """For each line of its input, prints the CPU seconds of a pass, and of one that casts the adapters."""
    import torch
    from triton.runtime.jit import JITFunction

    from benchmarks import seed_job
    from minirlhf.kernels import cuda
    from minirlhf.model.forward import ForwardPass
    from minirlhf.plan.memory import Plan

    torch.set_num_threads(1)
    torch.set_flush_denormal(True)  # a stubbed kernel's output holds anything
    torch.backends.mkldnn.enabled = False  # which takes long to set up a product
    with (
        mock.patch.object(JITFunction, "run", lambda *_, **__: None),
        mock.patch.multiple(seed_job, PROMPT=2, TRAINED_RANK=1, FROZEN_RANK=2),
    ):
        shape = seed_job.architecture(**NARROW)
        model = seed_job.random_model(shape, cuda.backend(), torch.device("cpu"), torch.bfloat16)
        adapters = seed_job.random_adapters(model)
        plan = Plan(8192, hold_expanded=True, logit_chunk=1024)
        seed_job.apply_plan(model, plan)
        for _ in sys.stdin:
            start = time.process_time()
            forward = ForwardPass(model, adapters, plan)
            seed_job.train(forward, tokens=1)
            middle = time.process_time()
            seed_job.train(forward, tokens=1)
            print(time.process_time() - middle, middle - start, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkouts", nargs="*", type=Path, default=[Path()], help="the commits to compare")
    checkouts = parser.parse_args().checkouts
    command = [sys.executable, "-c", f"import runpy; runpy.run_path({__file__!r})['serve']()"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    variables = os.environ | {"PYTHONPATH": "."}
    with contextlib.ExitStack() as stack:
        sides = [
            stack.enter_context(subprocess.Popen(command, cwd=c, env=variables, **pipes)) for c in checkouts
        ]
        times = [[] for _ in sides]
        for _ in range(TURNS):  # they take turns, so that a busy machine slows them alike
            for side, own in zip(sides, times):
                print(file=side.stdin)
                own.append([1000 * float(word) for word in side.stdout.readline().split()] or sys.exit(1))
    for checkout, own in zip(checkouts, times):
        later, first = (median(column) for column in zip(*own))
        print(f"{checkout}: {later:.0f} ms of CPU a pass; {first:.0f} ms for a step's first, with its casts")


if __name__ == "__main__":
    main()
