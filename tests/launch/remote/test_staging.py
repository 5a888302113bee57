import json
import os
import re
import shutil
import tempfile
from pathlib import Path

import pytest

from minirlhf.config import GRPOConfig
from minirlhf.config.loading import load_config
from minirlhf.config.types import FUNCTION_KEYS
from minirlhf.data.dataset import held_out_set, training_sets
from minirlhf.errors import UserError
from minirlhf.launch.remote.rsync import lay_out
from minirlhf.launch.remote.staging import code_files, stage_in_place, stage_job


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def arrive(bundle, folder):
    """Copies a bundle as a launcher does: links become files, and nothing is deleted."""
    with tempfile.TemporaryDirectory() as links:
        lay_out(bundle.files, Path(links))
        shutil.copytree(links, folder, dirs_exist_ok=True)


def inputs(bundle):
    return set(bundle.files) - set(code_files()) - {"config.yaml"}


def test_a_bundle_holds_what_the_job_reads_and_nothing_else(tmp_path, monkeypatch):
    adapter = json.dumps({"base_model_name_or_path": "org/base"})
    wanted = {
        "output/rows.parquet": "",
        "r/reward.py": "import helper",
        "r/helper.py": "",
        "tables/a.csv": "",
    }
    wanted |= {"sft/adapter_config.json": adapter, "sft/adapter_model.safetensors": ""}
    unwanted = {"r/other.py": "", "tables/.env": "", "sft/checkpoint-1/adapter_model.safetensors": ""}
    unwanted |= dict.fromkeys(["sft/credentials.json", "sft/notes.txt", "sft/optimizer.safetensors"], "{}")
    write(tmp_path / "work", wanted | unwanted)
    monkeypatch.chdir(tmp_path / "work")
    config = GRPOConfig(
        sft_model_path="sft", dataset_path="output/rows.parquet", reward_funcs=["r/reward.py:f"]
    )
    bundle = stage_job(config, extra=["tables"])
    assert {re.sub(r"^inputs/\w+", "output", place) for place in inputs(bundle)} == set(wanted)
    assert bundle.hub_names == ["org/base"] and bundle.packages == ["pyarrow"]

    arrive(bundle, tmp_path / "far")
    sent = load_config(GRPOConfig, [str(tmp_path / "far/config.yaml")])
    assert (tmp_path / "far" / sent.dataset_path).is_file() and not (tmp_path / "far/output").exists()
    assert (tmp_path / "far/minirlhf/kernels/backend.py").is_file()
    assert "torch>=" in (tmp_path / "far/requirements.txt").read_text()


def test_of_a_folder_of_tables_only_those_that_are_read_go_along(tmp_path, monkeypatch):
    others = ["subjects.csv", "liver/keys.json", "liver/RR-1_fgsea_kegg.csv", "summary/a_fgsea_hallmark.csv"]
    names = [f"fgsea/{name}" for name in ("liver/RR-1_fgsea_hallmark.csv", *others)]
    write(tmp_path, dict.fromkeys(names, "pathway,padj,NES\nHALLMARK_HYPOXIA,0.01,2\n"))
    monkeypatch.chdir(tmp_path)
    assert inputs(stage_job(GRPOConfig(fgsea_dir="fgsea"))) == {names[0]}


def test_an_adapter_finds_the_copy_of_its_base_which_has_only_its_own_shards(tmp_path, monkeypatch):
    settings = json.dumps({"base_model_name_or_path": str(tmp_path / "base")})
    index = json.dumps({"weight_map": {"a": "one.safetensors"}})
    wanted = {"config.json": "{}", "model.safetensors.index.json": index, "one.safetensors": ""}
    write(tmp_path / "base", wanted | {"consolidated.safetensors": "", "service-account.json": ""})
    write(tmp_path / "work", {"sft/adapter_config.json": settings})
    monkeypatch.chdir(tmp_path / "work")
    arrive(stage_job(GRPOConfig(sft_model_path="sft")), tmp_path / "far")
    base = json.loads((tmp_path / "far/sft/adapter_config.json").read_text())["base_model_name_or_path"]
    assert not os.path.isabs(base) and set(os.listdir(tmp_path / "far" / base)) == set(wanted)
    assert Path("sft/adapter_config.json").read_text() == settings


