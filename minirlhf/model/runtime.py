"""A loaded model with its memory plan. Work that runs out of memory is repeated under a leaner plan."""

import gc
import importlib
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import asdict, replace
from itertools import count
from typing import Any

from minirlhf.config import PolicyConfig
from minirlhf.data.beside import weight_counts
from minirlhf.data.hub import model_folder
from minirlhf.data.source import Source
from minirlhf.errors import ProgressBar, UserError, notice, warn
from minirlhf.kernels.backend import Backend
from minirlhf.model import device as machine
from minirlhf.model.decoder import Decoder
from minirlhf.model.distributed import ProcessGroup
from minirlhf.model.loader import load_decoder
from minirlhf.model.projection import bitsandbytes
from minirlhf.model.vision.image_features import ImageFeatures
from minirlhf.model.weights import Weights
from minirlhf.plan.memory import Hardware, Plan, Planner, Workload

PASSING_SHORTAGES = 2  # on a shared GPU, after which the faster plan is tried again
NOT_FINITE_REMEDY = (
    "If training has diverged, go back to an earlier checkpoint, and name it as sft_model_path of a run with "
    "a lower learning_rate. Otherwise check the model's weights, or set bf16: false."
)


class Attempt:
    """One try at some work, as a `with` block. Running out of memory ends the block, and raises nothing."""

    ran_out = False

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        self.ran_out = isinstance(error, MemoryError | RuntimeError) and machine.is_out_of_memory(error)
        return self.ran_out


