"""Held out means never trained on, whatever happened to the data and however many stages came before."""

import json
import shutil
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from minirlhf.config import EvalConfig, GRPOConfig, SFTConfig
from minirlhf.data.digests import SEEN_KEY, packed
from minirlhf.data.rows import as_rows
from minirlhf.data.split import split_rows
from minirlhf.errors import UserError
from minirlhf.jobs.evaluation import load_evaluation
from minirlhf.jobs.job import load_job
from minirlhf.spec import Spec
from tests.data.test_split import FORMS, QUESTIONS

STORED = Path(__file__).parents[1] / "fixtures/format-2"
MODEL = str(STORED / "model")
TRAINING_FORMS = [form for form in FORMS if form[0] is not EvalConfig]
DATA = st.lists(st.sampled_from(QUESTIONS[:12]), min_size=3, max_size=16).filter(
    lambda asked: len(set(asked)) > 2
)
SPLITS = st.fixed_dictionaries(
    {"test_size": st.sampled_from([0, 0.2, 0.5]), "seed": st.integers(0, 3), "data_seed": st.integers(0, 3)}
)


def length(completions, **_):
    return [float(len(text)) for text in completions]


def write_rows(path, rows):
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def scored(adapter, rows=None, **keys):
    config = EvalConfig(model_name=MODEL, adapters=[adapter], **keys)
    loaded = load_evaluation(config, rows, [length])[1]
    return [row["prompt"] for row in loaded.held_out], loaded.left_out


@settings(max_examples=40, deadline=None)
@given(
    st.lists(st.tuples(st.sampled_from(TRAINING_FORMS), DATA, SPLITS), min_size=1, max_size=3), DATA, SPLITS
)
def test_no_order_duplication_deletion_or_chain_lets_a_trained_prompt_be_scored(
    tmp_path_factory, stages, last_data, last_split
):
    folder = tmp_path_factory.mktemp("chain")
    (folder / "adapter_config.json").write_text(json.dumps({"r": 1, "base_model_name_or_path": MODEL}))
    trained, start = set(), None
    for (cls, write), asked, split in stages:
        config = cls(model_name=MODEL, sft_model_path=start, output_dir=folder / "run", **split)
        rows = [write(question, f"answer {at}") for at, question in enumerate(asked)]
        job = load_job(config, rows, [length] if cls is GRPOConfig else None)
        trained |= {asked[item.row.position - 1] for item in job.train}
        assert not trained & {asked[item.row.position - 1] for item in job.held_out}
        (folder / "minirlhf.json").write_text(json.dumps({SEEN_KEY: packed(job.seen)}))
        start = folder

    rows = [{"prompt": question} for question in last_data]
    held_out = split_rows(as_rows(rows), EvalConfig(**last_split))[1] or rows
    expected = [row["prompt"] for row in held_out if row["prompt"] not in trained]
    keys = {"dataset_path": write_rows(folder / "rows.jsonl", rows), **last_split}
    if expected:
        assert scored(folder, **keys) == (expected, len(held_out) - len(expected))
    else:
        with pytest.raises(UserError, match="none is held out"):
            scored(folder, **keys)
    assert len(scored(folder, include_trained=True, **keys)[0]) == len(held_out)


def test_an_adapter_hands_on_what_it_and_its_ancestors_saw(tmp_path):
    from minirlhf import sft
    from minirlhf.policy import Policy

    keys = {"model_name": MODEL, "lora_r": 2, "kernels": "formula"}
    rows = [{"prompt": prompt, "completion": "x"} for prompt in "abcd"]
    first = sft.train(SFTConfig(output_dir=tmp_path / "first", max_steps=1, **keys), rows[:1])
    policy = Policy.load(first, **keys)
    policy.encode("d")  # asked, but never trained on
    samples = [policy.encode_completion("b", "x"), *policy.sample(["c"], max_completion_length=2)[0]]
    policy.forward_backward(samples, lambda _, logprobs: -sum(own.sum() for own in logprobs))
    policy.optim_step(1e-3)
    policy.save_state(tmp_path / "state")
    resumed = Policy.load(first, **keys)
    resumed.load_state(tmp_path / "state")
    assert scored(first / "checkpoint-1", rows) == (["b", "c", "d"], 1)
    assert scored(resumed.save(tmp_path / "second"), rows) == (["d"], 3)


