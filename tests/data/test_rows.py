import copy
import csv
import gzip
import io
import json
import pickle
import sys
import tracemalloc
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from minirlhf.data.row import MAX_ROW_CHARACTERS
from minirlhf.data.rows import as_rows, column, read_rows
from minirlhf.errors import UserError
from tests.saved_forms import SAVED_FORMS, save

ROWS = [{"prompt": 'Dose; in "µg",\nplease', "answer": "007"}, {"prompt": "a\u2028b 🧬", "answer": ""}]


def as_table(rows, delimiter=","):
    text = io.StringIO()
    writer = csv.DictWriter(text, rows[0], delimiter=delimiter, lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


def as_lines(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("rows")


@pytest.mark.parametrize("form", SAVED_FORMS)
@pytest.mark.parametrize(
    ("name", "text", "lines"),
    [
        ("a.jsonl", as_lines(ROWS), [1, 2]),
        ("a.json", "\n" + as_lines(ROWS[:1]) + "\n\ufeff" + as_lines(ROWS[1:]), [2, 4]),
        ("a.JSON.gz", json.dumps(ROWS, indent=1), [2, 6]),
        ("a.jsonl", f"```json\n{as_lines(ROWS)}```\n", [2, 3]),
        ("a.txt", as_lines(ROWS), [1, 2]),
        ("a.csv", as_table(ROWS), [2, 4]),
        ("a.csv", "My data\n\n" + as_table(ROWS, ";").replace("prompt", "Prompt "), [4, 6]),
        ("a.tsv", as_table(ROWS, "\t"), [2, 4]),
    ],
)
def test_rows_read_alike_and_know_their_line(tmp_path, form, name, text, lines):
    path = save(tmp_path, name, SAVED_FORMS[form](text))
    rows = read_rows(path)
    assert rows == ROWS
    assert [row.where for row in rows] == [f"{path} line {line}" for line in lines]


def test_parquet(tmp_path):
    arrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    chats = [{"messages": [{"role": "user", "content": str(i)}], "score": i} for i in range(1500)]
    path = tmp_path / "a.parquet"
    parquet.write_table(arrow.Table.from_pylist(chats), path)
    assert read_rows(path) == chats
    assert read_rows(path)[-1].where == f"{path} row 1500"
    assert read_rows(save(tmp_path, "a.bin", gzip.compress(path.read_bytes()))) == chats
    with pytest.raises(UserError, match="not a readable Parquet file"):
        read_rows(save(tmp_path, "cut.parquet", path.read_bytes()[:-20]))
    parquet.write_table(arrow.table([[1], [2]], names=["a", "a"]), path)
    with pytest.raises(UserError, match="two columns are named 'a'"):
        read_rows(path)


def test_parquet_names_its_extra(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(UserError, match="'parquet' extra"):
        read_rows(save(tmp_path, "a.parquet", b"PAR1"))


def test_only_chat_messages_are_parsed_in_a_table(tmp_path):
    messages = [{"role": "user", "content": "hi"}]
    cells = {"prompt": json.dumps(messages), "answer": "[1, 2]", "truth": '[{"gene": "Trp53"}]'}
    assert read_rows(save(tmp_path, "a.csv", as_table([cells]))) == [{**cells, "prompt": messages}]
    with pytest.raises(UserError, match=r"line 2: the chat in 'prompt' is not valid JSON.*json.dumps"):
        read_rows(save(tmp_path, "a.csv", as_table([{"prompt": repr(messages)}])))


def test_columns_are_found_whatever_their_case(tmp_path):
    (row,) = read_rows(save(tmp_path, "a.jsonl", '{"Prompt ": "p", "geneSet": null, "n": 1, "N": 2}'))
    assert list(row) == ["Prompt", "geneSet", "n", "N"]
    assert (column(row, "prompt"), row.get("PROMPT"), row["n"], row["N"]) == ("p", "p", 1, 2)
    assert "geneset" in row
    assert "answer" not in row
    with pytest.raises(UserError, match=r"line 1 has no column 'promt'.*: Prompt, geneSet.*mean 'Prompt'"):
        column(row, "promt")
    for twin in (copy.deepcopy(row), pickle.loads(pickle.dumps(row)), as_rows([row])[0]):
        assert (twin, twin.where) == (row, row.where)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.jsonl", "\n", "holds no rows"),
        ("a.json", "[]", "holds no rows"),
        ("a.csv", "", "is empty"),
        ("a.jsonl", '{"a": 1}\n{"a": tru}\n', "line 2: not valid JSON at column 7"),
        ("a.jsonl", '{"a": 1\n{"a": 2}\n', "starts on line 1"),
        ("a.jsonl", '# note\n{"a": 2}\n', "line 1: .* no comments"),
        ("a.json", '[{"a": 1},\n{"a": 2}', "line 2: the file ends before the closing"),
        ("a.json", '[{"a": 1}\n{"a": 2}]', "line 2: .* a comma"),
        ("a.json", '[{"a": 1},\n"text"]', "line 2: a row must have named columns"),
        ("a.json", '{"prompt": {"0": "a", "1": "b"}}', "orient='records'"),
        ("a.jsonl", '{"a": 1}\n{"a": ["\\ud83e"]}', "line 2: .* lone surrogate"),
        ("a.jsonl", '{"a": 1, "a": 2}', "key 'a' twice"),
        ("a.jsonl", '{"a": 1, "a ": 2}', "differ only in spaces"),
    ],
)
def test_bad_rows_get_their_line_and_cause(tmp_path, name, text, message):
    with pytest.raises(UserError, match=message):
        read_rows(save(tmp_path, name, text))


@pytest.mark.parametrize("write", [as_lines, as_table])
@pytest.mark.slow
def test_long_rows_load_up_to_the_limit(tmp_path, write):
    rows = [{"prompt": "x" * 200_000}]  # past the csv module's own limit
    assert read_rows(save(tmp_path, "a", write(rows))) == rows
    with pytest.raises(UserError, match="the row is over 16,000,000 characters"):
        read_rows(save(tmp_path, "a", write([{"prompt": "x" * (MAX_ROW_CHARACTERS + 1)}])))


@pytest.mark.parametrize("write", [as_lines, as_table, json.dumps])
def test_memory_is_a_small_multiple_of_the_file(tmp_path, write):
    text = write([{"prompt": f"{i:0200}", "answer": str(i)} for i in range(5000)])
    path = save(tmp_path, "a", text)
    tracemalloc.start()
    try:
        read_rows(path)
        assert tracemalloc.get_traced_memory()[1] < 5 * len(text)
    finally:
        tracemalloc.stop()


def test_rows_from_python():
    rows = as_rows(iter(ROWS))
    assert (rows, rows[1].where) == (ROWS, "row 2")
    circular = []
    circular.append(circular)
    for wrong, message in [
        ([], "is empty"),
        ({"prompt": ["a"]}, "must be a list of dicts"),
        ("train.csv", "set dataset_path"),
        ([{"prompt": "a"}, "b"], "row 2: a row must have named columns"),
        ([{"prompt": "\udc80"}], "row 1: .* lone surrogate"),
        ([{"prompt": circular}], "nested over 64"),
    ]:
        with pytest.raises(UserError, match=message):
            as_rows(wrong)


def test_rows_from_a_dataset():
    datasets = pytest.importorskip("datasets")
    assert as_rows(datasets.Dataset.from_list(ROWS)) == ROWS


CELLS = st.text(st.sampled_from(',;|\t"\n a1µ'), max_size=8)
TABLES = st.lists(st.fixed_dictionaries({"prompt": CELLS.map("{}?".format), "tissue": CELLS}), min_size=1)


@given(TABLES, st.sampled_from(",;\t"))
def test_any_cells_survive_a_table(folder, rows, delimiter):
    assert read_rows(save(folder, "a.csv", as_table(rows, delimiter))) == rows


PIECES = [
    *'[]{},;:|"\n\r\t \\\ufeff',
    "prompt",
    '"a"',
    "1",
    "sep=",
    '{"a": 1}',
    '[{"role":',
    "\\ud83e",
    "PAR1",
]


@settings(max_examples=600)
@given(
    st.binary(max_size=40) | st.lists(st.sampled_from(PIECES), max_size=16).map("".join),
    st.sampled_from(["a.json", "a.csv"]),
)
def test_any_file_gives_rows_or_a_message(folder, content, name):
    path = save(folder, name, content)
    with suppress(UserError):
        assert read_rows(path)[0].where.startswith(path)


@given(st.integers(0, 10_000), st.integers(0, 255))
def test_any_damage_to_parquet_gives_rows_or_a_message(folder, offset, byte):
    arrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    file = io.BytesIO()
    parquet.write_table(arrow.Table.from_pylist(ROWS), file)
    data = bytearray(file.getvalue())
    data[offset % len(data)] = byte
    with suppress(UserError):
        assert read_rows(save(folder, "a.parquet", bytes(data)))[0].where.endswith("row 1")


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("a.csv", "left,right\nin,out\ninput,output\n", [["in", "out"], ["input", "output"]]),
        ("a.csv", "| prompt | answer |\n|:--|--:|\n| a \\| b | 2 |\n", [["a | b", "2"]]),
        ("a.tsv", 'prompt\tanswer\n"Veni" means what?\tI came\n', [['"Veni" means what?', "I came"]]),
        ("a.tsv", 'prompt\tanswer\n"One line,\nand another"\t1\n', [["One line,\nand another", "1"]]),
        (
            "a.txt",
            "Salt, oil, salt, and rice.\n\nStir well.\n",
            [["Salt, oil, salt, and rice."], ["Stir well."]],
        ),
        ("a.txt", "left\tright\nin\tout\n", [["in", "out"]]),
        ("a.txt", "prompt\nWhy?\n", [["Why?"]]),
    ],
)
def test_a_table_is_not_guessed_at(tmp_path, name, text, expected):
    assert [list(row.values()) for row in read_rows(save(tmp_path, name, text))] == expected


def test_a_first_line_that_fits_gives_way_only_to_a_column_that_the_run_needs(tmp_path):
    path = save(tmp_path, "a.csv", "Exported,today\nquestion,answer\na,b\n")
    assert read_rows(path, ["question"]) == [{"question": "a", "answer": "b"}]


def test_quotes_that_would_join_rows_are_refused(tmp_path):
    with pytest.raises(UserError, match="line 2 is ambiguous"):
        read_rows(save(tmp_path, "a.tsv", 'prompt\tanswer\n"Half a quote\t1\nA nail of 2"\t2\n'))
