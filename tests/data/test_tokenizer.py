import json
import re
import shutil

import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

from minirlhf.data.rows import read_rows
from minirlhf.data.tokenizer import TOKENIZER_FILES, load_tokenizer
from minirlhf.errors import UserError
from tests.data.chat_models import PIECES, REAL, folder_of, reference_of, tokenizer_of
from tests.tiny_tokenizer import CHAT_TEMPLATE, write_tokenizer

AWKWARD = [
    "",
    " leading space",
    "two  spaces   and\ttabs\n\n\n        indented ",
    "naïve × 3 — 日本語 🧬",
    "<s>[INST] hi[/INST] there</s>[INST]again",
    "<|im_start|>user\nhi<|im_end|>\n",
]


def update(path, **values):
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | values))


@pytest.fixture
def folder(tmp_path):
    write_tokenizer(tmp_path / "model")
    return tmp_path / "model"


@pytest.mark.parametrize("name", [*REAL, PIECES, "plain"])
def test_ids_and_text_equal_the_reference(name):
    ours, reference = tokenizer_of(name), reference_of(name)
    assert (ours.vocab_size, ours.eos_id) == (len(reference), reference.eos_token_id)
    assert [i for i in [ours.bos_id] if i is not None] == reference.encode("")
    for text in AWKWARD:
        ids = ours.encode(text)
        assert ids == reference.encode(text, add_special_tokens=False)
        for skip in (True, False):
            assert ours.decode(ids, skip) == reference.decode(ids, skip_special_tokens=skip)


@pytest.mark.parametrize("name", REAL)
@pytest.mark.slow
def test_ids_equal_the_reference_on_real_rows(name, shared):
    files = ("kmp_sft_final.json", "kmp_dpo_preferences.json", "grpo_train.jsonl")
    rows = [row for file in files for row in read_rows(shared / "biorlhf" / file)]
    texts = [row[key] for row in rows for key in ("text", "prompt", "chosen", "rejected") if key in row]
    expected = reference_of(name)(texts, add_special_tokens=False)["input_ids"]
    assert [tokenizer_of(name).encode(text) for text in texts] == expected
    automatic = pytest.importorskip("transformers").AutoTokenizer.from_pretrained(
        folder_of(name.removesuffix("-sentencepiece"))
    )
    for text, ids in zip(texts, expected):
        if not (name == "smollm2" and re.search(r"\s\s\d", text)):  # see `reference_of`
            assert automatic.encode(text, add_special_tokens=False) == ids


@pytest.mark.parametrize("name", [*REAL, PIECES, "plain"])
def test_a_continuation_loses_and_gains_no_character(name):
    tokenizer = tokenizer_of(name)
    texts = st.lists(st.sampled_from(["the", "re", " ", "\n", "0", "12", ":", "é", "🧬"]), max_size=5)

    @given(texts.map("".join), texts.map("".join))
    def check(before, text):
        before = "Q" + before
        head, ids = tokenizer.encode(before), tokenizer.encode_after(before, text)
        assert tokenizer.decode(head + ids) == before + text
        assert tokenizer.decode_after(ids) == text
        whole = tokenizer.encode(before + text)
        assert whole[: len(head)] != head or whole == head + ids

    check()


def test_sentencepiece_alone_knows_its_control_tokens(tmp_path):
    shutil.copyfile(folder_of("mistral") / "tokenizer.model", tmp_path / "tokenizer.model")
    tokenizer = load_tokenizer(tmp_path)
    assert (tokenizer.bos_id, tokenizer.eos_ids, tokenizer.chat_template) == (1, {2}, None)
    assert tokenizer.encode("[INST][/INST]</s>") == [3, 4, 2]
    assert tokenizer.decode(tokenizer.encode("a🧬")[:-1]) == "a\ufffd"


@pytest.mark.parametrize("name", ["plain", "mistral-sentencepiece"])
def test_ids_past_the_vocabulary_have_no_text(name):
    tokenizer = tokenizer_of(name)
    assert tokenizer.decode([*tokenizer.encode("hi"), tokenizer.vocab_size, 2**40]) == "hi"


