"""Folders, globs and hub data sets. The real client talks to a stand-in hub on the loopback interface."""

import hashlib
import io
import json
import os
import random
import subprocess
import sys
import threading
from collections import Counter
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from minirlhf.config import SFTConfig
from minirlhf.config.loading import load_config
from minirlhf.data.dataset import Dataset
from minirlhf.data.shards import choose_shards
from minirlhf.errors import UserError
from minirlhf.task import Task

CARD = """---
configs:
- config_name: easy
  data_files:
  - {split: train, path: easy/train-*}
  - {split: test, path: [easy/test-*]}
- config_name: hard
  data_files: "hard/**"
---
# Sums
"""
SHARDS = ["easy/train-00000-of-00002.parquet", "easy/train-00001-of-00002.parquet"]
FILES = ["README.md", *SHARDS, "easy/test-00000-of-00001.parquet", "hard/more/all.parquet"]
PICTURES = [f"{number}.png" for number in range(1000)]  # all that the summary of a repository names
CLIENT = """
import json, sys
from minirlhf.data.dataset import Dataset
from minirlhf.errors import UserError
def attempt(arguments):
    try:
        return [row["text"] for row in Dataset(*arguments).rows()]
    except UserError as error:
        return str(error)
print(json.dumps([attempt(arguments) for arguments in json.loads(sys.argv[1])]))
"""


@pytest.mark.parametrize(
    ("names", "split", "expected"),
    [
        (["b-10.jsonl", "b-2.jsonl", "dataset_info.json", ".git/x.json", "notes.txt"], "train", [1, 0]),
        (["train.csv", "test.csv", "extra.csv"], "train", [0]),
        (["data/dev/a.jsonl", "data/train/a.jsonl"], "validation", [0]),
        (
            ["data/train_sft-00000-of-00001-ab.parquet", "data/train_gen-00000-of-00001.parquet"],
            "train_sft",
            [0],
        ),
        (["a.jsonl.gz"], None, [0]),
        (["train_sft-00000-of-00001.csv", "test_sft-00000-of-00001.csv"], "train_sft", [0]),
    ],
)
def test_a_splits_files_are_told_by_their_names(names, split, expected):
    assert choose_shards(names, "", None, split, "d") == [names[index] for index in expected]


@pytest.mark.parametrize(
    ("names", "card", "config", "message"),
    [
        (FILES, CARD, None, "set dataset_config to one of easy, hard"),
        (["data/a-00000-of-00001.csv", "data/b-00000-of-00001.csv"], "", None, "only: a, b"),
        (["train-00000-of-00003.csv", "train-00002-of-00003.csv"], "", None, "only 2 of the 3 shards"),
        (["a.csv"], "---\nconfigs:\n- data_files: [a.csv, b.csv]\n---", None, "lacks b.csv"),
        (["test.jsonl"], "", None, "no split 'train', only: test"),
        (["a.jsonl", "a.parquet"], "", None, "mixes .jsonl and .parquet"),
        (["a.jsonl"], "", "easy", "no files in easy/"),
        (["script.py"], "", None, "no data files"),
    ],
)
def test_a_doubtful_layout_is_refused(names, card, config, message):
    with pytest.raises(UserError, match=message):
        choose_shards(names, card, config, "train", "d")


def test_an_unsplit_data_set_has_no_test_split_to_hold_out(tmp_path):
    (tmp_path / "all.jsonl").write_text('{"text": "a"}')
    for keys in ({"dataset_test_split": "test"}, {"eval_dataset_path": tmp_path}):
        with pytest.raises(UserError, match="no split 'test', only: train"):
            Task().examples(SFTConfig(dataset_path=tmp_path, **keys), None)


