"""The swap control: every question is asked again with another row's evidence, images or tool results.

A model that uses them gets worse. One that does not was answering from the question alone.
"""

import copy
import random
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any

from minirlhf.config import EvalConfig
from minirlhf.data.examples import Prompt, encode_prompts
from minirlhf.data.images import image_columns, pictures
from minirlhf.data.row import Row
from minirlhf.errors import muted
from minirlhf.evaluation.candidates import Candidate
from minirlhf.evaluation.results import Answers
from minirlhf.rewards.played import Transcript
from minirlhf.turns.episodes import ReplaceResult

EVIDENCE_COLUMN = "evidence"  # the part of the prompt that the answer should rest on


def swap_prompts(candidate: Candidate, config: EvalConfig) -> tuple[list[Prompt], list[str]]:
    """Returns a model's prompts for the control, and what is swapped in them. If nothing is, its own."""
    rows, parts = swap_rows([prompt.row for prompt in candidate.prompts], config.prompt_column, config.seed)
    if not parts:
        return candidate.prompts, []
    encode = candidate.turns.encode if candidate.turns else encode_prompts
    with muted():  # it would say again what it said of the rows themselves
        return encode(rows, candidate.format, replace(config, max_prompt_length=None)), parts


def swap_rows(rows: Sequence[Row], prompt_column: str, seed: int) -> tuple[list[Row], list[str]]:
    """Returns copies of the rows with their evidence and images swapped, and which of the two were."""
    swapped = [copy.copy(row) for row in rows]
    kinds = list(map(_kind, rows))

    evidence = [_evidence(row, prompt_column) for row in rows]
    evidence_donors = donors(evidence, kinds, seed)
    for index, donor in evidence_donors.items():
        prompt = _replaced(rows[index][prompt_column], evidence[index], evidence[donor])
        _set(swapped[index], prompt_column, prompt)
        _set(swapped[index], EVIDENCE_COLUMN, evidence[donor])

    # A prompt has a place for each of its images, so a row gets as many as it had.
    images = [tuple(picture.digest for picture in pictures(row)) for row in rows]
    image_donors: dict[int, int] = {}
    for count in set(map(len, images)) - {0}:
        image_donors |= donors([own if len(own) == count else () for own in images], kinds, seed)
    for index, donor in image_donors.items():
        _set(swapped[index], image_columns(rows[index])[0], rows[donor][image_columns(rows[donor])[0]])
        swapped[index].pictures = pictures(rows[donor])
    found = {"evidence": evidence_donors, "images": image_donors}
    return swapped, [name for name, pairs in found.items() if pairs]


def swap_results(answers: Answers, prompts: Sequence[Prompt], seed: int) -> ReplaceResult | None:
    """Returns a function that gives a tool call the result which that call got in another episode.

    None if no two of the episodes in `answers` got different results.
    """
    contents = list(map(_good_results, answers.transcripts))
    group = len(answers.texts) // len(prompts)
    pairs = donors(contents, [_kind(prompt.row) for prompt in prompts for _ in range(group)], seed)

    def replace_result(episode: int, call: int, result: str) -> str:
        given = contents[pairs.get(episode, min(pairs))]
        return given[min(call, len(given) - 1)]

    return replace_result if pairs else None


def name_of_results(answers: Answers) -> str:
    """Returns what `swap_results` swaps, in the report's words."""
    roles = {message["role"] for transcript in answers.transcripts for message in transcript.messages}
    return "tool results" if "tool" in roles else "environment's replies"


def _good_results(transcript: Transcript) -> tuple[str, ...]:
    pairs = zip(transcript.results, transcript.failures)
    return tuple(result for result, failure in pairs if result and not failure)


def donors(contents: Sequence[Hashable], kinds: Sequence[str], seed: int) -> dict[int, int]:
    """Returns for each row with some content a random row with other content, of its kind if there is one.

    The labels play no part, so a swapped answer is right as often as a blind one.
    """
    order = [index for index, content in enumerate(contents) if content]
    random.Random(seed).shuffle(order)
    by_kind: dict[str, list[int]] = {}
    for index in order:
        by_kind.setdefault(kinds[index], []).append(index)
    found = _next_unlike(order, contents)
    for same_kind in by_kind.values():
        found |= _next_unlike(same_kind, contents)
    return found


def _next_unlike(ring: Sequence[int], contents: Sequence[Hashable]) -> dict[int, int]:
    """Returns for each row of the ring the next one whose content differs; nothing if all are alike."""
    found: dict[int, int] = {}
    twice_round = [*ring, *ring]
    for position in reversed(range(len(twice_round) - 1)):
        index, following = twice_round[position : position + 2]
        if contents[following] != contents[index]:
            found[index] = following
        elif following in found:
            found[index] = found[following]
    return found


def _kind(row: Row) -> str:
    return str(row.get("question_type"))


def _evidence(row: Row, prompt_column: str) -> str:
    """Returns the row's evidence, or "" if its prompt shows none."""
    evidence, prompt = row.get(EVIDENCE_COLUMN), row.get(prompt_column)
    is_shown = isinstance(evidence, str) and evidence.strip() and _replaced(prompt, evidence, "") != prompt
    return evidence if is_shown else ""


def _replaced(prompt: Any, old: str, new: str) -> Any:
    """Returns a text or a chat with `new` in place of `old`."""
    if isinstance(prompt, list):
        return [_replaced(part, old, new) for part in prompt]
    if isinstance(prompt, dict):
        texts = {key: _replaced(prompt[key], old, new) for key in ("content", "text") if key in prompt}
        return prompt | texts
    return prompt.replace(old, new) if isinstance(prompt, str) else prompt


def _set(row: Row, column: str, value: Any) -> None:
    """Sets a column under the spelling that the row has for it."""
    row[next(name for name in row if name.lower() == column.lower())] = value