def test_eos_ids_come_from_all_three_files(folder):
    update(folder / "config.json", eos_token_id=5)
    update(folder / "generation_config.json", eos_token_id=[4, 40])
    tokenizer = load_tokenizer(folder)
    assert (tokenizer.eos_id, tokenizer.eos_ids) == (2, {2, 4, 5, 40})
    assert tokenizer.decode([*tokenizer.encode("hi"), 40]) == "hi"


def test_stored_truncation_and_padding_are_ignored(folder):
    expected = load_tokenizer(folder).encode("a longer text")
    stored = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    stored.enable_truncation(3)
    stored.enable_padding(length=50, direction="left")
    stored.save(str(folder / "tokenizer.json"))
    tokenizer = load_tokenizer(folder)
    assert (tokenizer.encode("a longer text"), tokenizer.bos_id) == (expected, 1)


def test_tokens_listed_only_in_the_config_are_added(folder):
    size = load_tokenizer(folder).vocab_size
    added = {str(size): {"content": "<think>", "special": False}}
    added[str(size + 1)] = {"content": "<end>", "special": True}
    update(folder / "tokenizer_config.json", added_tokens_decoder=added, eos_token={"content": "<end>"})
    tokenizer = load_tokenizer(folder)
    assert tokenizer.encode("<think><end>") == [size, size + 1] == [size, tokenizer.eos_id]
    assert tokenizer.decode([size, size + 1]) == "<think>"


def test_where_a_chat_template_may_be_stored(folder, tmp_path):
    assert load_tokenizer(folder).chat_template == CHAT_TEMPLATE
    named = [{"name": "tool_use", "template": "T"}, {"name": "default", "template": "D"}]
    update(folder / "tokenizer_config.json", chat_template=named)
    assert load_tokenizer(folder).chat_template == "D"
    (folder / "chat_template.jinja").write_text("J")
    assert load_tokenizer(folder).chat_template == "J"
    assert {path.name for path in folder.iterdir()} <= set(TOKENIZER_FILES)


def test_a_template_may_link_into_the_hub_cache_but_not_to_other_files(folder, tmp_path):
    (tmp_path / "blobs").mkdir()
    for target in ("blobs/0a1b", "notes.txt"):
        (tmp_path / target).write_text("text")
    link = folder / "chat_template.jinja"
    link.symlink_to(tmp_path / "blobs/0a1b")
    assert load_tokenizer(folder).chat_template == "text"
    link.unlink()
    link.symlink_to(tmp_path / "notes.txt")
    with pytest.raises(UserError, match="outside the model's folder"):
        load_tokenizer(folder)


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("tokenizer.json", "version https://git-lfs.github.com/spec/v1", "LFS"),
        ("tokenizer_config.json", "{}", "end-of-sequence"),
        ("tokenizer_config.json", '{"added_tokens_decoder": {"x": 1}}', "added tokens"),
        ("tokenizer_config.json", '{"eos_token": "</s>", "chat_template": [{"name": "rag"}]}', "'default'"),
        ("config.json", '{"eos_token_id": "2"}', "eos_token_id must be"),
    ],
)
def test_a_damaged_file_is_named(folder, file, content, message):
    (folder / file).write_text(content)
    with pytest.raises(UserError, match=message):
        load_tokenizer(folder)


@pytest.mark.parametrize("content", [b"", b"not a model"])
def test_a_missing_or_damaged_sentencepiece_model_is_named(tmp_path, content):
    with pytest.raises(UserError, match=r"neither tokenizer\.json nor"):
        load_tokenizer(tmp_path)
    (tmp_path / "tokenizer.model").write_bytes(content)
    with pytest.raises(UserError, match="not a readable tokenizer"):
        load_tokenizer(tmp_path)


def test_a_tokenizers_release_without_encode_names_the_remedy(folder, monkeypatch):
    monkeypatch.setattr(tokenizers, "Tokenizer", type("Tokenizer", (), {}))
    with pytest.raises(UserError, match="pip install 'tokenizers"):
        load_tokenizer(folder)
