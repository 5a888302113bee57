"""An exported folder is the trained policy: in transformers, and as the start of a later stage."""

import json
import resource
import shutil
from collections import namedtuple

import pytest
import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer

from minirlhf.config import ModelConfig, SFTConfig
from minirlhf.data.examples import encode_prompts
from minirlhf.data.handover import tokenizer_files
from minirlhf.data.prompts import ALPACA_TEMPLATE, choose_format
from minirlhf.data.rows import as_rows
from minirlhf.data.source import find_source
from minirlhf.data.tokenizer import load_tokenizer
from minirlhf.errors import UserError
from minirlhf.export import TEST_TEXT, ExportConfig, export, main
from minirlhf.exporting import folder as shards
from minirlhf.generate import GenerateConfig, generate, load
from minirlhf.generate import main as generate_main
from minirlhf.kernels.backend import Backend
from minirlhf.model import layout
from minirlhf.model.adapter_files import load_adapter
from minirlhf.model.layout import Packed
from minirlhf.model.loader import load_decoder
from minirlhf.model.weights import Weights
from minirlhf.plan.architecture import read_architecture
from minirlhf.sft import train
from tests.data.chat_models import PIECES, folder_of
from tests.exporting.servers import AWKWARD, write_splitting_tokenizer
from tests.model.plain import with_adapters
from tests.tiny import write_adapter, write_model
from tests.tiny_families import write_family

QUESTION = "Why is the sea salty?"
CHAT = [{"role": "user", "content": QUESTION}]


def stage(tmp_path, family="llama", scale=1.0, record=None, **options):
    """A model and an adapter on it. `record` goes into its minirlhf.json."""
    model = write_model(tmp_path / "model", family, **options)
    adapter = write_adapter(tmp_path / "adapter", model, alpha=8 * scale, targets=["q_proj", "down_proj"])
    if record is not None:
        (adapter / "minirlhf.json").write_text(json.dumps({"format_version": 1, "use_4bit": False, **record}))
    return model, adapter


def merged(adapter, name="merged", **settings):
    return export(ExportConfig(sft_model_path=adapter, output_dir=adapter.parent / name, **settings))


@torch.no_grad()
def our_logits(model, adapter, ids, nf4=False):
    """As training computes them, with the adapter apart."""
    shape = read_architecture(model)
    decoder = load_decoder(Weights(model, shape), shape, Backend(), torch.device("cpu"), torch.float32, nf4)
    packed = Packed(decoder)
    packed.add_segment(layout.Path(ids, [], []), 0, len(ids), None)
    project = with_adapters(decoder, [load_adapter(str(adapter), shape)] if adapter else [])
    context = decoder.context(decoder.tensor(packed.positions), packed.attend, project)
    states = decoder(decoder.tensor(packed.tokens), context)
    return states @ decoder.lm_head.T


def format_of(folder, **settings):
    source = find_source(str(folder), None)
    return choose_format(source.tokenizer, ModelConfig(**settings), source.inherited)


def their_ids(folder, chat=CHAT):
    tokenizer = pytest.importorskip("transformers").AutoTokenizer.from_pretrained(folder)
    return tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=True)["input_ids"]


def rms(tensor):
    return tensor.square().mean().sqrt().item()


@pytest.mark.parametrize(
    ("family", "nf4", "tied"),
    [("llama", False, True), ("mistral", True, False), ("qwen2", False, False), ("qwen3", True, True)],
)
def test_fp32_export_gives_the_same_logits_and_greedy_text_in_transformers(tmp_path, family, nf4, tied):
    transformers = pytest.importorskip("transformers")
    record = {"use_4bit": nf4, "prompt_template": ALPACA_TEMPLATE}
    model, adapter = stage(tmp_path, family, record=record, tie_word_embeddings=tied)
    (model / "generation_config.json").write_text('{"repetition_penalty": 5.0}')
    folder = merged(adapter, dtype="float32", max_shard_size="100KiB")
    theirs, loading = transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(loading.values()) and theirs.dtype == torch.float32
    assert (theirs.lm_head.weight is theirs.model.embed_tokens.weight) == tied

    format = format_of(adapter)
    ids = format.encode(QUESTION, "")
    with torch.no_grad():
        logits = theirs(torch.tensor([ids])).logits[0]
    torch.testing.assert_close(logits, our_logits(model, adapter, ids, nf4), atol=1e-4, rtol=1e-4)

    settings = {"temperature": 0, "max_completion_length": 12, "bf16": False, "kernels": "formula"}
    (ours,) = generate(GenerateConfig(model_name=adapter, prompt=QUESTION, device="cpu", **settings))
    written = theirs.generate(torch.tensor([ids]), max_new_tokens=12, do_sample=False)[0, len(ids) :].tolist()
    assert ours["completion"] and format.decode_completion(ids, written) == ours["completion"]


