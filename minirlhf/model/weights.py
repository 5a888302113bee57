"""A model folder's safetensors files, checked against its architecture and read one tensor at a time."""

import hashlib
import json
import math
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from minirlhf.data.hub import shard_names
from minirlhf.errors import UserError
from minirlhf.kernels.nf4 import BLOCK, GROUP, Quantised, bitsandbytes
from minirlhf.plan.architecture import EMBEDDING, HEAD, Architecture
from minirlhf.plan.experts import separate_matrices

INDEX = "model.safetensors.index.json"
FLOATS = ("BF16", "F16", "F32")
NF4_STATE = "quant_state.bitsandbytes__nf4"  # JSON, as bytes
# What bitsandbytes stores beside a matrix's codes, under the matrix's name.
NF4_PARTS = (NF4_STATE, "absmax", "quant_map", "nested_absmax", "nested_quant_map")


class Entry(NamedTuple):
    path: Path
    size: tuple[int, ...]
    dtype: str


class Weights:
    """A model folder's tensors, checked against its architecture before any is read."""

    def __init__(self, folder: Path, shape: Architecture) -> None:
        self._entries: dict[str, Entry] = {}
        for path in shard_files(folder):
            self._entries |= read_header(path)
        marked = (key.removesuffix(f".{NF4_STATE}") for key in self._entries if key.endswith(NF4_STATE))
        self._quantised = set(marked) if shape.stored_nf4 else set()
        companions = {f"{stored}.{part}" for stored in self._quantised for part in NF4_PARTS}
        self._shape, self._sizes = shape, shape.tensors()
        self.stored_names: dict[str, str] = {}  # a family's checkpoints may come in several spellings
        self.unused: list[str] = []  # the tensors of parts that never run here
        self.apart: dict[str, list[str]] = {}  # the stored matrices of each stack that is not stored whole

        used = (stored for stored in self._entries if not stored.startswith(shape.names.unused))
        is_apart = any(".experts.0." in stored for stored in used)
        stacks = [name for name in self._sizes if is_apart and ".experts." in name]
        wanted = dict(self._sizes)
        for stack in stacks:
            wanted |= separate_matrices(stack, wanted.pop(stack))
        allowed = {HEAD: (shape.vocab, shape.width), **wanted}
        for stored, (path, size, dtype) in self._entries.items():
            if stored in companions or stored.endswith("rotary_emb.inv_freq"):  # the config implies that
                continue
            name = shape.names.plain(stored)
            if stored in self._quantised:
                size, dtype = self._quantised_size(stored), "F32"
            if stored.startswith(shape.names.unused):
                self.unused.append(name)
            elif name not in allowed or name in self.stored_names:
                raise UserError(f"{path}: {stored} is no part of the model in config.json. Check both files.")
            elif size != allowed[name] or dtype not in FLOATS:
                raise UserError(
                    f"{path}: {stored} is {dtype} {list(size)}, but config.json calls for 16- or 32-bit "
                    f"floats {list(allowed[name])}. Check that both come from the same model."
                )
            self.stored_names[name] = stored
        if missing := [name for name in wanted if name not in self.stored_names]:
            more = f" and {len(missing) - 1} more" if missing[1:] else ""
            raise UserError(f"{folder}: the weights lack {missing[0]}{more}. Fetch the model again.")
        for stack in stacks:
            matrices = separate_matrices(stack, self._sizes[stack])
            self.apart[stack] = [self.stored_names.pop(name) for name in matrices]
            self.stored_names[stack] = self.apart[stack][0]  # the first matrix stands for its stack

    @cached_property
    def tied(self) -> bool:
        """True if the head is the embedding. A model that claims so may store a head of its own."""
        has_head = HEAD in self.stored_names
        return self._shape.tied and (not has_head or torch.equal(self[HEAD], self[EMBEDDING]))

    def __getitem__(self, name: str) -> Tensor:
        """Returns a tensor's values, on the CPU. A quantised matrix is expanded to fp32."""
        if matrices := self.apart.get(name):
            return torch.cat([self._values(stored).clone() for stored in matrices]).view(self._sizes[name])
        return self._values(self.stored_names[name])

    def matrices(self, name: str, device: torch.device, keep_nf4: bool) -> list[Tensor | Quantised]:
        """Returns a projection's matrix, or a stack of experts as rows. `keep_nf4` leaves NF4 as it is."""
        if keep_nf4 and self.is_quantised(name):
            return [self._nf4(stored, device) for stored in self.apart.get(name, [self.stored_names[name]])]
        return [self[name].flatten(0, -2).to(device, copy=True)]  # a view would keep its whole shard mapped

    def is_quantised(self, name: str) -> bool:
        return self.stored_names[name] in self._quantised

    def _values(self, stored: str) -> Tensor:
        if stored not in self._quantised:
            return self._read(stored)
        codes, state = self._nf4(stored, torch.device("cpu"))
        state.dtype = torch.float32
        return bitsandbytes().functional.dequantize_4bit(codes, state)

    def _nf4(self, stored: str, device: torch.device) -> Quantised:
        present = (part for part in NF4_PARTS if f"{stored}.{part}" in self._entries)
        parts = {part: self._read(f"{stored}.{part}").clone() for part in present}
        state = bitsandbytes().functional.QuantState.from_dict(parts, device)
        return Quantised(self._read(stored).view(torch.uint8).to(device, copy=True), state)

    def fingerprint(self) -> str:
        """Of the first row of every matrix: tells one model from another wherever its folder lies."""
        rows = (row.float().numpy().tobytes() for _, row in sorted(self.first_rows.items()))
        return hashlib.sha256(b"".join(rows)).hexdigest()

    @cached_property
    def first_rows(self) -> dict[str, Tensor]:
        """Of every tensor but a lone number. Each shard is opened once, as that means parsing its header."""
        rows = {}
        for path in {entry.path for entry in self._entries.values()}:
            with safe_open(path, "pt") as shard:
                for name, stored in self.stored_names.items():
                    own_path, size, _ = self._entries[stored]
                    if own_path != path or not size:
                        continue
                    values = shard.get_slice(stored)
                    if len(size) == 3 and ".experts." in name:  # as if it were stored apart
                        rows[name] = values[0, :1].clone()
                    else:  # NF4's codes are a column
                        rows[name] = values[: BLOCK if stored in self._quantised else 1].clone()
        return rows

    def _read(self, stored: str) -> Tensor:
        # Opened anew each time: an open shard keeps every page that was read from it in memory.
        with safe_open(self._entries[stored].path, "pt") as shard:
            return shard.get_tensor(stored)

    def _quantised_size(self, stored: str) -> tuple[int, ...]:
        """Returns the shape of a matrix in NF4, after checking that all of its parts fit that shape."""
        path = self._entries[stored].path
        try:
            state: dict[str, Any] = json.loads(self._read(f"{stored}.{NF4_STATE}").numpy().tobytes())
            size, blocksize = tuple(state["shape"]), state["blocksize"]
            blocks = math.ceil(math.prod(size) / BLOCK)
        except (KeyError, TypeError, ValueError):
            raise UserError(f"{path}: {stored}.{NF4_STATE} is damaged. Fetch the model again.") from None
        if (blocksize, state.get("nested_blocksize", GROUP)) != (BLOCK, GROUP):
            raise UserError(
                f"{path}: {stored} is not in the usual blocks of {BLOCK} values. "
                "Use the model's 16-bit original with use_4bit: true."
            )
        codes_in_a_value = {"U8": 2, "BF16": 4, "F16": 4, "F32": 8}.get(self._entries[stored].dtype, 1)
        counts = {"": math.ceil(math.prod(size) / codes_in_a_value), ".absmax": blocks, ".quant_map": 16}
        if "nested_blocksize" in state:
            counts |= {".nested_absmax": math.ceil(blocks / GROUP), ".nested_quant_map": 256}
        for part, count in counts.items():
            entry = self._entries.get(stored + part)
            if entry is None or math.prod(entry.size) != count:
                raise UserError(
                    f"{path}: {stored}{part} is missing or of the wrong size. Fetch the model again."
                )
        return size


def shard_files(folder: Path) -> list[Path]:
    """Only what the index names, so a consolidated.safetensors beside the shards is never read."""
    if not (folder / INDEX).exists():
        if not (folder / "model.safetensors").exists():
            raise UserError(f"{folder} has no model.safetensors or {INDEX}. Save the model as safetensors.")
        return [folder / "model.safetensors"]
    return [folder / name for name in shard_names(folder / INDEX)]


def read_header(path: Path) -> dict[str, Entry]:
    try:
        with safe_open(path, "pt") as file:
            parts = {key: file.get_slice(key) for key in list(file.keys())}
            return {key: Entry(path, tuple(own.get_shape()), own.get_dtype()) for key, own in parts.items()}
    except (OSError, SafetensorError) as error:
        raise UserError(f"{path} is missing or damaged ({error}). Fetch or copy it again.") from error
