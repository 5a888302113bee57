"""Counts what code would ask of a GPU, while it runs on the meta device, whose tensors hold no values.

An op is a PyTorch op that does work on the device, or a Triton launch; views and allocations are free. Its
bytes are those of its inputs and outputs, each once. A wait is a read of the device's memory by the host,
or a copy to the device that blocks.
"""

import contextlib
import math
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from triton.runtime.jit import JITFunction

FREE = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "_unsafe_view"}
LOOK_UPS = {"index", "index_select", "gather"}  # read no more of their first input than they return
OVERWRITES = {"copy_", "zero_", "fill_"}


@dataclass
class Tally:
    ops: Counter[str] = field(default_factory=Counter)  # by name
    bytes: Counter[str] = field(default_factory=Counter)
    scratch_bytes: int = 0  # that one launch of a kernel leaves for its next; not among `bytes`
    operations: int = 0  # of matrix products; attention's are left out
    waits: int = 0
    peak_bytes: int = 0


def _on_device(things: Any) -> list[Tensor]:
    return [thing for thing in tree_leaves(things) if isinstance(thing, Tensor) and thing.is_meta]


def _storage(tensor: Tensor) -> int:
    return tensor.untyped_storage()._cdata


class Tracer(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.tally = Tally()
        self.live: dict[int, int] = {}  # the bytes of each storage
        self.live_bytes = 0
        self.uncounted: set[int] = set()  # storages
        self.launches: list[tuple[str, list[Tensor]]] | None = None  # of the kernel in hand

    @contextlib.contextmanager
    def tracing(self) -> Iterator[None]:
        def run(kernel: JITFunction, *arguments: Any, **_: Any) -> None:
            self._launch(kernel.fn.__name__, _on_device(arguments))

        with mock.patch.object(JITFunction, "run", run), _BlockingCopies(self), self:
            yield

    def count(self, work: Callable[[], object], without: Iterable[Tensor] = ()) -> Tally:
        """Returns what `work` asks for, leaving out the bytes of the tensors `without`."""
        self.tally = tally = Tally(peak_bytes=self.live_bytes)
        self.uncounted = set(map(_storage, without))
        work()
        self.tally = Tally()
        return tally

    def as_one_kernel(self, op: Callable[..., Tensor]) -> Callable[..., Tensor]:
        """Wraps an op of several launches, so that what only they see counts as scratch."""

        def wrapped(*inputs: Any) -> Tensor:
            self.launches = launches = []
            result = op(*inputs)
            self.launches = None
            outside = set(map(_storage, _on_device([inputs, result])))
            for name, tensors in launches:
                self._launch(name, [tensor for tensor in tensors if _storage(tensor) in outside])
                self.tally.scratch_bytes += self._bytes(x for x in tensors if _storage(x) not in outside)
            return result

        return wrapped

    def _launch(self, name: str, tensors: list[Tensor]) -> None:
        if self.launches is not None:
            self.launches.append((name, tensors))
            return
        self.tally.ops[name] += 1
        self.tally.bytes[name] += self._bytes(tensors)

    def _bytes(self, tensors: Iterable[Tensor]) -> int:
        sizes = {}
        for tensor in tensors:
            values = math.prod(size for size, stride in zip(tensor.shape, tensor.stride()) if stride)
            if _storage(tensor) not in self.uncounted:
                sizes[_storage(tensor), tensor.storage_offset(), values] = values * tensor.itemsize
        return sum(sizes.values())

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = op.overloadpacket.__name__
        inputs = _on_device([args, kwargs])
        if inputs and name == "_local_scalar_dense":
            self.tally.waits += 1
            return 0
        if inputs and name == "_to_copy" and kwargs.get("device") == torch.device("cpu"):
            self.tally.waits += 1
            return torch.zeros(args[0].shape, dtype=kwargs.get("dtype") or args[0].dtype)
        with self:  # under inference_mode, a composite op such as matmul arrives whole
            result = op.decompose(*args, **kwargs)
        if result is not NotImplemented:
            return result

        result = op(*args, **kwargs)
        outputs = _on_device(result)
        for tensor in outputs:
            self._hold(tensor)
        if outputs and not op.is_view and name not in FREE:
            self._count(name, args, kwargs, inputs, outputs)
        return result

    def _count(self, name: str, args: Any, kwargs: Any, inputs: list[Tensor], outputs: list[Tensor]) -> None:
        if "out" in kwargs:
            inputs = [tensor for tensor in inputs if tensor is not kwargs["out"]]
        if name in LOOK_UPS:
            inputs = [*outputs, *inputs[1:]]
        elif (
            name in OVERWRITES or kwargs.get("beta") == 0 or name.startswith("new_") or name.endswith("_like")
        ):
            inputs = inputs[1:]
        self.tally.ops[name] += 1
        self.tally.bytes[name] += self._bytes(inputs) + self._bytes(outputs)
        if name in ("mm", "bmm", "addmm", "addmm_"):
            right = args[2 if name.startswith("add") else 1]
            self.tally.operations += 2 * outputs[0].numel() * right.shape[-2]
        source = {"_to_copy": 0, "copy_": 1}.get(name)
        if source is not None and args[source].is_cpu:
            self.tally.waits += not (kwargs.get("non_blocking") or any(args[2:]))

    def _hold(self, tensor: Tensor) -> None:
        key, storage = _storage(tensor), tensor.untyped_storage()
        if key not in self.live:
            self.live[key] = storage.nbytes()
            self.live_bytes += storage.nbytes()
            self.tally.peak_bytes = max(self.tally.peak_bytes, self.live_bytes)
            weakref.finalize(storage, self._release, key)

    def _release(self, key: int) -> None:
        self.live_bytes -= self.live.pop(key)


class _BlockingCopies(TorchFunctionMode):
    """`torch.tensor(numbers, device=...)` blocks on a GPU, but on the meta device it reaches no op."""

    def __init__(self, tracer: Tracer) -> None:
        super().__init__()
        self.tracer = tracer

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        if function is torch.tensor and result.is_meta:
            self.tracer.tally.waits += 1
        return result
