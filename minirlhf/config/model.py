"""The keys of a model and of sampling from it. Keys take TRL's names where they mean the same."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt

from minirlhf.config.checked import Checked, Share
from minirlhf.config.types import BOOLEANS, Function, parse_bytes
from minirlhf.errors import UserError

MAX_GROUP_SIZE = 2**16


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
    min_pixels: PositiveInt | None = None  # a smaller image is enlarged; unset: as the earlier stage or model
    max_pixels: PositiveInt | None = None  # a larger image is shrunk; unset: as the earlier stage or model
    seed: NonNegativeInt = 42

    def check(self) -> None:
        super().check()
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
    max_prompt_length: PositiveInt | None = None  # a longer prompt is left out and reported, never cut
    max_completion_length: PositiveInt = 512
    num_generations: Annotated[int, Field(ge=1, le=MAX_GROUP_SIZE)] = 1  # completions per prompt
    temperature: NonNegativeFloat = 1.0  # 0 is greedy
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    top_k: NonNegativeInt = 0  # 0 keeps every token
    min_p: Share = 0.0  # drop tokens less likely than this share of the likeliest
    draft_tokens: Annotated[int, Field(ge=0, le=16)] | None = None  # guesses; unset: where they pay; 0: none
    stop_strings: list[str] = field(default_factory=list)  # end a completion, and stay in its text
    eos_token_ids: list[NonNegativeInt] = field(default_factory=list)  # besides the model's own
    max_tool_calling_iterations: NonNegativeInt | None = None  # replies to the model; unset: no limit
    tool_timeout: Annotated[float, Field(gt=0, le=1e6)] = 60.0  # seconds for a tool's or environment's call
    tool_threads: NonNegativeInt = 64  # rows whose tools run at one time; 0 runs them on the main thread

    def check(self) -> None:
        super().check()
        self.expect("stop_strings", all(self.stop_strings), "free of empty strings")
