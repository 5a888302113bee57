"""A file of finished completions, so that a long `eval` or `generate` goes on where it was stopped.

Each line holds a completion and a checksum of all that decides it. So a line from another model, adapter,
prompt or setting is never used, and the file needs no other check.
"""

import dataclasses
import hashlib
import json
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from minirlhf.errors import notice, warn
from minirlhf.model.lora import Adapter
from minirlhf.sampling.completion import Completion
from minirlhf.sampling.settings import Sampling

FORMAT_VERSION = 1  # part of every key, so another version's lines are sampled again


class Journal:
    def __init__(self, path: Path, model: str) -> None:
        """`model` tells the base's weights and their precision from any other's."""
        self.path = path
        self.model = model
        self._completions: dict[str, Completion] = {}
        self._is_writable = True
        for line in path.read_bytes().splitlines() if path.exists() else []:
            with suppress(ValueError, KeyError, TypeError):  # a kill may have cut a line short
                entry = json.loads(line)
                self._completions[entry["key"]] = Completion(**entry["completion"])

    def keys(
        self,
        adapters: Sequence[Adapter],
        prompts: Sequence[list[int]],
        seeds: Sequence[int],
        sampling: Sampling,
    ) -> list[str]:
        """Returns a key for each completion, in the scheduler's order."""
        settings = vars(sampling) | {"eos_ids": sorted(sampling.eos_ids)}
        del settings["tokenizer"], settings["draft_tokens"]  # the prompts are ids; drafts change only speed
        shared = [FORMAT_VERSION, self.model, _checksum(adapters), settings]
        return [
            hashlib.sha256(repr([shared, prompt, seed, number]).encode()).hexdigest()[:32]
            for prompt, seed in zip(prompts, seeds)
            for number in range(sampling.count)
        ]

    def find(self, keys: Sequence[str]) -> list[Completion | None]:
        found = [self._completions.get(key) for key in keys]
        if count := sum(completion is not None for completion in found):
            notice(f"{count:,} of {len(keys):,} completions were finished earlier, and come from {self.path}")
        return found

    def add(self, key: str, completion: Completion) -> None:
        if not self._is_writable:
            return
        line = json.dumps({"key": key, "completion": dataclasses.asdict(completion)})
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with open(self.path, "a") as file:
                file.write(f"\n{line}")  # the newline comes first, to end a line that was cut short
        except OSError as error:
            warn(f"cannot write {self.path} ({error.strerror}), so a stop would lose the later completions.")
            self._is_writable = False


def _checksum(adapters: Sequence[Adapter]) -> str:
    digest, tensors = hashlib.sha256(), []
    for adapter in adapters:
        for name, factors in sorted(adapter.items()):
            digest.update(repr((name, factors.scale)).encode())
            tensors += [factors.a, factors.b]
        for rows in getattr(adapter, "rows", {}).values():  # its own embeddings for some tokens
            tensors += rows
    for tensor in tensors:
        digest.update(tensor.detach().float().cpu().contiguous().numpy().data)
    return digest.hexdigest()
