"""Warnings about a run that goes nowhere, and GPUs, which are mocks here."""

import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from benchmarks.tiny_runs import read_lines
from minirlhf.config import ModelConfig
from minirlhf.errors import UserError
from minirlhf.model.device import choose_dtype, gpu_problem
from minirlhf.rewards.score import Score
from minirlhf.run.guards import GpuMeter, Guards
from tests.run.faults import wait_until

GPU = torch.device("cuda", 0)


def test_equal_rewards_and_cut_off_completions(train, capsys):
    never = {"reward_funcs": "regex", "reward_pattern": "never written", "stop_strings": "[]"}
    train("grpo", num_iterations=1, max_steps=4, beta=0, **never)
    said = capsys.readouterr().err
    assert said.count("all rewards are equal") == said.count("most completions are cut off") == 1
    assert "partial credit" in said and "Raise max_completion_length" in said


@pytest.mark.parametrize(
    ("first", "later", "solved"),
    [
        ([Score(0), Score(1)], [Score(1)] * 3 + [Score(0)], True),
        ([Score(1, correct=True)], [Score(1, correct=True)], True),  # as after a resume
        ([Score(0), Score(1)], [Score(0.2)] * 4, False),  # it has collapsed to partial credit
        ([Score(0), Score(0.2, correct=False)], [Score(0.2, correct=False)], False),
        ([Score(0)], [Score(0)], False),
    ],
)
def test_equal_rewards_at_the_top_mean_that_the_task_is_solved(first, later, solved, capsys):
    guards = Guards()
    for scores, equal_groups in ((first, 0), (later, 1), (later, 1)):
        guards.watch_scores(scores)
        guards.watch({"equal_groups": equal_groups})
    said = capsys.readouterr().err
    assert ("The task is solved" in said, "warning" in said) == (solved, not solved)


def test_a_run_that_has_solved_its_task_says_so(train, tmp_path, capsys):
    (tmp_path / "learnt.py").write_text(
        "def reward(completions, trainer_state):\n"
        "    return [1 if trainer_state.global_step else at % 2 for at in range(len(completions))]\n"
    )
    train(
        "grpo",
        reward_funcs=f"{tmp_path}/learnt.py:reward",
        num_iterations=1,
        generation_batch_size=4,
        max_steps=3,
    )
    said = capsys.readouterr().err
    assert "The task is solved" in said and "run SFT first" not in said


def test_a_runaway_kl(train, capsys):
    train("grpo", learning_rate=0.3)
    assert "the KL to the reference is running away" in capsys.readouterr().err


def test_a_healthy_run_has_no_warnings(train, capsys):
    train("grpo", learning_rate=1e-4, max_completion_length=48)
    assert "warning" not in capsys.readouterr().err


def test_one_bad_reading_is_let_pass_and_a_warning_is_repeated_rarely(capsys):
    guards = Guards()
    for kl in (5, 0.1, 5, 0.1, None):
        guards.watch({"kl": kl})
    assert capsys.readouterr().err == ""
    for _ in range(250):
        guards.watch({"kl": 5})
    assert capsys.readouterr().err.count("warning") == 2


@pytest.fixture
def nvml(monkeypatch):
    fake = mock.Mock(spec=dir(pytest.importorskip("pynvml")))
    monkeypatch.setitem(sys.modules, "pynvml", fake)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(uuid="12-ab"))
    return fake


def test_the_meter_reads_this_processs_gpu(nvml):
    nvml.nvmlDeviceGetUtilizationRates.return_value.gpu = 7
    meter = GpuMeter(GPU, seconds=0.001)
    wait_until(lambda: meter.readings)
    meter.closed.set()
    assert meter.take() == {"gpu_utilization": 7}
    nvml.nvmlDeviceGetHandleByUUID.assert_called_once_with("GPU-12-ab")


def test_without_nvml_there_is_a_notice(nvml, capsys):
    nvml.nvmlInit.side_effect = RuntimeError("Driver Not Loaded")
    meter = GpuMeter(GPU)
    wait_until(lambda: "cannot be read (Driver Not Loaded)" in capsys.readouterr().err)
    assert meter.take() == {}


def test_an_idle_gpu_is_logged_and_warned_of(train, capsys):
    with mock.patch.object(GpuMeter, "take", return_value={"gpu_utilization": 4.0}):
        assert read_lines(train(max_steps=3) / "metrics.jsonl")[0]["gpu_utilization"] == 4
    assert "the GPU is mostly idle (4% busy)" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("capability", "dtype"), [((7, 0), torch.float16), ((7, 5), torch.float16), ((8, 0), torch.bfloat16)]
)
def test_old_gpus_get_fp16_though_they_claim_bf16(capability, dtype, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    assert choose_dtype(ModelConfig(), GPU) == choose_dtype(ModelConfig(bf16=True), GPU) == dtype
    assert choose_dtype(ModelConfig(bf16=False), GPU) == torch.float32


@pytest.mark.parametrize(
    ("visible", "cuda", "cause"),
    [("0", None, "built without CUDA"), ("0", "13.0", "driver may be too old"), ("", "13.0", "hides it")],
)
def test_an_unusable_gpu_is_never_a_silent_cpu_run(visible, cuda, cause, train, out, monkeypatch):
    monkeypatch.setenv("SLURM_JOB_GPUS", "3")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.version, "cuda", cuda)
    with pytest.raises(UserError, match=f"allocated but unusable.*{cause}.*device: cpu"):
        train(device="auto")
    assert not out.exists()


@pytest.mark.parametrize(
    ("failure", "remedy"),
    [("no kernel image is available", "cu126"), ("device(s) is/are busy or unavailable", "another process")],
)
def test_a_gpu_that_torch_sees_but_cannot_use(failure, remedy, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "Tesla V100")
    monkeypatch.setattr(torch, "ones", mock.Mock(side_effect=RuntimeError(f"CUDA error: {failure}")))
    assert remedy in gpu_problem()