def test_a_prompt_in_an_inherited_template_is_the_bare_prompt(tmp_path):
    (tmp_path / "adapter_config.json").write_text(json.dumps({"r": 1, "base_model_name_or_path": MODEL}))
    stage = {"prompt_template": "Q: {prompt}\nA:"}
    (tmp_path / "minirlhf.json").write_text(json.dumps(stage))
    keys = {"sft_model_path": tmp_path, "output_dir": tmp_path / "run", "test_size": 0.5}
    bare = [{"prompt": question, "completion": "x"} for question in QUESTIONS[:12]]
    texts = [{"text": f"Q: {question}\nA: x"} for question in QUESTIONS[:12]]
    jobs = [load_job(SFTConfig(**keys), rows) for rows in (bare, texts)]
    assert jobs[0].seen == jobs[1].seen

    (tmp_path / "minirlhf.json").write_text(json.dumps(stage | {SEEN_KEY: packed(jobs[0].seen)}))
    wrapped = [{"prompt": f"Q: {row['prompt']}\nA:"} for row in bare]
    assert scored(tmp_path, wrapped)[1] == len(jobs[0].train)


def test_a_loop_hears_of_an_unused_column_once(capsys):
    spec = Spec.find(MODEL, {})
    for question in "abc":
        spec.for_call({"temperature": 0.5}).encode([spec.as_row({"prompt": question, "answer": "x"})])
    assert capsys.readouterr().err.count("Columns not used in the prompts: answer.") == 1


def test_a_held_out_file_loses_the_prompts_that_are_trained_on(capsys):
    rows = [{"prompt": prompt, "completion": "x"} for prompt in "abc"]
    job = load_job(
        SFTConfig(model_name=MODEL), rows[:2], eval_rows=[rows[2], {"prompt": "a", "completion": "y"}]
    )
    assert (len(job.train), [item.row for item in job.held_out]) == (2, rows[2:])
    assert "1 of 2 rows are left out of the evaluation" in capsys.readouterr().err


@pytest.fixture
def first_release(tmp_path, monkeypatch):
    """A stopped run as release 0.1.0 stored it, told to have held out a quarter of 40 rows under seed 3."""
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "copy"))
    rows = [{"prompt": question, "completion": "x" * bool(at)} for at, question in enumerate(QUESTIONS[:40])]
    write_rows("sft.jsonl", rows)
    for file in map(Path, ("sft/run.json", "sft/checkpoint-1/state.json")):
        stored = json.loads(file.read_text())
        stored["identity"] |= {"test_size": 0.25, "seed": 3}
        file.write_text(json.dumps(stored))
    return split_rows(as_rows(rows), SFTConfig(test_size=0.25, seed=3, data_version=1))


def test_a_run_of_the_first_release_keeps_its_split_its_rows_and_its_order(first_release):
    keys = {"dataset_path": "sft.jsonl", "test_size": 0.25, "seed": 3, "data_seed": 9}
    job = load_job(SFTConfig(model_name=MODEL, output_dir="sft", **keys))
    assert ([item.row for item in job.train], [item.row for item in job.held_out]) == first_release
    assert (job.config.max_length, job.config.order_seed) == (1024, 3)
    assert (
        load_job(SFTConfig(model_name=MODEL, output_dir="sft", **keys), restart=True).config.order_seed == 9
    )


def test_what_an_adapter_of_the_first_release_saw_is_worked_out_again(first_release):
    held_out = [row["prompt"] for row in first_release[1]]
    assert scored("sft/checkpoint-1", dataset_path="sft.jsonl", test_size=0.25, seed=3) == (held_out, 0)
    assert scored("sft/checkpoint-1", eval_dataset_path="sft.jsonl") == (held_out, 30)
    config = SFTConfig(
        sft_model_path="sft/checkpoint-1", dataset_path="sft.jsonl", test_size=0.5, output_dir="next"
    )
    assert {item.row["prompt"] for item in load_job(config).held_out} < set(held_out)
