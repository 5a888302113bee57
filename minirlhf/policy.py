"""The engine: a model that samples, scores and learns. Every method here is plain code over these calls.

    policy = Policy.load("HuggingFaceTB/SmolLM2-135M-Instruct", lora_r=16)
    groups = policy.sample([policy.encode("Why is the sky blue?")], num_generations=8)
    policy.forward_backward(groups[0], loss_fn)
    policy.optim_step(learning_rate=1e-4)

It knows weights, tokens and memory, and nothing of rows, rewards or runs. Under torchrun every process makes
the same calls with the same arguments, and the policy shares out the work. docs/own-loop.md is the manual.
The method names are Tinker's.
"""

import math
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from minirlhf.data.beside import require_same_tokenizer
from minirlhf.errors import UserError
from minirlhf.model.device import release_memory
from minirlhf.model.distributed import ProcessGroup
from minirlhf.model.dropout import Dropout
from minirlhf.model.forward import ForwardPass, by_temperature
from minirlhf.model.lora import Adapter
from minirlhf.model.reading import Teaching, next_logits
from minirlhf.model.routing import Routing
from minirlhf.model.sample import Sample, Unit, unit_tokens
from minirlhf.model.sample_checks import checked_units
from minirlhf.model.trainer import Backward, LossFn, Trainer
from minirlhf.policy_state import PolicyState
from minirlhf.sampling.ahead import begun_by, go_on_from
from minirlhf.sampling.asking import ask
from minirlhf.sampling.completion import Counts
from minirlhf.sampling.journal import Journal
from minirlhf.sampling.needs import needs_of_pass, needs_of_sampling
from minirlhf.sampling.request import OnTokens, Request
from minirlhf.sampling.scheduler import complete
from minirlhf.sampling.settings import Sampling
from minirlhf.seeds import derive_seed
from minirlhf.turns.episodes import ReplaceResult

__all__ = ["Policy", "Sample"]

Samples = Sequence[Sample | Unit]


