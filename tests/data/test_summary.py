from minirlhf.config import DPOConfig, GRPOConfig, SFTConfig
from minirlhf.data.examples import encode_dpo, encode_prompts, encode_sft
from minirlhf.data.rows import as_rows
from minirlhf.data.summary import describe_examples, describe_pairs, describe_prompts
from tests.data.chat_models import chat, format_of


def test_prompts():
    format = format_of("base")
    rows = as_rows([{"prompt": "\x1b[2J"}] + [{"prompt": "x" * size} for size in (*range(1, 99), 98)])
    summary = describe_prompts(encode_prompts(rows, format, GRPOConfig()), format)
    assert "<s>\\x1b[2J\n" in summary
    assert "min 2, median 50, 90% 90, 99% 99, max 99" in summary
    assert "repeat an earlier one: 1 (row 100)" in summary


def test_examples_count_rows_and_not_their_turns():
    format = format_of("moving", system_prompt="S")
    rows = as_rows([{"messages": chat("a", "x", "c", last)} for last in "yzy"])
    summary = describe_examples(encode_sft(rows, format, SFTConfig()), format)
    assert "<s>[Q] S: a[/Q][[[ x</s>]]]" in summary
    assert "Examples: 6, from 3 rows; 18 of" in summary
    assert "repeat an earlier one: 1 (row 3)" in summary


def test_pairs():
    format = format_of("base")
    rows = as_rows([{"prompt": "q", "chosen": "x" * size, "rejected": "yy"} for size in (3, 4, 2, 1)])
    pairs = encode_dpo(rows, format, DPOConfig())
    summary = describe_pairs(pairs, format)
    assert "Chosen:\n<s>q[[[xxx</s>]]]" in summary and "Rejected:\n<s>q[[[yy</s>]]]" in summary
    assert "longer one in 2 of 4 pairs (50%), and the shorter one in 1" in summary
    assert "Length alone" not in summary and "Length alone" in describe_pairs(pairs[:2], format)
