"""The allocator of CPU tensors."""

import os
import random
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from minirlhf.kernels.cpu import arena
from tests.model.plain import native


@pytest.fixture(autouse=True)
def installed():
    native(torch.float32)  # skips where nothing can be compiled
    earlier = torch.ones(10**5)
    if not arena.install():
        compiler = subprocess.run(["c++", "-std=c++20", "-E", "-xc++", os.devnull], capture_output=True)
        assert arena._reserving_costs() or compiler.returncode
        pytest.skip("no C++20 compiler, or address space is limited")
    assert earlier.resize_(10**6)[: 10**5].sum() == 10**5


def churn(seed):
    draw, live = random.Random(seed), {}
    for number in range(400):
        live[number] = torch.full((draw.choice([0, 7, 4095, 4096, 50_001, 600_000]),), float(number))
        assert live[number].data_ptr() % 64 == 0
        if number % 50 == 0:
            arena.trim()
        if len(live) > 20:
            assert live.pop(gone := draw.choice(list(live))).eq(gone).all()
    return all(tensor.eq(number).all() for number, tensor in live.items())


def test_live_tensors_keep_their_values_through_frees_trims_and_threads():
    with ThreadPoolExecutor(3) as pool:
        assert all(pool.map(churn, range(3)))


def test_freed_neighbours_join_into_room_for_a_larger_tensor():
    size = 2**29  # never touched, and larger than any hole that other tests leave
    first, middle, last, fence = (torch.empty(size, dtype=torch.uint8) for _ in range(4))
    start = first.data_ptr()
    assert fence.data_ptr() - start == 3 * (size + 64)
    del first, last, middle
    assert torch.empty(3 * size, dtype=torch.uint8).data_ptr() == start


def test_an_impossible_tensor_is_still_reported_as_a_lack_of_memory():
    with pytest.raises(RuntimeError, match=r"can't allocate memory|not enough memory"):
        torch.empty(2**50, dtype=torch.uint8)


def test_installing_again_changes_nothing(monkeypatch):
    monkeypatch.setattr(arena, "_installed", [])  # as after reloading the module
    assert arena.install() and churn(0)
