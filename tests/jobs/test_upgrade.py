"""A run of release 0.1.0 goes on, with a notice, where a correction changes how its rows are read."""

import hashlib
import json
from pathlib import Path

import pytest

from minirlhf.config import SFTConfig
from minirlhf.jobs.job import load_job
from minirlhf.jobs.upgrade import carried_over
from tests.data.chat_models import chat

MODEL = Path(__file__).parents[1] / "fixtures/format-1/model"
PLAIN = {"messages": chat("a", "b")}


def identity_of(rows):
    """As that release wrote it, for rows that gave one example each."""
    digest = hashlib.sha256("".join(json.dumps(row, sort_keys=True) for row in rows).encode()).hexdigest()
    checksum = f"{len(rows)} training rows, checksum {digest[:12]}"
    return {"stage": "sft", "dataset_path": checksum, "data_version": 1, "data_seed": None}


@pytest.mark.parametrize(
    ("row", "is_kept"),
    [
        ({"messages": chat("c", "d"), "label": False}, False),
        ({"messages": chat("c", "d"), "system": "S"}, True),
        ({"messages": [*chat("c"), {"role": "assistant", "content": "d", "weight": 0}]}, False),
    ],
)
def test_corrected_rows_are_the_same_run_with_a_notice(row, is_kept, capsys):
    job = load_job(SFTConfig(model_name=MODEL), [PLAIN, row])
    assert carried_over(job, identity_of([PLAIN, row])) == identity_of([PLAIN, row][: 1 + is_kept])
    assert (
        "1 of its rows may now give other tokens, as their reading was corrected: row 2"
        in capsys.readouterr().err
    )
    other = identity_of([row, PLAIN])
    assert carried_over(job, other) == other and not capsys.readouterr().err


def test_plain_rows_get_no_notice(capsys):
    before = identity_of([PLAIN])
    assert carried_over(load_job(SFTConfig(model_name=MODEL), [PLAIN]), before) == before
    assert not capsys.readouterr().err
