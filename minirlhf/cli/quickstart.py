"""`minirlhf quickstart`: configs/quickstart.yaml, from any folder, with its result spelt out."""

import dataclasses
import json
from collections.abc import Sequence
from pathlib import Path

from minirlhf.config.loading import load_config
from minirlhf.grpo import GRPOConfig, train

SAMPLES = Path(__file__).parents[1] / "samples"  # links to configs/ in a checkout, copies in a wheel
USAGE = "usage: minirlhf quickstart [key=value ...]"


def main(argv: Sequence[str]) -> None:
    config = load_config(GRPOConfig, [str(SAMPLES / "quickstart.yaml"), *argv], usage=USAGE)
    if config.dataset_path == "configs/quickstart.csv":
        config = dataclasses.replace(config, dataset_path=str(SAMPLES / "quickstart.csv"))
    folder = train(config)
    if (log := folder / "eval.jsonl").exists():
        first, *_, last = map(json.loads, log.read_text().splitlines())
        print(
            f"Held-out reward: {first['eval_reward']:.2f} before, {last['eval_reward']:.2f} after. "
            f"The best constant answer scores {last['eval_best_constant_reward']:.2f}.\n"
            f"Try it (in a checkout, with ./run for minirlhf):\n"
            f"  minirlhf generate --model {folder} --prompt 'Which is an animal: cup, owl, sock?' "
            "temperature=0 max_completion_length=3"
        )