def test_the_base_of_a_hub_adapter_is_downloaded_too(tmp_path, monkeypatch):
    settings = json.dumps({"base_model_name_or_path": "lab/gated"})
    write(tmp_path / "models--lab--open", {"refs/main": "abc", "snapshots/abc/adapter_config.json": settings})
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    config = GRPOConfig(model_name="lab/open")
    for bundle in (stage_job(config), stage_in_place(config, "job", {}, images=False)):
        assert bundle.hub_names == ["lab/gated", "lab/open"] and not inputs(bundle)


def test_every_function_goes_along_whatever_the_shape_of_its_key(tmp_path, monkeypatch):
    files = {f"code/{name}.py": "import shared" for name in ("reward", "advantage", "loss", "tool", "game")}
    write(tmp_path, files | {"code/shared.py": "", "code/chat.jinja": "", "work/empty": ""})
    monkeypatch.chdir(tmp_path / "work")
    config = GRPOConfig(
        reward_funcs=["length", "../code/reward.py:f"],
        advantage_func="../code/advantage.py:f",
        loss_func="../code/loss.py:f",
        tools=["../code/tool.py:f"],
        environment_factory={"game": "../code/game.py:Game"},
        chat_template_path="../code/chat.jinja",
    )
    arrive(stage_job(config), tmp_path / "far")
    monkeypatch.chdir(tmp_path / "far")
    sent = load_config(GRPOConfig, ["config.yaml"])
    (folder,) = (tmp_path / "far/inputs").iterdir()
    assert sorted(os.listdir(folder)) == sorted(os.listdir(tmp_path / "code"))
    for key in (*FUNCTION_KEYS, "chat_template_path"):
        expected = json.dumps(getattr(config, key)).replace("../code", f"inputs/{folder.name}")
        assert getattr(config, key) and json.dumps(getattr(sent, key)) == expected


def test_a_model_that_only_lends_its_template_leaves_its_weights(tmp_path, monkeypatch):
    write(tmp_path, {"instruct/tokenizer_config.json": "{}", "instruct/model.safetensors": ""})
    monkeypatch.chdir(tmp_path)
    bundle = stage_job(GRPOConfig(chat_template_path="instruct"))
    assert [place for place in bundle.files if "instruct/" in place] == ["instruct/tokenizer_config.json"]


def test_a_reward_named_by_its_module_goes_along_and_maths_brings_its_library(tmp_path, monkeypatch):
    write(tmp_path, {"mine/__init__.py": "", "mine/rewards.py": "import shared", "shared.py": "", "x.py": ""})
    monkeypatch.chdir(tmp_path)
    bundle = stage_job(GRPOConfig(reward_funcs=["mine.rewards.f", "trl.rewards.accuracy_reward"]))
    own = inputs(bundle)
    assert own == {"mine/__init__.py", "mine/rewards.py", "shared.py"} and bundle.packages == ["math-verify"]


@pytest.mark.parametrize(
    "keys",
    [
        {"dataset_path": "../set", "dataset_config": "en", "dataset_test_split": "test"},
        {"datasets": [{"path": "json", "data_files": "../set/en/train-*"}], "eval_dataset_path": "../set/en"},
        {"dataset_path": "../set/en/train-*.jsonl", "eval_dataset_path": "../set/en"},
    ],
)
def test_shards_arrive_in_order_and_a_removed_one_does_not_come_back(tmp_path, monkeypatch, keys):
    names = ["en/train-10", "en/train-2", "en/train-3", "en/test", "en/validation", "de/train"]
    write(
        tmp_path, {f"set/{name}.jsonl": json.dumps({"prompt": name}) for name in names} | {"work/empty": ""}
    )

    def prompts_there():
        monkeypatch.chdir(tmp_path / "work")
        arrive(stage_job(GRPOConfig(**keys)), tmp_path / "far")
        monkeypatch.chdir(tmp_path / "far")
        sent = load_config(GRPOConfig, ["config.yaml"])
        return [[row["prompt"] for row in each.rows()] for each in (*training_sets(sent), held_out_set(sent))]

    assert prompts_there() == [["en/train-2", "en/train-3", "en/train-10"], ["en/test"]]
    assert len(list((tmp_path / "far/inputs").rglob("*.jsonl"))) == 4
    (tmp_path / "set/en/train-3.jsonl").unlink()
    assert prompts_there()[0] == ["en/train-2", "en/train-10"]


def test_a_missing_input_is_named():
    with pytest.raises(UserError, match="absent: no such file or folder"):
        stage_job(GRPOConfig(), extra=["absent"])