def test_a_small_update_over_nf4_survives_and_either_other_merge_would_lose_it(tmp_path, capsys):
    model, adapter = stage(tmp_path, scale=0.02, record={"use_4bit": True})
    ids = format_of(adapter).encode(QUESTION, "")
    trained = our_logits(model, adapter, ids, nf4=True)
    update = rms(trained - our_logits(model, None, ids, nf4=True))

    folder = merged(adapter, dtype="float32")
    assert "dequantised NF4 weights" in capsys.readouterr().err
    assert rms(our_logits(folder, None, ids) - trained) < update / 100
    assert rms(our_logits(folder, None, ids, nf4=True) - trained) > update / 2  # quantised again
    original = merged(adapter, "original", dtype="float32", merge_into="original")
    assert "was trained with use_4bit" in capsys.readouterr().err
    assert rms(our_logits(original, None, ids) - trained) > update

    assert not find_source("", str(folder)).nf4
    find_source("", str(folder), use_4bit=True)
    assert "can round the fine-tune away" in capsys.readouterr().err


@pytest.mark.parametrize(("scale", "warned"), [(2.0, False), (0.001, True)])
def test_the_reported_gaps_are_those_of_the_whole_models(tmp_path, capsys, scale, warned):
    model, adapter = stage(tmp_path, "mistral", scale, sliding_window=8)
    folder = merged(adapter, dtype="bf16")
    assert {tensor.dtype for tensor in load_file(folder / "model.safetensors").values()} == {torch.bfloat16}
    ids = format_of(adapter).encode(TEST_TEXT, "")
    trained = our_logits(model, adapter, ids)
    gaps = json.loads((folder / "minirlhf.json").read_text())["logit_gap"]
    for name, other in (("rounding", folder), ("adapter", model)):
        difference = our_logits(other, None, ids) - trained
        assert gaps[name]["typical"] == pytest.approx(rms(difference), rel=0.02)
        assert gaps[name]["largest"] == pytest.approx(difference.abs().max().item(), rel=0.02)
    said = capsys.readouterr().err
    assert f"by {gaps['rounding']['typical']:.2g}" in said and "Nothing records" in said
    assert ("much of the update" in said) == warned


@pytest.mark.parametrize(
    ("scale", "dtype"),
    [(2, torch.bfloat16), (0.05, torch.float16), (0.001, torch.float32), (1e9, torch.bfloat16)],
)
def test_without_a_dtype_the_smallest_that_keeps_the_update_is_taken(tmp_path, capsys, scale, dtype):
    model, adapter = stage(tmp_path, scale=scale)
    folder = merged(adapter, max_shard_size="100KiB")
    shards = [load_file(path) for path in folder.glob("*.safetensors")]
    assert {tensor.dtype for shard in shards for tensor in shard.values()} == {dtype}
    ids = format_of(adapter).encode(TEST_TEXT, "")
    trained = our_logits(model, adapter, ids)
    assert rms(our_logits(folder, None, ids) - trained) < rms(our_logits(model, None, ids) - trained) / 4
    said = capsys.readouterr().err
    assert "warning" not in said and ("--dtype float32" in said) == (dtype == torch.float32)


def test_gemma_is_never_given_float16_unasked(tmp_path, capsys):
    adapter = write_adapter(tmp_path / "adapter", write_family(tmp_path / "model", "gemma3_text"), alpha=1e-3)
    assert json.loads((merged(adapter) / "config.json").read_text())["dtype"] == "float32"
    assert "to float16" not in capsys.readouterr().err


