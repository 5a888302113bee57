"""How llama.cpp wants a family's model in a GGUF file. A file in families/ says so in `gguf(shape)`.

exporting/gguf_weights.py writes what every decoder has. A family's form holds only what it adds to that.
"""

import importlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from minirlhf.errors import UserError
from minirlhf.files import read_json
from minirlhf.plan.architecture import Architecture
from minirlhf.plan.rope import Llama3, Yarn

Tensor = Any  # torch's, whose methods need no import
Setting = int | float | bool | str | list[int] | list[bool]
Convert = Callable[[Any, str, Tensor], dict[str, Tensor]]  # first takes the family's own `Architecture`


def unchanged(shape: Architecture, name: str, tensor: Tensor) -> dict[str, Tensor]:
    return {name: tensor}


@dataclass(frozen=True)
class GgufForm:
    architecture: str  # llama.cpp's name for it
    settings: Mapping[str, Setting] = field(default_factory=dict)  # without the architecture's prefix
    # Returns the tensors that one of ours becomes, before rounding. Their names may be transformers' or
    # llama.cpp's. It must also run on tensors that have a size and no values.
    convert: Convert = unchanged
    in_fp32: tuple[str, ...] = ()  # how the names end of matrices that llama.cpp takes in nothing else
    has_windows: bool = False  # llama.cpp follows the layers' sliding windows
    has_llama3_rope: bool = False
    rope_divisors: Sequence[float] = ()  # one for each of RoPE's frequencies


def read_gguf_form(folder: Path, shape: Architecture) -> GgufForm:
    """Returns the form of the model in this folder. It refuses one that llama.cpp would get wrong."""
    family = read_json(folder / "config.json")["model_type"].removesuffix("_text")
    module = importlib.import_module(f"minirlhf.plan.families.{family}")
    refuse_if(not hasattr(module, "gguf"), f"the family {family}")
    form: GgufForm = module.gguf(shape)
    scaling = shape.rope_scaling
    refuse_if(isinstance(scaling, Llama3) and not form.has_llama3_rope, "Llama 3's RoPE in this family")
    if isinstance(scaling, Yarn):
        is_usual = scaling.truncate and (scaling.fast, scaling.slow) == (32, 1)
        refuse_if(not is_usual, "YaRN with a beta_fast, beta_slow or truncate of its own")
    return form


def refuse_if(is_so: object, what: str) -> None:
    if is_so:
        raise UserError(f"a GGUF file cannot hold this model: llama.cpp lacks {what}. Export a folder.")
