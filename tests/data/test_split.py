import hashlib
from operator import itemgetter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from minirlhf.data.rows import as_rows
from minirlhf.data.split import split_rows
from minirlhf.errors import UserError

prompt = itemgetter("prompt")


def rows_of(prompts):
    return as_rows({"prompt": text, "id": i} for i, text in enumerate(prompts))


def test_the_split_depends_on_the_seed_alone():
    rows = rows_of(map(str, range(100)))
    for seed in (1, 2):
        order = sorted(range(100), key=lambda i: hashlib.sha256(f"{seed} {i}".encode()).digest())
        assert [row["id"] for row in split_rows(rows, 0.1, seed, prompt)[1]] == sorted(order[:10])


@given(
    st.lists(st.sampled_from("abcdefgh"), min_size=2).filter(lambda prompts: len(set(prompts)) > 1),
    st.floats(0.001, 0.999),
    st.integers(0, 99),
)
def test_no_row_is_lost_no_prompt_straddles_and_no_side_is_empty(prompts, test_size, seed):
    rows = rows_of(prompts)
    train, test = split_rows(rows, test_size, seed, prompt)
    assert train
    assert test
    assert not set(map(prompt, train)) & set(map(prompt, test))
    assert sorted(train + test, key=itemgetter("id")) == rows


@pytest.mark.parametrize("seed", range(10))
def test_one_huge_group_does_not_swamp_the_held_out_side(seed):
    assert len(split_rows(rows_of(["same"] * 80 + list(range(20))), 0.1, seed, prompt)[1]) == 10


def test_one_prompt_cannot_be_split_unless_nothing_is_asked():
    rows = rows_of("aaa")
    assert split_rows(rows, 0, 0, prompt) == (rows, [])
    with pytest.raises(UserError, match="test_size needs 2 or more different prompts"):
        split_rows(rows, 0.5, 0, prompt)
