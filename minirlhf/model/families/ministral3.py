"""Ministral 3's layer: queries grow with their position, to keep attention sharp in a long context."""

from torch import Tensor

from minirlhf.model.decoder import Context, Layer


class GrowingQueriesLayer(Layer):
    def encode_positions(self, q: Tensor, k: Tensor, context: Context) -> tuple[Tensor, Tensor]:
        growth = self.shape.query_growth
        assert growth is not None
        q, k = super().encode_positions(q, k, context)
        scale = 1 + growth.rate * (context.positions // growth.period).log1p()  # [T]
        return q * scale.view(-1, 1, 1).to(q.dtype), k


build = GrowingQueriesLayer
