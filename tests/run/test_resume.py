import errno
import functools
import json
import multiprocessing
import os
import shutil
from unittest import mock

import pytest

from benchmarks import kill, soak
from benchmarks.tiny_runs import STAGES, arguments, finish, outcome, read_lines, start
from minirlhf.errors import UserError
from minirlhf.policy import Policy, Sample
from minirlhf.records import checkpoints
from minirlhf.records.folder import is_live, open_folder
from minirlhf.records.progress import Progress
from minirlhf.run.outline import progress_json, read_progress
from minirlhf.run.recorder import Recorder
from tests.run import faults
from tests.run.faults import before, contents, saved, status, stopped_after
from tests.tiny import write_adapter, write_model

ADAPTER = "adapter_model.safetensors"


@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.slow
def test_a_killed_run_resumes_to_the_same_bits(stage, jobs, tmp_path):
    counts = kill.trials(jobs, tmp_path, stage, kills=2, in_saves=1, seed=0)
    assert (counts["kills"], counts["different"]) == (2, 0)
    assert counts["resumed from the start"] < 2


@pytest.mark.slow
def test_nothing_piles_up_from_step_to_step(jobs, tmp_path):
    assert soak.grown(soak.soak(jobs, tmp_path, "grpo", steps=60, readings=10)) == []


def test_checkpoints_by_steps_within_the_limit(train):
    assert saved(train(max_steps=7, save_steps=2, save_total_limit=3)) == [4, 6, 7]


def test_checkpoints_by_minutes(train):
    def a_while_passes(recorder, step, real=Recorder.is_save_due):
        recorder._saved_at -= 25 * 60
        return real(recorder, step)

    with mock.patch.object(Recorder, "is_save_due", a_while_passes):
        assert saved(train(save_steps=0, save_minutes=30, save_total_limit=9)) == [1, 3, 5, 6]


def test_a_checkpoint_is_json_and_safetensors_under_a_manifest(train):
    checkpoint = train("grpo", max_steps=1) / "checkpoint-1"
    files = {path.name: checkpoints.file_digest(path) for path in checkpoint.iterdir()}
    assert {name.rpartition(".")[2] for name in files} == {"json", "safetensors"}
    del files["manifest.json"]
    assert json.loads((checkpoint / "manifest.json").read_text()) == {"format_version": 3, "sha256": files}


def test_a_sample_comes_back_from_any_place_in_the_state(tmp_path):
    progress = Progress({}, 1, 0, state={"ranked": [(0.9, Sample([1], [2, 3]))]})
    (tmp_path / checkpoints.STATE).write_bytes(progress_json(progress))
    [(reward, sample)] = read_progress(tmp_path).state["ranked"]
    assert (reward, sample.completion_ids) == (0.9, [2, 3])


def flip_a_bit(path):
    content = path.read_bytes()
    path.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))


def test_damaged_checkpoints_fall_back_and_are_kept(train, out, tmp_path, capsys):
    settings = {"save_steps": 1, "save_total_limit": 9}
    with stopped_after(5):
        train(**settings)
    flip_a_bit(out / "checkpoint-5/optimizer.safetensors")
    (out / "checkpoint-4/state.json").unlink()
    (out / "checkpoint-3/manifest.json").write_bytes(b"\0" * 99)
    (out / "checkpoint-2" / ADAPTER).write_bytes(b"")
    assert outcome(train(**settings)) == outcome(train(output=tmp_path / "whole"))
    said = capsys.readouterr().err
    assert "(optimizer.safetensors does not match its checksum); falling back to checkpoint-1" in said
    assert "state.json is missing" in said and "manifest.json cannot be read" in said
    assert len([*out.glob("damaged-checkpoint-*")]) == 4


def test_with_no_whole_checkpoint_nothing_is_touched(train, out):
    with stopped_after(2):
        train()
    flip_a_bit(out / "checkpoint-2/state.json")
    earlier = contents(out)
    with pytest.raises(UserError, match="no checkpoint before it is whole"):
        train()
    assert contents(out) == earlier


@pytest.mark.parametrize("name", ["run.json", "checkpoint-1/manifest.json"])
def test_a_newer_format_is_refused(name, train, out):
    with stopped_after(1):
        train()
    (out / name).write_text('{"format_version": 99}')
    with pytest.raises(UserError, match="newer minirlhf"):
        train()


def test_a_different_run_is_refused_with_the_difference(train, jobs, out, tmp_path):
    with stopped_after(2):
        train()
    earlier, rows = contents(out), tmp_path / "rows.jsonl"
    rows.write_text((jobs / "sft.jsonl").read_text().replace("liver", "lover", 1))
    other = write_model(tmp_path / "other", seed=1, num_hidden_layers=1)
    for change, difference in [
        ({"learning_rate": 0.5, "seed": 1}, "seed was 42, is now 1; learning_rate was 0.003, is now 0.5"),
        ({"batch_size": 2}, "batch_size was 4, is now 2"),
        ({"dataset_path": rows}, r"the data set \(dataset_path\) was '13 training rows"),
        ({"model_name": other}, r"the model \(model_name\) was"),
        ({"sft_model_path": write_adapter(tmp_path / "adapter", jobs / "model")}, "the starting adapter"),
        ({"stage": "dpo"}, r"stage was 'sft', is now 'dpo'\."),
        ({"max_steps": 1}, "is past the 1 steps"),
    ]:
        with pytest.raises(UserError, match=difference):
            train(**change)
    assert contents(out) == earlier


