"""Rows that would teach what their author did not mean are left out and counted."""

from pathlib import Path

import pytest

from minirlhf.config import DPOConfig, GRPOConfig, SFTConfig
from minirlhf.data.limits import LeftOut
from minirlhf.data.row import MalformedRow
from minirlhf.data.rows import as_rows
from minirlhf.errors import UserError
from minirlhf.jobs.job import load_job
from tests.data.test_split import chat
from tests.jobs.test_seen import length

MODEL = Path(__file__).parents[1] / "fixtures/format-2/model"
GOOD = {"prompt": "a", "completion": "b", "chosen": "b", "rejected": "c"}


def kept(cls, rows, **keys):
    return [item.row.position for item in load_job(cls(model_name=MODEL, **keys), rows, [length]).train]


@pytest.mark.parametrize(
    ("cls", "row", "reason"),
    [
        (SFTConfig, {"prompt": "a", "completion": ""}, "empty answer"),
        (SFTConfig, {"prompt": "a", "completion": " \n"}, "empty answer"),
        (SFTConfig, {"messages": chat("a", "", "b", "c")}, "empty answer"),
        (SFTConfig, {"text": "a A: "}, "empty answer"),
        (SFTConfig, {"messages": chat("a", "b"), "success": False}, "success: False"),
        (DPOConfig, {"prompt": "a", "chosen": " ", "rejected": "c"}, "chosen answer is empty"),
        (DPOConfig, {"prompt": "a", "chosen": "c", "rejected": "c"}, "same answer"),
    ],
)
def test_a_row_with_nothing_good_to_learn_is_left_out(cls, row, reason, capsys):
    keys = {"response_template": "A:"} if "text" in row else {}
    assert kept(cls, [row, GOOD], **keys) == [2]
    said = capsys.readouterr().err
    assert "1 of 2 rows left out" in said and reason in said
    assert kept(cls, [row, GOOD], data_version=1, **keys)[0] == 1


@pytest.mark.parametrize("cls", [SFTConfig, DPOConfig, GRPOConfig])
def test_one_faulty_row_in_a_hundred_is_left_out_and_more_stop_the_job(cls, capsys):
    faulty = {**GOOD, "prompt": [{"role": "critic", "content": "a"}]}
    assert kept(cls, [faulty, *[GOOD] * 99]) == list(range(2, 101))
    assert "1 of 100 rows left out, as they are malformed: row 1" in capsys.readouterr().err
    for rows in ([faulty, GOOD], [faulty, faulty, *[GOOD] * 98]):
        with pytest.raises(UserError, match=r"^row 1.*critic"):
            kept(cls, rows)


def test_three_malformed_rows_are_few_in_any_file():
    rows = as_rows([GOOD] * 5)
    left_out = LeftOut(rows, None)
    for row in rows[:3]:
        with left_out.if_faulty(row):
            raise MalformedRow(f"{row.where}: a stray tag.")
    with pytest.raises(UserError, match=r"row 1: a stray tag.*the last: row 4"), left_out.if_faulty(rows[3]):
        raise MalformedRow("row 4: a stray tag.")


def test_dataset_text_field_wins_over_leftover_columns():
    rows = [{**GOOD, "messages": chat("c", "d"), "body": "the text"}]
    job = load_job(SFTConfig(model_name=MODEL, dataset_text_field="body"), rows)
    assert job.format.tokenizer.decode(job.train[0].ids).strip() == "the text"
    with pytest.raises(UserError, match="no column 'text'"):
        kept(SFTConfig, rows, dataset_text_field="text")


def test_eos_token_must_be_the_one_that_is_trained():
    assert kept(SFTConfig, [GOOD], eos_token="</s>") == [1]
    with pytest.raises(UserError, match="do not end with it"):
        kept(SFTConfig, [GOOD], eos_token="<s>")
