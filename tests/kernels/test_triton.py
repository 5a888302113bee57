"""With no GPU: the Triton kernels are right in the interpreter, and they compile for four GPUs."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from packaging.version import Version
from safetensors.torch import load_file

from minirlhf import grpo
from minirlhf.kernels import cuda
from minirlhf.kernels.backend import Backend
from minirlhf.kernels.trials import DELTA_TRIALS, TRIALS, Inputs
from minirlhf.model.device import trial_shape
from minirlhf.model.forward import ForwardPass
from minirlhf.model.products import trial_inputs, ways_to_multiply
from minirlhf.plan.memory import Plan
from tests import tiny
from tests.model.plain import relative_error

pytestmark = pytest.mark.slow

triton = pytest.importorskip("triton")

from benchmarks import instructions, seed_job  # noqa: E402 - they import Triton

SHARED_KIB = {75: 64, 80: 163, 86: 99, 90: 227}  # to a block


class MetaInputs(Inputs):
    def normal(self, *shape, scale=1.0):
        return torch.empty(shape, dtype=self.dtype, device="meta")


needs_interpreter = pytest.mark.skipif(
    Version(triton.__version__) < Version("3.7") and Version(np.__version__).major >= 2,
    reason="with NumPy 2 the interpreter of Triton 3.1 computes nonsense; that of 3.7 is known to work",
)


def interpreted(*arguments):
    """Triton reads the variable when it is imported, so this takes a process of its own."""
    command, variables = [sys.executable, "-m", *map(str, arguments)], os.environ | {"TRITON_INTERPRET": "1"}
    done = subprocess.run(command, env=variables, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    assert done.returncode == 0, done.stdout
    return done.stdout


@needs_interpreter
@pytest.mark.parametrize("kernels", ["ops", "nf4", "attention"])
def test_kernels_match_their_formulas_in_the_interpreter(kernels):
    cases = Path(__file__).with_name(f"test_triton_{kernels}.py")
    assert " passed" in interpreted("pytest", "-q", "-p", "no:cacheprovider", cases)


@needs_interpreter
def test_grpo_in_nf4_through_the_interpreted_kernels_has_the_formulas_gradient(tmp_path):
    sizes = {"intermediate_size": 128, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 32}
    model = tiny.write_model(tmp_path / "model", "mistral", chat=False, num_hidden_layers=1, **sizes)
    (tmp_path / "reward.py").write_text(
        "def first(completion_ids, **_):\n    return [ids[0] / 100 for ids in completion_ids]\n"
    )
    (tmp_path / "rows.csv").write_text("prompt\nIs the liver pathway up or down?\nName a tissue.\n")
    keys = (
        f"model_name={model} sft_model_path={tiny.write_adapter(tmp_path / 'frozen', model)} use_4bit=true "
        f"dataset_path={tmp_path}/rows.csv reward_funcs={tmp_path}/reward.py:first "
        "device=cpu bf16=false num_generations=3 batch_size=3 max_completion_length=4 num_iterations=2 "
        "max_steps=2 beta=0.02 lora_r=4 learning_rate=0.01 lr_scheduler_type=constant save_steps=1"
    ).split()
    said = interpreted("minirlhf.grpo", *keys, f"output_dir={tmp_path}/triton")
    assert "float32, Triton\n" in said and "self-check" not in said  # with no kernel replaced by its formula
    grpo.main([*keys, f"output_dir={tmp_path}/formula", "kernels=formula"])

    folders = [tmp_path / "triton", tmp_path / "formula"]
    steps, wanted_steps = (tiny.read_lines(folder / "metrics.jsonl") for folder in folders)
    assert len(steps) == 2 and abs(steps[1]["loss"]) > 1e-3 and steps[0]["sampler_gap"] < 1e-5
    for step, wanted in zip(steps, wanted_steps):
        for name in ("loss", "grad_norm", "kl"):
            assert step[name] == pytest.approx(wanted[name], rel=1e-3, abs=1e-6)
    moments, wanted = (load_file(folder / "checkpoint-1/optimizer.safetensors") for folder in folders)
    assert relative_error(moments["mean"], wanted["mean"]) < 1e-5  # after one step, a tenth of the gradient


@pytest.fixture(scope="module", autouse=True)
def own_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TRITON_CACHE_DIR", str(tmp_path_factory.mktemp("triton")))
        yield


def run_on_meta(name, dtype=torch.bfloat16, rows=(64,), answers=((8, 300),), **changes):
    """Decodes and trains one layer of each kind that a model has. Returns the model and its projections."""
    kinds = ["linear_attention", "full_attention"] if name == "qwen3.5-4b" else ["full_attention"]
    shape = seed_job.architecture(name, num_hidden_layers=len(kinds), layer_types=kinds, **changes)
    model = seed_job.random_model(shape, cuda.backend(), torch.device("meta"), dtype)
    adapters, plan = seed_job.random_adapters(model), Plan(8192, logit_chunk=1024)
    for count, tokens in answers:
        seed_job.train(ForwardPass(model, adapters, plan), count, tokens)
    with torch.inference_mode():
        for count, width in ((count, 1 if shape.delta or count > 12 else 5) for count in rows):
            graphs, sampling, load = seed_job.decoding(model, adapters, plan, count, steps=width)
            load()
            graphs.batch.step(count, width, sampling, static=True)
    return model, graphs.batch.project


@pytest.mark.parametrize("capability", SHARED_KIB)
def test_kernels_compile_fit_in_shared_memory_and_spill_in_no_loop(capability):
    with instructions.compiling(capability, once_each=True) as kernels:
        for name in ("mistral-7b", "qwen3.5-4b"):
            run_on_meta(name, torch.bfloat16 if capability >= 80 else torch.float16)
    assert len(kernels) == 15
    for kernel in kernels:
        assert f".target sm_{capability}" in kernel.asm["ptx"] and kernel.asm["cubin"]
        assert kernel.metadata.shared <= SHARED_KIB[capability] * 1024, kernel.name
        if capability >= 80:  # before that, it is for the self-check's timing to drop them
            has_products = kernel.name.startswith(("_partial", "_finish", "_attend"))
            assert ("mma" in kernel.asm["ptx"]) == has_products, kernel.name  # on the tensor cores
            loops = instructions.loops(kernel.asm["cubin"])
            spills = sum(loop.count("LDL") + loop.count("STL") for loop in loops)
            # Triton 3.6, which torch 2.10 brings, spills a few values where decoding attends to a shared run.
            is_older = Version(triton.__version__) < Version("3.9") and kernel.name == "_partial"
            assert spills <= (16 if is_older else 0), kernel.name


@pytest.mark.parametrize("capability", SHARED_KIB)
def test_the_grouped_product_compiles_fits_in_shared_memory_and_spills_in_no_loop(capability):
    dtype = torch.bfloat16 if capability >= 80 else torch.float16
    inputs = MetaInputs("meta", dtype, dtype)
    with instructions.compiling(capability) as kernels:
        for stack in (inputs.normal(256, 128), inputs.double_nf4((256,), 128)):
            for rows, transposed in ((4, True), (400, True), (400, False)):
                x, ends = inputs.normal(rows, 128), inputs.integers([0, rows]).int()
                cuda.backend().grouped_matmul(x, stack, ends, transposed, torch.empty_like(x), False)
    assert len(kernels) >= 4
    for kernel in kernels:
        assert kernel.metadata.shared <= SHARED_KIB[capability] * 1024
        if capability >= 80:
            assert "mma" in kernel.asm["ptx"]
            assert not any("LDL" in loop or "STL" in loop for loop in instructions.loops(kernel.asm["cubin"]))


@pytest.mark.skipif(Version(triton.__version__) < Version("3.9"), reason="the counts are Triton 3.9's")
@pytest.mark.parametrize(("rows", "most"), [(64, 7), (128, 9)])
def test_the_nf4_product_expands_each_weight_once_in_few_instructions(rows, most):
    counts = instructions.count_product(rows)
    assert counts["instructions"] <= most and counts["expansions"] == 1 and counts["spills"] == 0


@pytest.mark.parametrize("name", seed_job.SHAPES)
def test_a_run_uses_no_binary_that_its_self_checks_have_not_tried(name, monkeypatch):
    needed = set()  # Triton's keys. With no binary to keep, it asks for each at every launch.

    def note(function, key, *_):
        needed.add((function.__name__, key))

    monkeypatch.setattr(triton.runtime.JITFunction, "_do_compile", note)
    with instructions.as_if_on(86):
        model, project = run_on_meta(name, rows=(1, 12, 24, 37, 96, 160), answers=((8, 300), (1, 1), (3, 37)))
        used = needed.copy()
        needed.clear()
        sizes = trial_shape(model.shape, model.device)._replace(double_nf4=seed_job.is_quantised(model.shape))
        for op, trial in (TRIALS | DELTA_TRIALS).items():
            if getattr(model.ops, op) is not getattr(Backend(), op):
                trial(getattr(model.ops, op), MetaInputs("meta", model.dtype, model.dtype), sizes)
        by_kind = {projection.kind: projection for projection in model.projections()}
        for rows, kind, _, _, gated, *_ in model.products.fastest:
            projection = by_kind[kind]
            for way in ways_to_multiply(model.ops, projection, gated).values():
                way(*trial_inputs(model, projection, project.terms[projection], rows))
    assert len(used) > 20 and not used - needed
