import errno
import gzip
import os

import pytest

from minirlhf import files
from minirlhf.errors import UserError
from minirlhf.files import read_json, read_text, write_atomically
from tests.saved_forms import SAVED_FORMS, save


@pytest.mark.parametrize("form", SAVED_FORMS)
@pytest.mark.parametrize("text", ["dose: 5 µg 🧬\nend\n", "prompt\n" + "肝臓" * 200])
def test_text_reads_alike_however_it_was_saved(tmp_path, form, text):
    assert read_text(save(tmp_path, "a.txt", SAVED_FORMS[form](text))) == text


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("one\ncafé au lait".encode("cp1252"), "line 2: byte 0xe9 is not valid UTF-8"),
        ("one\ntwo".encode("utf-16")[:-1], "line 2: byte 0x6f is not valid UTF-16"),
        (b"a long enough first line\nb\0c", "line 2 holds a NUL"),
        (gzip.compress(b"text" * 100, mtime=0)[:-9], "damaged or cut off"),
        (b"PK\x03\x04rest", "zip archive or a workbook"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ],
)
def test_what_is_not_text_gets_its_cause(tmp_path, content, message):
    with pytest.raises(UserError, match=message):
        read_text(save(tmp_path, "a.txt", content))


def test_a_missing_file_suggests_its_neighbour_and_a_folder_is_named(tmp_path):
    save(tmp_path, "train.jsonl", "x")
    with pytest.raises(UserError, match=r"no such file\. Did you mean 'train\.jsonl'"):
        read_text(tmp_path / "train.json")
    with pytest.raises(UserError, match="is a folder"):
        read_text(tmp_path)


def test_size_and_gzip_expansion_are_bounded(tmp_path, monkeypatch):
    with pytest.raises(UserError, match="over the limit of 3 bytes"):
        read_text(save(tmp_path, "a.txt", "four"), limit=3)
    monkeypatch.setattr(files, "GZIP_FLOOR", 2_000_000)
    assert len(read_text(save(tmp_path, "a.gz", gzip.compress(b"x" * 2_000_000)))) == 2_000_000
    with pytest.raises(UserError, match="unpacks to over 2,000,000 bytes"):
        read_text(save(tmp_path, "a.gz", gzip.compress(b"x" * 2_000_001)))


def test_read_json(tmp_path):
    path = save(tmp_path, "a.json", '\ufeff\n{"window": null, "eps": 1e-05, "mark": "\\ud83e\\uddec"}\n')
    assert read_json(path) == {"window": None, "eps": 1e-5, "mark": "🧬"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (" \n", "is empty"),
        ("[1]", "must hold a JSON object"),
        ('{\n"a": 1\n"b": 2}', "line 3: not valid JSON"),
        ('{"a": 1,}', "line 1: not valid JSON at column [89]: .* no trailing commas"),
        ("{'a': 1}", "at column 2: .* double quotes"),
        ('{"a": [1,\n', "ends early"),
        ('{"a": 1}\n{"a": 2}', "line 2: there is more text"),
        ('{"a": 1, "a": 2}', "key 'a' twice"),
        ('{"a": "\\ud83e"}', "lone surrogate"),
        pytest.param('{"a": ' + "[" * 70 + "]" * 70 + "}", "nested over 64", id="deep"),
        pytest.param('{"a": ' + "[" * 200_000, "nested over 64", id="very deep"),
    ],
)
def test_bad_json_gets_its_cause(tmp_path, text, message):
    with pytest.raises(UserError, match=message):
        read_json(save(tmp_path, "a.json", text))


def test_writing_makes_folders_and_keeps_permissions_and_links(tmp_path):
    path = tmp_path / "new" / "a.txt"
    write_atomically(path, "µ")
    assert path.read_bytes() == "µ".encode()
    path.chmod(0o600)
    (tmp_path / "link").symlink_to(path)
    write_atomically(tmp_path / "link", b"second")
    assert path.read_bytes() == b"second"
    assert path.stat().st_mode & 0o777 == 0o600
    assert os.listdir(path.parent) == ["a.txt"]


@pytest.mark.parametrize("step", ["fsync", "replace"])
def test_a_full_disk_leaves_the_old_file_and_nothing_else(tmp_path, monkeypatch, step):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    path = save(tmp_path, "a.txt", "old")
    monkeypatch.setattr(os, step, full)
    with pytest.raises(OSError, match="No space") as caught:
        write_atomically(path, "new")
    assert caught.value.filename == path
    assert read_text(path) == "old"
    assert os.listdir(tmp_path) == ["a.txt"]
