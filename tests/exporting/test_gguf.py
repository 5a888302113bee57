"""A GGUF export, read back without llama.cpp. test_served.py gives the same files to the real servers."""

import time

import gguf
import pytest
import torch
from safetensors.torch import load_file

from minirlhf.config import ModelConfig
from minirlhf.data.chat import ChatTemplate
from minirlhf.data.prompts import ALPACA_TEMPLATE, choose_format
from minirlhf.data.source import find_source
from minirlhf.errors import UserError
from minirlhf.export import ExportConfig, export, main
from minirlhf.exporting.gguf_tokenizer import GgufTokenizer
from minirlhf.exporting.serving import Served
from minirlhf.model.weights import Weights
from tests import tiny
from tests.data.chat_models import PIECES, folder_of
from tests.exporting.servers import tiny_run, to_gguf


def read(path):
    """The file's settings, and its tensors as floats with their types."""
    reader = gguf.GGUFReader(path)
    values = {t.name: torch.tensor(gguf.dequantize(t.data, t.tensor_type)) for t in reader.tensors}
    types = {tensor.name: tensor.tensor_type.name for tensor in reader.tensors}
    return {key: field.contents() for key, field in reader.fields.items()}, values, types


def merged(adapter):
    folder = export(ExportConfig(sft_model_path=adapter, output_dir=adapter.parent / "merged", dtype="f32"))
    return folder, load_file(folder / "model.safetensors")


@pytest.mark.parametrize(
    ("dtype", "error"), [("f32", 0), ("f16", 2**-11), ("bf16", 2**-8), ("q8_0", 1 / 200)]
)
def test_each_tensor_is_the_merged_one_but_for_rounding(tmp_path, dtype, error):
    adapter = tiny_run(tmp_path, "qwen2", intermediate_size=80)
    _, values, types = read(to_gguf(adapter, dtype))
    names, exact = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN2, 2), merged(adapter)[1]
    assert len(values) == len(exact)
    for name, tensor in exact.items():
        stored = values[names.get_name(name, try_suffixes=(".weight", ".bias"))]
        assert (stored - tensor).abs().max() <= (error * tensor.abs().max() if tensor.dim() == 2 else 0)
    assert types["blk.1.ffn_up.weight"] == dtype.upper() and types["blk.1.attn_q.bias"] == "F32"
    assert types["blk.1.ffn_down.weight"] == ("F16" if dtype == "q8_0" else dtype.upper())  # rows of 80


def test_llamas_queries_and_keys_pair_their_neighbours(tmp_path):
    adapter = tiny_run(tmp_path, "llama", tie_word_embeddings=True)
    values, exact = read(to_gguf(adapter))[1], merged(adapter)[1]
    order = [head * 16 + half * 8 + pair for head in range(2) for pair in range(8) for half in range(2)]
    assert torch.equal(values["blk.0.attn_k.weight"], exact["model.layers.0.self_attn.k_proj.weight"][order])
    assert torch.equal(values["blk.0.attn_v.weight"], exact["model.layers.0.self_attn.v_proj.weight"])
    assert "output.weight" not in values


def test_tensors_are_written_while_the_base_is_still_being_read(tmp_path, monkeypatch):
    adapter, sizes, get = tiny_run(tmp_path, "llama"), {}, Weights.__getitem__

    def noting_size(weights, name):
        sizes[name] = sum(path.stat().st_size for path in tmp_path.rglob("*.gguf"))
        return get(weights, name)

    monkeypatch.setattr(Weights, "__getitem__", noting_size)
    whole = to_gguf(adapter).stat().st_size
    assert whole / 3 < sizes["model.layers.1.mlp.down_proj.weight"] < whole


@pytest.mark.parametrize(("alpha", "stored"), [(16, "Q8_0"), (0.2, "F16"), (0.001, "F32")])
def test_without_a_dtype_the_smallest_that_keeps_the_update_is_taken(tmp_path, alpha, stored):
    adapter = tiny_run(tmp_path, "llama")
    tiny.edit_json(adapter / "adapter_config.json", lora_alpha=alpha)
    assert read(to_gguf(adapter, None))[2]["blk.0.ffn_up.weight"] == stored
    # A merged folder has no adapter to measure against, so it keeps its own dtype.
    assert read(to_gguf(merged(adapter)[0], None, "again.gguf"))[2]["blk.0.ffn_up.weight"] == "F32"


