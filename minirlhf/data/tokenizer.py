"""A model folder's tokenizer: text to ids and back, its BOS and EOS ids, and its chat template."""

import functools
import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from minirlhf.data.image_tokens import Imaging
from minirlhf.data.vocabulary import JsonVocabulary, SentencePieceVocabulary
from minirlhf.errors import UserError
from minirlhf.files import read_optional_json, read_text

GENERATION_FILE = "generation_config.json"  # it lists end tokens too
TOKENIZER_FILES = (
    GENERATION_FILE,
    "chat_template.jinja",
    "chat_template.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "tokenizer_config.json",
    "vocab.json",
    "merges.txt",
    "tokenizer.model",
    "tokenizer.json",
)
# Starts a chat template that export wrote for other programs. The model's own follows, as JSON.
BASE_TEMPLATE_MARK = "{# minirlhf 1: prompts as in training. The base model's template was "
# Text put in front of other text to take the space that SentencePiece gives to whatever comes first.
# No text merges with both a digit and a newline.
_ANCHORS = ("0", "\n")
_BREAK = "MINIRLHF0BREAK"  # a place in a text that no token may span. It is not encoded itself
_STRUCTURAL = ("bos", "eos", "pad", "unk", "sep", "cls", "mask")
# One object for each id. Otherwise every token of every row holds an int of its own, at 32 bytes.
_shared_ids: dict[int, int] = {}


@dataclass(frozen=True, eq=False)
class Tokenizer:
    vocabulary: JsonVocabulary | SentencePieceVocabulary = field(repr=False)
    bos_id: int | None  # None where the model adds none
    eos_id: int  # ends a plain-text answer
    eos_ids: frozenset[int]  # any of them ends a completion
    chat_template: str | None = field(repr=False)
    special_tokens: Mapping[str, str]  # such as bos_token: "<s>"; a chat template's variables
    imaging: Imaging | None = field(default=None, repr=False)  # of a vision-language model

    @property
    def bos_text(self) -> str:
        """Empty if no BOS is put in front of a text."""
        return "" if self.bos_id is None else self.special_tokens["bos_token"]

    @property
    def vocab_size(self) -> int:
        return self.vocabulary.size

    @functools.cached_property
    def added_ids(self) -> frozenset[int]:
        """The special tokens that carry meaning in a completion: all but BOS, EOS, padding and the like."""
        named = {self.vocabulary.find(self.special_tokens.get(f"{kind}_token", "")) for kind in _STRUCTURAL}
        return frozenset(self.vocabulary.special_ids - self.eos_ids - named)

    def is_special(self, index: int) -> bool:
        return index in self.vocabulary.special_ids or index in self.eos_ids

    def encode(self, text: str) -> list[int]:
        """The ids of `text`, with nothing added. Control tokens such as [INST] become their ids."""
        first, *others = text.split(_BREAK)
        ids = list(_encoded(self.vocabulary, first))
        for piece in others:
            ids += self.encode_after(_ANCHORS[0], piece)
        return ids

    def as_text(self, text: str) -> str:
        """Returns outside text in a form in which `encode` spells its control tokens out."""
        for index in set(self.encode(text)):
            piece = self.decode([index], skip_special=False)
            # Some, such as Qwen's <tool_call>, are not marked special.
            if piece and (self.is_special(index) or re.fullmatch(r"[<\[].*\w.*[>\]]", piece)):
                text = text.replace(piece, _BREAK.join(piece))
        return text

    def encode_after(self, before: str, text: str) -> list[int]:
        """The ids that `text` has in `before + text`. No token spans the boundary: `before` keeps its ids."""
        for head in (before, *_ANCHORS):
            head_ids, ids = self.encode(head), self.encode(head + text)
            if ids[: len(head_ids)] == head_ids:
                return ids[len(head_ids) :]
        return self.encode(text)

    def decode(self, ids: Sequence[int], skip_special: bool = True) -> str:
        """The text of `ids`. Those past the vocabulary, which padded embeddings can give, have none."""
        known = (i for i in ids if 0 <= i < self.vocab_size)
        return self.vocabulary.decode([i for i in known if not (skip_special and self.is_special(i))])

    def decode_after(self, ids: Sequence[int], skip_special: bool = True) -> str:
        """The text of ids that follow other text, so a leading space is real and stays."""
        anchor = self.encode(_ANCHORS[0])
        return self.decode([*anchor, *ids], skip_special)[len(self.decode(anchor, skip_special)) :]

    def decode_following(self, before: Sequence[int], ids: Sequence[int], kept: frozenset[int]) -> str:
        """The text that `ids` add to the ids `before`. Of special tokens, it has only the `kept`."""
        shown = [index for index in ids if index in kept or not self.is_special(index)]
        follows_text = before and not self.is_special(before[-1])
        return (self.decode_after if follows_text else self.decode)(shown, skip_special=False)


@functools.lru_cache(maxsize=2)
def _encoded(vocabulary: JsonVocabulary | SentencePieceVocabulary, text: str) -> list[int]:
    """Remembered, since a prompt is encoded again to find where each of its answers starts."""
    ids = vocabulary.encode(text)
    return list(map(_shared_ids.setdefault, ids, ids))


