"""How an export stores a tensor: as 16- or 32-bit floats, or as the bytes of llama.cpp's q8_0."""

import torch
from torch import Tensor

from minirlhf.errors import UserError

Q8_BLOCK = 32  # q8_0 stores this many neighbours in a row as int8, with one fp16 scale
ROWS_AT_ONCE = 512  # bounds the temporary copies of a large matrix


class TooLarge(UserError):
    """A value overflows the dtype."""


def rounded(name: str, tensor: Tensor, dtype: str) -> Tensor:
    """Returns a copy of the tensor in `dtype`. For q8_0 that is uint8, with a row of bytes for each row."""
    if dtype == "q8_0":
        _require_finite(name, tensor, torch.float16)  # the scales' type
        from gguf.quants import Q8_0

        blocks = (Q8_0.quantize(rows.float().numpy()) for rows in tensor.split(ROWS_AT_ONCE))
        return torch.cat([torch.from_numpy(rows) for rows in blocks])
    _require_finite(name, tensor, getattr(torch, dtype))
    return tensor.to(getattr(torch, dtype), copy=True).contiguous()


def as_float(rows: Tensor) -> Tensor:
    """Returns the fp32 values of rows that are stored in any of these ways."""
    if rows.dtype != torch.uint8:
        return rows.float()
    from gguf.quants import Q8_0

    return torch.from_numpy(Q8_0.dequantize(rows.numpy()))


def _require_finite(name: str, tensor: Tensor, dtype: torch.dtype) -> None:
    extremes = torch.stack(tensor.aminmax())
    if not extremes.isfinite().all():
        raise UserError(f"the base model's {name} holds NaN or infinity. Fetch the model again.")
    if not extremes.to(dtype).isfinite().all():
        raise TooLarge(f"{name} has values too large for {dtype}. Use --dtype bfloat16 or float32.")
