"""`minirlhf eval` from the command line to its files, on a tiny model."""

import json
from pathlib import Path

import pytest
import torch

from minirlhf.config import EvalConfig, GRPOConfig
from minirlhf.errors import UserError
from minirlhf.eval import evaluate, main
from minirlhf.files import file_digest
from tests import tiny

ROWS = [
    {"prompt": "Count to " + "1 " * n, "answer": n % 2, "question_type": "long" if n > 2 else "short"}
    for n in range(6)
]


def write_adapter(folder, base, seed, rank=2, stage=None, **saved):
    """Strong enough to change the greedy tokens."""
    tiny.write_adapter(folder, base, seed=seed, rank=rank, alpha=16)
    (folder / "minirlhf.json").write_text(json.dumps({"format_version": 1, **saved}))
    if stage:
        (folder / "run.json").write_text(json.dumps({"format_version": 1, "stage": stage}))
    return str(folder)


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return tiny.write_model(tmp_path_factory.mktemp("base"))


@pytest.fixture
def settings(base, tmp_path):
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in ROWS))
    return {
        "model_name": str(base),
        "eval_dataset_path": str(tmp_path / "rows.jsonl"),
        "reward_funcs": ["final_number"],
        "max_completion_length": 6,
        "bf16": False,
        "output_dir": str(tmp_path / "out"),
    }


def run(settings, tmp_path, *arguments):
    (tmp_path / "config.json").write_text(json.dumps(settings))
    main([str(tmp_path / "config.json"), *arguments])


def written(folder):
    """results.json, and the samples by model."""
    samples = {}
    for sample in map(json.loads, (folder / "samples.jsonl").read_text().splitlines()):
        samples.setdefault(sample["model"], []).append(sample)
    return json.loads((folder / "results.json").read_text()), samples


def test_each_adapter_answers_as_it_does_in_peft(base, settings, tmp_path):
    from peft import PeftModel
    from transformers import AutoModelForCausalLM, AutoTokenizer

    def spy(completion_ids):
        calls.append(completion_ids)
        return [sum(ids) / 1000 for ids in completion_ids]

    templates = {"base": "Q: {prompt}\nA:", "one": "Q: {prompt}\nA:", "two": "{prompt} ="}
    adapters = {
        name: write_adapter(tmp_path / name, base, rank, rank, prompt_template=templates[name])
        for name, rank in (("one", 2), ("two", 5))
    }
    calls = []
    results = evaluate(EvalConfig(**settings, adapters=adapters), rewards=[spy])
    assert results == written(tmp_path / "out")[0]
    assert len({str(ids) for ids in calls[:3]}) == 3

    tokenizer = AutoTokenizer.from_pretrained(base)
    for name, ours in zip(results["models"], calls):
        model = AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
        model = PeftModel.from_pretrained(model, adapters[name]) if name in adapters else model
        prompts = [tokenizer(templates[name].format(**row), return_tensors="pt").input_ids for row in ROWS]
        theirs = [
            model.generate(input_ids=ids, max_new_tokens=6)[0, ids.shape[1] :].tolist() for ids in prompts
        ]
        assert ours == theirs
        assert results["models"][name]["rewards"]["spy"] == pytest.approx(sum(map(sum, theirs)) / 6000)


def test_a_training_config_compares_its_stages_greedily(base, settings, tmp_path, capsys):
    settings["sft_model_path"] = write_adapter(tmp_path / "earlier", base, 1, stage="sft")
    write_adapter(tmp_path / "out", base, 2, stage="grpo")
    (tmp_path / "out/metrics.jsonl").write_text('{"step": 1, "reward": 0.5}\n')
    settings |= {"num_generations": 16, "temperature": 1.0, "learning_rate": 1e-6}
    run(settings, tmp_path)
    results, samples = written(tmp_path / "out/eval")
    assert {name: len(found) for name, found in samples.items()} == {"base": 6, "sft": 6, "grpo": 6}
    assert results["settings"]["temperature"] == 0
    assert list(results["by_kind"]) == ["short", "long"]
    assert results["constant"]["accuracy"]["value"] == 0.5
    assert samples["sft"][4]["row"].endswith("rows.jsonl line 5")
    assert "grpo - sft" in capsys.readouterr().out
    assert '<h3>grpo</h3>\n<div class="charts"><figure' in (tmp_path / "out/eval/report.html").read_text()
    assert evaluate(GRPOConfig(**settings)) == results