def test_an_adapter_is_not_merged_into_another_base(tmp_path):
    _, adapter = stage(tmp_path)
    with pytest.raises(UserError, match="trained on other weights"):
        merged(adapter, model_name=write_model(tmp_path / "other", seed=1))


def test_what_a_killed_export_left_is_cleared(tmp_path):
    (tmp_path / "merged.partial-0123abcd").mkdir()
    (tmp_path / "merged.partial-0123abcd/shard-0").write_bytes(b"half")
    merged(stage(tmp_path)[1])
    assert sorted(path.name for path in tmp_path.iterdir()) == ["adapter", "merged", "model"]


@pytest.mark.parametrize("name", ["out", "out.gguf"])
@pytest.mark.parametrize("short_by", [1, 100, 5000])
def test_a_disk_that_takes_all_but_the_end_leaves_nothing(tmp_path, name, short_by):
    _, adapter = stage(tmp_path)
    whole = merged(adapter, f"whole/{name}", dtype="f32")
    size = (whole / "model.safetensors" if whole.is_dir() else whole).stat().st_size
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size - short_by, before[1]))
    try:
        with pytest.raises(UserError, match="cannot write"):
            merged(adapter, f"cut/{name}", dtype="f32")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert not list((tmp_path / "cut").iterdir())


def test_a_tower_that_never_runs_keeps_its_processor(tmp_path):
    model = write_family(tmp_path / "model", "gemma4")
    settings = {"processor_class": "Gemma4Processor", "image_processor": {"patch_size": 16}}
    (model / "processor_config.json").write_text(json.dumps(settings | {"chat_template": "the base's"}))
    folder = merged(write_adapter(tmp_path / "adapter", model))
    assert json.loads((folder / "processor_config.json").read_text()) == settings


def test_mistral_smalls_text_is_split_by_mistrals_own_pattern(tmp_path):
    transformers = pytest.importorskip("transformers")
    model = write_family(tmp_path / "model", "mistral3", vocab_size=416)
    write_splitting_tokenizer(model, "nemo", adds_bos=True)
    wanted = load_tokenizer(model).encode(AWKWARD)
    write_splitting_tokenizer(model, "llama3", adds_bos=True)  # as it is released
    assert Tokenizer.from_file(str(model / "tokenizer.json")).encode(AWKWARD).ids[1:] != wanted
    assert load_tokenizer(model).encode(AWKWARD) == wanted
    folder = merged(write_adapter(tmp_path / "adapter", model))
    assert transformers.AutoTokenizer.from_pretrained(folder).encode(AWKWARD)[1:] == wanted


def test_mistral_smalls_head_is_its_own_though_its_config_does_not_say(tmp_path):
    text = json.loads((write_model(tmp_path, "mistral") / "config.json").read_text())
    del text["tie_word_embeddings"]
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "mistral3", "text_config": text}))
    assert not read_architecture(tmp_path).tied


def test_shards_are_written_while_the_base_is_still_being_read(tmp_path, monkeypatch):
    _, adapter = stage(tmp_path, num_hidden_layers=4)
    events, read = [], Weights.__getitem__
    monkeypatch.setattr(Weights, "__getitem__", lambda self, name: (events.append(name), read(self, name))[1])
    monkeypatch.setattr(shards, "save_file", lambda *given: (events.append("save"), save_file(*given)))
    folder = merged(adapter, max_shard_size="50KiB", dtype="bf16")
    assert "model.layers.1.mlp.down_proj.weight" in events[events.index("save") :]
    for path in folder.glob("*.safetensors"):
        assert sum(tensor.nbytes for tensor in load_file(path).values()) <= 50 * 1024
        assert path.stat().st_mode == (folder / "config.json").stat().st_mode


