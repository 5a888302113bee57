"""A command replaces only what it wrote, whole; and outside text stays text on the terminal."""

import errno
import os
import signal
from unittest import mock

import pytest

from minirlhf.errors import UserError, notice, run_command
from minirlhf.records.outputs import LEDGER, check_outputs, staging_folder, write_outputs


@pytest.fixture
def file(tmp_path):
    return tmp_path / "new" / "answers.jsonl"


def test_a_command_replaces_its_own_file_and_an_empty_one_even_in_a_moved_folder(file, tmp_path):
    file.parent.mkdir()
    file.touch()
    write_outputs("generate", {file: "first"})
    moved = file.parent.rename(tmp_path / "moved") / file.name
    write_outputs("generate", {moved: b"second"})
    assert moved.read_text() == "second"


@pytest.mark.parametrize("case", ["the user's", "edited", "another command's", "a copy", "behind a link"])
def test_any_other_file_is_refused(case, file):
    write_outputs("bio" if case == "another command's" else "generate", {file: "rows"})
    if case == "the user's":
        file.with_name(LEDGER).unlink()
    elif case == "edited":
        file.write_text("rows, corrected")
    elif case != "another command's":
        file = file.with_name("held-out.jsonl")
        file.write_text("rows")
    if case == "behind a link":
        file.with_name("link").symlink_to(file)
        file = file.with_name("link")
    content = file.read_text()
    with pytest.raises(UserError, match="is not replaced"):
        write_outputs("generate", {file: "lost"})
    assert file.read_text() == content


def test_its_own_file_is_refused_when_it_is_an_input(file):
    write_outputs("eval", {file: "rows"})
    with pytest.raises(UserError, match="one of the files that are read"):
        check_outputs("eval", [file], [None, "hub/name", file.parent / "." / file.name])


def test_a_full_disk_leaves_all_files_as_they_were_and_a_kills_leftovers_go(file):
    other = file.with_name("results.json")
    write_outputs("eval", {file: "old", other: "old"})
    full = OSError(errno.ENOSPC, "No space left on device")
    with mock.patch("os.fsync", side_effect=[None, full]), pytest.raises(OSError, match=other.name):
        write_outputs("eval", {file: "new", other: "new"})
    assert file.read_text() == other.read_text() == "old"
    file.with_name(f".{file.name}.0123abcd.tmp").write_text("half")
    write_outputs("eval", {file: "new", other: "new"})
    assert set(os.listdir(file.parent)) == {file.name, other.name, LEDGER}


def test_a_staging_folder_goes_on_a_signal_and_takes_only_dead_ones_with_it(tmp_path):
    for name in ("merged.partial-0123abcd/x", "other.partial-0123abcd/.lock", "mine.partial-0123abcd/x"):
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).touch()
    with staging_folder(tmp_path / "merged") as live:
        with pytest.raises(SystemExit), staging_folder(tmp_path / "merged"):
            signal.raise_signal(signal.SIGUSR1)
        live.rename(tmp_path / "merged")
    assert set(os.listdir(tmp_path)) == {"merged", "mine.partial-0123abcd"}
    assert os.listdir(tmp_path / "merged") == [] and signal.getsignal(signal.SIGUSR1) == signal.SIG_DFL


def test_no_control_code_reaches_either_stream(capsys):
    text = "a\x1b]0;title\x07\x9b2J\rb\u202e\tc\n"

    def main(_):
        print(text)
        notice(text)
        raise UserError(text)

    with pytest.raises(SystemExit):
        run_command(main, [])
    spelled = "a\\x1b]0;title\\x07\\x9b2J\\rb\\u202e\tc\n\n"
    assert capsys.readouterr() == (spelled, f"{spelled}error: {spelled}")
