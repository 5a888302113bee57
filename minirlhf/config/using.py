"""The keys of the commands that use a trained model: `eval`, `generate` and `export`."""

from dataclasses import dataclass, field
from typing import Annotated, Literal

from pydantic import Field, NonNegativeFloat

from minirlhf.config.data import TaskConfig
from minirlhf.config.model import SamplingConfig
from minirlhf.config.peers import takes_peer_keys
from minirlhf.config.types import check_types, parse_bytes
from minirlhf.errors import UserError


@takes_peer_keys
@dataclass(frozen=True, kw_only=True)
class EvalConfig(TaskConfig):
    output_dir: str = "runs/eval"
    temperature: NonNegativeFloat = 0.0
    adapters: list[str] | dict[str, str] = field(default_factory=list)  # folders, or name: folder
    include_base: bool = True
    include_trained: bool = False  # also score the prompts that an adapter was trained on
    correct_threshold: float | None = None  # where no reward says what is correct: a reward above this is
    bootstrap_samples: Annotated[int, Field(ge=100)] = 2000
    swap_control: bool = True  # ask again with evidence, images or tool results swapped between rows


@takes_peer_keys
@dataclass(frozen=True, kw_only=True)
class GenerateConfig(SamplingConfig):
    prompt: str | None = None
    dataset_path: str | None = None
    dataset_config: str | None = None
    dataset_train_split: str = "train"  # the split to answer
    output_path: str | None = None  # JSON Lines; unset: standard output


@takes_peer_keys
@dataclass(frozen=True, kw_only=True)
class ExportConfig:
    sft_model_path: str = ""  # the adapter to merge
    output_dir: str = ""  # a new folder, or a new file whose name ends in .gguf
    model_name: str = ""  # unset: the base that the adapter names
    # Unset: the smallest that keeps the fine-tune. q8_0 is for GGUF alone.
    dtype: Literal["bfloat16", "float16", "float32", "q8_0"] | None = None
    merge_into: Literal["auto", "original", "nf4"] = "auto"  # auto: the weights that training saw
    max_shard_size: str = "2GiB"
    prompt_template: str | None = None  # for an adapter that records none, such as PEFT's

    def __post_init__(self) -> None:
        llama_cpp_names = {"bf16": "bfloat16", "f16": "float16", "f32": "float32"}
        object.__setattr__(self, "dtype", llama_cpp_names.get(str(self.dtype).lower(), self.dtype))
        check_types(self)
        parse_bytes(self.max_shard_size, "max_shard_size")
        for key in ("sft_model_path", "output_dir"):
            if not getattr(self, key):
                raise UserError(f"{key} is missing. Run: minirlhf export --adapter FOLDER --output FOLDER")