@pytest.mark.parametrize("differs", [False, True])
def test_a_tied_model_that_stores_its_head(tmp_path, differs):
    model, adapter = stage(tmp_path, tie_word_embeddings=True)
    tensors = {name: tensor.clone() for name, tensor in load_file(model / "model.safetensors").items()}
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"] * (2 if differs else 1)
    save_file(tensors, model / "model.safetensors")
    folder = merged(adapter, dtype="float32")
    assert read_architecture(folder).tied != differs
    torch.testing.assert_close(our_logits(folder, None, [1, 9, 8]), our_logits(model, adapter, [1, 9, 8]))


@pytest.mark.parametrize(
    ("chat", "record"),
    [
        (True, {}),
        (True, {"prompt_template": ALPACA_TEMPLATE}),
        (False, {"prompt_template": "{{ 7*7 }} {% x #} 'a' \"b\" \\n 🙂\r\n {prompt}\n\nA: "}),
        (False, {"prompt_template": "<s>Q: {prompt}\nA:"}),
        (True, {"use_chat_template": False}),
        (True, {"system_prompt": "Be {{ brief }}.\n"}),
    ],
)
def test_transformers_and_later_stages_prompt_it_as_training_did(tmp_path, chat, record):
    model, adapter = stage(tmp_path, chat=chat, record=record)
    before, folder = format_of(adapter), merged(adapter)
    assert their_ids(folder) == before.encode(QUESTION, "")
    for source in (find_source(str(folder), None), find_source(str(model), str(folder))):
        after = choose_format(source.tokenizer, ModelConfig(), source.inherited)
        assert source.base == str(folder) and after.settings() == before.settings()
        for prompt in (QUESTION, CHAT):
            assert after.encode(prompt, "") == before.encode(prompt, "")


def test_a_wrapping_template_joins_turns_as_training_joins_a_history(tmp_path):
    folder = merged(stage(tmp_path)[1], prompt_template="Q: {prompt}\nA:")
    chat = [{"role": "system", "content": "Hi"}, *CHAT, {"role": "assistant", "content": " Rocks."}, *CHAT]
    ids = their_ids(folder, chat)
    text = load_tokenizer(folder).decode(ids, skip_special=False)
    assert text == f"<s>Hi\n\nQ: {QUESTION}\nA: Rocks.</s>\n\nQ: {QUESTION}\nA:"
    row = {"prompt": QUESTION, "system": "Hi", "history": [[QUESTION, " Rocks."]]}
    assert encode_prompts(as_rows([row]), format_of(folder), GenerateConfig())[0].ids == ids
    with pytest.raises(Exception, match="user and assistant turns alone"):
        their_ids(folder, [*CHAT, {"role": "tool", "content": "7"}])


@pytest.mark.parametrize(
    "settings", [{"prompt_template": ALPACA_TEMPLATE}, {"use_chat_template": False}, {"system_prompt": "Hi."}]
)
@pytest.mark.parametrize("name", ["mistral", PIECES])
def test_mistral_gets_the_ids_of_training_after_its_bos(name, tmp_path, settings):
    model = folder_of(name)
    format = format_of(model, **settings)
    shutil.copy(model / "config.json", tmp_path)
    for name, content in tokenizer_files(model, format).items():
        (tmp_path / name).write_bytes(content)
    assert their_ids(tmp_path) == format.encode(QUESTION, "")


def test_a_later_stage_trains_on_an_export_and_is_exported_in_turn(tmp_path):
    model, adapter = stage(tmp_path, record={"use_4bit": True, "prompt_template": ALPACA_TEMPLATE})
    settings = {"max_steps": 1, "lora_r": 2, "device": "cpu", "kernels": "formula", "prompt_template": ""}
    config = SFTConfig(sft_model_path=merged(adapter), output_dir=tmp_path / "later", **settings)
    again = merged(train(config, [{"prompt": QUESTION, "completion": "Rocks."}]), "again")
    assert json.loads((again / "minirlhf.json").read_text())["merged_into"] == "original"
    assert their_ids(again) == their_ids(model)  # the template was switched off, so the model's own is back


def test_every_end_of_sequence_id_is_kept(tmp_path):
    model, adapter = stage(tmp_path, eos_token_id=[4, 2])
    (model / "generation_config.json").write_text('{"eos_token_id": 3, "do_sample": true}')
    settings = json.loads((merged(adapter) / "generation_config.json").read_text())
    assert settings == {"do_sample": True, "bos_token_id": 1, "eos_token_id": [2, 3, 4]}


