"""The chunked delta rule against its definition, token by token."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F

from minirlhf.kernels.backend import Backend
from minirlhf.kernels.delta_rule import delta_rule, delta_step
from minirlhf.kernels.self_check import compare, verified
from minirlhf.kernels.trials import Shape


def inputs(lengths, forgetting):
    generator, tokens = torch.Generator().manual_seed(0), sum(lengths)
    q, k, v, decay, beta, states = (
        torch.randn(size, generator=generator)
        for size in [(tokens, 3, 8)] * 2 + [(tokens, 3, 5), (tokens, 3), (tokens, 3), (len(lengths), 3, 8, 5)]
    )
    return q, F.normalize(k, dim=2), v, -forgetting * F.softplus(decay), beta.sigmoid(), states


def by_definition(q, k, v, log_decay, beta, states, lengths):
    outputs, last, tokens = [], [], iter(zip(q, k, v, log_decay, beta))
    for state, length in zip(states, lengths):
        for _, (query, key, value, log_a, b) in zip(range(length), tokens):
            state = log_a.exp()[:, None, None] * state
            error = b[:, None] * (value - torch.einsum("hk,hkv->hv", key, state))
            state = state + torch.einsum("hk,hv->hkv", key, error)
            outputs.append(torch.einsum("hk,hkv->hv", query, state))
        last.append(state)
    return torch.stack(outputs), torch.stack(last)


@pytest.mark.parametrize("lengths", [[1], [64, 65], [131, 2], [3, 40, 1, 17]])
@pytest.mark.parametrize("forgetting", [0.0, 0.05, 20.0])
def test_values_and_gradients(lengths, forgetting):
    results = []
    for rule in (delta_rule, by_definition):
        leaves = [x.requires_grad_() for x in inputs(lengths, forgetting)]
        outputs = rule(*leaves, lengths)
        results.append([*outputs, *torch.autograd.grad(sum(x.sin().sum() for x in outputs), leaves)])
    torch.testing.assert_close(*results, atol=3e-4, rtol=1e-4)


def test_a_step_is_one_token_of_each_sequence():
    *tokens, states = inputs([1] * 4, 0.5)
    wanted = by_definition(*tokens, states, [1] * 4)
    torch.testing.assert_close((delta_step(*tokens, states), states), wanted)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_self_check_keeps_a_right_kernel_and_drops_one_that_cuts_the_fork(dtype):
    def cut(q, k, v, log_decay, beta, states, lengths):
        return delta_rule(q, k, v, log_decay, beta, states.detach() + 0 * states, lengths)

    right = partial(delta_rule)
    assert verified(Backend(delta_rule=right), "cpu", dtype, Shape(64, 2, 1, 16))[0].delta_rule is right
    backend, (failure,) = verified(Backend(delta_rule=cut), "cpu", dtype, Shape(64, 2, 1, 16))
    assert backend.delta_rule is delta_rule and "the gradient of states" in failure


@pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
def test_flash_linear_attention_agrees_with_the_formula_on_cuda():
    pytest.importorskip("fla")
    from minirlhf.kernels.cuda.delta_rule import delta_rule as tuned

    compare(
        "delta_rule",
        Backend(delta_rule=tuned),
        "cuda",
        torch.bfloat16,
        Shape(64, 2, 1, 16, delta=(1, 128, 2, 128, 4)),
    )
