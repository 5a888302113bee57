"""What a reward function gets as `trainer_state`: the fields of transformers' TrainerState."""

import json
import math
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from minirlhf.config import TrainConfig


@dataclass
class TrainerState:
    global_step: int = 0
    max_steps: int = 1
    num_train_epochs: int = 1
    train_batch_size: int | None = None
    logging_steps: int = 1
    eval_steps: int = 0
    save_steps: int = 0
    is_world_process_zero: bool = field(default_factory=lambda: os.environ.get("RANK", "0") == "0")
    is_local_process_zero: bool = field(default_factory=lambda: os.environ.get("LOCAL_RANK", "0") == "0")
    # These keep the values that they have in a TRL run that does not ask for them.
    num_input_tokens_seen: int = 0
    total_flos: float = 0.0
    best_metric: None = None
    best_global_step: None = None
    best_model_checkpoint: None = None
    is_hyper_param_search: bool = False
    trial_name: None = None
    trial_params: None = None
    stateful_callbacks: dict[str, Any] = field(default_factory=dict)
    metrics_file: Path | None = None
    epoch_steps: float = 1.0  # the optimizer steps that one pass over the prompts takes

    @property
    def epoch(self) -> float:
        return self.global_step / self.epoch_steps

    @property
    def log_history(self) -> list[dict[str, Any]]:
        """The lines of metrics.jsonl so far."""
        if self.metrics_file is None or not self.metrics_file.is_file():
            return []
        *whole_lines, _ = self.metrics_file.read_text(encoding="utf-8").split("\n")
        return [json.loads(line) for line in whole_lines]

    def begin(self, config: TrainConfig, total_steps: int, epoch_steps: float) -> None:
        self.max_steps = total_steps
        self.epoch_steps = epoch_steps
        self.num_train_epochs = math.ceil(
            total_steps / epoch_steps if config.max_steps else config.num_epochs
        )
        self.train_batch_size = config.batch_size
        every = config.intervals(total_steps, math.ceil(epoch_steps))
        self.logging_steps, self.eval_steps, self.save_steps = every
        self.metrics_file = Path(config.output_dir, "metrics.jsonl")
