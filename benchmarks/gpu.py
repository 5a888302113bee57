"""On a GPU: the tests that need one, then the text benchmarks. Prints the tables for docs/benchmarks.md.

Without --model it uses random weights in Mistral-7B's shape. A part that fails does not stop the rest.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks import harness
from benchmarks.real_size import write_random_model

TESTS = ["tests/kernels", "tests/model", "tests/rollout"]
BENCHMARKS = ["grpo", "sft_dpo", "eval", "sampling", "limits", "growth"]


def main() -> None:
    import torch

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model")
    parser.add_argument("--data", type=Path, default=harness.ROOT.parent / "shared" / "data")
    parser.add_argument("--parts", nargs="+", choices=["tests", *BENCHMARKS], default=["tests", *BENCHMARKS])
    parser.add_argument("--allow-cpu", action="store_true", help="to try this command itself")
    options = parser.parse_args()
    if not torch.cuda.is_available() and not options.allow_cpu:
        sys.exit("There is no usable GPU here. `minirlhf doctor` says why.")
    failed = []
    with tempfile.TemporaryDirectory() as scratch:
        model = options.model or write_random_model(options.data / "mistral-7b-v0.3", Path(scratch))
        for part in options.parts:
            print(f"\n## {part}\n", flush=True)
            benchmark = [f"benchmarks.{part}", "--model", str(model), "--data", str(options.data.absolute())]
            command = [sys.executable, "-m", *(["pytest", "-q", *TESTS] if part == "tests" else benchmark)]
            if subprocess.run(command, cwd=harness.ROOT).returncode:
                failed.append(part)
    if failed:
        sys.exit(f"Failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