def load_tokenizer(folder: str | Path) -> Tokenizer:
    folder = Path(folder)
    config = read_optional_json(folder / "tokenizer_config.json")
    vocabulary = _vocabulary(folder, config)
    named = _named_tokens(read_optional_json(folder / "special_tokens_map.json")) | _named_tokens(config)
    ids = {key: vocabulary.find(token) for key, token in named.items()}

    bos_id = vocabulary.bos_id
    if bos_id is None and config.get("add_bos_token") is True:
        bos_id = ids.get("bos_token")
    ends = [ids.get("eos_token"), *_eos_ids(folder / "config.json")]
    ends += _eos_ids(folder / GENERATION_FILE)
    eos_ids = [i for i in ends if i is not None and 0 <= i < vocabulary.size]
    if not eos_ids and vocabulary.eos_id is not None:
        eos_ids = [vocabulary.eos_id]
    if not eos_ids:
        raise UserError(
            f"{folder}: nothing names an end-of-sequence token of this tokenizer. "
            "Set eos_token in tokenizer_config.json, or eos_token_id in config.json."
        )
    for key, index in (("bos_token", bos_id), ("eos_token", eos_ids[0])):
        if index is not None:
            named.setdefault(key, vocabulary.decode([index]))
    template = _base_template(read_chat_template(folder))
    return Tokenizer(vocabulary, bos_id, eos_ids[0], frozenset(eos_ids), template, named)


def read_tokenizer_files(folder: Path) -> dict[str, bytes]:
    """Returns the files that a result takes over. It writes a generation config of its own."""
    paths = (folder / name for name in TOKENIZER_FILES if name != GENERATION_FILE)
    return {path.name: path.read_bytes() for path in paths if path.is_file()}


def _vocabulary(folder: Path, config: Mapping[str, Any]) -> JsonVocabulary | SentencePieceVocabulary:
    try:
        added = {
            int(i): {"content": name} for name, i in read_optional_json(folder / "added_tokens.json").items()
        }
        for index, token in (config.get("added_tokens_decoder") or {}).items():
            added[int(index)] = {**token, "content": str(token["content"])}
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise UserError(
            f"{folder}: cannot read the added tokens in tokenizer_config.json or added_tokens.json "
            f"({error!r}). Download them again."
        ) from error
    if (path := folder / "tokenizer.json").is_file():
        return JsonVocabulary(path, added)
    if (path := folder / "tokenizer.model").is_file():
        return SentencePieceVocabulary(path, config, added)
    raise UserError(
        f"{folder} has neither tokenizer.json nor tokenizer.model. "
        "Copy the tokenizer's files there from the model that it was made from."
    )


def _named_tokens(settings: Mapping[str, Any]) -> dict[str, str]:
    """Older files store a token as an object with its text under "content"."""
    tokens = {k: v.get("content") if isinstance(v, dict) else v for k, v in settings.items()}
    return {k: v for k, v in tokens.items() if k.endswith("_token") and isinstance(v, str)}


def _eos_ids(path: Path) -> list[int]:
    value = read_optional_json(path).get("eos_token_id")
    ids = [] if value is None else value if isinstance(value, list) else [value]
    if any(type(index) is not int for index in ids):
        raise UserError(f"{path}: eos_token_id must be a token id or a list of them, but is {value!r}.")
    return ids


def _base_template(template: str | None) -> str | None:
    """We get the prompt format from minirlhf.json, so an export is prompted just as its adapter was."""
    if template and template.startswith(BASE_TEMPLATE_MARK):
        with suppress(ValueError):  # edited by hand, and so meant as it stands
            base = json.JSONDecoder().raw_decode(template, len(BASE_TEMPLATE_MARK))[0]
            return base if isinstance(base, str) else None
    return template


def read_chat_template(folder: Path) -> str | None:
    if (path := folder / "chat_template.jinja").is_file():
        # Any file is a valid template, so a link could copy a private one into every prompt.
        target = path.resolve()
        in_hub_cache = "blobs" in target.parts[-3:-1]
        if not (target.is_relative_to(folder.resolve()) or in_hub_cache or target.name == path.name):
            raise UserError(f"{path} links to {target}, outside the model's folder. Replace it with a copy.")
        return read_text(path) or None
    # A processor's own file comes first: beside it, the tokenizer's template may know nothing of images.
    template = read_optional_json(folder / "chat_template.json").get("chat_template")
    template = template or read_optional_json(folder / "tokenizer_config.json").get("chat_template")
    if isinstance(template, list):
        template = {t.get("name"): t.get("template") for t in template if isinstance(t, dict)}
    if isinstance(template, dict):
        template = template.get("default", template)
    if template is not None and not isinstance(template, str):
        raise UserError(
            f"{folder / 'tokenizer_config.json'}: chat_template is neither text nor a list with a template "
            "named 'default'. Save the one to use as chat_template.jinja in that folder."
        )
    return template or None
