"""How samples become flat tokens: no padding, and every prefix that they share laid out once.

The sequences of a pass form a tree. A system prompt may be its root, the prompts its branches and the
completions its leaves. Each node is a segment of tokens, which attends to its ancestors and to itself.
"""

import math
import zlib
from array import array
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import compress, groupby
from typing import Any, TypeVar

import torch
from torch import Tensor

from minirlhf.data.forms import common_length
from minirlhf.data.image_tokens import Place, places
from minirlhf.kernels.attention import Segment
from minirlhf.kernels.rowwise import Rotation
from minirlhf.model.decoder import Choose, Decoder
from minirlhf.model.sample import Sample, Unit

MIN_SHARED = 8  # tokens; a shorter prefix is repeated, since a segment has a cost of its own


T = TypeVar("T")
States = tuple[Tensor, Tensor]  # what a recurrent layer knows of each of several sequences
KeysValues = dict[int, tuple[Tensor, Tensor]]  # by layer, each [T, Hkv, D]; or a recurrent layer's last state
# (layer, this pass's keys, its values) -> the same, after those of the segments that came before the pass
JoinPast = Callable[[int, Tensor, Tensor], tuple[Tensor, Tensor]]


@dataclass
class Path:
    """A prompt with one completion: a way from the tree's root to a leaf. Its last token is no input."""

    ids: list[int]
    dropout_keys: list[int]  # for each input: a checksum of the prompt, or in the completion of all the ids
    labels: list[Any]  # for each input; two paths share a prefix in which these are equal
    indices: list[int] = field(default_factory=list)  # where the inputs stand among the flat tokens

    @staticmethod
    def of(sample: Sample, whole_prompts_only: bool) -> "Path":
        prompt, completion = sample.prompt_ids, sample.completion_ids
        ids = prompt + completion
        keys = [_checksum(prompt)] * (len(prompt) - 1) + [_checksum(ids)] * len(completion)
        # With the checksums in the labels, two paths are equal in a whole prompt or nowhere.
        labels = list(zip(keys, ids)) if whole_prompts_only else ids[:-1]
        return Path(ids, keys, labels)


@dataclass
class Packed:
    """The flat tokens of one pass, for training, scoring or prefill."""

    model: Decoder
    segments: list[Segment] = field(default_factory=list)
    past_segments: int = 0  # the first segments, which an earlier pass computed
    join_past: JoinPast | None = None
    # A recurrent layer's states after those segments, by layer.
    past_states: Mapping[int, States] = field(default_factory=dict)
    keep_states: Callable[[int, States], None] | None = None  # is told a layer's states after every segment
    choose: Choose | None = None  # is told a mixture's choice of experts, in place of any replay
    stretches: list[tuple[Path, int, int]] = field(default_factory=list)  # where the tokens come from
    tokens: list[int] = field(default_factory=list)
    positions: list[int] = field(default_factory=list)
    places: list[Place] = field(default_factory=list)  # M-RoPE's positions, for a model that has it
    dropout_keys: list[int] = field(default_factory=list)
    scored: list[int] = field(default_factory=list)  # which tokens predict a target
    targets: list[int] = field(default_factory=list)
    samples: Sequence[Sample] = ()  # whose targets those are

    def add_past(self, length: int) -> int | None:
        """Adds a segment that has keys and values but no tokens here, and returns its index."""
        if not length:
            return None
        self.segments.append(Segment(length))
        self.past_segments += 1
        return len(self.segments) - 1

    def add_segment(self, path: Path, start: int, end: int, parent: int | None) -> int:
        """Adds a path's inputs from `start` up to `end`, and returns the new segment's index."""
        self.stretches.append((path, start, end))
        self.tokens += path.ids[start:end]
        self.positions += range(start, end)
        self.dropout_keys += path.dropout_keys[start:end]
        if self.model.shape.vision:
            self.places += places(path.ids)[start:end]
        self.segments.append(Segment(end - start, parent))
        return len(self.segments) - 1

    def add_samples(self, samples: Sequence[Sample], paths: Sequence[Path], past_length: int) -> None:
        """Lays out the samples' paths, whose first `past_length` inputs an earlier pass computed."""
        self._add_tree(sorted(paths, key=lambda path: path.labels), past_length, self.add_past(past_length))
        self.samples = samples
        for sample, path in zip(samples, paths):
            mask = sample.mask or [True] * len(sample.completion_ids)
            # The completion's first token is predicted by the prompt's last.
            first = len(sample.prompt_ids) - 1 - past_length
            self.scored += compress(path.indices[first:], mask)
            self.targets += sample.scored_ids

    def _add_tree(self, paths: list[Path], start: int, parent: int | None) -> None:
        """Adds sorted paths from `start` on: first what they all share, then each branch."""
        to_do = [(paths, start, parent)]
        while to_do:
            paths, start, parent = to_do.pop()
            end = common_length(paths[0].labels, paths[-1].labels)
            all_equal = end == len(paths[-1].labels)
            if end - start >= MIN_SHARED or (all_equal and end > start):
                for path in paths:
                    path.indices += range(len(self.tokens), len(self.tokens) + end - start)
                parent = self.add_segment(paths[0], start, end, parent)
                start = end
            unfinished = [path for path in paths if len(path.labels) > start]
            branches = groupby(unfinished, key=lambda path: path.labels[end : end + 1])
            to_do += reversed([(list(branch), start, parent) for _, branch in branches])

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, rotation: Rotation | None) -> Tensor:
        q, k = self.model.ops.rotate(q, k, rotation)
        if self.join_past:
            k, v = self.join_past(layer, k, v)
        window = self.model.shape.windows[layer]
        return self.model.ops.segment_attention(q, k, v, self.segments, self.past_segments, window)

    def recur(self, layer: int, inputs: Any) -> Tensor:
        recurrent: Any = self.model.layers[layer]
        mixed, states = recurrent.over_segments(inputs, self.segments, self.past_states.get(layer))
        if self.keep_states:
            self.keep_states(layer, states)
        return mixed


