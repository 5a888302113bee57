import math
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from minirlhf.data.rows import Row
from minirlhf.data.tables import number, read_table
from minirlhf.errors import UserError
from tests.saved_forms import save


@pytest.mark.parametrize("expect", [(), ("pathway", "NES")])
@pytest.mark.parametrize(
    ("text", "announced"),
    [
        ("pathway,NES\nA,1.875\nB,-0.5\n", ""),
        ("pathway;NES\nA;1,875\nB;-0,5", ""),
        ("pathway;NES;p\nA;1,875;0.01\nB;-0,5;0.2", ""),
        ('pathway,NES\nA,"1,875"\nB,"-0,5"\n', ""),
        ("PATHWAY \t nes\nA\t1.875\nB\t\u22120.5\n", ""),
        ('pathway, NES\nA, "1.875"\nB, -0.5\n', ""),
        ("sep=;\npathway;NES\nA;1,875\nB;-5,0E-1\n;\n", ""),
        ("\n,,\npathway,NES,\n\nA,1.875,\n,,\nB,-0.5\n\n", ""),
        ('"","pathway","NES"\n"1","A",1.875\n"2","B",-0.5\n', ""),
        ("Liver results\npathway,NES\nA,1.875\nB,-0.5\n", "header on line 2: 'Liver results'"),
        ("Liver;\n;\npathway;NES\nA;1,875\nB;-0,5\n", "header on line 3"),
        ("Liver, day 30, males\n\npathway,NES\nA,1.875\nB,-0.5\n", "header on line 3"),
        ("pathway,NES\nA,1.875\npathway,NES\nB,-0.5\n", "line 3 repeats the header"),
    ],
)
def test_a_saved_table_reads_like_the_clean_one(tmp_path, capsys, text, announced, expect):
    rows = read_table(save(tmp_path, "t.csv", text), expect)
    assert [(row["pathway"], number(row, "NES")) for row in rows] == [("A", 1.875), ("B", -0.5)]
    said = capsys.readouterr().err
    assert announced in said
    assert bool(said) == bool(announced)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Exported,today\nprompt,answer\na,b\n", [{"prompt": "a", "answer": "b"}]),
        ("task,kind\na,prompt\nb,c\n", [{"task": "a", "kind": "prompt"}, {"task": "b", "kind": "c"}]),
        ('prompt\nyes, or no\n"a, b"\n', [{"prompt": "yes, or no"}, {"prompt": "a, b"}]),
        (",task\n0,a\n", [{"column_1": "0", "task": "a"}]),
        ("prompt,answer\na, b \n", [{"prompt": "a", "answer": " b "}]),
        ("task,kind\n\na,b\n", [{"task": "a", "kind": "b"}]),
    ],
)
def test_the_header_is_told_from_titles_and_data(tmp_path, text, expected):
    assert read_table(save(tmp_path, "t.csv", text), ("prompt", "answer")) == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a,b\n1,2\n1,2,3\n", "line 3 has 3 cell.*, but the header on line 1 has 2"),
        ("a,b\n1,2,3\n4,5,6\n7,8,9\n", "line 2 has 3 cell"),
        ("a;b\n1;2\n3;4\n5\n", "line 4 has 1 cell.*semicolon"),
        ('a,b\n1,"2\n3,4\n', "line 2: a quoted cell does not end"),
        ("a,A \n1,2\n", "2 columns are named 'a'"),
        ("a,b\n", "a header but no rows"),
        ("\n \n", "is empty"),
    ],
)
def test_a_bad_table_gets_its_line_and_cause(tmp_path, text, message):
    with pytest.raises(UserError, match=message):
        read_table(save(tmp_path, "t.csv", text))


@pytest.mark.parametrize(
    ("cell", "expected"),
    [
        *[(cell, None) for cell in ("", " NA", "NaN", "#N/A")],
        *[(cell, 1234.5) for cell in ("1234.5", "1234,5", "1,234.5", "1.234,5", "1,2345E+03")],
        ("0,123", 0.123),
        ("1.234", 1.234),
        ("1,234,567", 1234567),
        ("1e-300", 1e-300),
    ],
)
def test_numbers(cell, expected):
    assert number(Row({"x": cell}), "x") == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("x;y\n1,234;5\n", "line 2: x is 1,234, which could be 1.234 or 1234"),
        ("x;y;z\n1,234;0,5;0.5\n", "could be"),
        ("x;y\n1.234;0,5\n", "x is 1.234, which could be"),
        *[(f"x;y\n{cell};5\n", "not a number") for cell in ("<0.001", "Inf", "1e999", "1_0", "1,2,3")],
    ],
)
def test_doubtful_numbers_are_never_guessed(tmp_path, text, message):
    with pytest.raises(UserError, match=message):
        number(read_table(save(tmp_path, "t.csv", text))[0], "x")


@given(st.floats(allow_nan=False, allow_infinity=False))
def test_any_float_survives_either_decimal_mark(value):
    row = Row({"x": repr(value)})
    assert number(row, "x") == value
    row["x"], row.comma_columns = repr(value).replace(".", ","), ("x",)
    assert number(row, "x") == value


@given(st.text("0123456789.,eE+- ", max_size=10))
def test_any_cell_gives_a_finite_number_or_a_message(cell):
    with suppress(UserError):
        assert math.isfinite(number(Row({"x": cell}), "x") or 0)
