"""The keys of a model and of sampling from it. Keys take TRL's names where they mean the same."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from minirlhf.config.checked import Checked
from minirlhf.config.peers import takes_peer_keys
from minirlhf.config.types import BOOLEANS, Function, parse_bytes
from minirlhf.errors import UserError


@dataclass(frozen=True, kw_only=True)
class ModelConfig(Checked):
    """The model, how prompts are shown to it, and where it runs."""

    model_name: str = ""  # a folder or a hub name; may be left out when an adapter names its base
    sft_model_path: str | None = None  # an earlier stage's adapter, or a full model
    use_4bit: bool | None = None  # NF4 base, double quantised; unset: as the earlier stage, else off
    bf16: bool | None = None  # 16-bit compute (fp16 on GPUs without bf16); unset: where it is faster
    device: Literal["auto", "cpu", "cuda"] = "auto"
    kernels: Literal["auto", "formula"] = "auto"  # "formula" runs plain PyTorch only
    cuda_graphs: bool = True  # replay decoding steps as CUDA graphs
    share_prefixes: bool = True  # compute a prefix that several prompts share once; never changes the maths
    memory_limit: str | None = None  # caps the memory plan, such as "10GiB"
    prompt_template: str | None = None  # wraps text prompts at {prompt}; unset: as the earlier stage
    use_chat_template: bool | None = None  # send text prompts as a user turn; unset: if there is one
    chat_template_path: str | None = None  # a Jinja file, or a model, whose chat template to use
    chat_template: str | None = None  # the same as text; unset: as the earlier stage, else the model's
    chat_template_kwargs: dict[str, Any] | None = None  # its variables; unset: as the earlier stage
    system_prompt: str | None = None  # first turn of every chat that has no system turn
    min_pixels: int | None = None  # a smaller image is enlarged; unset: as the earlier stage or the model
    max_pixels: int | None = None  # a larger image is shrunk; unset: as the earlier stage or the model
    seed: int = 42

    def check(self) -> None:
        super().check()
        self.at_least(0, "seed")
        self.at_least(1, "min_pixels", "max_pixels")
        if self.min_pixels and self.max_pixels:
            self.expect("min_pixels", self.min_pixels <= self.max_pixels, "at most max_pixels")
        if self.memory_limit is not None:
            parse_bytes(self.memory_limit)
        if self.chat_template and not re.search(r"\{%[-+ ]*for\b", self.chat_template):
            raise UserError(
                "chat_template must be Jinja that loops over messages. For a file, set chat_template_path."
            )
        if self.chat_template and self.chat_template_path:
            raise UserError("chat_template and chat_template_path are both set. Keep one of them.")
        if self.prompt_template and self.prompt_template.count("{prompt}") != 1:
            raise UserError("prompt_template must hold {prompt} exactly once, where the question goes.")
        if variables := self.chat_template_kwargs:
            for name in variables.keys() & {"messages", "add_generation_prompt", "tools"}:
                raise UserError(f"chat_template_kwargs sets {name}, which minirlhf fills in. Remove it.")
            typed = {name: _template_value(value) for name, value in variables.items()}
            object.__setattr__(self, "chat_template_kwargs", typed)


def _template_value(value: Any) -> Any:
    """Returns a switch or a number as one. A file gives them as text, and to Jinja "false" is true."""
    if not isinstance(value, str):
        return value
    if re.fullmatch(r"-?(0|[1-9][0-9]{0,17})(\.[0-9]+)?", value):
        return json.loads(value)
    return BOOLEANS.get(value.lower(), value)


@dataclass(frozen=True, kw_only=True)
class ToolConfig(ModelConfig):
    """What the model may call. SFT only shows it the tools' descriptions."""

    tools: list[Function] = field(default_factory=list)  # path/to/file.py:function; run with your rights
    environment_factory: Function | Mapping[str, Function] | None = None  # path/to/file.py:Class


@dataclass(frozen=True, kw_only=True)
class SamplingConfig(ToolConfig):
    """How completions are drawn. Nothing but the EOS ids is taken from generation_config.json."""

    prompt_column: str = "prompt"
    max_prompt_length: int | None = None  # a longer prompt is left out and reported, never cut
    max_completion_length: int = 512
    num_generations: int = 1  # completions per prompt
    temperature: float = 1.0  # 0 is greedy
    top_p: float = 1.0
    top_k: int = 0  # 0 keeps every token
    min_p: float = 0.0  # drop tokens less likely than this share of the likeliest
    draft_tokens: int | None = None  # guesses that a step checks; unset: where they pay; 0: never
    stop_strings: list[str] = field(default_factory=list)  # end a completion, and stay in its text
    eos_token_ids: list[int] = field(default_factory=list)  # besides the model's own
    max_tool_calling_iterations: int | None = None  # replies to the model in an episode; unset: no limit
    tool_timeout: float = 60.0  # seconds that one call of a tool or an environment may take
    tool_threads: int = 64  # rows whose tools run at one time; 0 runs them on the main thread

    def check(self) -> None:
        super().check()
        self.at_least(1, "max_prompt_length", "max_completion_length", "num_generations")
        self.at_most(2**16, "num_generations")
        self.at_least(0, "temperature", "top_k")
        self.at_least(0, "max_tool_calling_iterations", "tool_threads")
        self.expect("tool_timeout", 0 < self.tool_timeout <= 1e6, "above 0 and at most 1e6")
        self.expect("top_p", 0 < self.top_p <= 1, "above 0 and at most 1")
        self.expect("min_p", 0 <= self.min_p <= 1, "from 0 to 1")
        self.expect("draft_tokens", 0 <= (self.draft_tokens or 0) <= 16, "from 0 to 16")
        self.expect("stop_strings", all(self.stop_strings), "free of empty strings")
        self.expect("eos_token_ids", all(i >= 0 for i in self.eos_token_ids), "token ids")


@takes_peer_keys
@dataclass(frozen=True, kw_only=True)
class GenerateConfig(SamplingConfig):
    prompt: str | None = None
    dataset_path: str | None = None
    dataset_config: str | None = None
    dataset_train_split: str = "train"  # the split to answer
    output_path: str | None = None  # JSON Lines; unset: standard output
