"""A merged model as one GGUF file: its shape and its tensors, as llama.cpp names and orders them.

The header gives every tensor's place, so it is written first, and each tensor goes there once it is merged.
"""

import dataclasses
import math
import os
from contextlib import closing
from pathlib import Path

import gguf
import numpy as np
import torch
from gguf import GGUFValueType
from torch import Tensor

from minirlhf.exporting.gguf_tokenizer import GgufTokenizer
from minirlhf.exporting.merge import Gap, Merge
from minirlhf.exporting.rounding import Q8_BLOCK, rounded
from minirlhf.model.rotary import rope_frequencies
from minirlhf.plan.architecture import Architecture
from minirlhf.plan.gguf_form import GgufForm, Setting
from minirlhf.plan.rope import Llama3, Yarn

TYPES = {"float32": "F32", "float16": "F16", "bfloat16": "BF16", "q8_0": "Q8_0"}
DIVISORS = "rope_freqs.weight"  # llama.cpp divides each of RoPE's plain frequencies by its entry here


def write_gguf(path: Path, merge: Merge, form: GgufForm, tokenizer: GgufTokenizer, dtype: str) -> Gap | None:
    shape = merge.shape
    architecture = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == form.architecture)
    their_names = gguf.get_tensor_name_map(architecture, shape.layers)

    def converted(name: str, tensor: Tensor) -> dict[str, Tensor]:
        parts = {} if name.startswith("visual.") else form.convert(shape, name, tensor)
        return {their_names.get_name(key, (".weight", ".bias")) or key: part for key, part in parts.items()}

    def dtype_of(name: str, tensor: Tensor) -> str:
        if tensor.dim() == 1 or name.endswith(form.in_fp32):
            return "float32"  # llama.cpp takes norms and biases in nothing else
        return "float16" if dtype == "q8_0" and tensor.shape[-1] % Q8_BLOCK else dtype

    divisors = _rope_divisors(shape, form)
    listed = dict(divisors)
    for name, size in merge.sizes.items():
        listed |= converted(name, torch.empty(size, device="meta"))
    starts: dict[str, int] = {}  # after the header
    end = 0
    with closing(gguf.GGUFWriter(path, form.architecture)) as writer:
        writer.add_name(path.stem)
        file_type = "ALL_F32" if dtype == "float32" else f"MOSTLY_{TYPES[dtype]}"
        writer.add_file_type(gguf.LlamaFileType[file_type])
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        for key, value in (_settings(shape, form) | dict(form.settings)).items():
            value_type = GGUFValueType.UINT32 if type(value) is int else GGUFValueType.get_type(value)
            writer.add_key_value(f"{form.architecture}.{key}", value, value_type)
        tokenizer.add_to(writer)
        for name, tensor in listed.items():
            kind = gguf.GGMLQuantizationType[TYPES[dtype_of(name, tensor)]]
            in_bytes = gguf.quant_shape_to_byte_shape(tensor.shape, kind)
            writer.add_tensor_info(name, in_bytes, np.dtype(np.uint8), math.prod(in_bytes), raw_dtype=kind)
            starts[name] = end
            end += writer.ggml_pad(math.prod(in_bytes), writer.data_alignment)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
    header = writer.ggml_pad(path.stat().st_size, writer.data_alignment)

    # Not the library's own writing of tensors, which does not notice when a disk takes only a part.
    with open(path, "r+b") as file:

        def put(name: str, tensor: Tensor) -> Tensor:
            stored = rounded(name, tensor, dtype_of(name, tensor))
            file.seek(header + starts.pop(name))
            file.write(stored.view(torch.uint8).numpy().data)
            file.write(bytes(-stored.nbytes % writer.data_alignment))
            return stored

        def store(name: str, tensor: Tensor) -> Tensor:
            stored = tensor
            for their_name, part in converted(name, tensor).items():
                stored = put(their_name, part)
                if part is not tensor:  # the measuring pass needs it in our own order
                    stored = rounded(name, tensor, dtype_of(their_name, part))
            return stored

        gap = merge.write(store)
        for name, tensor in divisors.items():
            put(name, tensor)
    if starts or os.path.getsize(path) != header + end:
        raise OSError(f"{os.path.getsize(path):,} of its {header + end:,} bytes were written")
    return gap


def context_length(shape: Architecture, form: GgufForm) -> int:
    """Returns the longest text on which llama.cpp agrees with us. It gives most families no window."""
    return min([shape.max_positions, *([] if form.has_windows else filter(None, shape.windows))])


def _settings(shape: Architecture, form: GgufForm) -> dict[str, Setting]:
    settings: dict[str, Setting] = {
        "vocab_size": shape.vocab,
        "context_length": context_length(shape, form),
        "embedding_length": shape.width,
        "feed_forward_length": shape.mlp_width,
        "block_count": shape.layers,
        "attention.head_count": shape.heads,
        "attention.head_count_kv": shape.kv_heads,
        "attention.key_length": shape.head_size,
        "attention.value_length": shape.head_size,
        "attention.layer_norm_rms_epsilon": float(shape.norm_eps),
        "rope.dimension_count": shape.head_size - shape.unrotated_size,
        "rope.freq_base": float(shape.rope_theta),
    }
    if isinstance(yarn := shape.rope_scaling, Yarn):
        usual = 1 + 0.1 * math.log(max(yarn.factor, 1))  # which llama.cpp applies by itself
        settings["rope.scaling.type"] = "yarn"
        settings["rope.scaling.factor"] = float(yarn.factor)
        settings["rope.scaling.original_context_length"] = int(yarn.context)
        settings["rope.scaling.attn_factor"] = yarn.magnitude / usual
    return settings


def _rope_divisors(shape: Architecture, form: GgufForm) -> dict[str, Tensor]:
    if isinstance(shape.rope_scaling, Llama3):
        plain = rope_frequencies(dataclasses.replace(shape, rope_scaling=None))
        return {DIVISORS: plain / rope_frequencies(shape)}
    return {DIVISORS: torch.tensor(form.rope_divisors, dtype=torch.float32)} if form.rope_divisors else {}