def fill(items: Sequence[T], sizes: Sequence[int], budget: int) -> Iterator[list[T]]:
    """Cuts items, in order, into batches within the budget and of about one size. A large item goes alone."""
    left = sum(sizes)
    batch: list[T] = []
    used = 0
    for item, size in zip(items, sizes):
        batches_left = max(1, math.ceil(left / budget))
        if batch and (used + size > budget or used >= left / batches_left):
            yield batch
            left -= used
            batch = []
            used = 0
        batch.append(item)
        used += size
    if batch:
        yield batch


def _checksum(tokens: list[int]) -> int:
    try:
        return zlib.crc32(array("i", tokens))
    except OverflowError:  # an image's id
        return zlib.crc32(repr(tokens).encode())


class Entry:
    """A unit in the sorted order in which micro-batches take them."""

    def __init__(self, unit: Unit, whole_prompts_only: bool) -> None:
        self.paths = [Path.of(sample, whole_prompts_only) for sample in unit]
        self.unit = unit
        # The inputs that all its samples start with, none of which predicts a target.
        self.prefix = self.paths[0].labels
        for sample, path in zip(unit, self.paths):
            unscored = path.labels[: len(sample.prompt_ids) - 1]
            self.prefix = unscored[: common_length(self.prefix, unscored)]
        self.inputs = len(self.prefix) + sum(len(path.labels) - len(self.prefix) for path in self.paths)
        self.shared = 0  # of its prefix, with the entry before it


@dataclass(frozen=True)
class Past:
    """A prefix that earlier passes computed, piece by piece."""

    length: int = 0
    pieces: tuple[KeysValues, ...] = ()

    @property
    def states(self) -> KeysValues:
        return self.pieces[-1] if self.pieces else {}

    def join(self, layer: int, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """Returns a pass's keys and values with those of the past before them."""
        if not self.pieces:
            return k, v
        keys = [piece[layer][0].to(k.dtype) for piece in self.pieces]
        values = [piece[layer][1].to(v.dtype) for piece in self.pieces]
        return torch.cat([*keys, k]), torch.cat([*values, v])


def cost(entries: list[Entry], start: int) -> int:
    """Returns the tokens of the budget that these entries take in one pass, from `start` on."""
    return sum(entry.inputs for entry in entries) - start - sum(entry.shared for entry in entries[1:])
