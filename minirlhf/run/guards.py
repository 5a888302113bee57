"""Warnings for a run that is going nowhere, each with its remedy, within its first steps."""

import math
import threading
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from statistics import fmean
from typing import NamedTuple

import torch

from minirlhf.errors import notice, warn
from minirlhf.rewards.score import Score

REPEAT_AFTER = 200  # further bad readings in a row
SOLVED_SHARE = 0.75  # of a rollout's completions
SOLVED = (
    "The task is solved for the latest prompts: {:.0%} of their completions get the top score, and each "
    "group agrees. If that lasts, further steps will change little, so stop there or add harder prompts."
)


class Guard(NamedTuple):
    is_bad: Callable[[float], bool]
    patience: int  # bad readings in a row
    message: str


GUARDS = {
    "equal_groups": Guard(
        lambda share: share == 1,
        2,
        "all rewards are equal within every group, so there is nothing to learn from. Read "
        "completions.jsonl; give partial credit, raise temperature or num_generations, or run SFT first.",
    ),
    "truncated": Guard(
        lambda share: share > 0.5,
        2,
        "most completions are cut off ({:.0%}). Raise max_completion_length, or set stop_strings; "
        "if the model never ends its answers, check the prompt template or run SFT first.",
    ),
    "kl": Guard(
        lambda kl: kl > 1,
        2,
        "the KL to the reference is running away ({:.3g} a token). Lower learning_rate, or raise beta.",
    ),
    "sampler_gap": Guard(
        lambda gap: gap > 0.2,
        1,
        "the sampler and the training pass disagree by {:.3g} a token, far more than rounding explains, so "
        "the gradient is for another policy than the one that sampled. Set disable_dropout: true; if it is "
        "set, try kernels: formula, and check any change that you made to the model's code.",
    ),
    "gpu_utilization": Guard(
        lambda percent: percent < 20,
        3,
        "the GPU is mostly idle ({:.0f}% busy). See the seconds/ keys of metrics.jsonl: speed up the reward "
        "functions, or raise generation_batch_size or batch_size. A job this small may do as well on a CPU.",
    ),
}


class Guards:
    def __init__(self) -> None:
        self.streaks: Counter[str] = Counter()
        self._lowest, self._highest = math.inf, -math.inf  # of all rewards so far
        self._solved_share = 0.0  # in the latest rollout

    def watch_scores(self, scores: Sequence[Score]) -> None:
        """Takes a rollout's scores, which tell a task that is solved from one that is too hard."""
        rewards = [score.reward for score in scores if score.reward is not None]
        self._lowest = min([self._lowest, *rewards])
        self._highest = max([self._highest, *rewards])

        def is_solved(score: Score) -> bool:
            if score.correct is not None:
                return score.correct
            return score.reward == self._highest and self._highest > self._lowest

        self._solved_share = fmean(map(is_solved, scores))

    def watch(self, metrics: Mapping[str, float | None]) -> None:
        for key, guard in GUARDS.items():
            value = metrics.get(key)
            if value is None:
                continue
            self.streaks[key] = self.streaks[key] + 1 if guard.is_bad(value) else 0
            if self.streaks[key] % REPEAT_AFTER != guard.patience:
                continue
            if key == "equal_groups" and self._solved_share >= SOLVED_SHARE:
                notice(SOLVED.format(self._solved_share))
            else:
                warn(guard.message.format(value))


class GpuMeter:
    """How busy the GPU is. NVML reports only the last fraction of a second, so a thread keeps asking."""

    def __init__(self, device: torch.device, seconds: float = 1.0) -> None:
        self.readings: list[int] = []
        self.closed = threading.Event()
        if device.type == "cuda":
            threading.Thread(target=self._read, args=(device, seconds), daemon=True).start()

    def take(self) -> dict[str, float]:
        """Returns the mean since the last call, if there has been a reading."""
        readings, self.readings = self.readings, []
        return {"gpu_utilization": fmean(readings)} if readings else {}

    def _read(self, device: torch.device, seconds: float) -> None:
        try:
            import pynvml

            pynvml.nvmlInit()
            # By UUID, since CUDA_VISIBLE_DEVICES renumbers the GPUs for CUDA but not for NVML.
            gpu = pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{torch.cuda.get_device_properties(device).uuid}")
            while not self.closed.wait(seconds):
                self.readings.append(pynvml.nvmlDeviceGetUtilizationRates(gpu).gpu)
        except Exception as error:  # no driver library, or a MIG slice
            notice(f"The GPU's use cannot be read ({error}), so an idle GPU will not be noticed.")
