"""Ministral 3's layer: queries grow with their position, to keep attention sharp in a long context."""

from torch import Tensor

from minirlhf.kernels.linear import Recompute
from minirlhf.model.decoder import Context, Layer


class GrowingQueriesLayer(Layer):
    def attention(self, x: Tensor, again: Recompute, context: Context) -> Tensor:
        growth = self.shape.query_growth
        assert growth is not None
        q, k, v = self.split_heads(context.project(self.qkv, x, again))
        scale = 1 + growth.rate * (context.positions // growth.period).log1p()  # [T]
        q = q * scale.view(-1, 1, 1).to(q.dtype)
        return context.attend(self.index, q, k, v, self.rotation(context)).flatten(1)


build = GrowingQueriesLayer
