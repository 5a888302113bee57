"""`minirlhf check`, on models that have no weights."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from minirlhf.errors import UserError
from minirlhf.jobs import check
from minirlhf.jobs.job import load_job
from tests.tiny_tokenizer import write_tokenizer

SHAPE = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4}
ROWS = {
    "sft": [{"instruction": f"Add {n % 9}.", "output": "Yes." * (99 if n == 3 else 1)} for n in range(10)],
    "dpo": [{"prompt": f"Add {n}.", "chosen": "Yes, gladly.", "rejected": "No."} for n in range(4)],
    "grpo": [{"prompt": f"Add {n}.", "answer": n} for n in range(6)],
}
SETTINGS = {
    "sft": "model_name: model\nuse_4bit: true\nmax_length: 100\nbatch_size: 2\nnum_epochs: 3\nlora_r: 8",
    "dpo": "sft_model_path: ./sft\nlora_r: 4",
    "grpo": "model_name: model\nsft_model_path: ./dpo/best\nreward_funcs: final_number\nbatch_size: 4",
}


@pytest.fixture
def said(tmp_path, monkeypatch, capsys):
    """Runs a command line in a folder with a config and rows for each stage."""
    monkeypatch.chdir(tmp_path)
    model = {"model_type": "llama", "vocab_size": write_tokenizer("model"), **SHAPE}
    Path("model/config.json").write_text(json.dumps(model))
    for stage, rows in ROWS.items():
        Path(f"{stage}.jsonl").write_text("\n".join(map(json.dumps, rows)))
        paths = f"dataset_path: {stage}.jsonl\noutput_dir: {stage}\n"
        Path(f"{stage}.yaml").write_text(paths + SETTINGS[stage])

    def run(command):
        check.main(command.split() if isinstance(command, str) else [*map(str, command)])
        return "".join(capsys.readouterr())

    return run


def test_sft_shows_a_row_and_counts_long_rows_duplicates_and_steps(said):
    text = said("sft.yaml")
    assert "<s>### Instruction:\nAdd 0.\n\n### Response:\n[[[Yes.</s>]]]" in text
    assert "1 of 10 rows left out" in text and "repeat an earlier one: 1 (sft.jsonl line 10)" in text
    assert "Steps: 15 of 2 rows" in text and "memory plan" not in text
    assert "Steps: 9 of 4 rows" in said("sft.yaml --gpus 2")
    assert not Path("sft").exists()


def test_a_chain_inherits_from_stages_that_have_not_run(said):
    _, _, dpo, grpo = said("sft.yaml dpo.yaml grpo.yaml --gpu-memory 48 seed=1").split("== ")
    assert "in NF4, with a frozen adapter of rank 8\n" in dpo and "longer one in 4 of 4 pairs" in dpo
    assert "in NF4, with a frozen adapter of rank 12\n" in grpo and "<s>### Instruction:" in grpo
    assert "Steps: 6 of 8 completions, 8 to a rollout" in grpo and "of 48.0 GiB" in grpo


def test_a_stage_alone_is_checked_on_its_base_but_cannot_be_launched(said):
    text = said("grpo.yaml")
    assert "./dpo/best: no such folder" in text and "check both" in text and "<|user|>\nAdd 0." in text
    with pytest.raises(UserError, match="no such folder"):
        load_job(check.config_of(["grpo.yaml"]))
    Path("dpo/best").mkdir(parents=True)
    assert "holds no finished adapter" in said("grpo.yaml")


@pytest.mark.parametrize(
    ("keys", "stage"),
    [
        ("--dataset sft.jsonl", "sft"),
        ("--dataset dpo.jsonl", "dpo"),
        ("--dataset grpo.jsonl reward_funcs=final_number beta=0.1", "grpo"),
        ("--dataset sft.jsonl loss_type=nll", "sft"),
    ],
)
def test_the_stage_is_told_from_keys_and_rows(said, keys, stage):
    assert f"Stage: {stage}\n" in said(f"--model model {keys}")


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("", "nothing to check"),
        ("dpo.yaml", "sft_model_path: .* check both"),
        ("sft.yaml sft.yaml", "earlier config's output_dir"),
        ("sft.yaml --stage ppo", "--stage must be"),
        ("sft.yaml dpo.yaml --stage sft", "one stage for each"),
        ("sft.yaml --gpus 0", "--gpus must be"),
        ("sft.yaml --gpu-memory lots", "--gpu-memory: cannot read"),
        ("sft.yaml --gpu-memory 0.5", "needs at least"),
        ("sft.yaml --lora-rr 4", "Did you mean 'lora_r'"),
        ("sft.yaml --stage dpo", "chosen"),
    ],
)
def test_mistakes(said, command, message):
    with pytest.raises(UserError, match=message):
        said(command)


def test_the_command_never_imports_torch(said):
    command = "-X importtime -m minirlhf check sft.yaml dpo.yaml grpo.yaml --gpu-memory 48"
    done = subprocess.run([sys.executable, *command.split()], capture_output=True, text=True, timeout=300)
    assert done.returncode == 0 and done.stdout.count("memory plan") == 3, done.stderr[-2000:]
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "tokenizers" in imported and "torch" not in imported


def test_biorlhf_configs_fit_48_gb_with_only_their_paths_changed(said, shared):
    folder = shared / "biorlhf"
    grpo = json.loads((folder / "grpo_full_v2.json").read_text())
    Path("grpo.json").write_text(json.dumps(grpo | {"dataset_path": str(folder / "grpo_train.jsonl")}))
    configs = [folder / "sft.json", folder / "dpo.json", "grpo.json"]
    text = said([*configs, "--model", shared / "mistral-7b-v0.3", "--gpu-memory", "48"])
    assert text.count("Text prompts are wrapped in '### Instruction:") == text.count("of 48.0 GiB") == 3
    assert "Steps: 210 of 16 rows" in text and "longer one in 55 of 55 pairs" in text
    assert "Steps: 576 of 8 completions, 16 to a rollout" in text