class Policy(PolicyState):
    """The calls that compute. `load`, `encode`, `save` and the like are in policy_state.py."""

    def sample(
        self,
        prompts: Sequence[Any],
        *,
        seed: int | Sequence[int] | None = None,
        ahead: Sequence[tuple[Any, int]] | None = None,
        on_tokens: OnTokens | None = None,
        journal: Path | None = None,
        replace_result: ReplaceResult | None = None,
        **keys: Any,
    ) -> list[list[Sample]]:
        """Returns `num_generations` samples for each prompt. `keys` are sampling keys, for this call."""
        spec = self.spec.for_call(keys) if keys else self.spec
        runtime, processes = self.runtime, self.processes
        with self._doing("sample"):
            asked = ask(spec, prompts, self._next_seeds if seed is None else seed)
            later = ask(spec, [prompt for prompt, _ in ahead or ()], [seed for _, seed in ahead or ()])
            processes.require_same([(prompt.ids, seed) for prompt, seed in asked + later], "prompts or seeds")
            sampling = Sampling.of(spec.config, spec.source.tokenizer) if keys else self._sampling
            request = Request(spec.format, sampling, processes.mine(asked), processes.mine(later))
            if spec.turns:
                spec.turns.guard.poll = processes.poll
                request.start_episodes(spec.turns, replace_result)
            if ahead is not None:
                go_on_from(request, self.begun)
            if journal:
                weights = f"{self.weights_identity} {self.model.dtype}"
                request.keep_in(Journal(journal, weights), self.adapters)
            if not runtime.is_work_known:
                self._make_room_for(**needs_of_sampling(request))

            self.workspace.counts = Counts(routing=Routing(runtime.may_train))
            release_memory(self.model.device)
            for attempt in runtime.attempts(sampling=True):
                with attempt, request.watched(on_tokens) as options:
                    self._encode_images(request.prompts)
                    inputs = request.prompts, request.seeds, request.sampling, runtime.plan, processes.poll
                    completions = complete(
                        self.model, self.adapters, *inputs, workspace=self.workspace, **options
                    )
            release_memory(self.model.device)

            groups = processes.interleave(request.groups(completions))
            if ahead is not None:
                parts = processes.gather(begun_by(request, completions))
                self.begun = {key: saved for part in parts for key, saved in part.items()}
            self._count_sampled(groups)
        return groups

    def logprobs(
        self, samples: Samples, reference: bool = False, teacher: "Policy | None" = None, beta: float = 1.0
    ) -> list[Tensor]:
        """Returns each sample's log-probs, [length], with no gradient. `reference` is before any step.

        With a `teacher`, each token's divergence from it takes the log-prob's place: see distill.py.
        """
        units = self._units(samples)
        processes = ProcessGroup(alone=True) if self._is_in_loss else self.processes  # then each has its own
        with self._doing("reference" if reference else "logprobs", may_nest=True), torch.no_grad():
            mine = self._share(units, processes)
            found: dict[Sample, Tensor] = {}

            def score(temperature: float, batch: list[Sample], packed: Any) -> None:
                flat = forward.scores(packed, temperature).logprobs
                found.update(zip(batch, flat.split([sample.length for sample in batch])))

            for attempt in self.runtime.attempts():
                with attempt:
                    forward = self._forward(self.reference if reference else self.adapters)
                    forward.teaching = teacher._teaching(self, mine, beta) if teacher else None
                    for temperature, part in by_temperature(mine, self.config.temperature):
                        forward.for_each_batch(part, partial(score, temperature))
            return self._in_order(units, found, processes)

    def next_logits(self, prompts: Sequence[list[int]], token_ids: list[int]) -> Tensor:
        """Returns these tokens' logits after each prompt, fp32 [prompts, tokens]. No other process helps."""
        samples = [unit[0] for unit in self._units([Sample(ids, token_ids[:1]) for ids in prompts])]
        for attempt in self.runtime.attempts():
            with attempt:
                logits = next_logits(self._forward(self.adapters), samples, token_ids)
        return logits

    def forward_backward(
        self,
        samples: Samples,
        loss_fn: LossFn,
        entropies: bool = False,
        teacher: "Policy | None" = None,
        beta: float = 1.0,
    ) -> dict[str, float]:
        """Adds the gradient of `loss_fn(samples, logprobs)`, over micro-batches, and returns its metrics.

        The samples of a tuple stay together and in order. With `entropies`, those are a third argument.
        `teacher` and `beta` are as in `logprobs`.
        """
        units = self._units(samples)
        with self._doing("backward"), torch.inference_mode(False), torch.enable_grad():
            trainer = self.trainer()
            step_samples = math.ceil(len(units) / self.processes.size)
            mine = self._share(units, self.processes, step_samples=step_samples)
            dropout_key = derive_seed(self.config.seed, "dropout", self.steps) % 2**32

            def backward_at(loss_scale: float) -> Backward:
                for attempt in self.runtime.attempts():
                    with attempt:
                        trainer.adapter.gradient.zero_()
                        forward = self._forward(self.adapters, self._dropout, dropout_key)
                        forward.teaching = teacher._teaching(self, mine, beta) if teacher else None
                        backward = Backward(loss_fn, entropies, loss_scale)
                        for temperature, part in by_temperature(mine, self.config.temperature):
                            backward.run(forward, part, temperature)
                return backward

            self._is_in_loss = True
            try:
                metrics = trainer.accumulate(self.steps, backward_at)
            finally:
                self._is_in_loss = False
        self._trained = units
        self.spec.seen.note_trained(unit[0].prompt_ids for unit in units)
        self.usage["trained_tokens"] += sum(map(unit_tokens, units))
        return metrics

    def trained_logprobs(self) -> list[Tensor]:
        """Returns the log-probs that the last `forward_backward` computed, before `optim_step` drops them."""
        return self._in_order(self._trained, self._with_gradient().pending[-1].logprobs(), self.processes)

    def optim_step(self, learning_rate: float | None = None) -> dict[str, Any]:
        """Updates the adapter from the gradient so far, and returns the step's metrics, with grad_norm."""
        rate = self.learning_rate if learning_rate is None else learning_rate
        if not (isinstance(rate, int | float) and 0 <= rate < math.inf):
            raise UserError(f"learning_rate must be a finite number, 0 or more, but is {rate!r}.")
        with self._doing("update"):
            trainer = self._with_gradient()
            self.processes.require_same(rate, "learning rates")
            self.plans = self.processes.gather(self.runtime.state())
            metrics = trainer.step(rate)
        self.steps += 1
        self.draws = 0
        self.routing = Routing()
        return metrics

    def tensor(self, values: Sequence[float], dtype: torch.dtype = torch.float32) -> Tensor:
        """Puts numbers beside the log-probs, without waiting for the device."""
        return self.model.tensor(values, dtype)

    def _with_gradient(self) -> Trainer:
        if not (self._trainer and self._trainer.pending):
            raise UserError("there is no gradient yet. Call forward_backward before each optim_step.")
        return self._trainer

    @contextmanager
    def _doing(self, phase: str, may_nest: bool = False) -> Iterator[None]:
        if self._is_in_loss and not may_nest:
            raise UserError(
                "loss_fn may call only the policy's logprobs. Make other calls before or after it."
            )
        start = time.perf_counter()
        yield
        self.usage[f"seconds/{phase}"] += time.perf_counter() - start

    def _count_sampled(self, groups: list[list[Sample]]) -> None:
        counts = self.processes.gather(self.workspace.counts)
        self.usage["completion_tokens"] += sum(sample.length for group in groups for sample in group)
        self.usage["decode_steps"] += max(count.decode_steps for count in counts)  # they decode side by side
        for name in ("prefill_tokens", "slots_taken", "slots_offered"):
            self.usage[name] += sum(getattr(count, name) for count in counts)
        for count in counts:
            self.routing.add(count.routing.choices)
        self.workspace.counts = Counts()

    def _units(self, samples: Samples) -> list[Unit]:
        return checked_units(samples, self.model.shape.vocab, self.model.images is not None)

    def _share(self, units: list[Unit], processes: ProcessGroup, **needs: int) -> list[Unit]:
        """Returns this process's units, once the memory plan has room for them."""
        ids = [[(sample.prompt_ids, sample.completion_ids) for sample in unit] for unit in units]
        processes.poll()
        processes.require_same(ids, "samples")
        mine = processes.share(units)
        self._encode_images([sample.prompt_ids + sample.completion_ids for unit in mine for sample in unit])
        if not (self.runtime.is_work_known or self._is_in_loss):
            self._make_room_for(**needs_of_pass(mine), **needs)
        return mine

    def _encode_images(self, sequences: list[list[int]]) -> None:
        if self.model.images:
            self.model.images.add(sequences, self.processes.poll)

    def _forward(
        self, adapters: list[Adapter], dropout: Dropout | None = None, dropout_key: int = 0
    ) -> ForwardPass:
        self.workspace.finish(self.runtime.plan)  # a leaner plan may have no room for the sampler's cache
        routing = self.routing if adapters is self.adapters else Routing()
        plan, poll = self.runtime.plan, self.processes.poll
        return ForwardPass(self.model, adapters, plan, dropout, dropout_key, poll, routing=routing)

    def _teaching(self, student: "Policy", units: list[Unit], beta: float) -> Teaching:
        require_same_tokenizer(student.spec.source, self.spec.source)
        return Teaching(self._forward(self.adapters), units, beta)

    def _in_order(
        self, units: list[Unit], mine: dict[Sample, Tensor], processes: ProcessGroup
    ) -> list[Tensor]:
        """Returns each sample's tensor, from whichever process computed it."""
        samples = [sample for unit in units for sample in unit]
        if processes.size == 1:
            return [mine[sample] for sample in samples]
        by_index = {at: mine[sample].tolist() for at, sample in enumerate(samples) if sample in mine}
        found = {at: values for part in processes.gather(by_index) for at, values in part.items()}
        return [self.tensor(found[at]) for at in range(len(samples))]