def test_splits_are_those_that_datasets_finds(tmp_path):
    data_files = pytest.importorskip("datasets.data_files")
    folders = ["", "", "data/", "raw/", "train/", "test/", "my_dev_2/", "contest/", "data/eval/", "Train/"]
    stems = [
        "a",
        "train",
        "test",
        "val",
        "pretrain",
        "train2",
        "x_training",
        "train_test",
        "ood_test",
        "eval",
    ]
    rng = random.Random(0)
    for number in range(60):
        ending = rng.choice([".csv", "-00000-of-00001.csv"])
        names = sorted({rng.choice(folders) + rng.choice(stems) + ending for _ in range(rng.randint(1, 5))})
        root = tmp_path / str(number)
        for name in names:
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).touch()
        patterns = data_files.get_data_patterns(str(root))
        if patterns == {"train": ["**"]}:  # where no name tells a split, we know some more words
            continue
        theirs = data_files.DataFilesDict.from_patterns(patterns, str(root))
        for split in {*map(str, theirs), "train", "test", "validation"}:
            ours = set()
            with suppress(UserError):
                ours = set(Dataset(str(root), split=split).files())
            assert ours == set(theirs.get(split, ())), (names, split)


@pytest.fixture
def two_sets(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, count in {"a": 40, "b": 10}.items():
        rows = [{"prompt": f"{name}{i}", "completion": "x", "junk": 1} for i in range(count)]
        Path(f"{name}.jsonl").write_text("\n".join(map(json.dumps, rows)))


@pytest.mark.parametrize(
    ("first", "second", "counts"),
    [
        ({}, {}, {"a": 40, "b": 10}),
        ({"fraction": 3}, {"fraction": 1}, {"a": 30, "b": 10}),  # as TRL: shares, with no row twice
        ({"weight": 0.25}, {"weight": "2.5"}, {"a": 10, "b": 25}),
    ],
)
def test_a_mixture_takes_of_each_set_what_its_entry_says(two_sets, first, second, counts):
    parts = [
        {"path": "json", "data_files": {"train": ["a.*"]}, "columns": ["prompt", "completion"], **first},
        {"path": "b.jsonl", **second},
    ]
    rows, _ = Task().examples(SFTConfig(datasets=parts), None)
    assert Counter(row["prompt"][0] for row in rows) == counts
    assert ("junk" in rows[0], "junk" in rows[-1]) == (False, True)


def test_weights_that_leave_no_row_are_refused(two_sets):
    with pytest.raises(UserError, match="the weights leave no row"):
        Task().examples(SFTConfig(datasets=[{"path": "a.jsonl", "weight": 0}]), None)


def test_a_weight_repeats_no_held_out_row(two_sets):
    once = Task().examples(SFTConfig(dataset_path="a.jsonl", test_size=0.3), None)
    twice = Task().examples(SFTConfig(datasets=[{"path": "a.jsonl", "weight": 2}], test_size=0.3), None)
    assert twice == (once[0] * 2, once[1])


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ([{"path": "a", "wieght": 1}], "datasets: unknown key 'wieght'. Did you mean 'weight'"),
        ([{"name": "a"}], "datasets: path must be"),
        ([{"path": "a", "weight": -1}], "weight must be from 0"),
        ([{"path": "a", "fraction": 1}, {"path": "b"}], "a fraction in every entry"),
        (["a.jsonl"], "datasets must be a list"),
    ],
)
def test_a_wrong_mixture_is_refused(parts, message):
    with pytest.raises(UserError, match=message):
        SFTConfig(datasets=parts)


def test_a_mixture_in_a_file_finds_its_data_beside_it_and_gives_way_to_the_command_line(
    two_sets, monkeypatch
):
    Path("c.yaml").write_text(
        "datasets:\n- {path: json, data_files: a.jsonl}\n- {path: b.jsonl, split: train}"
    )
    path = os.path.abspath("c.yaml")
    monkeypatch.chdir("/")
    assert len(Task().examples(load_config(SFTConfig, [path]), None)[0]) == 50
    assert load_config(SFTConfig, [path, "--dataset", "x.csv"]) == SFTConfig(dataset_path="x.csv")


