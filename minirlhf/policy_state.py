"""What a `Policy` holds, and how it is loaded and saved: weights, adapters, tokenizer and optimizer."""

import atexit
import copy
import os
from collections import defaultdict
from pathlib import Path
from typing import Any, TypeVar

import torch

from minirlhf import saving
from minirlhf.data.beside import find_beside, shares_weights
from minirlhf.data.source import Source
from minirlhf.errors import UserError
from minirlhf.model.adapter_files import load_adapter
from minirlhf.model.adapters import adapters_to_train, dropout_for
from minirlhf.model.device import choose_device
from minirlhf.model.distributed import ProcessGroup
from minirlhf.model.lora import Adapter, rows_of
from minirlhf.model.routing import Routing
from minirlhf.model.runtime import Runtime
from minirlhf.model.sample import Sample, Unit
from minirlhf.model.trainable_tokens import warn_of_untrained_tokens
from minirlhf.model.trainer import Trainer
from minirlhf.sampling.ahead import Begun
from minirlhf.sampling.asking import Encoded, encode
from minirlhf.sampling.settings import Sampling
from minirlhf.sampling.workspace import Workspace
from minirlhf.seeds import derive_seed, rollout_seeds
from minirlhf.spec import Model, Spec

Self = TypeVar("Self", bound="PolicyState")


class PolicyState:
    @classmethod
    def load(cls: type[Self], model: Model, **keys: Any) -> Self:
        """Loads a model, an adapter or a run. `keys` are a config's, such as lora_r or use_4bit."""
        spec = Spec.find(model, keys)
        processes = ProcessGroup(choose_device(spec.config).type == "cuda", spec.config.ddp_timeout)
        atexit.register(processes.close)
        return cls(spec, processes)

    def __init__(self, spec: Spec, processes: ProcessGroup | None = None) -> None:
        """Loads what has been found and checked already. With no `processes` it works alone."""
        self.processes = processes or ProcessGroup(alone=True)
        self._set_up(spec)  # first: a live run may remove its checkpoint while the weights load
        self.runtime = Runtime(spec.config, spec.source, self.processes, spec.work, spec.sequences)
        self.model = self.runtime.model
        self.workspace = Workspace()
        self.usage: defaultdict[str, float] = defaultdict(int)  # tokens, decode steps and seconds so far
        if spec.work and spec.work.trained_parameters:
            self.trainer()

    def _set_up(self, spec: Spec) -> None:
        self.spec, self.config, self.format = spec, spec.config, spec.format
        source, device = spec.source, choose_device(spec.config)
        self.reference = [load_adapter(source.adapter, source.shape, device)] if source.adapter else []
        given_rate = spec.config.learning_rate
        self.learning_rate = source.usual_rate(spec.config) if given_rate is None else given_rate
        self.weights_identity = saving.weights_identity(source)
        self.adapters: list[Adapter] = self.reference
        self.steps = 0  # calls of `optim_step`
        self.draws = 0  # calls of `sample` since the last of those
        self.begun: Begun = {}  # the completions that `sample` has begun ahead
        self.routing = Routing()  # a mixture's, for what has been sampled since the last step
        self.plans: list[dict[str, Any]] = []  # each process's, as of the last step
        self._sampling = Sampling.of(spec.config, source.tokenizer)
        self._trainer: Trainer | None = None
        self._trained: list[Unit] = []  # in the last call of `forward_backward`
        self._is_in_loss = False

    def with_adapter(self: Self, adapter: str | os.PathLike[str] | Spec | None) -> Self:
        """Returns a policy on the same base weights, under another adapter or none, and untrained."""
        other = copy.copy(self)
        other._set_up(adapter if isinstance(adapter, Spec) else self.spec.with_adapter(adapter))
        if other.weights_identity["model_name"] != self.weights_identity["model_name"]:
            raise UserError(f"{other.spec.source.base} is not the base that is loaded. Load it anew.")
        return other

    def with_model(self: Self, model: str | os.PathLike[str] | Source, use_4bit: bool | None = None) -> Self:
        """Returns a teacher or a judge, within the same memory plan. The same base is not loaded again."""
        own = self.spec.source
        source = model if isinstance(model, Source) else find_beside("with_model", str(model), use_4bit, own)
        other = copy.copy(self)
        other._set_up(self.spec.with_source(source))
        if not shares_weights(source, own):
            other.model, other.workspace = self.runtime.load_beside(source), Workspace()
        return other

    def encode(self, prompt: Any) -> Encoded:
        """Returns the ids of a text, a chat or a row, as training and serving show it to the model."""
        return encode(self.spec, prompt)

    def encode_completion(self, prompt: Any, completion: str) -> Sample:
        """Returns the sample in which the model answers the prompt with this text, and then stops."""
        answer = {"role": "assistant", "content": completion}
        prompt_ids, completion_ids = self.format.encode_exchange(prompt, answer, "encode_completion")
        self.spec.seen.note_encoded(prompt_ids, self.spec.as_row(prompt), self.spec.reading)
        return Sample(prompt_ids, completion_ids, text=completion)

    def save(self, folder: str | os.PathLike[str]) -> Path:
        """Writes a PEFT adapter that holds the starting adapter too, and returns its folder."""
        return saving.save_adapter(self, Path(folder).expanduser())

    def save_state(self, folder: str | os.PathLike[str]) -> Path:
        """Writes the adapter with all that `load_state` needs to go on exactly."""
        return saving.save_state(self, Path(folder).expanduser())

    def load_state(self, folder: str | os.PathLike[str]) -> None:
        """Goes on from `save_state`'s folder or a run's checkpoint, of a policy loaded as this one was."""
        saving.load_state(self, Path(folder).expanduser())

    def forget_images(self) -> None:
        """Drops the features of every image seen so far. They are kept on the disk until then."""
        if self.model.images:
            self.model.images.forget()

    def trainer(self) -> Trainer:
        """Returns the trained adapter with its optimizer. A policy that only samples never makes them."""
        if self._trainer is None:
            config, source = self.config, self.spec.source
            trained, self.adapters = adapters_to_train(config, source, self.model, self.reference)
            trains_experts = any(".experts." in module for module in trained.factors)
            self.runtime.make_room_for(
                trained_parameters=len(trained.parameters), trains_experts=trains_experts
            )
            warn_of_untrained_tokens(
                set(self.spec.tokens_used), source.tokenizer, self.model, rows_of(self.adapters)
            )
            self._dropout = dropout_for(config, self.model)
            self._trainer = Trainer(trained, config, self.processes, self.model.dtype == torch.float16)
        return self._trainer

    def _make_room_for(self, **needs: int) -> None:
        frozen = sum(a.numel() + b.numel() for adapter in self.reference for a, b, _ in adapter.values())
        self.runtime.make_room_for(**needs, frozen_parameters=frozen)

    def _next_seeds(self, prompts: int) -> list[int]:
        """Returns seeds that follow from the step alone, so that a resumed run draws the same."""
        seed = derive_seed(self.config.seed, self.draws) if self.draws else self.config.seed
        self.draws += 1
        return rollout_seeds(seed, self.steps, prompts)