class Runtime:
    def __init__(
        self,
        config: PolicyConfig,
        source: Source,
        processes: ProcessGroup,
        work: Workload | None = None,
        sequences: Iterable[Sequence[int]] = (),
    ) -> None:
        """Where the `work` is not known beforehand, the plan follows the largest call so far.

        The images in `sequences` are encoded first, so that their tower need not stay in memory.
        """
        self.config = config
        self.is_work_known = work is not None
        self.may_train = work is None or work.trained_parameters > 0
        self.shortages = 0  # calls in which sampling ran out of memory
        shape, device = source.shape, machine.choose_device(config)
        dtype = machine.choose_dtype(config, device, shape.overflows_fp16)
        work = work or Workload(
            source.nf4, prompt_tokens=1, answer_tokens=1, group_size=config.num_generations
        )
        work = replace(
            work,
            micro_batch_tokens=config.micro_batch_tokens,
            may_recompute=config.gradient_checkpointing is not False,
        )
        ops = machine.choose_backend(config, shape, device, dtype, source.nf4)
        # These imports take memory, which the plan must know of.
        if shape.stored_nf4 or (source.nf4 and not ops.reads_nf4):
            bitsandbytes()
        if shape.delta and work.step_samples:  # its layers always use `checkpoint`, which would import this
            importlib.import_module("torch._dynamo")
        if device.type == "cuda":
            gc.collect()  # a cycle, such as a library's traceback, may hold an earlier stage's model
        machine.release_memory(device)
        hardware = machine.measure_hardware(config, device, dtype, ops)
        keeps_tower = shape.vision is not None and not self.is_work_known
        self._choose_plan(Planner(shape, work, _with_tower(hardware, source) if keeps_tower else hardware))
        notice(
            f"model: {source.base} ({(shape.vision or shape).family}, "
            f"{shape.parameters / 1e6:,.0f}M parameters{', NF4' if source.nf4 else ''})\n"
            f"device: {machine.device_name(device)}, {str(dtype).removeprefix('torch.')}, {ops.name}"
        )
        if self.is_work_known:
            notice(self.planner.describe(self.plan))
        _, _, card = machine.device_name(device).partition(" ")  # the GPU's model, or the threads
        settings = [config.memory_limit, config.micro_batch_tokens, config.gradient_checkpointing]
        self.plan_inputs = [*settings, processes.size, card]  # what may differ between two starts of a run

        self._beside: Counter[str] = Counter()  # the weights of the other models that were loaded
        self._place = device, dtype, processes
        self.model = self._load(source, ops, keeps_tower, sequences)

    def load_beside(self, source: Source) -> Decoder:
        """Returns a second model, such as a teacher, for which the plan then leaves room."""
        self._beside.update(weight_counts(source))
        self.make_room_for(**self._beside)
        model = self.model
        ops = machine.choose_backend(self.config, source.shape, model.device, model.dtype, source.nf4)
        return self._load(source, ops, True, ())

    def _load(self, source: Source, ops: Backend, keeps_tower: bool, sequences: Iterable[Any]) -> Decoder:
        shape, (device, dtype, processes) = source.shape, self._place
        weights = Weights(model_folder(source.base), shape)
        images = None
        layers_loaded = count()

        def before_layer() -> None:
            processes.poll()
            bar.show(next(layers_loaded))

        with (attempt := Attempt()):
            if shape.vision:
                images = ImageFeatures(weights, shape.vision, device, dtype)
                images.keeps_tower = keeps_tower
                images.add(sequences, processes.poll, processes.map)
                machine.release_memory(device)
            with closing(ProgressBar("loading", shape.layers, "layer")) as bar:
                model = load_decoder(weights, shape, ops, device, dtype, source.nf4, before_layer)
        if attempt.ran_out:
            raise UserError(f"out of memory while loading the model. {self.planner.remedies()}")
        model.images = images
        machine.release_memory(device)
        return model

    def make_room_for(self, **needs: int) -> None:
        """Plans again if a call needs more than any before it. `needs` are fields of `Workload`."""
        work = self.planner.work
        grown: dict[str, Any] = {key: max(getattr(work, key) or 0, need) for key, need in needs.items()}
        if not self.is_work_known and replace(work, **grown) != work:
            self._choose_plan(replace(self.planner, work=replace(work, **grown)))
            if needs.get("step_samples") and not work.step_samples:
                notice(self.planner.describe(self.plan))

    def attempts(self, sampling: bool = False) -> Iterator[Attempt]:
        """Yields attempts under ever leaner plans, until one has enough memory. Each must start afresh."""
        first_plan = self.plan
        while True:
            with (attempt := Attempt()):
                for projection in self.model.projections():
                    projection.hold_expanded(self.plan.hold_expanded)
            if not attempt.ran_out:
                yield attempt
            if not attempt.ran_out:
                break
            gc.collect()
            machine.release_memory(self.model.device)
            self._choose_plan(self.planner, self.planner.shrink(self.plan, sampling))
            warn(f"out of memory; repeating the work with a leaner plan.\n{self.planner.describe(self.plan)}")
        if sampling and self.plan != first_plan and self.model.device.type != "cpu":
            self.shortages += 1
            if self.shortages <= PASSING_SHORTAGES:
                self._choose_plan(self.planner, first_plan)

    def state(self) -> dict[str, Any]:
        return {"plan": asdict(self.plan), "inputs": self.plan_inputs, "work": asdict(self.planner.work)}

    def restore(self, state: dict[str, Any]) -> None:
        """Takes up an earlier plan if it still fits: another plan would round differently."""
        # Only a CPU repeats a run bit for bit. On a GPU a fresh plan undoes what a passing shortage cost.
        if self.model.device.type != "cpu" or state["inputs"] != self.plan_inputs:
            return
        planner = self.planner
        if not self.is_work_known and state["work"]:
            planner = replace(planner, work=Workload(**state["work"]))
        if planner.fits(Plan(**state["plan"])):
            self._choose_plan(planner, Plan(**state["plan"]))

    def _choose_plan(self, planner: Planner, plan: Plan | None = None) -> None:
        choices = {"cuda_graphs": self.config.cuda_graphs, "share_prefixes": self.config.share_prefixes}
        self.plan: Plan = replace(plan or planner.choose(), **choices)
        self.planner: Planner = planner
        self.planned_peak = planner.peak(self.plan)


def _with_tower(hardware: Hardware, source: Source) -> Hardware:
    """Returns the memory at hand while the vision tower stays beside the decoder."""
    assert source.shape.vision is not None
    value_bytes = 4 if hardware.fp16 else hardware.value_bytes
    weights = source.shape.vision.encoding_bytes(0, value_bytes, hardware.gaps)
    return replace(hardware, overhead=hardware.overhead + weights)
