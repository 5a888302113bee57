"""Long work shows its progress, and `eval` and `generate` go on where they were stopped."""

import io
import json
import re
import sys
from unittest import mock

import pytest

from benchmarks.tiny_runs import arguments, write_jobs
from minirlhf import grpo
from minirlhf.config import EvalConfig, GenerateConfig
from minirlhf.errors import ProgressBar
from minirlhf.eval import evaluate
from minirlhf.generate import generate
from minirlhf.sampling.monitor import Monitor
from minirlhf.sampling.scheduler import Scheduler
from tests.run.faults import before
from tests.tiny import write_adapter

ROWS = [{"prompt": f"kv_slot {number}"} for number in range(4)]


@pytest.fixture(scope="module")
def jobs(tmp_path_factory):
    return write_jobs(tmp_path_factory.mktemp("jobs"))


@pytest.fixture
def settings(jobs):
    sampling = {"num_generations": 2, "temperature": 1.0, "max_completion_length": 8, "stop_strings": ["e"]}
    return {"model_name": str(jobs / "model"), "device": "cpu", "bf16": False, **sampling}


@pytest.fixture
def eager(monkeypatch):
    for name in ("DELAY_SECONDS", "REDRAW_SECONDS", "LINE_SECONDS"):
        monkeypatch.setattr(ProgressBar, name, 0)


def interrupt(work, finished):
    ctrl_c = mock.Mock(side_effect=KeyboardInterrupt)
    with before(Scheduler, "_finish", finished + 1, ctrl_c), pytest.raises(KeyboardInterrupt):
        work()


def count_sampled(work):
    with mock.patch.object(Scheduler, "_finish", autospec=True, side_effect=Scheduler._finish) as finish:
        return work(), finish.call_count


def test_generate_does_not_sample_a_finished_completion_again(settings, tmp_path):
    config = GenerateConfig(**settings, output_path=str(tmp_path / "out.jsonl"))
    interrupt(lambda: generate(config, ROWS), finished=3)
    (journal,) = tmp_path.iterdir()
    journal.write_bytes(journal.read_bytes()[:-9])  # the third was cut short by the kill
    interrupt(lambda: generate(config, ROWS), finished=3)
    assert count_sampled(lambda: generate(config, ROWS)) == (generate(GenerateConfig(**settings), ROWS), 3)
    assert {path.name for path in tmp_path.iterdir()} == {"out.jsonl", ".minirlhf-outputs"}


@pytest.mark.parametrize("key", ["seed", "top_k", "use_4bit", "sft_model_path"])
def test_completions_from_other_settings_are_not_used(key, settings, jobs, tmp_path):
    settings["output_path"] = str(tmp_path / "out.jsonl")
    interrupt(lambda: generate(GenerateConfig(**settings), ROWS), finished=3)
    adapter = str(write_adapter(tmp_path / "adapter", jobs / "model"))
    settings[key] = {"seed": 1, "top_k": 5, "use_4bit": True, "sft_model_path": adapter}[key]
    assert count_sampled(lambda: generate(GenerateConfig(**settings), ROWS))[1] == 8


def test_eval_goes_on_within_its_second_model(settings, jobs, tmp_path):
    settings |= {"adapters": [str(write_adapter(tmp_path / "adapter", jobs / "model"))]}
    settings |= {"reward_funcs": ["length"], "reward_target_length": 4}

    def run(folder):
        evaluate(EvalConfig(**settings, output_dir=str(tmp_path / folder)), ROWS)
        assert [path.name for path in (tmp_path / folder).glob(".*")] == [".minirlhf-outputs"]
        return [*map(json.loads, (tmp_path / folder / "samples.jsonl").read_text().splitlines())]

    interrupt(lambda: run("stopped"), finished=8 + 3)
    assert count_sampled(lambda: run("stopped")) == (run("whole"), 5)


def test_a_log_gets_plain_lines_for_loading_and_sampling(settings, eager, capsys):
    generate(GenerateConfig(**settings), ROWS)
    said = capsys.readouterr().err
    assert "loading: 0/1 layers, 00:0" in said and "\r" not in said
    assert re.search(r"^sampling: [1-7]/8 completions, \d+ tokens, about \d\d:\d\d left$", said, re.M)


def test_a_notebook_gets_one_bar_with_the_rollout_in_it(jobs, eager, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "ipykernel", mock.Mock())
    monkeypatch.setattr(sys, "stderr", screen := io.StringIO())
    grpo.main(arguments(jobs, "grpo", tmp_path / "out", max_steps=2)[1:])
    said = screen.getvalue()
    assert re.search(r"\rsampling: \d/8 completions, [^\r]*\| 0/2 \[", said)
    # A notebook shows what follows each line's last \r, and cannot move the cursor up.
    shown = [line.rpartition("\r")[2] for line in said.split("\n")]
    assert len([line for line in shown if "%|" in line]) == 1 and "\x1b" not in said


def test_the_estimate_of_the_work_left():
    tally = Monitor(max_tokens=100, earlier=[None] * 4)
    with mock.patch.object(tally.bar, "show") as show:
        for index in range(4):
            tally.note_tokens(index, [5] * 10)
        tally.show()  # none has ended, so all may run to the limit
        tally.finished |= {0, 1}
        tally.show()  # one ends every 20 tokens
    assert [call.args for call in show.call_args_list] == [(0, "40 tokens", 0.1), (2, "40 tokens", 0.5)]
