"""Every setting, with its default and its valid range. `loading.py` reads them from files. No torch."""

from minirlhf.config.data import EPISODE_MODEL, DataConfig, EpisodeConfig, TaskConfig
from minirlhf.config.methods import METHODS, DistillConfig, DPOConfig, GRPOConfig, RolloutConfig, SFTConfig
from minirlhf.config.model import ModelConfig, SamplingConfig, ToolConfig
from minirlhf.config.policy import PROJECTIONS, AdapterConfig, PolicyConfig
from minirlhf.config.run import RunConfig, TrainConfig
from minirlhf.config.types import parse_bytes
from minirlhf.config.using import EvalConfig, ExportConfig, GenerateConfig

__all__ = [
    "EPISODE_MODEL",
    "METHODS",
    "PROJECTIONS",
    "AdapterConfig",
    "DPOConfig",
    "DataConfig",
    "DistillConfig",
    "EpisodeConfig",
    "EvalConfig",
    "ExportConfig",
    "GRPOConfig",
    "GenerateConfig",
    "ModelConfig",
    "PolicyConfig",
    "RolloutConfig",
    "RunConfig",
    "SFTConfig",
    "SamplingConfig",
    "TaskConfig",
    "ToolConfig",
    "TrainConfig",
    "parse_bytes",
]
