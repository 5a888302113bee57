"""A run is known by all that decides its result, and one that names no folder finds its own."""

import json
import os
import re
import shutil
import subprocess
import sys
import threading
from dataclasses import replace
from functools import cache, partial, reduce
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from benchmarks.tiny_runs import REWARD, STAGES, outcome, read_lines
from minirlhf import grpo, sft
from minirlhf.config.loading import load_config, read_settings
from minirlhf.errors import UserError
from minirlhf.evaluation.settings import eval_config
from minirlhf.jobs.answering import for_loading
from minirlhf.policy import Policy
from minirlhf.records.functions import function_checksums
from tests.run.faults import contents, status, stopped_after
from tests.tiny import edit_json, write_adapter, write_model

ADAPTER = "adapter_model.safetensors"
FIXTURES = Path(__file__).parents[1] / "fixtures"
LATEST = Path("runs/latest")


@pytest.fixture
def config(jobs, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return replace(load_config(grpo.GRPOConfig, [str(jobs / "grpo.json")]), max_steps=2, reward_funcs=[])


def near(completions, target=0, **_):
    return [-abs(len(text) - target) for text in completions]


class Near:
    def __init__(self, target):
        self.target, self.lock = target, threading.Lock()

    def __call__(self, completions, **_):
        return near(completions, self.target)


def defined(source):
    """Returns the function f of a notebook's cell, for which Python keeps no source."""
    exec(source, names := {"__name__": "__main__", "cache": cache})
    return names["f"]


def holding(value):
    return lambda: value.target if isinstance(value, SimpleNamespace) else value


WAYS_TO_DIFFER = {
    "a keyword": lambda n: partial(near, target=n),
    "an argument": lambda n: partial(near, n),
    "an attribute": Near,
    "a method's owner": lambda n: Near(n).__call__,
    "a closure": holding,
    "a default": lambda n: lambda target=n: target,
    "a constant": lambda n: defined(f"f = lambda: {n}"),
    "a global": lambda n: defined(f"T = {n}\ndef f(): return [T for _ in 'a']"),
    "a cached helper": lambda n: defined(f"@cache\ndef g(): return {n}\ndef f(): return g()"),
    "a base class": lambda n: defined(f"class A:\n  def get(self): return {n}\nclass f(A): pass"),
    "a table": lambda n: holding({"a b": [{n, "x"}]}),
    "a namespace": lambda n: holding(SimpleNamespace(target=n, unread=object())),
    "a pattern": lambda n: holding(re.compile("a" * 300 + str(n))),
    "an array": lambda n: holding(np.full((70, 70), n)),
    "a reward model": lambda n: holding(torch.nn.LayerNorm(n)),
    "a long chain": lambda n: reduce(lambda inner, _: Near(inner), range(12), n),
    "a builtin": lambda n: holding((min, max)[n - 1]),
    "a path": lambda n: holding(Path(f"{n}.csv")),
}


@pytest.mark.parametrize("make", WAYS_TO_DIFFER.values(), ids=WAYS_TO_DIFFER)
def test_a_function_is_known_by_all_that_it_reaches(make):
    first, again, other = (function_checksums({"rewards": [make(n)]}) for n in (1, 1, 2))
    assert first == again and any(first[part] != other.get(part, first[part]) for part in first)


def test_another_process_finds_the_same_checksums_and_no_secret_is_kept():
    script = (
        "import logging, random, re\nfrom minirlhf.records.functions import function_checksums\n"
        "WORDS, KEY, log, draw = {'a', 'b', 'c'}, 'hunter2', logging.getLogger(), random.Random()\n"
        "def f(x): return x in {'p', 'q', 'r'}, WORDS, KEY, log.info, draw.random(), re.match\n"
        "print(function_checksums({'rewards': [f]}))"
    )
    first, second = (
        subprocess.check_output([sys.executable, "-c", script], env=os.environ | {"PYTHONHASHSEED": seed})
        for seed in "12"
    )
    assert first == second and b"f.KEY" in first and b"hunter2" not in first


def test_a_file_counts_as_far_as_the_function_uses_it(tmp_path):
    def checksums(main, helper="N = 1", folder=tmp_path):
        folder.mkdir(exist_ok=True)
        (folder / "r.py").write_text(main)
        (folder / "helper.py").write_text(helper)
        return function_checksums({"reward_funcs": [f"{folder}/r.py:f"]})

    text = "from helper import N\ndef g(): return 1\ndef f(): return g() + N\n"
    first = checksums(text)
    assert checksums(f"# notes\n\n{text}def unused(): pass", folder=tmp_path / "moved") == first
    assert first not in (checksums(text.replace("return 1", "return 0")), checksums(text, "N = 2"))
    assert checksums(text, "N = (") != checksums(text, "N = [")


@pytest.mark.parametrize("other", [[partial(near, target=9)], [Near(0)], [near, near]])
def test_a_finished_run_stands_in_for_no_other(other, config):
    config = replace(config, output_dir="run")
    earlier = contents(grpo.train(config, rewards=[near]))
    for changed, rewards in (({"allow_changed_functions": True}, other), ({"max_steps": 1}, [near])):
        with pytest.raises(UserError, match="holds a different run"):
            grpo.train(replace(config, **changed), rewards=rewards)
    assert contents(grpo.train(config, rewards=[near])) == earlier


def test_what_a_function_changes_as_it_runs_is_only_state(config):
    seen = {"calls": 0, "target": 3}

    def counting(completions, **_):
        seen["calls"] += 1
        return near(completions, seen["target"])

    with stopped_after(1):
        grpo.train(config, rewards=[counting])
    stopped = LATEST.resolve()
    assert [grpo.train(config, rewards=[counting]).resolve() for _ in "12"] == [stopped] * 2
    seen["target"] = 4
    assert grpo.train(config, rewards=[counting]).resolve() != stopped


def test_an_edited_reward_resumes_only_if_it_failed_or_that_is_asked_for(train, out, tmp_path):
    file = tmp_path / "reward.py"
    run = partial(train, "grpo", reward_funcs=f"{file}:vowels", num_iterations=1, generation_batch_size=4)
    file.write_text(REWARD.replace("random.random()", "1 / (_['trainer_state'].global_step - 1)"))
    with pytest.raises(UserError, match="ZeroDivisionError"):
        run()
    file.write_text(REWARD)
    with stopped_after(2):
        run()
    file.write_text(REWARD.replace("aeiou", "aei"))
    with pytest.raises(UserError, match=r"vowels changed.*allow_changed_functions"):
        run()
    run(allow_changed_functions=True)
    assert [line["step"] for line in read_lines(out / "metrics.jsonl") if line.get("code_changed")] == [2, 4]


def test_unnamed_runs_have_a_folder_each_and_their_configs_find_them(config):
    config = replace(config, learning_rate=None)
    changes = [{}, {"learning_rate": 0.01}, {"max_steps": 1}, {"system_prompt": "Be brief."}]
    configs = [replace(config, **change) for change in changes]
    folders = [grpo.train(each, rewards=[near]) for each in configs]
    assert [for_loading(each, {}).sft_model_path for each in configs] == [*map(str, folders)]
    with pytest.raises(UserError, match="The nearest differs in beta; to use it, add output_dir=runs/grpo-"):
        for_loading(replace(config, beta=0.5), {})
    folders.append(grpo.train(config, rewards=[Near(99)]))
    assert len({(folder / ADAPTER).read_bytes() for folder in folders}) == 5 and LATEST.samefile(folders[-1])
    earlier = contents(folders[0])
    assert grpo.train(config, rewards=[near]) == folders[0] and contents(folders[0]) == earlier
    assert LATEST.samefile(folders[0])


def test_a_config_file_finds_its_unnamed_run_among_newer_ones(config, jobs):
    sft.main([file := str(jobs / "sft.json")])
    own = LATEST.readlink()
    sft.main([file, "weight_decay=0.1"])
    grpo.train(config, rewards=[near])
    assert for_loading(file, {}).sft_model_path == f"runs/{own}"
    assert eval_config(read_settings([file, "reward_funcs=length"]))[0].output_dir == f"runs/{own}"


@pytest.mark.parametrize(
    "bound",
    [lambda word: re.compile(word).search, lambda word: {word: 1}.get, lambda word: {word}.__contains__],
)
def test_a_built_in_method_is_known_by_what_it_is_bound_to(bound):
    functions = [partial(near, target=bound(word)) for word in ("cat", "cat", "dog")]
    cat, again, dog = (function_checksums({"f": function}) for function in functions)
    assert cat == again != dog


def test_a_run_that_starts_from_the_latest_resumes_although_it_is_now_the_latest(config):
    first = grpo.train(config, rewards=[near])
    second = replace(config, sft_model_path=str(LATEST))
    with stopped_after(1):
        grpo.train(second, rewards=[near])
    resumed = grpo.train(second, rewards=[near])
    assert {*Path("runs").iterdir()} == {first, resumed, LATEST}
    third = grpo.train(second, rewards=[Near(99)])
    assert (third / "starting-adapter" / ADAPTER).read_bytes() == (resumed / ADAPTER).read_bytes()


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("is_moved", [False, True])
def test_an_earlier_releases_unnamed_run_resumes(version, is_moved, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(shutil.copytree(FIXTURES / f"format-{version}", tmp_path / "copy"))
    for stage in STAGES:
        edit_json(f"{stage}.json", output_dir=...)
    shutil.copytree("grpo", LATEST)
    if is_moved:
        sft.main(["sft.json"])
        assert LATEST.is_symlink() and status(LATEST)["stage"] == "sft"
    grpo.main(["grpo.json"])
    assert "at step 1 of 4" in capsys.readouterr().err
    losses = [line["loss"] for line in read_lines(LATEST / "metrics.jsonl")]
    assert losses == pytest.approx(json.loads(Path("losses.json").read_text())["grpo"], rel=1e-4, abs=1e-5)
    resumed, config = LATEST.resolve(), load_config(grpo.GRPOConfig, ["grpo.json"])
    assert grpo.train(config).resolve() == resumed
    assert grpo.train(config, rewards=[near]).resolve() != resumed


@pytest.mark.parametrize("output", ["child", LATEST])
def test_a_run_survives_the_pruning_of_its_start(output, train, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run = partial(train, sft_model_path=train(max_steps=1) / "checkpoint-1", max_steps=3)
    whole = outcome(run(output=tmp_path / "whole"))
    with stopped_after(1):
        run(output=output)
    train(max_steps=2, save_total_limit=1)
    assert outcome(Path(run(output=output))) == whole
    with pytest.raises(UserError, match="checkpoint-9"):
        run(output=output, sft_model_path=tmp_path / "out/checkpoint-9")


def test_an_adapter_is_refused_on_other_weights_but_not_on_a_copy_of_its_own(train, jobs, tmp_path):
    ours, pefts = train(max_steps=1), write_adapter(tmp_path / "peft", jobs / "model")
    copy, other = shutil.copytree(jobs / "model", tmp_path / "copy"), tmp_path / "other"
    tensors = load_file(jobs / "model/model.safetensors")
    save_file({name: tensor.bfloat16() for name, tensor in tensors.items()}, copy / "model.safetensors")
    policy = Policy.load(write_model(other, seed=1, num_hidden_layers=1))
    for adapter in (ours, ours / "checkpoint-1", pefts):
        assert Policy.load(adapter, model_name=copy).reference
        with pytest.raises(UserError, match="trained on other weights"):
            policy.with_adapter(adapter)
    edit_json(ours / "adapter_config.json", base_model_name_or_path=str(other))
    with pytest.raises(UserError, match="have changed since"):
        Policy.load(ours)
