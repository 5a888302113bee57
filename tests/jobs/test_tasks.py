import json

import pytest

from minirlhf.config import EvalConfig, GRPOConfig, TaskConfig
from minirlhf.errors import UserError
from minirlhf.jobs.tasks import load_task
from tests.bio.samples import write_tables
from tests.rewards.scoring import ROWS, direction_row, score

SUMS = [{"prompt": f"{n} + 1?", "answer": n + 1} for n in range(20)]
BIO = [direction_row("Hypoxia", "UP"), direction_row("Apoptosis", "DOWN", "eye")]


def saved(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def test_evaluation_holds_out_the_rows_that_training_did(tmp_path):
    settings = {"dataset_path": saved(tmp_path / "a.jsonl", SUMS), "reward_funcs": ["final_number"]}
    training = load_task(GRPOConfig(**settings, test_size=0.25))
    assert (len(training.train), len(training.held_out)) == (11, 9)
    assert load_task(EvalConfig(**settings, test_size=0.25)).held_out == training.held_out


def test_with_nothing_held_out_evaluation_takes_every_row(tmp_path):
    config = EvalConfig(dataset_path=saved(tmp_path / "a.jsonl", SUMS), reward_funcs=["final_number"])
    assert load_task(config).held_out == SUMS


def test_evaluation_needs_no_training_file(tmp_path):
    held_out = saved(tmp_path / "a.jsonl", ROWS)
    config = EvalConfig(dataset_path="elsewhere", eval_dataset_path=held_out, reward_funcs=["final_number"])
    assert load_task(config).held_out == ROWS


def test_held_out_rows_are_checked_too(tmp_path):
    held_out = saved(tmp_path / "a.jsonl", [{"prompt": "Why?"}])
    with pytest.raises(UserError, match=r"a\.jsonl line 1 has no column 'answer'"):
        load_task(TaskConfig(eval_dataset_path=held_out, reward_funcs=["final_number"]), ROWS)


def test_tissues_are_held_out_and_a_leak_is_left_out(capsys):
    truth = {"pathway": "HALLMARK_HYPOXIA", "tissue_directions": {"liver": "UP", "eye": "UP"}}
    comparison = BIO[0] | {
        "prompt": "Is Hypoxia alike in liver and eye?",
        "ground_truth": json.dumps(truth | {"is_consistent": True}),
        "question_type": "comparison",
        "tissue": "multi",
    }
    task = load_task(TaskConfig(hold_out_tissues=["Eye", "skin"]), [*BIO, comparison])
    assert [row.as_read for row in task.train + task.held_out] == BIO and len(task.train) == 1
    said = capsys.readouterr().err
    assert "no rows of skin" in said and "1 rows are left out, as they show" in said


def test_tissues_that_are_already_in_the_held_out_file_need_no_warning(tmp_path, capsys):
    config = TaskConfig(hold_out_tissues=["eye"], eval_dataset_path=saved(tmp_path / "a.jsonl", BIO[1:]))
    assert [row.as_read for row in load_task(config, BIO[:1]).held_out] == BIO[1:]
    assert capsys.readouterr().err == ""


def test_biology_rows_bring_their_verifiers():
    right, wrong = score(["Upregulated. Confidence: 90%."] * 2, rows=BIO, use_multi_reward=True)
    assert (right.correct, wrong.correct, right.confidence, right.kind) == (True, False, 0.9, "direction")
    assert right.answer == right.label == wrong.answer != wrong.label
    assert right.reward > wrong.reward
    assert right.parts["V1"] > wrong.parts["V1"] and right.parts["V2"] is None
    assert set(right.reasons) == {"V1", "V4"}


def test_in_a_mix_of_tasks_each_reward_scores_its_own_rows():
    settings = {"reward_funcs": ["final_number"], "active_verifiers": ["V1"]}
    number, biology = score(["2", "Upregulated."], rows=[ROWS[0], BIO[0]], **settings)
    assert number.parts == {"final_number": 1, "verifiers": None}
    assert biology.parts["final_number"] is None and biology.reward > 0.8


def test_questions_are_built_from_tables(tmp_path):
    task = load_task(TaskConfig(fgsea_dir=str(write_tables(tmp_path)), hold_out_tissues=["eye", "thymus"]))
    assert {row["tissue"] for row in task.held_out} >= {"eye", "thymus"}
    assert task.train and not {row["tissue"] for row in task.train} & {"eye", "thymus"}
    assert task.rewards.names == ["verifiers"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({}, "No reward is set"),
        ({"rows": None}, "dataset_path is missing"),
        ({"rows": None, "dataset_path": "a", "fgsea_dir": "b"}, "both set"),
        ({"reward_funcs": ["final_numbr"]}, "Did you mean 'final_number'"),
        ({"reward_funcs": ["r.py"]}, "names no function. Write path/to/file.py:function"),
        ({"reward_funcs": ["absent.py:f"]}, "absent.py: no such file"),
        ({"reward_funcs": ["V1"]}, "active_verifiers"),
        ({"reward_funcs": ["final_number"], "reward_weights": [1, 2]}, "2 numbers for 1"),
        ({"reward_funcs": ["final_number"], "reward_weights": [0]}, "all 0"),
        ({"reward_funcs": ["final_number"], "prompt_column": "question"}, "no column 'question'"),
        ({"functions": [3]}, "3 is not a reward"),
        ({"rows": BIO, "hold_out_tissues": ["liver", "eye"]}, "no row to train on"),
        ({"rows": BIO, "active_verifiers": ["V2"]}, "applies to any row"),
    ],
)
def test_a_wrong_task_is_refused(settings, message):
    with pytest.raises(UserError, match=message):
        score([], **settings)
