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
_JSON = json.JSONEncoder(sort_keys=True, default=str)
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
    return hashlib.sha256(_JSON.encode(parts).encode()).digest()[:DIGEST_BYTES]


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
    reads_all = getattr(config, "environment_factory", None) or not readings
    whole = digest_of(with_digests(row)) if reads_all else b""
    if not readings:
        return _Digests(whole, whole, (whole,))
    system, asked = readings[0]
    prefixes = dict.fromkeys(tuple(turns[: at + 1]) for _, turns in readings for at in range(len(turns)))
    shown = {turns: digest_of(turns, images) for turns in prefixes}
    question = shown.get(tuple(asked)) or digest_of(asked, images)
    setting = whole or (digest_of(system, asked, images) if system else question)
    return _Digests(question, setting, (question, setting, *shown.values()))


def _said(chat: Chat | WholeTexts, config: Any) -> tuple[list[str], list[str]]:
    """Returns the texts that set the scene, and the user's."""
    head, _, tail = (config.prompt_template or "").partition("{prompt}")
    if isinstance(chat, WholeTexts):
        text = chat.texts[0][: common_length(chat.texts[0], chat.texts[-1])]
        marker = tail.rstrip() or getattr(config, "response_template", None)
        if marker and marker in text and not _USER_TURN.search(text):
            text = text.rpartition(marker)[0] + tail
        chat = Chat(text)
    later = chat.answers[0] if len(chat.answers) == 1 else []  # a pair's sides differ, so they are no prompt
    system, asked = [], []
    for turn in as_turns(chat.prompt, "user") + later:
        content = turn["content"] or ""
        text = content if isinstance(content, str) else "".join(part.get("text", "") for part in content)
        if turn["role"] == "system":
            system.append(text)
        elif turn["role"] == "user" and (first := _USER_TURN.search(text)):
            system.append(text[: first.start()])
            asked += _USER_TURN.findall(text)
        elif turn["role"] == "user":
            is_wrapped = text.startswith(head) and text.rstrip().endswith(tail.rstrip())
            asked.append(text.removeprefix(head).rstrip().removesuffix(tail.rstrip()) if is_wrapped else text)
    return list(filter(None, map(_plain, system))), list(map(_plain, asked))


def _plain(text: str) -> str:
    return " ".join(unicodedata.normalize("NFC", text).replace(INPUT, "").split())