def test_a_folder_and_a_glob_of_shards(tmp_path):
    for name in ("train-1", "train-2", "test-1"):
        (tmp_path / f"{name}.jsonl").write_text(json.dumps({"text": name}))
    train, held_out = Task().examples(SFTConfig(dataset_path=tmp_path, dataset_test_split="test"), None)
    assert [[row["text"] for row in rows] for rows in (train, held_out)] == [
        ["train-1", "train-2"],
        ["test-1"],
    ]
    assert train[1].where == f"{tmp_path}/train-2.jsonl line 1"
    assert Dataset(f"{tmp_path}/train-*.jsonl").rows() == train
    with pytest.raises(UserError, match="no file matches"):
        Dataset(f"{tmp_path}/*.csv").rows()
    with pytest.raises(UserError, match="is a slice"):
        Dataset(train[0].source, split="train[:1]").rows()
    assert not Dataset("data/train.jsonl").is_on_hub and not Dataset("tests/missing").is_on_hub


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(self.path)
        repo, _, file = self.path.split("?")[0].partition("datasets/")[2].partition("/resolve/")
        file = file.partition("/")[2]
        repo, is_tree, _ = repo.partition("/revision/")[0].partition("/tree/")
        if is_tree:  # in pages, of which the first has pictures alone
            is_first = "cursor" not in self.path
            page = [
                {"type": "file", "path": name, "size": 1, "oid": "0"}
                for name in (PICTURES if is_first else FILES)
            ]
            link = f'<http://127.0.0.1:{self.server.server_port}{self.path}&cursor=1>; rel="next"'
            return self.reply(200, json.dumps(page).encode(), {"Link": link} if is_first else {})
        if repo not in ("lab/sums", "lab/closed"):
            return self.reply(404, b"{}", {"X-Error-Code": "RepoNotFound"})
        if not file:
            info = {"id": repo, "sha": "a" * 40, "siblings": [{"rfilename": name} for name in PICTURES]}
            return self.reply(200, json.dumps(info).encode(), {})
        if repo == "lab/closed":  # as the hub answers a fine-grained token that lacks the permission
            return self.reply(403, b"{}", {})
        body = CARD.encode() if file == "README.md" else self.server.parquet(file)
        self.reply(200, body, {"X-Repo-Commit": "a" * 40, "ETag": hashlib.sha1(body).hexdigest()})

    do_HEAD = do_GET

    def reply(self, status, body, headers):
        self.send_response(status)
        for name, value in {"Content-Length": str(len(body)), **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.mark.slow
def test_a_hub_data_set_is_fetched_once_and_only_its_split(tmp_path):
    arrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")

    def as_parquet(name):
        file = io.BytesIO()
        parquet.write_table(arrow.table({"text": [name]}), file)
        return file.getvalue()

    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    server.requests, server.parquet = [], as_parquet
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    env = {name: value for name, value in os.environ.items() if not name.startswith(("HF_", "HUGGING"))}
    env |= {"HF_HOME": str(tmp_path), "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}"}
    env |= {"no_proxy": "127.0.0.1", "HF_HUB_DISABLE_TELEMETRY": "1"}

    def read(*datasets, **extra):
        command = [sys.executable, "-c", CLIENT, json.dumps(datasets)]
        return json.loads(subprocess.check_output(command, env=env | extra, cwd=Path(__file__).parents[2]))

    try:
        easy, hard, typo, closed = read(
            ["lab/sums", "easy"], ["lab/sums", "hard"], ["lab/summs"], ["lab/closed"]
        )
        assert (easy, hard) == (SHARDS, ["hard/more/all.parquet"])
        assert not [path for path in server.requests if "test-" in path]
        assert "no such dataset" in typo and "fine-grained token needs the permission" in closed
        cached, other = read(["lab/sums", "easy"], ["lab/sums", "easy", "test"], HF_HUB_OFFLINE="1")
        assert cached == SHARDS and "hub cannot be reached" in other
        next(
            tmp_path.rglob("datasets--lab--sums/minirlhf.json")
        ).unlink()  # as if another program had cached it
        cached, other = read(["lab/sums", "easy"], ["lab/sums", "easy", "test"], HF_HUB_OFFLINE="1")
        assert cached == SHARDS and "hub cannot be reached" in other
    finally:
        server.shutdown()
        server.server_close()
