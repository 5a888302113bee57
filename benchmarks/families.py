"""The memory plan against the measured peak, for a random model of each newer family.

The models are wide enough that the work outweighs the interpreter. Each job runs in a process of its own.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

from tests import tiny
from tests.tiny_families import FULL, SLIDING, TEXT, write_family

MOST_ERROR = 0.2
SIZES = {
    "hidden_size": 256,
    "intermediate_size": 768,
    "head_dim": 64,
    "num_hidden_layers": 8,
    "layer_types": None,
}
SIZES |= {"linear_key_head_dim": 64, "linear_value_head_dim": 64, "linear_num_value_heads": 8}
OWN_SIZES = {
    "gemma4_text": {"layer_types": [SLIDING, FULL] * 4, "num_kv_shared_layers": 4, "global_head_dim": 128}
}
JOBS = {
    "sft": ["batch_size=8", "micro_batch_tokens=4096"],
    "grpo": [
        "batch_size=128",
        "num_generations=16",
        "max_completion_length=8",
        "reward_funcs=[reward.py:first]",
    ],
}


def measure(folder: Path, family: str, stage: str) -> tuple[int, int]:
    """Returns the planned and the measured peak, in bytes."""
    model = write_family(folder / family, family, **SIZES | OWN_SIZES.get(family, {}))
    rows = [{"prompt": f"{number} " + "#" * 240, "completion": "%" * 250} for number in range(8)]
    (folder / "rows.json").write_text(json.dumps(rows))
    (folder / "reward.py").write_text(
        "def first(completion_ids, **_):\n    return [i[0] for i in completion_ids]\n"
    )
    run = folder / f"{family}-{stage}"
    keys = [
        f"model_name={model}",
        "dataset_path=rows.json",
        f"output_dir={run}",
        "max_steps=1",
        "test_size=0",
        "lora_r=8",
    ]
    subprocess.run(
        [sys.executable, "-m", "minirlhf", stage, *keys, *JOBS[stage]],
        cwd=folder,
        check=True,
        capture_output=True,
    )
    step = tiny.read_lines(run / "metrics.jsonl")[-1]
    return step["memory/planned"], step["memory/peak"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--families", nargs="+", choices=list(TEXT), default=list(TEXT))
    parser.add_argument("--stages", nargs="+", choices=list(JOBS), default=list(JOBS))
    options, worst = parser.parse_args(), 0.0
    print("| Family | Stage | Planned MiB | Peak MiB | Error |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        for family in options.families:
            for stage in options.stages:
                planned, peak = measure(Path(scratch), family, stage)
                worst = max(worst, abs(planned / peak - 1))
                print(
                    f"| {family} | {stage} | {planned >> 20} | {peak >> 20} | {planned / peak - 1:+.0%} |",
                    flush=True,
                )
    sys.exit(worst > MOST_ERROR)


if __name__ == "__main__":
    main()
