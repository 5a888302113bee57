"""What a run checks and says as it starts: the disk, an earlier result, changed code, and `restart`."""

import errno
import importlib
import json
import os
import shutil
from unittest import mock

import pytest
import torch

from benchmarks.tiny_runs import STAGES, arguments, outcome
from minirlhf import grpo
from minirlhf.config.loading import load_config
from minirlhf.errors import UserError
from minirlhf.kernels.cpu import arena
from minirlhf.policy import Policy
from tests.model.plain import native
from tests.run.faults import before, contents, saved, status, stopped_after

ADAPTER = "adapter_model.safetensors"


@pytest.fixture
def config(jobs, out):
    def config(stage="grpo", **settings):
        kind = getattr(importlib.import_module(f"minirlhf.{stage}"), f"{stage.upper()}Config")
        return load_config(kind, arguments(jobs, stage, out, **{"max_steps": 2, **settings})[1:])

    return config


def test_a_save_needs_no_file_of_the_model(train, jobs, out, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = shutil.copytree(jobs / "model", tmp_path / "base")
    with before(Policy, "forward_backward", 1, lambda: shutil.rmtree(model)):
        train(model_name="./base", max_steps=2, save_steps=1, test_size=0.2)
    assert saved(out) == [1, 2]
    assert (out / "tokenizer.json").read_bytes() == (jobs / "model/tokenizer.json").read_bytes()
    assert json.loads((out / "adapter_config.json").read_text())["base_model_name_or_path"] == str(model)


def test_a_disk_with_no_room_for_a_checkpoint_is_found_before_the_first_step(train, out):
    def fsync(descriptor):
        if os.fstat(descriptor).st_size > 30_000:  # the adapter fits; the optimizer does not
            raise OSError(errno.ENOSPC, "No space left on device")

    with (
        mock.patch("os.fsync", fsync),
        before(Policy, "forward_backward", 1, lambda: pytest.fail("it trained")),
        pytest.raises(UserError, match=r"a trial checkpoint in .*No space left"),
    ):
        train()
    assert not [*out.glob(".partial-*")] and not [*train(max_steps=1).glob(".partial-*")]


MEDDLER = """
import os, signal, torch

def meddle():
    os.chdir("/")
    torch.set_default_dtype(torch.bfloat16)
    torch.set_grad_enabled(False)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)

def reward(completion_ids, **_):
    meddle()
    return [sum(ids) % 7 for ids in completion_ids]

def advantage(rewards):
    meddle()
    return [reward - rewards[0] for reward in rewards]

def loss(logprobs, advantages):
    loss = -advantages * logprobs
    meddle()
    return loss

meddle()
"""


def test_users_code_that_changes_the_process_changes_no_result(train, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"reward_funcs": "reward", "advantage_func": "advantage", "loss_func": "loss"}
    settings = {key: f"theirs.py:{name}" for key, name in names.items()} | {"max_steps": 3, "beta": 0}
    (tmp_path / "theirs.py").write_text(MEDDLER.replace("def meddle():", "def meddle():\n    return"))
    train("grpo", output="plain", **settings)
    (tmp_path / "theirs.py").write_text(MEDDLER)
    with stopped_after(2):
        train("grpo", output="meddled", **settings)
    train("grpo", output="meddled", **settings)
    assert outcome(tmp_path / "meddled") == outcome(tmp_path / "plain")


def test_an_adapter_on_a_base_of_another_precision_is_warned_of(train, out, tmp_path, capsys):
    train(max_steps=1)
    train(output=tmp_path / "same", sft_model_path=out, max_steps=1, use_4bit=False)
    assert "was trained with use_4bit" not in capsys.readouterr().err
    train(output=tmp_path / "other", sft_model_path=out, max_steps=1, use_4bit=True)
    assert "was trained with use_4bit: false, and is applied with true" in capsys.readouterr().err


def test_a_damaged_result_is_restored_and_an_edited_setting_is_left(train, out, capsys):
    whole = contents(train(max_steps=1))
    for name in (ADAPTER, "adapter_config.json", "minirlhf.json", "tokenizer.json"):
        (out / name).write_bytes(b"")
    assert contents(train(max_steps=1)) == whole and "is restored from" in capsys.readouterr().err

    (out / ADAPTER).write_bytes(b"half")
    (out / "adapter_config.json").write_text('{"edited": true}')
    changes = {out / f"damaged-{ADAPTER}": b"half", out / "adapter_config.json": b'{"edited": true}'}
    assert contents(train(max_steps=1)) == whole | changes

    (out / ADAPTER).write_bytes(b"")
    shutil.rmtree(out / "checkpoint-1")
    with pytest.raises(UserError, match="has no whole copy of it"):
        train(max_steps=1)


@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.slow
def test_restart_moves_the_earlier_run_aside_and_leaves_the_users_files(stage, config, out):
    train = importlib.import_module(f"minirlhf.{stage}").train
    first = outcome(train(config(stage), restart=True))
    (out / "notes.txt").write_text("mine")
    names = {path.name for path in out.iterdir()} - {"notes.txt", ".lock"}
    train(config(stage, lora_r=2, max_steps=1), restart=True)
    assert outcome(out / "earlier-1") == first and {p.name for p in (out / "earlier-1").iterdir()} == names
    assert saved(out) == [1] and (out / "notes.txt").exists()
    assert outcome(train(config(stage), restart=True)) == first and status(out / "earlier-2")["step"] == 1


def test_restart_refuses_to_move_what_it_starts_from(config, out):
    earlier = contents(grpo.train(config()))
    for start in (out, out / "checkpoint-2"):
        with pytest.raises(UserError, match="which this run starts from"):
            grpo.train(config(sft_model_path=start), restart=True)
    assert contents(out) == earlier


def test_a_library_call_leaves_the_allocator_alone_unless_asked(config, monkeypatch):
    native(torch.float32)  # skips where nothing can be compiled
    with mock.patch.object(arena, "install") as install:
        monkeypatch.delenv("MINIRLHF_ALLOCATOR")
        grpo.train(config())
        assert not install.called
        monkeypatch.setenv("MINIRLHF_ALLOCATOR", "arena")
        grpo.train(config(), restart=True)
        assert install.called
