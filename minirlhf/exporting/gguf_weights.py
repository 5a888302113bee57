"""A merged model as one GGUF file: its shape and its tensors, as llama.cpp names and orders them.

The header lists every tensor's size, so it is written first, and the tensors follow as they are merged.
"""

import dataclasses
import math
from collections.abc import Iterable, Sequence
from contextlib import closing
from pathlib import Path

import gguf
import numpy as np
import torch
from torch import Tensor

from minirlhf.exporting.gguf_tokenizer import GgufTokenizer
from minirlhf.exporting.rounding import Q8_BLOCK, rounded
from minirlhf.model.rotary import rope_frequencies
from minirlhf.plan.architecture import HEAD, Architecture

ARCHITECTURES = {
    "mistral": gguf.MODEL_ARCH.LLAMA,
    "llama": gguf.MODEL_ARCH.LLAMA,
    "qwen2": gguf.MODEL_ARCH.QWEN2,
    "qwen3": gguf.MODEL_ARCH.QWEN3,
}
TYPES = {"float32": "F32", "float16": "F16", "bfloat16": "BF16", "q8_0": "Q8_0"}


def stored_dtype(size: Sequence[int], dtype: str) -> str:
    """Returns the dtype of a tensor of this size, in a file of `dtype`."""
    if len(size) == 1:
        return "float32"  # llama.cpp takes norms and biases in nothing else
    if dtype == "q8_0" and size[1] % Q8_BLOCK:
        return "float16"
    return dtype


def round_for_gguf(name: str, tensor: Tensor, dtype: str) -> Tensor:
    return rounded(name, tensor, stored_dtype(tensor.shape, dtype))


def write_gguf(
    path: Path,
    title: str,
    shape: Architecture,
    tokenizer: GgufTokenizer,
    dtype: str,
    names: Sequence[str],
    tensors: Iterable[tuple[str, Tensor]],
) -> None:
    """`tensors` come from `round_for_gguf`, in the order of `names`."""
    architecture = ARCHITECTURES[shape.family]
    their_names = gguf.get_tensor_name_map(architecture, shape.layers)
    sizes = shape.tensors() | {HEAD: (shape.vocab, shape.width)}
    with closing(gguf.GGUFWriter(path, gguf.MODEL_ARCH_NAMES[architecture])) as writer:
        writer.add_name(title)
        writer.add_file_type(
            gguf.LlamaFileType["ALL_F32" if dtype == "float32" else f"MOSTLY_{TYPES[dtype]}"]
        )
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        _add_shape(writer, shape)
        tokenizer.add_to(writer)
        for name in names:
            their_name = their_names.get_name(name, try_suffixes=(".weight", ".bias"))
            assert their_name, name
            _announce(writer, their_name, sizes[name], stored_dtype(sizes[name], dtype))
        if shape.rope_scaling:
            _announce(writer, "rope_freqs.weight", (shape.head_size // 2,), "float32")
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()

        for name, tensor in tensors:
            if architecture == gguf.MODEL_ARCH.LLAMA and (".q_proj." in name or ".k_proj." in name):
                tensor = _with_neighbouring_pairs(tensor, shape.head_size)
            writer.write_tensor_data(tensor.view(torch.uint8).numpy())
        if shape.rope_scaling:  # llama.cpp divides each plain frequency by its entry here
            plain = rope_frequencies(dataclasses.replace(shape, rope_scaling=None))
            writer.write_tensor_data((plain / rope_frequencies(shape)).numpy())


def context_length(shape: Architecture) -> int:
    """Returns the longest text on which llama.cpp agrees with us: it gives these families no window."""
    return min([shape.max_positions, *filter(None, shape.windows)])


def _add_shape(writer: gguf.GGUFWriter, shape: Architecture) -> None:
    writer.add_vocab_size(shape.vocab)
    writer.add_context_length(context_length(shape))
    writer.add_embedding_length(shape.width)
    writer.add_feed_forward_length(shape.mlp_width)
    writer.add_block_count(shape.layers)
    writer.add_head_count(shape.heads)
    writer.add_head_count_kv(shape.kv_heads)
    writer.add_key_length(shape.head_size)
    writer.add_value_length(shape.head_size)
    writer.add_rope_dimension_count(shape.head_size)
    writer.add_rope_freq_base(shape.rope_theta)
    writer.add_layer_norm_rms_eps(shape.norm_eps)


def _announce(writer: gguf.GGUFWriter, name: str, size: Sequence[int], dtype: str) -> None:
    kind = gguf.GGMLQuantizationType[TYPES[dtype]]
    size_in_bytes = gguf.quant_shape_to_byte_shape(size, kind)

    writer.add_tensor_info(name, size_in_bytes, np.dtype(np.uint8), math.prod(size_in_bytes), raw_dtype=kind)


def _with_neighbouring_pairs(rows: Tensor, head_size: int) -> Tensor:
    """Reorders each head's rows: our RoPE turns i with i + D/2, and llama.cpp's Llama 2i with 2i + 1."""
    halves = rows.unflatten(0, (-1, 2, head_size // 2))  # [H, 2, D/2, ...]
    return halves.transpose(1, 2).flatten(0, 2).contiguous()
