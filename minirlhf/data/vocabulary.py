"""The two vocabulary formats, `tokenizer.json` and SentencePiece, behind the same few calls."""

import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from minirlhf.errors import UserError
from minirlhf.files import read_optional_json, read_text

SPACE = "▁"  # SentencePiece's stand-in for a space
# A model is a protobuf message, in which later fields override earlier ones. These bytes are
# normalizer_spec { add_dummy_prefix: false, remove_extra_whitespaces: false }; the library has no
# setter for them in every version. We add the leading space, as only the text's start should get one.
_SPACES_AS_GIVEN = bytes([0x1A, 4, 0x18, 0, 0x20, 0])
_TOKEN_OPTIONS = ("single_word", "lstrip", "rstrip", "normalized", "special")
# Mistral Small 3.1's file splits text by a converter's default, and not as the model was trained.
# transformers knows the fault as `fix_mistral_regex`.
_NOT_MISTRALS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
TEKKEN = (
    rf"[^\r\n\p{{L}}\p{{N}}]?{_UPPER}*{_LOWER}+|[^\r\n\p{{L}}\p{{N}}]?{_UPPER}+{_LOWER}*|"
    r"\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|"
)


def tokenizer_json(path: Path) -> str:
    """Returns the text of a tokenizer.json, with Mistral's own pattern where it has the wrong one."""
    text = read_text(path)
    is_mistral3 = read_optional_json(path.with_name("config.json")).get("model_type") == "mistral3"
    if not (is_mistral3 or '"[INST]"' in text):
        return text
    return text.replace(json.dumps(_NOT_MISTRALS)[:-1], json.dumps(TEKKEN)[:-1])


def _damaged(path: Path, error: Exception) -> UserError:
    return UserError(
        f"{path}: not a readable tokenizer ({error}). It may be cut short or a Git LFS pointer: "
        "download it again."
    )


class JsonVocabulary:
    def __init__(self, path: Path, extra: Mapping[int, Mapping[str, Any]]) -> None:
        import tokenizers

        if not hasattr(tokenizers.Tokenizer, "encode"):
            raise UserError(
                f"tokenizers {tokenizers.__version__} has no Tokenizer.encode. "
                "Run: pip install 'tokenizers>=0.21,<1'"
            )
        text = tokenizer_json(path)
        try:
            self._backend = tokenizers.Tokenizer.from_str(text)
        except Exception as error:  # the library raises nothing narrower
            raise _damaged(path, error) from error
        self._backend.no_truncation()
        self._backend.no_padding()
        # Some models list their newest tokens in tokenizer_config.json alone.
        for index in sorted(extra.keys() - self._backend.get_added_tokens_decoder().keys()):
            options = {key: bool(value) for key, value in extra[index].items() if key in _TOKEN_OPTIONS}
            self._backend.add_tokens([tokenizers.AddedToken(extra[index]["content"], **options)])
        added = self._backend.get_added_tokens_decoder()
        self.special_ids = frozenset(index for index, token in added.items() if token.special)
        self.size: int = max([self._backend.get_vocab_size(with_added_tokens=False) - 1, *added]) + 1
        probe = self._backend.encode("a")
        self.bos_id: int | None = probe.ids[0] if probe.special_tokens_mask[:1] == [1] else None
        self.eos_id: int | None = None  # the file does not say

    def find(self, token: str) -> int | None:
        return self._backend.token_to_id(token)

    def encode(self, text: str) -> list[int]:
        return self._backend.encode(text, add_special_tokens=False).ids

    def decode(self, ids: Sequence[int]) -> str:
        return self._backend.decode(ids, skip_special_tokens=False)


class SentencePieceVocabulary:
    """SentencePiece spells `[INST]` out letter by letter, so control tokens are split off first."""

    def __init__(self, path: Path, config: Mapping[str, Any], added: Mapping[int, Mapping[str, Any]]) -> None:
        import sentencepiece

        try:
            model = sentencepiece.SentencePieceProcessor(model_proto=path.read_bytes() + _SPACES_AS_GIVEN)
        except (RuntimeError, ValueError) as error:
            raise _damaged(path, error) from error
        self._model = model
        self._space_first = config.get("add_prefix_space") is not False
        self._space_after_control = self._space_first and config.get("legacy") is True
        control = [i for i in range(len(model)) if model.is_control(i) or model.is_unknown(i)]
        self._names: dict[int, str] = {i: model.id_to_piece(i) for i in control}
        self._names.update({i: token["content"] for i, token in added.items()})
        self._ids = {name: i for i, name in self._names.items()}
        longest_first = sorted(self._ids, key=len, reverse=True)
        self._splitter = re.compile(f"({'|'.join(map(re.escape, longest_first))})")
        self.special_ids = frozenset(control) | {i for i, token in added.items() if token.get("special")}
        self.size: int = max([len(model) - 1, *added]) + 1
        adds_bos = config.get("add_bos_token") is not False and model.bos_id() >= 0
        self.bos_id: int | None = model.bos_id() if adds_bos else None
        self.eos_id: int | None = model.eos_id() if model.eos_id() >= 0 else None

    def find(self, token: str) -> int | None:
        index = self._model.piece_to_id(token)
        return self._ids.get(token, None if self._model.is_unknown(index) else index)

    def encode(self, text: str) -> list[int]:
        ids: list[int] = []
        for position, part in enumerate(self._splitter.split(text)):
            if position % 2:
                ids.append(self._ids[part])
            elif part:
                spaced = self._space_after_control if position else self._space_first
                ids += self._model.encode(" " + part if spaced and part[0] not in (" ", SPACE) else part)
        return ids

    def decode(self, ids: Sequence[int]) -> str:
        text = b"".join(map(self._bytes, ids)).decode(errors="replace")
        return text.removeprefix(" ") if self._space_first else text

    def _bytes(self, index: int) -> bytes:
        if index in self._names or index >= len(self._model):
            return self._names.get(index, "").encode()
        piece = self._model.id_to_piece(index)
        if self._model.is_byte(index):  # written <0xE2>
            return bytes.fromhex(piece[3:5])
        return piece.replace(SPACE, " ").encode()