@pytest.mark.parametrize("kept_in", ["minirlhf.json", "config.yaml"])
def test_a_runs_stops_reach_the_export_and_every_way_of_asking(tmp_path, capsys, kept_in):
    stops = {"stop_strings": ["an"], "eos_token_ids": [77]}
    _, adapter = stage(tmp_path, record=stops if kept_in == "minirlhf.json" else {})
    if kept_in == "config.yaml":  # as earlier releases left a run
        (adapter / "run.json").write_text('{"format_version": 1, "status": "finished"}')
        (adapter / "config.yaml").write_text(json.dumps(stops))
    folder = merged(adapter, dtype="f32")
    settings = json.loads((folder / "generation_config.json").read_text())
    assert settings["stop_strings"] == ["an"] and settings["eos_token_id"] == [2, 77]

    asking = {"temperature": 0, "max_completion_length": 60, "kernels": "formula"}
    (wanted,) = load(adapter, **asking, **stops).generate(QUESTION)
    (endless,) = load(adapter, **asking, stop_strings=[], eos_token_ids=[]).generate(QUESTION)
    assert len(wanted) < len(endless)
    for name in (adapter, folder):
        assert generate(GenerateConfig(model_name=name, prompt=QUESTION, **asking))[0]["completion"] == wanted
        assert find_source(str(name), None).tokenizer.eos_ids == {2}
    typed = [f"{key}={value}" for key, value in asking.items()] + ["stop_strings=[]", "eos_token_ids=[]"]
    generate_main(["--model", str(folder), "--prompt", QUESTION, *typed])
    assert len(capsys.readouterr().out) >= len(endless)


@pytest.mark.parametrize(
    "command",
    [
        "--adapter adapter --output a/out --model model --dtype float16",
        "adapter a/out dtype=float16",
        "--dtype float16 adapter/adapter_model.safetensors --output a/out",
        "export.yaml --dtype float16",
        "train.yaml --output a/out --dtype=float16",
    ],
)
def test_ways_to_ask(tmp_path, monkeypatch, command):
    expected = merged(stage(tmp_path)[1], dtype="float16") / "model.safetensors"
    monkeypatch.chdir(tmp_path)
    (tmp_path / "export.yaml").write_text("sft_model_path: adapter\noutput_dir: a/out\n")
    (tmp_path / "train.yaml").write_text("sft_model_path: ./earlier\noutput_dir: adapter\nlora_r: 4\n")
    main(command.split())
    assert (tmp_path / "a/out/model.safetensors").read_bytes() == expected.read_bytes()


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("adapter model", "never written over"),
        ("adapter adapter", "never written over"),
        ("adapter model/config.json", "never written over"),
        ("adapter model/config.json/out", "cannot write"),
        ("model out", "is a full model"),
        ("adapter", "output_dir is missing"),
        ("adapter out more", "one argument too many"),
        ("adapter out --dtype nf4", "one of bfloat16"),
        ("absent.yaml", "no such file"),
        ("train.yaml", "training config. Add --output"),
    ],
)
def test_mistakes_change_nothing(tmp_path, monkeypatch, command, message):
    stage(tmp_path)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "train.yaml").write_text("output_dir: adapter\nlora_r: 4\n")
    before = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")}
    with pytest.raises(UserError, match=message):
        main(command.split())
    assert {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")} == before


def test_a_failure_leaves_no_folder_and_an_empty_one_is_filled(tmp_path, monkeypatch):
    _, adapter = stage(tmp_path, scale=1e8)
    with pytest.raises(UserError, match=r"too large for torch\.float16"):
        merged(adapter, dtype="float16", max_shard_size="1KiB")
    with monkeypatch.context() as patch, pytest.raises(UserError, match="Free some space"):
        patch.setattr(shutil, "disk_usage", lambda _: namedtuple("Usage", "free")(1000))
        merged(adapter)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["adapter", "model"]
    (tmp_path / "merged").mkdir()
    assert (merged(adapter) / "model.safetensors").exists()
