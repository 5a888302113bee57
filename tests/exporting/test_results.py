"""What a run leaves for other programs and people: a plain adapter, its template, and a model card."""

import dataclasses
import json
import re

import gguf
import pytest
import torch
import yaml
from safetensors.torch import load_file

from minirlhf import dpo, sft
from minirlhf.config import DPOConfig, ExportConfig, ModelConfig, SFTConfig
from minirlhf.data.prompts import choose_format
from minirlhf.data.source import find_source
from minirlhf.export import export
from minirlhf.exporting import card
from minirlhf.exporting.serving import Served
from minirlhf.model.adapter_files import adapter_files, load_adapter
from minirlhf.model.lora import concatenate
from minirlhf.plan.architecture import read_architecture
from tests import tiny, tiny_vision
from tests.model import plain
from tests.tiny_families import FAMILIES, write_family
from tests.tiny_smolvlm import write_smolvlm

QUICK = {"max_steps": 2, "device": "cpu", "kernels": "formula", "bf16": False, "learning_rate": 0.01}
ROWS = [{"prompt": f"What is {n}?", "completion": "A number."} for n in range(8)]


@pytest.fixture(scope="module")
def stages(tmp_path_factory):
    """The folders of SFT and of DPO after it, with other targets."""
    folder = tmp_path_factory.mktemp("private")
    (data := folder / "sums|1.jsonl").write_text("".join(json.dumps(row) + "\n" for row in ROWS))
    first = SFTConfig(
        model_name=tiny.write_model(folder / "base"),
        dataset_path=data,
        test_size=0.25,
        output_dir=folder / "sft",
        prompt_template="Key hunter2. Q: {prompt}\nA:",
        lora_r=8,
        lora_target_modules=["q_proj", "v_proj"],
        **QUICK,
    )
    second = DPOConfig(sft_model_path=sft.train(first), output_dir=folder / "dpo", lora_r=4, **QUICK)
    return folder / "sft", dpo.train(second, [{"prompt": "Hi", "chosen": "Yes.", "rejected": "No."}])


def test_one_rank_and_alpha_give_every_update(tmp_path):
    shape = read_architecture(tiny.write_model(tmp_path))
    first = tiny.random_adapter(shape, 8, 4, targets=["q_proj", "v_proj"]).factors
    odd_scale = {name: factors._replace(scale=3.0) for name, factors in first.items() if "v_proj" in name}
    for adapter in (
        concatenate([first, tiny.random_adapter(shape, 4, 16, seed=2).factors]),
        first | odd_scale,
    ):
        for name, content in adapter_files(adapter, shape, "base").items():
            (tmp_path / name).write_bytes(content)
        settings = json.loads((tmp_path / "adapter_config.json").read_text())
        tensors = load_file(tmp_path / "adapter_model.safetensors")
        assert not settings["rank_pattern"] and not settings["alpha_pattern"]
        for name, factors in adapter.items():
            a, b = (tensors[f"base_model.model.{name}.lora_{part}.weight"] for part in "AB")
            # llama.cpp takes the rank from the tensor, and vLLM from the settings.
            assert len(a) == settings["r"]
            update = settings["lora_alpha"] / len(a) * b @ a
            torch.testing.assert_close(update, factors.scale * factors.b @ factors.a)


def test_an_adapters_tokenizer_prompts_as_training_did(stages):
    transformers = pytest.importorskip("transformers")
    for folder in (*stages, stages[0] / "best", stages[1] / "checkpoint-2"):
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        text = tokenizer.apply_chat_template([{"role": "user", "content": "Hi"}], tokenize=False)
        assert text == "<s>Key hunter2. Q: Hi\nA:"


def test_each_card_tells_all_stages_and_nothing_private(stages):
    first, second = stages
    merged = export(ExportConfig(sft_model_path=second, output_dir=second.parent / "merged"))
    export(ExportConfig(sft_model_path=merged, output_dir=second.parent / "x.gguf"))
    before, after = (line["eval_loss"] for line in tiny.read_lines(first / "eval.jsonl"))
    for path in (second / "README.md", merged / "README.md", second.parent / "x.README.md"):
        text = path.read_text()
        assert yaml.safe_load(text.split("---")[1])["tags"] == ["minirlhf"]
        assert text.index("Stage 1: `sft`") < text.index("Stage 2: `dpo`")
        assert "2 steps on 6 rows of `sums 1.jsonl`, with 2 rows held out" in text
        assert f"| `loss` | {before:.4g} | {after:.4g} |" in text
        assert "| `lora_target_modules` | `q_proj, v_proj` |" in text and "| `beta` | `0.1` |" in text
        assert "private" not in text and "hunter2" not in text
    assert "--max-lora-rank 16 " in (second / "README.md").read_text()  # 8 and 4 make 12
    assert f"{min(before, after):.4g} |" in (first / "best/README.md").read_text()


def test_a_users_own_readme_is_kept(tmp_path, capsys):
    config = SFTConfig(model_name=tiny.write_model(tmp_path / "base"), output_dir=tmp_path / "run", **QUICK)
    readme = sft.train(config, ROWS) / "README.md"
    assert "--enable-lora --max-lora-rank 32 " in capsys.readouterr().err
    sft.train(dataclasses.replace(config, max_steps=3), ROWS)
    assert "3 steps on 8 rows of data passed in Python" in readme.read_text()
    readme.write_text("Mine.")
    sft.train(dataclasses.replace(config, max_steps=4), ROWS)
    assert readme.read_text() == "Mine." and "is your own" in capsys.readouterr().err


