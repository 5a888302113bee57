"""The keys of `minirlhf eval`."""

from dataclasses import dataclass, field

from minirlhf.config.data import TaskConfig
from minirlhf.config.peers import takes_peer_keys


@takes_peer_keys
@dataclass(frozen=True, kw_only=True)
class EvalConfig(TaskConfig):
    output_dir: str = "runs/eval"
    temperature: float = 0.0
    adapters: list[str] | dict[str, str] = field(default_factory=list)  # folders, or name: folder
    include_base: bool = True
    include_trained: bool = False  # also score the prompts that an adapter was trained on
    correct_threshold: float | None = None  # where no reward says what is correct: a reward above this is
    bootstrap_samples: int = 2000
    swap_control: bool = True  # ask again with evidence, images or tool results swapped between rows

    def check(self) -> None:
        super().check()
        self.at_least(100, "bootstrap_samples")
