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

from minirlhf.config.policy import EXPERT_STACKS
from minirlhf.errors import UserError
from minirlhf.files import read_json
from minirlhf.kernels.nf4 import BLOCK, GROUP, Quantised, bitsandbytes
from minirlhf.plan.architecture import HEAD, Architecture
from minirlhf.plan.architecture_vision import Shapes
from minirlhf.plan.experts import separate_matrices

INDEX = "model.safetensors.index.json"
FLOATS = ("BF16", "F16", "F32")
NF4_STATE = "quant_state.bitsandbytes__nf4"  # JSON, as bytes
# What bitsandbytes stores beside a matrix's codes, under the matrix's name.
NF4_PARTS = (NF4_STATE, "absmax", "quant_map", "nested_absmax", "nested_quant_map")


class _Entry(NamedTuple):
    path: Path
    size: tuple[int, ...]
    dtype: str


class Weights:
    """A model folder's tensors, checked against its architecture before any is read."""

    def __init__(self, folder: Path, shape: Architecture) -> None:
        self._entries = {
            stored: _Entry(path, *found)
            for path in shard_files(folder)
            for stored, found in read_header(path).items()
        }
        marked = (
            stored.removesuffix(f".{NF4_STATE}") for stored in self._entries if stored.endswith(NF4_STATE)
        )
        self._quantised = set(marked) if shape.stored_nf4 else set()
        companions = {f"{stored}.{part}" for stored in self._quantised for part in NF4_PARTS}
        self.files: dict[str, Path] = {}
        self.stored_names: dict[str, str] = {}  # a family's checkpoints may come in several spellings
        self.unused: list[str] = []  # the tensors of parts that never run here

        self._sizes = shape.tensors()
        wanted = dict(self._sizes)
        self.apart = self._stacks_stored_apart(shape)  # each stack of experts, with its matrices' sizes
        for stack, matrices in self.apart.items():
            del wanted[stack]
            wanted |= matrices
        allowed = {HEAD: (shape.vocab, shape.width), **wanted}
        for stored, (path, size, dtype) in self._entries.items():
            if stored in companions or stored.endswith("rotary_emb.inv_freq"):  # the config implies that
                continue
            name = shape.names.plain(stored)
            if stored in self._quantised:
                size, dtype = self._quantised_size(stored), "F32"
            if stored.startswith(shape.names.unused):
                self.unused.append(name)
            elif name not in allowed or name in self.files:
                raise UserError(f"{path}: {stored} is no part of the model in config.json. Check both files.")
            elif size != allowed[name] or dtype not in FLOATS:
                raise UserError(
                    f"{path}: {stored} is {dtype} {list(size)}, but config.json calls for 16- or 32-bit "
                    f"floats {list(allowed[name])}. Check that both come from the same model."
                )
            self.files[name], self.stored_names[name] = path, stored
        if missing := [name for name in wanted if name not in self.files]:
            more = f" and {len(missing) - 1} more" if missing[1:] else ""
            raise UserError(f"{folder}: the weights lack {missing[0]}{more}. Fetch the model again.")
        for stack, matrices in self.apart.items():  # the first matrix stands for its stack
            self.files[stack], *_ = [self.files.pop(name) for name in matrices]
            self.stored_names[stack] = self.stored_names[next(iter(matrices))]

    def _stacks_stored_apart(self, shape: Architecture) -> dict[str, Shapes]:
        used = (stored for stored in self._entries if not stored.startswith(shape.names.unused))
        if not any(".experts.0." in stored for stored in used):
            return {}
        stacks = {f"{module}.weight": size for module, size in shape.modules(EXPERT_STACKS).items()}
        return {name: separate_matrices(name, size) for name, size in stacks.items()}

    def __getitem__(self, name: str) -> Tensor:
        """Returns a tensor's values, on the CPU. A quantised matrix is expanded to fp32."""
        if matrices := self.apart.get(name):
            return torch.cat([self[matrix].clone() for matrix in matrices]).view(self._sizes[name])
        found = self.as_stored(name, torch.device("cpu"))
        if isinstance(found, Tensor):
            return found
        found.state.dtype = torch.float32
        return bitsandbytes().functional.dequantize_4bit(*found)

    def matrices(self, name: str, device: torch.device, keep_nf4: bool) -> list[Tensor | Quantised]:
        """Returns a projection's matrix, or a stack of experts as rows. `keep_nf4` leaves NF4 as it is."""
        if keep_nf4 and self.is_quantised(name):
            return [self.as_stored(matrix, device) for matrix in self.apart.get(name, [name])]
        return [self[name].flatten(0, -2).to(device, copy=True)]  # a view would keep its whole shard mapped

    def is_quantised(self, name: str) -> bool:
        return self.stored_names[name] in self._quantised

    def as_stored(self, name: str, device: torch.device) -> Tensor | Quantised:
        stored = self.stored_names[name]
        if stored not in self._quantised:
            return self._read(stored).to(device)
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
        for path in set(self.files.values()):
            with safe_open(path, "pt") as shard:
                for name in (name for name in self.files if self.files[name] == path):
                    stored = self.stored_names[name]
                    dimensions, values = len(self._entries[stored].size), shard.get_slice(stored)
                    if dimensions == 3 and ".experts." in name:  # as if it were stored apart
                        rows[name] = values[0, :1].clone()
                    elif dimensions:  # NF4's codes are a column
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
    weight_map = read_json(folder / INDEX).get("weight_map")
    if not isinstance(weight_map, dict):
        raise UserError(f"{folder / INDEX} has no weight_map. Fetch the model again.")
    names = sorted(set(map(str, weight_map.values())))
    for name in names:
        if Path(name).name != name or not name.endswith(".safetensors"):
            raise UserError(f"{folder / INDEX} names {name!r}, which is no safetensors file in its folder.")
    return [folder / name for name in names]


def read_header(path: Path) -> dict[str, tuple[tuple[int, ...], str]]:
    """Each tensor's shape and dtype."""
    try:
        with safe_open(path, "pt") as file:
            slices = {name: file.get_slice(name) for name in list(file.keys())}
            return {name: (tuple(part.get_shape()), part.get_dtype()) for name, part in slices.items()}
    except (OSError, SafetensorError) as error:
        raise UserError(f"{path} is missing or damaged ({error}). Fetch or copy it again.") from error
