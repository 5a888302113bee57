"""Trains one tiny model with our `train` and with a TRL trainer, from the same weights, noting each step."""

from dataclasses import dataclass, field
from pathlib import Path

import pytest
import torch
from numpy.testing import assert_allclose
from peft import LoraConfig, PeftModel
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast, TrainerCallback

from minirlhf.config import PROJECTIONS
from minirlhf.model.lora import TrainedAdapter
from minirlhf.model.trainer import Trainer
from tests import tiny
from tests.model.plain import relative_error

RANK, ALPHA = 4, 12
# Keys that mean the same on both sides, and whose defaults differ.
COMMON = {"bf16": False, "logging_steps": 1, "lr_scheduler_type": "constant", "max_grad_norm": 0.0}


@dataclass
class Record:
    metrics: list = field(default_factory=list)  # by step
    gradients: list = field(default_factory=list)  # by step, then by (module, "A" or "B"); after clipping
    start: dict = field(default_factory=dict)  # the adapter's tensors, by (module, "A" or "B")
    end: dict = field(default_factory=dict)

    def series(self, key):
        return [step[key] for step in self.metrics]


def their_model(folder, **options):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, **options)


def _copies(tensors, gradients=False):
    return {key: (x.grad if gradients else x).detach().cpu().clone() for key, x in tensors.items()}


def run_ours(train, config, *arguments, spread=0.05):
    """The trained adapter starts with a random B, so the policy differs from the reference at once."""
    record, tensors = Record(), {}
    create, update = TrainedAdapter.__init__, Trainer.update

    def randomised(adapter, *sizes):
        create(adapter, *sizes)
        generator = torch.Generator().manual_seed(7)
        for name, (a, b, _) in adapter.factors.items():
            b.detach().copy_(spread * torch.randn(b.shape, generator=generator))
            tensors[name, "A"], tensors[name, "B"] = a, b
        record.start = _copies(tensors)

    def noted(optimizer, *values):
        update(optimizer, *values)
        record.gradients.append(_copies(tensors, gradients=True))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(TrainedAdapter, "__init__", randomised)
        patch.setattr(Trainer, "update", noted)
        folder = train(config, *arguments)
    record.metrics = tiny.read_lines(folder / "metrics.jsonl")
    record.end = _copies(tensors)
    return record


def their_arguments(config, micro_batches=1):
    return {
        "output_dir": str(Path(config.output_dir).with_name("theirs")),
        "per_device_train_batch_size": config.batch_size // micro_batches,
        "gradient_accumulation_steps": micro_batches,
        "gradient_checkpointing": False,
        "use_cpu": True,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }


def run_theirs(trainer_class, arguments, config, start, **options):
    """On the CPU. The earlier stage's adapter is merged in fp32, which makes it part of TRL's reference."""
    model = their_model(config.model_name)
    if config.sft_model_path:
        model = PeftModel.from_pretrained(model, config.sft_model_path).merge_and_unload()
    lora = LoraConfig(r=RANK, lora_alpha=ALPHA, target_modules=list(PROJECTIONS), task_type="CAUSAL_LM")
    # AutoTokenizer may rebuild the tokenizer by the model's family instead of following tokenizer.json.
    tokenizer = PreTrainedTokenizerFast.from_pretrained(config.model_name)
    trainer = trainer_class(model, args=arguments, processing_class=tokenizer, peft_config=lora, **options)
    tensors = {
        (name, part): trainer.model.get_parameter(f"base_model.model.{name}.lora_{part}.default.weight")
        for name, part in start
    }
    assert len(tensors) == sum(x.requires_grad for x in trainer.model.parameters())
    for key, tensor in tensors.items():
        tensor.detach().copy_(start[key])
    record = Record(start=start)

    class Note(TrainerCallback):
        def on_pre_optimizer_step(self, *_, **__):
            record.gradients.append(_copies(tensors, gradients=True))

    trainer.add_callback(Note())
    trainer.train()
    record.metrics = [step for step in trainer.state.log_history if "loss" in step]
    record.end = _copies(tensors)
    return record


def assert_same_steps(ours, theirs, steps):
    assert len(ours.gradients) == len(theirs.gradients) == steps
    assert_allclose(ours.series("loss"), theirs.series("loss"), rtol=1e-4, atol=1e-6)
    for step, (got, wanted) in enumerate(zip(ours.gradients, theirs.gradients)):
        error, worst = max((relative_error(got[key], wanted[key]), key) for key in wanted)
        assert error < 1e-4, f"step {step}: the gradient of {worst} is off by {error:.2g}"


def assert_same_curves(ours, theirs, steps):
    assert len(ours.metrics) == steps
    for key in ("loss", "grad_norm", "learning_rate"):
        assert_allclose(ours.series(key), theirs.series(key), rtol=2e-4, err_msg=key)
    moves = [torch.cat([(r.end[key] - r.start[key]).flatten() for key in r.start]) for r in (ours, theirs)]
    assert relative_error(*moves) < 1e-3
