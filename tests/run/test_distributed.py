"""Several processes over gloo, on the loopback interface."""

import os
import re
import signal
import socket
import subprocess
import sys
from functools import partial

import pytest
import torch

from benchmarks.tiny_runs import STAGES, arguments, finish, outcome, read_lines, start
from minirlhf.errors import EXIT_STOPPED, UserError
from minirlhf.model.distributed import ProcessGroup
from minirlhf.model.sample import Sample
from tests.run import faults
from tests.run.faults import gradients, relative_gap, saved, status, stopped_after

pytestmark = pytest.mark.slow

LOOPBACK = {"MASTER_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return str(server.getsockname()[1])


@pytest.fixture
def pair(jobs, out, tmp_path):
    """Runs two ranks, each with half of the batch, and returns their exit codes."""

    def pair(stage, prepare=(None, None), output=out, meanwhile=lambda *_: None, **settings):
        argv = arguments(jobs, stage, output, **{"batch_size": 2, **settings})
        shared = {**LOOPBACK, "MASTER_PORT": free_port(), "WORLD_SIZE": "2"}
        ranks = [start(argv, tmp_path / f"log{n}", prepare[n], {**shared, "RANK": str(n)}) for n in (0, 1)]
        try:
            meanwhile(*ranks)
            return [finish(rank) for rank in ranks]
        finally:
            for rank in ranks:
                rank.kill()

    return pair


@pytest.fixture
def steady(tmp_path):
    """Settings with a reward that draws no random numbers: those follow each process's share."""
    path = tmp_path / "steady.py"
    path.write_text("def spread(completion_ids, **_):\n    return [sum(ids) % 7 for ids in completion_ids]\n")
    return {"reward_funcs": f"{path}:spread", "learning_rate": 1e-4}


def recorded(pair, tmp_path, stage, **settings):
    paths = [tmp_path / f"rank{rank}.pt" for rank in (0, 1)]
    codes = pair(stage, [partial(faults.record_exchanges, path) for path in paths], **settings)
    assert codes == [0, 0], (tmp_path / "log0").read_text()
    return [torch.load(path, weights_only=True) for path in paths]


def said_by_us(log):
    """A log's lines without those of torch's C++ libraries, which differ from version to version."""
    theirs = re.compile(r"\[Gloo\] |(\[rank\d+\]:)?\[[WI]\d+ |$")
    return [line for line in log.read_text().splitlines() if not theirs.match(line)]


def test_torchs_own_lines_are_told_from_ours(tmp_path):
    gloo = "[Gloo] Rank 1 is connected to 1 peer ranks. Expected number of connected peer ranks is : 1"
    (tmp_path / "log").write_text(f"{gloo}\n[W101 10:00:00.1 socket.cpp:1] [c10d] no IPv6\nwarning: ours\n")
    assert said_by_us(tmp_path / "log") == ["warning: ours"]


def assert_same_training(line, reference):
    for each in (line, reference):  # every process prefills a shared start for itself
        each.pop("prefill_tokens", None)
    assert line == pytest.approx(reference, rel=1e-4, abs=1e-5)


@pytest.mark.parametrize("stage", STAGES)
def test_two_processes_give_the_gradient_of_one(stage, pair, train, out, tmp_path, steady):
    settings = {"max_steps": 4, "learning_rate": 1e-4}  # the fourth step of SFT and DPO has one row
    settings |= steady if stage == "grpo" else {}
    first, second = recorded(pair, tmp_path, stage, **settings)
    with gradients() as expected:
        alone = train(stage, output=tmp_path / "alone", **settings)
    for ours, theirs, gradient in zip(first["gradients"], second["gradients"], expected, strict=True):
        assert torch.equal(ours, theirs) and relative_gap(ours, gradient) < 1e-5
    assert first["reduced"] == [len(expected[0])] * 4  # the adapter's gradient alone, once a step
    assert second["shares"][0] > 0 and (stage == "grpo" or second["shares"][-1] == 0)
    for line, reference in zip(*(outcome(run)["metrics.jsonl"] for run in (out, alone)), strict=True):
        assert_same_training(line, reference)
    assert not said_by_us(tmp_path / "log1")


def test_groups_stay_whole_and_loads_even():
    samples = [(Sample([1, prompt], [5] * n),) for prompt, n in enumerate([9, 2, 3, 4]) for _ in range(3)]
    processes, shares = ProcessGroup(gpu=False), []
    for processes.rank in range(2):
        processes.size = 2
        shares.append([sample.prompt_ids[1] for (sample,) in processes.share(samples)])
    assert shares == [[0, 0, 0], [1, 1, 1, 2, 2, 2, 3, 3, 3]]


def test_a_run_resumes_at_other_world_sizes(pair, train, out, tmp_path, steady):
    with stopped_after(1):
        train("grpo", **steady)
    stop = partial(faults.signal_in_step, 5, signal.SIGUSR1)  # of this process: the run's sixth
    assert pair("grpo", (None, stop), batch_size=4, **steady) == [EXIT_STOPPED] * 2
    assert saved(out) == [1, 5] and "A step keeps its size of 4" in (tmp_path / "log0").read_text()
    moved, whole = (outcome(train("grpo", output=run, **steady)) for run in (out, tmp_path / "whole"))
    assert moved["completions.jsonl"] == whole["completions.jsonl"]
    for line, reference in zip(moved["metrics.jsonl"], whole["metrics.jsonl"], strict=True):
        assert_same_training(line, reference)


def test_a_rollout_with_nothing_to_learn_hangs_nobody(pair, tmp_path):
    never = {"reward_funcs": "regex", "reward_pattern": "never written", "beta": 0, "max_steps": 2}
    for rank in recorded(pair, tmp_path, "grpo", test_size=0.05, **never):
        assert set(rank["shares"]) == {0} and not torch.stack(rank["gradients"]).any()


def test_a_signal_to_one_rank_stops_another_in_mid_work(pair, out, tmp_path):
    prepare = partial(faults.work_for_ever_in_step, 3), partial(faults.signal_in_step, 3, signal.SIGTERM)
    assert pair("sft", prepare) == [EXIT_STOPPED] * 2
    assert saved(out) == [2] and not (out / "STOP").exists()


def test_a_rank_that_dies_hangs_nobody_and_loses_nothing(pair, out, tmp_path):
    kill = partial(faults.signal_in_step, 3, signal.SIGKILL)
    assert pair("grpo", (None, kill)) == [2, -signal.SIGKILL]
    assert saved(out) == [2] and "another process of this run died" in status(out)["message"]
    assert pair("grpo", (kill, None), save_steps=1) == [-signal.SIGKILL, 2]
    assert pair("grpo") == pair("grpo", output=tmp_path / "whole") == [0, 0]
    assert outcome(out) == outcome(tmp_path / "whole")


def test_rank_zero_saves_on_sigterm_while_another_is_stalled(pair, out, tmp_path):
    def terminate(healthy, stalled):
        faults.wait_until((tmp_path / "stalled").exists)
        healthy.terminate()
        assert finish(healthy, seconds=30) == EXIT_STOPPED
        stalled.kill()

    pair(
        "sft",
        (faults.be_impatient, partial(faults.stall_in_step, 3, tmp_path / "stalled")),
        meanwhile=terminate,
    )
    assert saved(out) == [2] and (status(out)["status"], status(out)["message"]) == ("stopped", "SIGTERM")


def test_ddp_timeout_ends_the_wait_for_a_silent_rank(pair, out, tmp_path):
    def wait(healthy, stalled):
        assert finish(healthy, seconds=60) == 2
        stalled.kill()

    pair("sft", (None, partial(faults.stall_in_step, 3, tmp_path / "stalled")), meanwhile=wait, ddp_timeout=8)
    assert saved(out) == [2] and "ddp_timeout" in status(out)["message"]


def test_a_failure_on_one_rank_reaches_all(pair, out):
    assert pair("sft", (None, partial(faults.raise_in_step, 3))) == [2, 1]
    assert saved(out) == [2] and "rank 1: ZeroDivisionError" in status(out)["message"]
    assert pair("sft", lora_r=2) == [2, 2]  # only rank 0 reads the folder


def test_world_size_without_torchrun(train, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.delenv("MASTER_ADDR", raising=False)
    with pytest.raises(UserError, match="Use torchrun"):
        train()


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1], ids=["passed on", "kills torchrun"])
def test_a_signal_to_torchrun_stops_its_ranks_and_one_process_carries_on(number, train, jobs, out, tmp_path):
    stage, *rest = arguments(jobs, "dpo", out, max_steps=10**6, batch_size=2)
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    command += ["--master-addr=127.0.0.1", f"--master-port={free_port()}", "-m", f"minirlhf.{stage}", *rest]
    with open(tmp_path / "log", "w") as log:
        process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log, env=os.environ | LOOPBACK)
    try:
        faults.wait_until(lambda: faults.has_trained(out) or process.poll(), seconds=300)
        process.send_signal(number)
        process.communicate(timeout=60)  # the pipe closes when the last rank has gone
    except BaseException:
        process.terminate()
        (out / "STOP").touch()
        raise
    assert status(out)["status"] == "stopped", (tmp_path / "log").read_text()
    steps = status(out)["step"] + 1
    lines = read_lines(train("dpo", max_steps=steps) / "metrics.jsonl")
    assert [line["step"] for line in lines] == [*range(1, steps + 1)]