def test_hub_names():
    assert card.hub_name("Qwen/Qwen3-0.6B") == "Qwen/Qwen3-0.6B"
    assert card.hub_name("/cache/hub/models--Qwen--Qwen3-0.6B/snapshots/ab12") == "Qwen/Qwen3-0.6B"
    assert card.hub_name("/home/me/gone") is None


def test_an_adapter_with_trained_tokens_is_merged_for_vllm(tmp_path, capsys):
    base = tiny.write_model(tmp_path / "base")
    first = SFTConfig(model_name=base, output_dir=tmp_path / "first", trainable_tokens=["Q"], **QUICK)
    second = SFTConfig(sft_model_path=sft.train(first, ROWS), output_dir=tmp_path / "second", **QUICK)
    for text in ((sft.train(second, ROWS) / "README.md").read_text(), capsys.readouterr().err):
        assert " merged  # it prints" in text and "--enable-lora" not in text


def served(folder, use_4bit=None):
    source = find_source(str(folder), None, use_4bit)
    return Served(source, choose_format(source.tokenizer, ModelConfig(), source.inherited), {})


def test_vllm_gets_an_adapter_only_where_it_serves_what_was_trained(tmp_path):
    base = tiny.write_model(tmp_path / "base")
    assert served(base).adapter_command("base", "my run", 80, has_token_rows=False) == (
        "vllm serve base --enable-lora --max-lora-rank 128 --lora-modules 'trained=my run' "
        "--tokenizer 'my run' --generation-config 'my run' --config-format hf --load-format hf"
    )
    merged_first = [
        served(base).adapter_command("base", "run", 513, False),
        served(base, use_4bit=True).adapter_command("base", "run", 8, False),
        served(write_family(tmp_path / "gemma", "gemma4")).adapter_command("base", "run", 8, False),
    ]
    assert all(command.startswith("minirlhf export run merged ") for command in merged_first)


def test_trained_tokens_are_no_longer_hidden_from_a_reply(tmp_path):
    transformers = pytest.importorskip("transformers")
    base = tiny.write_model(tmp_path / "base")
    tiny.edit_json(base / "tokenizer_config.json", additional_special_tokens=["<|system|>", "<|user|>"])
    config = SFTConfig(model_name=base, output_dir=tmp_path / "run", trainable_tokens=["<|system|>"], **QUICK)
    merged = export(ExportConfig(sft_model_path=sft.train(config, ROWS), output_dir=tmp_path / "merged"))
    tokenizer = transformers.AutoTokenizer.from_pretrained(merged)
    assert tokenizer.decode([3, 4, 2], skip_special_tokens=True) == "<|system|>"
    for name in ("run", "merged"):
        file = export(ExportConfig(sft_model_path=tmp_path / name, output_dir=tmp_path / f"{name}.gguf"))
        kinds = gguf.GGUFReader(file).fields["tokenizer.ggml.token_type"].contents()
        assert [gguf.TokenType(kind).name for kind in kinds[2:5]] == ["CONTROL", "USER_DEFINED", "CONTROL"]


def write_base(folder, family):
    if family in tiny_vision.FAMILIES:
        return tiny_vision.write_vision_model(folder, family)
    if family in FAMILIES:
        return write_family(folder, family)
    return write_smolvlm(folder) if family == "idefics3" else tiny.write_model(folder, chat=family != "base")


def run_snippets(card, **names):
    """Returns what the card's snippet for transformers leaves. Answers are cut short, to save time."""
    for code in re.findall(r"```python\n(.*?)```", card.read_text(), re.DOTALL):
        for name, folder in names.items():
            code = code.replace(f'"{name}"', repr(str(folder)))
        code = code.replace("max_new_tokens=100", "max_new_tokens=4")
        scope = {}
        exec(code.replace('generate("Your question"', 'generate("Hi", max_completion_length=1'), scope)
    return scope


EVERY_FAMILY = ["llama", "base", *FAMILIES, *tiny_vision.FAMILIES, "idefics3"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "nf4"),
    [*((name, False) for name in EVERY_FAMILY), ("llama", True), ("gemma4_text", True), ("qwen3_vl", True)],
)
def test_the_cards_snippets_ask_the_trained_model_as_training_did(tmp_path, family, nf4):
    base = write_base(tmp_path / "base", family)
    (base / "generation_config.json").write_text('{"repetition_penalty": 5.0}')
    config = SFTConfig(model_name=base, output_dir=tmp_path / "run", use_4bit=nf4, lora_r=2, **QUICK)
    run = sft.train(config, ROWS)
    merged = export(ExportConfig(sft_model_path=run, output_dir=tmp_path / "merged", dtype="f32"))
    ids, ours = served(run).format.encode("Your question", ""), plain.load(base, nf4=nf4)
    wanted = plain.logits(ours, ids, [load_adapter(str(run), ours.shape)])
    update = (wanted - plain.logits(ours, ids)).abs().max()
    for folder in (run, merged):
        scope = run_snippets(folder / "README.md", BASE=base, MODEL=folder)
        assert scope["inputs"]["input_ids"].tolist() == [ids]
        assert scope["model"].generation_config.repetition_penalty in (None, 1)
        assert (scope["model"](input_ids=torch.tensor([ids])).logits[0] - wanted).abs().max() < update / 10
