"""The decoder's pass in a vision-language model: image features in place of embeddings, and M-RoPE."""

from collections.abc import Sequence

from torch import Tensor

from minirlhf.data.image_tokens import Place
from minirlhf.model.decoder import Attend, Context, Decoder, Layer, Project, recomputed


def skips_unscored_tokens(model: Decoder) -> bool:
    """Most of a pass with images predicts nothing, so the last MLP may skip it, unless DeepStack follows."""
    vision = model.shape.vision
    return vision is not None and len(vision.deepstack) < model.shape.layers


def hidden_with_images(
    model: Decoder,
    tokens: Sequence[int],
    places: Sequence[Place],
    wanted: Tensor,
    attend: Attend,
    project: Project,
    recompute: int,
) -> Tensor:
    """Returns the last hidden states of the [N] `wanted` tokens, [N, width]."""
    assert model.shape.vision is not None
    positions = model.tensor(places)[:, list(model.shape.vision.axes)]  # [T, D/2]
    context = model.context(positions, attend, project)
    seen = model.images.seen(tokens, places) if model.images else None
    x = model.embed(model.tensor([max(token, 0) for token in tokens]))  # an image's ids are negative
    if seen:
        x.index_copy_(0, seen.at, seen.features[0])

    def run(layer: Layer, x: Tensor, residual: Tensor | None) -> tuple[Tensor, Tensor]:
        if layer is model.layers[-1] and skips_unscored_tokens(model):
            return _only_at(wanted, layer, x, residual, context)
        return layer(x, residual, context)

    residual = None
    for layer in model.layers:
        if layer.index < recompute:
            x, residual = recomputed(run, layer, x, residual)
        else:
            x, residual = run(layer, x, residual)
        if seen and layer.index + 1 < len(seen.features):  # DeepStack adds more after the first layers
            x = x.index_add(0, seen.at, seen.features[layer.index + 1])
    hidden = model.final_norm(x, residual)
    return hidden if skips_unscored_tokens(model) else hidden.index_select(0, wanted)


def _only_at(
    wanted: Tensor, layer: Layer, x: Tensor, residual: Tensor | None, context: Context
) -> tuple[Tensor, Tensor]:
    """Runs a layer whose result is needed only at the wanted tokens. Attention still sees them all."""
    normed, residual, again = layer.norm(layer.input_layernorm, x, residual)
    mixed = layer.attention(normed, again, context).index_select(0, wanted)
    x = context.project(layer.o, mixed, None)
    normed, residual, again = layer.norm(layer.post_attention_layernorm, x, residual.index_select(0, wanted))
    return layer.mlp(normed, again, context), residual
