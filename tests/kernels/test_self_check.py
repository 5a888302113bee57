"""The self-check passes right ops, and catches wrong ones in value and in gradient."""

import dataclasses
import functools

import pytest
import torch
import torch.nn.functional as F

from minirlhf.errors import UserError
from minirlhf.kernels import self_check
from minirlhf.kernels.backend import Backend
from minirlhf.kernels.self_check import TOLERANCE, Mismatch, compare, failing_formulas, verified
from minirlhf.kernels.trials import DELTA_TRIALS, TRIALS, Shape

FORMULAS = Backend()
MODEL = Shape(width=72, heads=9, kv_heads=3, head_size=16)


def copies():
    """Right ops that are not the formulas themselves, so that they are tried."""
    return Backend("copies", **{name: functools.partial(getattr(FORMULAS, name)) for name in TRIALS})


def steeper(x):
    """The same value with a gradient that is a third too large."""
    return x + (x - x.detach()) / 3


def without_store(q, k, v, cache, *rest):
    return FORMULAS.decode_attention(q, k, v, cache._replace(values=cache.values.clone()), *rest)


def with_rows(change):
    return lambda q, k, v, cache, rows, turn: FORMULAS.decode_attention(q, k, v, cache, change(rows), turn)


def with_updates(change):
    return lambda x, w, bias, updates, recipe: FORMULAS.adapted_linear(
        x, w, bias, [*map(change, updates)], recipe
    )


WRONG = [
    ("add_rms_norm", "output 1", lambda x, r, w, eps: FORMULAS.add_rms_norm(x, r, w, 0.0)),
    ("add_rms_norm", "gradient of x", lambda x, *rest: FORMULAS.add_rms_norm(steeper(x), *rest)),
    ("rope", "output 1", lambda q, k, cos, sin: FORMULAS.rope(q, k, cos, -sin)),
    ("rope", "gradient of k", lambda q, k, *rest: FORMULAS.rope(q, steeper(k), *rest)),
    ("swiglu", "output 1", lambda x: F.relu(x.chunk(2, -1)[0]) * x.chunk(2, -1)[1]),
    ("swiglu", "gradient of gate_up", lambda x: FORMULAS.swiglu(steeper(x))),
    ("swiglu", "output 1 is torch.float64", lambda x: FORMULAS.swiglu(x).double()),
    ("pick_logprobs", "log-probs", lambda x, ids, t, gradient: FORMULAS.pick_logprobs(x, ids, 1.0, gradient)),
    ("pick_logprobs", "the gradient", lambda x, ids, t, _: FORMULAS.pick_logprobs(x, ids, t, None)),
    ("logits", "fp32 logits", lambda *inputs: FORMULAS.logits(*inputs).bfloat16().float()),
    ("segment_attention", "(window)", lambda *inputs: FORMULAS.segment_attention(*inputs[:-1], None)),
    ("segment_attention", "gradient of q", lambda q, *rest: FORMULAS.segment_attention(steeper(q), *rest)),
    ("decode_attention", "window=40", with_rows(lambda r: r._replace(window=r.window and r.window + 1))),
    ("decode_attention", "the output", with_rows(lambda r: r._replace(kv_slots=r.kv_slots.flip(0)))),
    ("decode_attention", "cached values", without_store),
    ("decode_attention", "rotates=True", lambda *inputs: FORMULAS.decode_attention(*inputs[:-1], None)),
    ("decode_linear", "the sum", lambda x, w, bias, term: FORMULAS.decode_linear(x, w, bias, None)),
    ("matmul", "add=True", lambda x, w, transposed, out, add: FORMULAS.matmul(x, w, transposed, out, False)),
    ("adapted_linear", "output 1", with_updates(lambda u: u._replace(scale=1.0))),
    ("adapted_linear", "gradient of B", with_updates(lambda u: u._replace(b=steeper(u.b)))),
    ("draw", "tokens off", lambda logits, uniform, *rest: FORMULAS.draw(logits, 1 - uniform, *rest)),
]


@pytest.mark.parametrize("dtype", TOLERANCE, ids=str)
def test_right_ops_are_kept(dtype):
    backend = copies()
    assert verified(backend, "cpu", dtype, MODEL) == (backend, [])


