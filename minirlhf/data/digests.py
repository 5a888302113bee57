"""Knows a prompt again by a digest of its text, in any row form, template or stage.

A prompt is what the user says, with its images. Its digest decides its side of a split, and an adapter
records the digests of its training rows, so that no evaluation scores one of them.
"""

import base64
import hashlib
import json
import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from minirlhf.data.forms import INPUT, Chat, Forms, WholeTexts, as_turns, common_length
from minirlhf.data.images import pictures, with_digests
from minirlhf.data.row import Row
from minirlhf.errors import UserError

SEEN_KEY = "seen_prompts"  # in minirlhf.json
DIGEST_BYTES = 8  # a million trained prompts hide a new one with a chance of 5e-14
# A user's turn in a text that is in its template already: Alpaca's, hh-rlhf's or a model's own.
_USER_TURN = re.compile(
    r"(?:### Instruction:|\n\nHuman:|\[INST\]|<[^<>\s]+>user(?:\n|<[^<>\s]+>)|<[|｜][Uu]ser[|｜]>)(.*?)"
    r"(?=### Response:|\n\nAssistant:|\[/INST\]|<[|｜]|<end_of_turn>|</s>|\Z)",
    re.DOTALL,
)


class _Digests(NamedTuple):
    question: bytes  # of the user's turns and the images
    setting: bytes  # of those and the system turn; for an environment, of the whole row
    shown: tuple[bytes, ...]  # both, and the question as it stands after each earlier turn


class Seen:
    """The prompts that a policy is trained on. In an own loop, those that were encoded and then trained."""

    def __init__(self, digests: Iterable[bytes] = ()) -> None:
        self.digests = set(digests)
        self._encoded: dict[int, tuple[bytes, ...]] = {}  # by the hash of their ids

    def note_encoded(self, ids: Sequence[int], row: Row, config: Any) -> None:
        self._encoded[hash(tuple(ids))] = _digests(row, config).shown

    def note_trained(self, prompts: Iterable[Sequence[int]]) -> None:
        for ids in prompts if self._encoded else ():
            self.digests.update(self._encoded.get(hash(tuple(ids)), ()))


def prompt_digests(rows: Sequence[Row], config: Any) -> list[bytes]:
    """Returns one for each row.

    Some data sets ask one thing throughout, and the problem is in the system turn or in what the
    environment reads. There, that counts as part of the prompt.
    """
    found = [_digests(row, config) for row in rows]
    questions, settings = [each.question for each in found], [each.setting for each in found]
    return settings if len(set(settings)) > 2 * len(set(questions)) else questions


def shown_in(rows: Iterable[Row], config: Any) -> set[bytes]:
    """Returns the digest of every prompt that training on these rows shows to the model."""
    return {digest for row in rows for digest in _digests(row, config).shown}


def packed(digests: Iterable[bytes]) -> str:
    return base64.b64encode(b"".join(sorted(digests))).decode()


def recorded_in(stage: Mapping[str, Any]) -> set[bytes]:
    """Returns the digests in an adapter's minirlhf.json."""
    try:
        joined = base64.b64decode(stage.get(SEEN_KEY, ""), validate=True)
    except (ValueError, TypeError):
        raise UserError(
            f"{SEEN_KEY} in an adapter's minirlhf.json is damaged. Copy the file again."
        ) from None
    return {joined[at : at + DIGEST_BYTES] for at in range(0, len(joined), DIGEST_BYTES)}


def digest_of(*parts: object) -> bytes:
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).digest()[:DIGEST_BYTES]


def _digests(row: Row, config: Any) -> _Digests:
    row = row.as_read or row
    row.digests = row.digests or _worked_out(row, config)
    return row.digests


def _worked_out(row: Row, config: Any) -> _Digests:
    images = [picture.digest for picture in pictures(row)]
    # Every stage tries the plain reading first, so a row with several forms has one side in all of them.
    forms, readings = Forms(config), []
    own = {"examples": [forms.example], "pairs": [forms.pair]}.get(getattr(config, "row_form", ""), [])
    for read in (forms.prompt, *own):
        with suppress(UserError):  # encoding reports it
            readings.append(_said(read(row), config))
    readings = [(system, asked) for system, asked in readings if any(asked) or images]
    whole = (
        digest_of(with_digests(row)) if getattr(config, "environment_factory", None) or not readings else b""
    )
    if not readings:
        return _Digests(whole, whole, (whole,))
    system, asked = readings[0]
    question = digest_of(asked, images)
    setting = whole or (digest_of(system, asked, images) if system else question)
    earlier = {digest_of(turns[: at + 1], images) for _, turns in readings for at in range(len(turns))}
    return _Digests(question, setting, (setting, *earlier))


def _said(chat: Chat | WholeTexts, config: Any) -> tuple[list[str], list[str]]:
    """Returns the texts of the system's turns, and of the user's."""
    if isinstance(chat, WholeTexts):
        first, last = chat.texts[0], chat.texts[-1]
        return [], _unwrapped(first[: common_length(first, last)], config)
    later = chat.answers[0] if len(chat.answers) == 1 else []  # a pair's sides differ, so they are no prompt
    texts: dict[str, list[str]] = {"system": [], "user": []}
    for turn in as_turns(chat.prompt, "user") + later:
        if turn["role"] in texts:
            content = turn["content"] or ""
            text = content if isinstance(content, str) else "".join(part.get("text", "") for part in content)
            texts[turn["role"]] += _unwrapped(text, config)
    return texts["system"], texts["user"]


def _unwrapped(text: str, config: Any) -> list[str]:
    """Returns the questions in a text, with no template around them and with plain spaces."""
    head, _, tail = (config.prompt_template or "").partition("{prompt}")
    questions = _USER_TURN.findall(text)
    if not questions:
        marker = tail.strip() or getattr(config, "response_template", None)
        before = text.rpartition(marker)[0] if marker and marker in text else text
        questions = [before.removeprefix(head)]
    return [" ".join(unicodedata.normalize("NFC", each).replace(INPUT, "").split()) for each in questions]
