import pytest
import torch

from minirlhf.kernels.stored import expand
from minirlhf.model import projection


@pytest.mark.parametrize("size", [(40, 64), (33, 70)])
def test_quantising_in_pieces_equals_quantising_at_once(monkeypatch, size):
    monkeypatch.setattr(projection, "PIECE", 256)
    weight = torch.randn(size, generator=torch.Generator().manual_seed(0))
    functional = projection.bitsandbytes().functional
    whole = functional.quantize_4bit(weight, blocksize=64, compress_statistics=True, quant_type="nf4")
    assert torch.equal(
        projection.Nf4Weight([weight], torch.float32).expand(), functional.dequantize_4bit(*whole)
    )


def test_our_reading_of_nf4_is_that_of_bitsandbytes():
    weights = torch.randn(30, 128, generator=torch.Generator().manual_seed(0)).split([20, 5, 5])
    quantised = projection.Nf4Weight(weights, torch.float32)
    torch.testing.assert_close(
        expand(quantised.blocks, torch.float32), quantised.expand(), atol=0, rtol=1e-6
    )


def test_the_fused_product_of_bitsandbytes_is_that_of_the_expanded_weight():
    generator = torch.Generator().manual_seed(0)
    quantised = projection.Nf4Weight(torch.randn(96, 128, generator=generator).split([64, 32]), torch.float32)
    x = torch.randn(3, 128, generator=generator)
    torch.testing.assert_close(quantised.multiply(x), x @ quantised.expand().T, atol=1e-4, rtol=1e-4)
