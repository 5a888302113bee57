"""The rows that are being decoded: static buffers, and one step that never waits for the device.

Live rows fill the front of every buffer. A step may run on more rows than are live (a CUDA graph has a
fixed size), and on rows that ended since the host last looked; those change nothing that is read.

S prompt slots of up to P tokens; R rows of up to C tokens.
"""

import torch
from torch import Tensor

from minirlhf.data.image_tokens import places
from minirlhf.kernels.decode_attention import LayerCache, Rows
from minirlhf.model.decoder import Decoder
from minirlhf.model.layout import KeysValues
from minirlhf.model.lora import Decoding
from minirlhf.rollout.native import native_layers
from minirlhf.rollout.sampling import Sampling


class Batch:
    def __init__(
        self, model: Decoder, project: Decoding, sampling: Sampling, rows: int, slots: int, prompt_span: int
    ) -> None:
        self.model, self.project, self.sampling = model, project, sampling
        shape, span = model.shape, sampling.max_tokens

        def zeros(*size: int, dtype: torch.dtype = torch.long) -> Tensor:
            return torch.zeros(size, dtype=dtype, device=model.device)

        def cache(owners: int, length: int) -> Tensor:  # zeros, since 0 * NaN is NaN
            return zeros(shape.layers, 2, owners, shape.kv_heads, length, shape.head_size, dtype=model.dtype)

        self.prompt_cache, self.own_cache = cache(slots, max(prompt_span, 1)), cache(rows, span)
        self.layers = [LayerCache(*shared, *own) for shared, own in zip(self.prompt_cache, self.own_cache)]
        self.native = native_layers(model, project, self.layers)
        self.idle = [0, 0, 0, 0, slots * sampling.count, 1]
        # [6, R]: the token to feed, the prompt's slot and length, tokens fed so far, the seat, and "ended".
        self.state = torch.tensor([self.idle] * rows, device=model.device).T.contiguous()
        # By slot: how far images put a prompt's positions behind its length.
        self.lags = zeros(slots) if shape.vision else None
        self.tokens = zeros(rows, span)
        self.uniforms, self.logprobs = zeros(2, rows, span, dtype=torch.float32)
        self.is_eos = zeros(shape.vocab, dtype=torch.bool)
        self.is_eos[[i for i in sampling.eos_ids if i < shape.vocab]] = True

    def step(self, count: int, span: int) -> None:
        """One more token for the first `count` rows, none of which has been fed `span` tokens yet."""
        model, sampling = self.model, self.sampling
        token, slot, prompt_length, length, seat, ended = self.state[:, :count]
        rows = {
            window: Rows(slot, prompt_length, length, seat, sampling.count, span, window)
            for window in set(model.shape.windows)
        }

        def attend(layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            return model.ops.decode_attention(q, k, v, self.layers[layer], rows[model.shape.windows[layer]])

        position = prompt_length + length
        position = position if self.lags is None else position - self.lags[slot]
        if self.native:
            x, residual = self.native(*model.embed(token, position), slot, prompt_length, length)
            hidden = model.ops.add_rms_norm(x, residual, model.norm, model.shape.norm_eps)[0]
        else:
            hidden = model(token, position, attend, self.project)
        logits = model.ops.decode_linear(hidden, model.lm_head, None, None)  # [count, V]
        at, waiting = length[:, None], ended[:, None].bool()
        uniform = self.uniforms[:count].gather(1, at)
        drawn = model.ops.draw(logits, uniform, sampling.temperature, sampling.top_k, sampling.top_p)
        for kept, new in zip((self.tokens[:count], self.logprobs[:count]), drawn):
            kept.scatter_(1, at, torch.where(waiting, kept.gather(1, at), new))
        token.copy_(drawn[0][:, 0])
        ended |= self.is_eos[token] | (length == sampling.max_tokens - 1)
        length += 1 - ended

    def store_prompts(self, slots: list[int], lengths: list[int], computed: KeysValues) -> None:
        """`computed` holds the prompts end to end, as [T, Hkv, D]."""
        cells = [(slot, at) for slot, length in zip(slots, lengths) for at in range(length)]
        if cells:
            slot_index, position = torch.tensor(cells, device=self.model.device).T
            for layer, pair in computed.items():
                for cache, tensor in zip(self.prompt_cache[layer], pair):
                    cache[slot_index, :, position] = tensor

    def start(self, row: int, prompt: list[int], slot: int, number: int, uniforms: Tensor) -> None:
        """The prompt's last token is the row's first, so prefill needs no logits."""
        seat = slot * self.sampling.count + number
        self.state[:, row] = torch.tensor([prompt[-1], slot, len(prompt) - 1, 0, seat, 0])
        self.uniforms[row] = uniforms
        if self.lags is not None and number == 0:  # a prompt ends in text, at its largest position
            self.lags[slot] = len(prompt) - 1 - places(prompt)[-1][0]

    def progress(self, count: int) -> list[tuple[int, bool]]:
        """Each row's number of tokens, and whether it has ended. This waits for the device."""
        *_, lengths, _, ended = self.state[:, :count].tolist()
        return [(length + over, bool(over)) for length, over in zip(lengths, ended)]

    def remove(self, row: int, last: int, last_length: int) -> None:
        """The last live row takes the place of `row`."""
        if row != last:
            self.own_cache[:, :, row, :, :last_length] = self.own_cache[:, :, last, :, :last_length]
            for buffer in (self.state.T, self.tokens, self.uniforms, self.logprobs):
                buffer[row] = buffer[last]
        self.state[:, last] = torch.tensor(self.idle)
