"""Where the rows of `trainable_tokens` start, and a warning about tokens that need to be among them."""

from collections.abc import Collection

import torch
from torch import Tensor

from minirlhf.data.tokenizer import Tokenizer
from minirlhf.errors import warn
from minirlhf.model.decoder import Decoder
from minirlhf.model.token_rows import Rows, TokenRows
from minirlhf.plan.architecture import EMBEDDING, HEAD

# Of a typical row's length. SmolLM2's unused tokens lie 0.001 apart, and its chat tokens 0.1.
ALIKE = 0.01
LAST_ROWS = 1024  # where added tokens lie, special or not
SAMPLED_ROWS = 4096  # that stand for the whole vocabulary


def starting_rows(model: Decoder, ids: list[int], earlier: TokenRows) -> TokenRows:
    """Returns these tokens' rows as the reference has them: an earlier stage's, or else the model's."""
    if not ids:
        return {}
    matrices = {EMBEDDING: model.embed_tokens}
    if model.lm_head is not model.embed_tokens:
        matrices[HEAD] = model.lm_head
    tokens, rows = model.tensor(ids), {}
    for name, matrix in matrices.items():
        values = matrix[tokens].float()
        rows[name] = Rows(tokens, earlier[name].embed(tokens, values) if name in earlier else values)
    return rows


def warn_of_untrained_tokens(used: set[int], tokenizer: Tokenizer, model: Decoder, learnt: TokenRows) -> None:
    """`learnt` are the rows that this stage trains, or an earlier one did."""
    used = used - set(learnt[EMBEDDING].ids.tolist() if EMBEDDING in learnt else ())
    if untrained := untrained_tokens(model.embed_tokens, used, tokenizer.vocabulary.special_ids):
        names = [tokenizer.decode([token], skip_special=False) for token in untrained]
        warn(
            f"the rows use {len(names)} token(s) that this model seems never to have been trained on, and "
            f"LoRA cannot teach it to tell them apart. To learn them, set trainable_tokens: {names[:20]}"
        )


def untrained_tokens(embedding: Tensor, used: Collection[int], special: Collection[int]) -> list[int]:
    """Returns the used tokens, among the special and the last ones, whose row holds nothing of its own.

    Such a row is zero, or the mean row, or the same as another such token's.
    """
    last = range(len(embedding))[-LAST_ROWS:]
    candidates = sorted({token for token in special if token < len(embedding)} | set(last))
    suspects = [token for token in candidates if token in used]
    if not suspects:
        return []
    typical = embedding[:: max(1, len(embedding) // SAMPLED_ROWS)].float()
    sums = [rows.float().sum(0) for rows in embedding.split(SAMPLED_ROWS)]  # with no whole copy in fp32
    mean = torch.stack(sums).sum(0) / len(embedding)
    others = torch.cat([embedding[candidates].float(), mean[None], torch.zeros_like(mean)[None]])
    distances = torch.cdist(embedding[suspects].float(), others)
    nearest = distances.topk(2, largest=False).values[:, 1]  # the first is the row itself
    is_alike = nearest < ALIKE * typical.norm(dim=1).median()
    return [token for token, alike in zip(suspects, is_alike.tolist()) if alike]