@pytest.mark.parametrize("dtype", TOLERANCE, ids=str)
@pytest.mark.parametrize(("name", "symptom", "op"), WRONG)
def test_a_wrong_op_is_put_back_and_named(name, symptom, op, dtype):
    backend, failures = verified(Backend(**{name: op}), "cpu", dtype, MODEL)
    assert backend == FORMULAS
    [failure] = failures
    assert failure.startswith(f"{name}: Mismatch: ") and symptom in failure


def test_an_op_that_raises_is_put_back_and_the_others_stay():
    def uncompiled(*inputs):
        raise RuntimeError("def kernel():\n    ^\nFailed to find C compiler.\n")

    backend = dataclasses.replace(copies(), rope=uncompiled)
    kept, failures = verified(backend, "cpu", torch.float32, MODEL)
    assert kept == dataclasses.replace(backend, rope=FORMULAS.rope)
    assert failures == ["rope: RuntimeError: Failed to find C compiler."]


def test_the_global_generator_is_untouched():
    before = torch.get_rng_state()
    verified(copies(), "cpu", torch.float32, MODEL)
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_gradients_are_compared_whatever_the_callers_mode(mode):
    backend = Backend(swiglu=lambda x: FORMULAS.swiglu(steeper(x)))
    with mode(), pytest.raises(Mismatch, match="gradient"):
        compare("swiglu", backend, "cpu", torch.float32, MODEL)


def test_an_op_that_is_slower_than_its_formula_is_put_back(monkeypatch):
    calls = []

    def noting(name):
        def op(*inputs):
            calls.append(name)
            return getattr(FORMULAS, name)(*inputs)

        return op

    def seconds(work):
        calls.clear()
        work()
        return {"decode_attention": 3e-3, "segment_attention": 1.05e-3}.get("".join(calls), 1e-3)

    monkeypatch.setattr(self_check, "gpu_seconds", seconds)
    backend = Backend(**{name: noting(name) for name in TRIALS | DELTA_TRIALS})
    kept, lines = self_check.without_slow_ops(backend, "cpu", torch.float32, MODEL)
    assert kept == dataclasses.replace(backend, decode_attention=FORMULAS.decode_attention)
    assert lines == ["decode_attention: 3.00 ms against 1.00"]


def test_an_op_that_crashes_the_gpu_is_named_and_left_out_of_the_next_run(monkeypatch, tmp_path):
    def crash(*_):
        raise RuntimeError("CUDA error: an illegal memory access was encountered\nCompile with ...")

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "NVIDIA A40")
    monkeypatch.setattr(torch.cuda, "synchronize", crash)
    with pytest.raises(UserError, match=r"rope crashed the GPU.*illegal memory.*same command again"):
        self_check.failure("rope", "cuda", crash)
    assert "in an earlier run" in self_check.failure("rope", "cuda", crash)
    assert self_check.failure("swiglu", "cuda", lambda: None) is None


def test_running_out_of_memory_is_not_held_against_an_op():
    def too_large(*_):
        raise torch.OutOfMemoryError

    with pytest.raises(torch.OutOfMemoryError):
        verified(Backend(rope=too_large), "cpu", torch.float32, MODEL)


def test_the_products_fall_together():
    backend = dataclasses.replace(copies(), matmul=lambda *inputs: 1 / 0)
    kept, _ = verified(backend, "cpu", torch.float32, MODEL)
    assert backend.reads_nf4 and not kept.reads_nf4 and kept.decode_linear is FORMULAS.decode_linear


def test_a_formula_that_differs_on_the_device_is_named(monkeypatch):
    attend = F.scaled_dot_product_attention

    def wrong_in_bf16(q, *others, **how):
        return attend(q, *others, **how) * (2 if q.dtype == torch.bfloat16 else 1)

    assert failing_formulas(FORMULAS, "cpu", torch.bfloat16, MODEL) == []
    monkeypatch.setattr(F, "scaled_dot_product_attention", wrong_in_bf16)
    [failure] = failing_formulas(FORMULAS, "cpu", torch.bfloat16, MODEL)
    assert failure.startswith("segment_attention's formula: Mismatch")