@pytest.mark.parametrize(("pattern", "name"), [(None, "gpt-2"), ("llama3", "llama-bpe"), ("qwen", "qwen2")])
def test_the_tokenizer_is_named_padded_and_ended(tmp_path, pattern, name, capsys):
    adapter = tiny_run(tmp_path, "mistral", pattern, eos_token_id=[2, 4], sliding_window=256)
    settings = read(to_gguf(adapter))[0]
    assert settings["tokenizer.ggml.pre"] == name
    assert settings["tokenizer.ggml.add_bos_token"] == (pattern != "qwen")
    assert [settings[f"tokenizer.ggml.{end}_token_id"] for end in ("eos", "eot")] == [2, 4]
    assert len(settings["tokenizer.ggml.tokens"]) == settings["llama.vocab_size"]
    assert settings["llama.context_length"] == 256 and "sliding window" in capsys.readouterr().err
    assert 'PARAMETER stop "<|user|>"' in (tmp_path / "model.Modelfile").read_text()


@pytest.mark.parametrize(
    ("record", "adds_space"), [({}, False), ({"prompt_template": ALPACA_TEMPLATE}, True)]
)
@pytest.mark.slow
@pytest.mark.parametrize("name", ["mistral", PIECES])
def test_mistral_gains_no_space(name, record, adds_space, capsys):
    """`[INST] x` holds its own space, and `### Instruction:` gets llama.cpp's."""
    folder = folder_of(name)
    source = find_source(str(folder), None)
    served = GgufTokenizer(Served(source, choose_format(source.tokenizer, ModelConfig(), record), {}), set())
    assert served.adds_space == adds_space
    assert "<s> " not in served.template and "warning" not in capsys.readouterr().err


def test_llama_cpps_date_does_not_replace_the_one_of_training(tmp_path):
    template = "{{ date_string if date_string is defined else '26 Jul 2024' }}: "
    template += "{% for message in messages %}{{ message.content }}{% endfor %}"
    settings = read(to_gguf(tiny_run(tmp_path, "llama", record={"chat_template": template})))[0]
    for given, shown in ((time.strftime("%d %b %Y"), "26 Jul 2024"), ("1 May 2001", "1 May 2001")):
        served = ChatTemplate(settings["tokenizer.chat_template"], {"date_string": given})
        assert served.prompt([{"role": "user", "content": "Hi"}], "").endswith(f"{shown}: Hi")


def test_after_training_with_tools_ollama_and_vllm_are_told_their_form(tmp_path):
    adapter = tiny_run(tmp_path, "llama", record={"used_for": ["episodes"]})
    to_gguf(adapter)
    # Ollama finds no call unless its tag is the first thing there.
    assert "{{ if .ToolCalls }}<tool_call>" in (tmp_path / "model.Modelfile").read_text()
    assert "--tool-call-parser hermes" in (merged(adapter)[0] / "README.md").read_text()


def test_a_merged_folder_gives_the_same_file_as_its_adapter(tmp_path):
    adapter = tiny_run(tmp_path, "qwen3", record={"prompt_template": ALPACA_TEMPLATE})
    direct = to_gguf(adapter, "q8_0")
    main([str(merged(adapter)[0]), str(tmp_path / "new/model.gguf"), "--dtype", "Q8_0"])
    assert (tmp_path / "new/model.gguf").read_bytes() == direct.read_bytes()
    assert len(list((tmp_path / "new").glob("[!.]*"))) == 3


def test_what_llama_cpp_would_get_wrong_is_refused_by_name(tmp_path):
    yarn = {"rope_type": "yarn", "factor": 2.0, "beta_fast": 8}
    adapters = {
        "no_rope_layers": tiny_run(tmp_path / "0", "smollm3"),
        "how this tokenizer splits": tiny_run(tmp_path / "1", "llama", r"\w+"),
        "attention_bias": tiny_run(tmp_path / "2", "qwen3", attention_bias=True),
        "YaRN": tiny_run(tmp_path / "3", "qwen2", rope_scaling=yarn),
    }
    for message, adapter in adapters.items():
        with pytest.raises(UserError, match=message):
            to_gguf(adapter)
        assert sorted(path.name for path in adapter.parent.iterdir()) == ["adapter", "model"]


@pytest.mark.parametrize("taken", ["model.gguf", "model.Modelfile", "model.README.md"])
def test_nothing_is_written_over(tmp_path, taken):
    (tmp_path / taken).write_text("mine")
    with pytest.raises(UserError, match=r"never written over|is not replaced"):
        to_gguf(tiny_run(tmp_path, "llama"))
    assert (tmp_path / taken).read_text() == "mine"


def test_a_failure_leaves_nothing(tmp_path):
    adapter = tiny_run(tmp_path, "llama")
    with pytest.raises(UserError, match="for GGUF alone"):
        to_gguf(adapter, "q8_0", name="folder")
    tiny.edit_json(adapter / "adapter_config.json", lora_alpha=1e9)
    with pytest.raises(UserError, match="too large"):
        to_gguf(adapter, "f16")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["adapter", "model"]
