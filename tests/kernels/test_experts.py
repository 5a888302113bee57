"""The grouped products against one plain product for each row, in values and gradients."""

import pytest
import torch

from minirlhf.kernels import experts
from minirlhf.kernels.experts import Groups, grouped_linear
from minirlhf.kernels.stored import expand
from minirlhf.kernels.trials import Inputs
from tests.model.plain import native, relative_error

EXPERTS = 5
CHOICES = {
    "one token": [[3, 0]],
    "all alike": [[4, 1]] * 150,
    "uneven": [[token % 2, 2 + 2 * (token % 7 == 0)] for token in range(23)],
}


def check_grouped(matmul, chosen, stack, device="cpu", dtype=torch.float32, bound=1e-5):
    """A stack that is a tensor is trained, as an adapter's factor is."""
    normal = Inputs(device, dtype, dtype).normal
    chosen = torch.tensor(chosen, device=device)
    is_trained = isinstance(stack, torch.Tensor)
    values = expand(stack, torch.float32).detach().clone().requires_grad_()
    outputs, width = len(values) // EXPERTS, values.shape[1]
    x, start = normal(len(chosen), width).requires_grad_(), normal(len(chosen), outputs).requires_grad_()
    stack = stack.requires_grad_() if is_trained else stack

    groups = Groups.of(chosen, EXPERTS)
    got = groups.collect(grouped_linear(matmul, groups.spread(x), stack, groups.ends, groups.spread(start)))
    own = values.view(EXPERTS, outputs, width)[chosen]  # [T, k, out, in]
    wanted = torch.einsum("tkoi,ti->to", own, x.float()) + chosen.shape[1] * start.float()
    assert relative_error(got, wanted) < bound
    dy = normal(*got.shape)
    gradients = torch.autograd.grad(got, [x, start, stack][: 2 + is_trained], dy)
    for gradient, right in zip(gradients, torch.autograd.grad(wanted, [x, start, values], dy.float())):
        assert relative_error(gradient, right) < bound


@pytest.mark.parametrize("choices", CHOICES)
@pytest.mark.parametrize("layout", ["NF4", "plain", "odd"])
@pytest.mark.parametrize("way", ["PyTorch's", "tiles", "native"])
def test_the_grouped_product(way, layout, choices, monkeypatch):
    if way == "tiles":
        monkeypatch.setattr(experts, "pytorch_serves", lambda *_: False)
    matmul = native(torch.float32).grouped_matmul if way == "native" else experts.grouped_matmul
    inputs = Inputs("cpu", torch.float32, torch.float32)
    size = (EXPERTS * 3, 7) if layout == "odd" else (EXPERTS * 40, 128)
    check_grouped(matmul, CHOICES[choices], inputs.nf4(*size) if layout == "NF4" else inputs.normal(*size))