def test_harmless_changes_and_moved_files_resume(train, jobs, out, tmp_path):
    with stopped_after(2):
        train()
    rows = tmp_path / "rows.json"
    rows.write_text(json.dumps(read_lines(jobs / "sft.jsonl"), indent=1), encoding="utf-16")
    moved = train(
        output=out.rename(tmp_path / "moved"),
        model_name=shutil.copytree(jobs / "model", tmp_path / "model"),
        dataset_path=rows,
        batch_size=2,
        gradient_accumulation_steps=2,
        logging_steps=2,
        save_steps=1,
    )
    assert [line["step"] for line in read_lines(moved / "metrics.jsonl")] == [1, 2, 4, 6]
    assert outcome(moved)[ADAPTER] == outcome(train())[ADAPTER]


def test_a_log_that_lost_lines_is_mended_and_reported(train, out, capsys):
    with stopped_after(3):
        train()
    os.truncate(out / "metrics.jsonl", (out / "metrics.jsonl").stat().st_size - 10)
    assert [line["step"] for line in read_lines(train() / "metrics.jsonl")] == [1, 2, 4, 5, 6]
    assert "metrics.jsonl is shorter than at the checkpoint" in capsys.readouterr().err


def test_a_finished_run_is_never_overwritten(train, out, capsys):
    earlier = contents(train(max_steps=2))
    assert status(out)["sha256"][ADAPTER] == checkpoints.file_digest(out / ADAPTER)
    assert contents(train(max_steps=2)) == earlier
    assert "already finished at step 2" in capsys.readouterr().err
    with pytest.raises(UserError, match="holds a different run"):
        train(max_steps=2, lora_r=2)
    assert contents(out) == earlier

    shutil.rmtree(out / "checkpoint-2")
    (out / "run.json").write_text("")
    with pytest.raises(UserError, match="its checkpoints are gone"):
        train(max_steps=3)
    assert (out / ADAPTER).read_bytes() == earlier[out / ADAPTER]


@pytest.mark.parametrize("lost_status", [False, True])
def test_more_steps_keep_the_earlier_result(lost_status, train, out, tmp_path):
    run = functools.partial(train, lr_scheduler_type="constant")
    first = (run(max_steps=2) / ADAPTER).read_bytes()
    if lost_status:
        (out / "run.json").unlink()
    with stopped_after(1):
        run(max_steps=4)
    assert (out / "finished-2" / ADAPTER).read_bytes() == first and not (out / ADAPTER).exists()
    assert outcome(run(max_steps=4))[ADAPTER] == outcome(run(output=tmp_path / "whole", max_steps=4))[ADAPTER]


@pytest.mark.parametrize(
    "name", [ADAPTER, "config.json", "checkpoint-5/optimizer.pt", "eval.jsonl", "best/x"]
)
def test_a_folder_with_someone_elses_results_is_refused(name, train, out):
    (out / name).parent.mkdir(parents=True)
    (out / name).write_text("theirs\n")
    with pytest.raises(UserError, match="already holds"):
        train()
    assert contents(out) == {out / name: b"theirs\n"}


def test_the_users_own_config_survives_in_the_folder(train, out):
    out.mkdir()
    (out / "config.yaml").write_text("# my notes\n")
    train(max_steps=1)
    assert (train(max_steps=2) / "config.original.yaml").read_text() == "# my notes\n"


def test_two_live_runs_cannot_share_a_folder(train, jobs, out, tmp_path):
    codes, log = [], tmp_path / "log"
    with before(
        Policy, "forward_backward", 2, lambda: codes.append(finish(start(arguments(jobs, "sft", out), log)))
    ):
        train()
    assert codes == [2] and "is in use by another live run" in log.read_text()
    assert status(out)["status"] == "finished"
    assert not is_live(out)  # the lock is free again


def test_a_forked_worker_that_outlives_its_run_holds_no_lock(out):
    context = multiprocessing.get_context("fork")
    meeting = context.Barrier(2, timeout=60)
    worker = context.Process(target=lambda: (meeting.wait(), meeting.wait()))
    with open_folder(out):
        worker.start()
        meeting.wait()
    try:
        assert not is_live(out)
    finally:
        meeting.wait()
    assert finish(worker) == 0


def test_a_full_disk_leaves_the_last_checkpoint_whole(train, jobs, out, tmp_path):
    settings, log = {"save_steps": 2, "save_total_limit": 1}, tmp_path / "log"
    fill = functools.partial(faults.fill_disk_in_step, 3, 30_000)  # the adapter fits; the optimizer does not
    assert finish(start(arguments(jobs, "sft", out, **settings), log, fill)) == 2
    assert log.read_text().splitlines()[-1].startswith(f"error: cannot write {out / 'checkpoint-4'}: ")
    assert saved(out) == [2] and not [*out.glob(".partial-*")] and status(out)["status"] == "failed"
    assert outcome(train(**settings)) == outcome(train(output=tmp_path / "whole"))


@pytest.mark.parametrize("calls", [2, 9, 12, 18, 21, 29, 33])
@pytest.mark.slow
def test_the_disk_may_fill_at_any_write(calls, train, out, tmp_path):
    left, settings = iter(range(calls)), {"max_steps": 2, "save_steps": 1, "save_total_limit": 1}

    def fsync(_):
        if next(left, None) is None:
            raise OSError(errno.ENOSPC, "No space left on device")

    with mock.patch("os.fsync", fsync), pytest.raises(UserError, match=r"No space left.*Free some space"):
        train(**settings)
    assert outcome(train(**settings)) == outcome(train(output=tmp_path / "whole", **settings))