def test_sampling_gives_pass_at_k_and_is_repeatable(settings, tmp_path):
    found = []
    for seed in (1, 1, 2):
        run(settings, tmp_path, "temperature=1", "num_generations=4", f"seed={seed}")
        found.append(written(tmp_path / "out"))
    results, samples = found[0]
    assert list(results["models"]["base"]["pass_at_k"]) == ["1", "2", "4"]
    assert [(s["prompt"], s["sample"]) for s in samples["base"]] == [
        (row["prompt"], n) for row in ROWS for n in range(4)
    ]
    assert found[0] == found[1] and samples != found[2][1]


def test_an_unfinished_run_is_evaluated_at_its_newest_checkpoint(base, settings, tmp_path):
    for step in (9, 10):
        write_adapter(tmp_path / f"out/checkpoint-{step}", base, step)
    (tmp_path / "out/run.json").write_text('{"stage": "grpo"}')
    run(settings, tmp_path, "include_base=false")
    models = written(tmp_path / "out/eval")[0]["models"]
    assert {name: m["adapter"] for name, m in models.items()} == {"grpo": str(tmp_path / "out/checkpoint-10")}


def test_adapters_with_one_name_are_told_apart_and_answer_the_same_questions(base, settings, tmp_path):
    short = write_adapter(tmp_path / "a/best", base, 1, prompt_template="{prompt}")
    long = write_adapter(tmp_path / "b/best", base, 2, prompt_template="xxxx{prompt}")
    run(settings, tmp_path, f"adapters={short},{long}", "max_prompt_length=18", "model_name=")
    results, samples = written(tmp_path / "out")
    assert list(samples) == ["base", "best", "b/best"]
    assert 0 < results["questions"] < 6
    assert len({tuple(sample["row"] for sample in found) for found in samples.values()}) == 1


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("adapters={base}", "is a full model"),
        ("adapters=base={adapter}", "'base' is reserved"),
        ("adapters={adapter},{adapter}/", "twice"),
        ("adapters={adapter}-absent", "adapter-absent"),
        ("include_base=false", "nothing to evaluate"),
        ("output_dir={base}/config.json/x", "cannot write inside"),
        ("adaptors=x", "Did you mean 'adapters'"),
    ],
)
def test_a_mistake_is_found_before_the_weights_load(base, settings, tmp_path, monkeypatch, argument, message):
    monkeypatch.delattr("minirlhf.policy.Policy")
    adapter = write_adapter(tmp_path / "adapter", base, 1)
    with pytest.raises(UserError, match=message):
        run(settings, tmp_path, argument.format(base=base, adapter=adapter))


