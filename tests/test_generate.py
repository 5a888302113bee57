"""`minirlhf generate`, from the command line to its output."""

import json
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file

from minirlhf.data.tokenizer import load_tokenizer
from minirlhf.errors import UserError
from minirlhf.generate import GenerateConfig, generate, main
from minirlhf.model.adapter_files import load_adapter
from tests import tiny
from tests.model import plain

ROWS = [{"prompt": "Name a river.", "id": 7}, {"prompt": [{"role": "user", "content": "Größe?"}], "id": 8}]


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return tiny.write_model(tmp_path_factory.mktemp("base"))


@pytest.fixture
def rows(tmp_path):
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in ROWS))
    return str(tmp_path / "rows.jsonl")


def command(model, *arguments):
    main(["--model", str(model), "max_completion_length=6", "bf16=false", *map(str, arguments)])


def greedy_text(base, adapter=None):
    model, tokenizer = plain.load(base), load_tokenizer(base)
    ids = tokenizer.encode("<s><|user|>\nName a river.\n<|assistant|>\n")
    for _ in range(6):
        logits = plain.logits(model, ids, [load_adapter(str(adapter), model.shape)] if adapter else [])
        ids.append(int(logits[-1].argmax()))
    return tokenizer.decode(ids[-6:])


@pytest.mark.parametrize("device", plain.DEVICES)
def test_one_prompt_from_a_model_or_an_adapter_prints_only_text(base, tmp_path, capsys, device):
    adapter = tiny.write_adapter(tmp_path, base, alpha=32)
    assert greedy_text(base) != greedy_text(base, adapter)
    for model, wanted in [(base, greedy_text(base)), (adapter, greedy_text(base, adapter))]:
        command(model, "--prompt", "Name a river.", "temperature=0", f"device={device}")
        printed = capsys.readouterr()
        assert printed.out == wanted + "\n"
        assert "1 of 1 completions reached max_completion_length" in printed.err


def test_a_file_gives_json_lines_that_follow_the_seed(base, rows, tmp_path, capsys):
    command(base, "--dataset", rows, "num_generations=2")
    results = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    assert [{key: row[key] for key in ("prompt", "id")} for row in results] == [ROWS[0]] * 2 + [ROWS[1]] * 2
    assert len({row["completion"] for row in results}) == 4
    for seed, same in [(42, True), (43, False)]:
        output = tmp_path / "new" / "out.jsonl"
        command(base, "--dataset", rows, "num_generations=2", f"seed={seed}", f"output_path={output}")
        assert (tiny.read_lines(output) == results) == same
    assert capsys.readouterr().out == ""


def test_a_training_config_serves_with_its_sampling_settings(base, rows, tmp_path, capsys):
    settings = {"model_name": str(base), "dataset_path": rows, "beta": 0.02, "lora_r": 8, "bf16": False}
    (tmp_path / "grpo.json").write_text(json.dumps(settings | {"top_k": 1, "max_completion_length": 6}))
    main([str(tmp_path / "grpo.json"), "--prompt", "Name a river."])
    assert capsys.readouterr().out == greedy_text(base) + "\n"


def test_no_column_of_a_row_is_overwritten(base, capsys):
    """As when the command is given its own output."""
    config = GenerateConfig(model_name=str(base), max_completion_length=2)
    row = {"prompt": "Hello.", "completion": "first", "truncated": "no", "original_completion": "oldest"}
    (result,) = generate(config, [row])
    assert result["truncated"] is True and result["original_completion"] == "oldest"
    assert (result["original_original_completion"], result["original_truncated"]) == ("first", "no")
    assert "`truncated` is kept as `original_truncated`" in capsys.readouterr().err


def test_mistakes_are_found_before_the_model_loads(base, rows, tmp_path, monkeypatch):
    monkeypatch.setattr("minirlhf.model.runtime.Runtime.__init__", lambda *_: pytest.fail("it loaded"))
    for arguments, message in [
        ([], "nothing to complete"),
        (["--dataset", rows, f"output_path={rows}"], "files that are read"),
        (["--dataset", rows, f"output_path={tmp_path}"], "is a folder"),
        (["--dataset", rows, f"output_path={rows}/out.jsonl"], "cannot write"),
        (["--dataset", rows, "prompt_column=question"], "question"),
        (["--dataset", rows, "max_prompt_length=2"], "No rows to use"),
        (["--prompt", "Hello.", "eos_token_ids=[99999]"], "99999"),
    ]:
        with pytest.raises(UserError, match=message):
            command(base, *arguments)


@pytest.mark.parametrize("settings", [["temperature=0"], ["top_p=0.9"], []])
def test_broken_weights_give_a_message_and_no_text(tmp_path, settings):
    path = tiny.write_model(tmp_path) / "model.safetensors"
    tensors = {name: x.clone() for name, x in load_file(path).items()}
    tensors["model.layers.0.self_attn.k_proj.weight"][0, 0] = torch.nan
    save_file(tensors, path)
    with pytest.raises(UserError, match="not finite"):
        command(tmp_path, "--prompt", "Hello.", *settings)


def test_as_a_module_a_mistake_is_one_line_and_an_exit_code():
    done = subprocess.run(
        [sys.executable, "-m", "minirlhf.generate", "--model", "x"], capture_output=True, text=True
    )
    assert (done.returncode, done.stdout) == (2, "")
    assert done.stderr == "error: there is nothing to complete. Pass --prompt TEXT or --dataset FILE.\n"


def test_a_training_config_stands_for_its_trained_adapter(base, tmp_path, capsys):
    adapter = tiny.write_adapter(tmp_path / "run", base)
    (tmp_path / "train.yaml").write_text(
        f"model_name: {base}\noutput_dir: {adapter}\nlora_r: 4\nbf16: false\n"
    )
    main(
        [
            str(tmp_path / "train.yaml"),
            "--prompt",
            "Name a river.",
            "temperature=0",
            "max_completion_length=6",
        ]
    )
    assert capsys.readouterr().out == greedy_text(base, adapter) + "\n" != greedy_text(base) + "\n"
