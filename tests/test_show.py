"""`minirlhf show`, on logs that the tests write."""

import html
import json
import random
from pathlib import Path

import pytest

from minirlhf.errors import UserError
from minirlhf.records import history
from minirlhf.records.folder import locked
from minirlhf.records.symptoms import symptoms
from minirlhf.show import main, show

NASTY = "</pre><script>alert(1)</script>\x1b[2J"


def write_run(folder, gain=0.16, prompts=8, status="finished", **identity):
    """Its total rises by `gain` through one reward, and the other stays at 0."""
    folder.mkdir(parents=True)
    noise, metrics, completions = random.Random(identity.get("seed", 0)), [], []
    for step in range(1, 41):
        reward = 0.58 + gain * (step > 20) + noise.gauss(0, 1e-5)
        parts = {"rewards/format": reward, "rewards/correct": 0.0}
        usual = {"completion_length": 30, "entropy": 1.0, "kl": None, "truncated": 0.0, "equal_groups": 0.1}
        metrics.append({"step": step, "reward": reward, **parts, **usual})
        asked = {"step": step, "row": f"row {step % prompts}", "prompt": f"Question {step % prompts}?"}
        completions += [{**asked, "completion": f"<{step}/{n}> {NASTY}", "reward": n} for n in (1, 2, 0)]
    held_out = [{"step": 0, "eval_reward": 0.5}, {"step": 40, "eval_reward": 0.5 + gain}]
    for name, lines in (("metrics", metrics), ("completions", completions), ("eval", held_out)):
        (folder / f"{name}.jsonl").write_text("\n".join([*map(json.dumps, lines), '{"step": 4']))
    run = {"format_version": 1, "status": status, "step": 40, "total_steps": 40, "message": NASTY}
    (folder / "run.json").write_text(json.dumps(run | {"identity": {"stage": "grpo", **identity}}))
    return folder


def test_the_command_says_what_looks_wrong_and_writes_a_page_in_which_text_stays_text(tmp_path, capsys):
    run = write_run(tmp_path / "run", status="failed")
    for _ in range(2):
        main([str(run)])
    said, page = capsys.readouterr().out, (run / "show.html").read_text()
    for text in (said, page):
        assert "correct stayed at 0 while the total rose from 0.58 to 0.74" in text and "\x1b" not in text
    assert "<script" not in page and page.count("<svg") == 8 and "http" not in page.replace("http-equiv", "")
    best_and_worst = [page.index(html.escape(f"<{answer}>")) for answer in ("1/2", "1/0", "33/2", "33/0")]
    assert best_and_worst == sorted(best_and_worst) and page.count("Question") == 1
    assert html.escape(page) in show(run)._repr_html_()
    with pytest.raises(UserError, match="is not replaced"):
        main([str(run), "--output", str(run / "metrics.jsonl")])


def test_seeds_are_one_line_with_a_spread(tmp_path):
    for rate in (1, 2):
        for seed in (1, 2, 3):
            write_run(tmp_path / f"{rate}-{seed}", gain=rate * seed / 10, seed=seed, learning_rate=rate)
    (tmp_path / "latest").symlink_to("1-1")
    shown = show(*tmp_path.iterdir())
    assert sorted(line.split() for line in shown.summary.splitlines()[1:3]) == [
        ["learning_rate=1", "3", "0.78", "±", "0.1", "0.7", "±", "0.1"],
        ["learning_rate=2", "3", "0.98", "±", "0.2", "0.9", "±", "0.2"],
    ]
    assert shown.page.count("<polyline") == 2 * 8 and "6 runs" in show(tmp_path).page


def test_a_live_run_is_told_from_a_killed_one_even_before_its_first_step(tmp_path):
    run = write_run(tmp_path / "run", status="running")
    assert "killed" in show(run).summary
    for log in run.glob("*.jsonl"):
        log.unlink()
    with locked(run):
        assert "run: running at step" in show(run).summary


def test_a_long_log_is_read_only_at_its_ends(tmp_path, monkeypatch):
    monkeypatch.setattr(history, "_WINDOW", 1000)
    run = write_run(tmp_path / "run", prompts=99)
    assert [group[0]["step"] for group in history.early_and_late(run)] == [1, 40]
    assert "so these are two" in show(run).page


@pytest.mark.parametrize("name", ["absent", "."])
def test_a_folder_with_no_run_is_refused(name, tmp_path):
    with pytest.raises(UserError, match="Name a run's output_dir"):
        show(Path(tmp_path, name))


@pytest.mark.parametrize(
    ("ends", "words"),
    [
        ({}, None),
        ({"rewards/a": (1, 1), "rewards/b": (0.2, 0.8), "eval_reward": (0.2, 0.7)}, None),
        ({"rewards/a": (0.6, 0.3)}, "a fell"),
        ({"rewards/a": (0.1, 0.1), "rewards/b": (0.1, 0.7)}, "a stayed near 0.1"),
        ({"eval_reward": (0.2, 0.2)}, "not on the held-out"),
        ({"eval_reward": (0.2, 0.5), "eval_best_constant_reward": (0.5, 0.5)}, "constant answer"),
        ({"eval_loss": (1, 2)}, "best at step 0"),
        ({"truncated": (0, 0.6)}, "60% of the late answers"),
        ({"equal_groups": (0, 0.9)}, "90% of the late groups"),
        ({"entropy": (2, 0.1)}, "collapsed"),
        ({"entropy": (1, 5)}, "grew"),
        ({"kl": (0, 3)}, "KL"),
        ({"completion_length": (100, 4)}, "from 100 to 4 tokens"),
    ],
)
def test_each_symptom_is_named_alone(ends, words):
    ends = {"reward": (0.2, 0.8), **ends}
    found = list(symptoms({key: {step: pair[step > 20] for step in range(40)} for key, pair in ends.items()}))
    assert [words in finding for finding in found] == [True] * bool(words)