def test_a_stray_training_key_or_run_changes_nothing(base, settings, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_adapter(tmp_path / "runs/latest", base, seed=1)
    del settings["output_dir"]
    run(settings | {"temperature": 1, "num_generations": 2}, tmp_path, "batch_size=16")
    results, samples = written(tmp_path / "runs/eval")
    assert list(samples) == ["base"] and results["settings"]["num_generations"] == 2


def write_run(folder, base, seed, start=None):
    """An adapter with the records of a run, which started from the adapter `start` or from the base."""
    write_adapter(folder, base, seed)
    checksum = start and file_digest(Path(start, "adapter_model.safetensors"))[:12]
    status = {"format_version": 1, "stage": "grpo", "identity": {"sft_model_path": checksum}}
    (folder / "run.json").write_text(json.dumps(status))
    (folder / "config.yaml").write_text(json.dumps({"sft_model_path": start}))
    return str(folder)


def test_each_adapter_is_compared_with_the_model_that_it_started_from(base, settings, tmp_path):
    sft = write_adapter(tmp_path / "earlier", base, 1, stage="sft", stages=[{"stage": "sft", "steps": 3}])
    copied = write_adapter(
        tmp_path / "copied", base, 2, stages=[{"stage": "sft", "steps": 3}, {"stage": "dpo"}]
    )
    runs = [
        write_run(tmp_path / "a", base, 3),
        write_run(tmp_path / "b", base, 4, sft),
        write_run(tmp_path / "c", base, 5),
    ]
    results = evaluate(EvalConfig(**settings, adapters=[*runs, copied]))
    starts = {name: figures["started_from"] for name, figures in results["models"].items()}
    assert starts == {"base": None, "sft": "base", "a": "base", "b": "sft", "c": "base", "copied": "sft"}

    write_adapter(tmp_path / "earlier", base, 6)  # trained anew, so it is not what b started from
    results = evaluate(EvalConfig(**settings, adapters=[sft, runs[1]]))
    assert results["models"]["b"]["started_from"] is None and "not among these" in results["verdict"]


@pytest.mark.parametrize("name", ["out/config.yaml", "moved/config.yaml", "grpo.yaml"])
def test_a_runs_config_scores_its_adapter_wherever_the_report_goes(base, settings, tmp_path, name):
    folder = write_run(tmp_path / ("moved" if "moved" in name else "out"), base, 1)
    (tmp_path / name).write_text(json.dumps(settings | {"learning_rate": 1e-4}))
    for arguments, output in [
        (["--output", str(tmp_path / "elsewhere")], "elsewhere"),
        ([], f"{folder}/eval"),
    ]:
        main([str(tmp_path / name), *arguments])
        assert written(tmp_path / output)[0]["models"]["grpo"]["adapter"] == folder


@pytest.mark.parametrize("name", ["samples.jsonl", "results.json", "report.html"])
def test_a_file_that_it_did_not_write_is_not_replaced(settings, tmp_path, monkeypatch, name):
    monkeypatch.delattr("minirlhf.policy.Policy")
    (tmp_path / name).write_text("mine")
    with pytest.raises(UserError, match="not replaced"):
        evaluate(EvalConfig(**settings | {"output_dir": str(tmp_path)}))
    assert (tmp_path / name).read_text() == "mine"


def test_its_own_samples_are_not_replaced_when_they_are_the_input(settings, tmp_path):
    settings |= {"reward_funcs": ["length"], "reward_target_length": 3}
    evaluate(EvalConfig(**settings))
    with pytest.raises(UserError, match="one of the files that are read"):
        evaluate(EvalConfig(**settings | {"eval_dataset_path": str(tmp_path / "out/samples.jsonl")}))


def test_each_adapter_keeps_its_own_stops_whatever_the_order(base, settings, tmp_path):
    def lengths(*names):
        results = evaluate(EvalConfig(**settings, adapters=[str(tmp_path / name) for name in names]))
        return {name: own["completion_length"] for name, own in results["models"].items()}

    write_adapter(tmp_path / "free", base, 1)
    unstopped = lengths("free")
    firsts = [sample["completion"][:1] for own in written(tmp_path / "out")[1].values() for sample in own]
    write_adapter(tmp_path / "stops", base, 1, stop_strings=sorted(set(firsts) - {""}))
    found = lengths("stops", "free")
    assert found == lengths("free", "stops")
    assert max(found["stops"], found["base"]) < found["free"] == unstopped["free"]


def test_answers_end_where_the_adapters_training_ended_them(base, settings, tmp_path):
    settings["adapters"] = [write_adapter(tmp_path / "tuned", base, 1)]
    evaluate(EvalConfig(**settings))
    firsts = [sample["completion"][:1] for own in written(tmp_path / "out")[1].values() for sample in own]
    write_adapter(tmp_path / "tuned", base, 1, stop_strings=sorted(set(firsts) - {""}))
    evaluate(EvalConfig(**settings))
    assert all(own["completion_length"] < 3 for own in written(tmp_path / "out")[0]["models"].values())
