import json
import subprocess
import sys

import pytest

from minirlhf.bio.cli import main
from minirlhf.data.rows import read_rows
from minirlhf.errors import UserError
from tests.bio.samples import DIRECTION, RIGHT, write_tables


def save_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def test_from_tables_to_scores(tmp_path, capsys):
    tables, output = write_tables(tmp_path / "fgsea"), tmp_path / "questions"
    main(["questions", str(tables), "--hold-out", "Eye,thymus", "--rows", "12", "--output", str(output)])
    assert ["direction", "down", "2", "1"] in [line.split() for line in capsys.readouterr().out.splitlines()]
    train, sft, held_out = (read_rows(output / f"{name}.jsonl") for name in ("train", "sft", "heldout"))
    assert {row["tissue"] for row in held_out} == {"eye", "thymus", "multi"}

    main(["score", save_rows(tmp_path / "answers.jsonl", [row | more for row, more in zip(train, sft)])])
    verdicts = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    assert len(verdicts) == len(train) and all(verdict["reward"] > 0.95 for verdict in verdicts)
    assert all(verdict["reasons"]["V1"].endswith("which is right") for verdict in verdicts)


def test_a_users_own_train_file_is_not_replaced(tmp_path):
    (tmp_path / "train.jsonl").write_text("mine")
    with pytest.raises(UserError, match="is not replaced"):
        main(["questions", str(write_tables(tmp_path / "fgsea")), "--rows", "6", "--output", str(tmp_path)])
    assert (tmp_path / "train.jsonl").read_text() == "mine" and not (tmp_path / "sft.jsonl").exists()


def test_a_bad_row_is_named_before_anything_is_printed(tmp_path, capsys):
    path = save_rows(tmp_path / "rows.jsonl", [DIRECTION | {"completion": text} for text in (RIGHT, None)])
    with pytest.raises(UserError, match="line 2"):
        main(["score", path])
    assert not capsys.readouterr().out


def test_scoring_loads_no_torch(tmp_path):
    path = save_rows(tmp_path / "rows.jsonl", [DIRECTION | {"completion": RIGHT}])
    command = [sys.executable, "-X", "importtime", "-m", "minirlhf", "bio", "score", path]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert json.loads(done.stdout)["correct"] and " torch" not in done.stderr
