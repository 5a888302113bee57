from pathlib import Path

import pytest

from minirlhf.config import GRPOConfig
from minirlhf.errors import UserError


@pytest.mark.parametrize(
    ("key", "given", "expected"),
    [
        ("dataset_path", Path("a/b.csv"), "a/b.csv"),
        ("output_dir", "~/run", "/home/someone/run"),
        ("reward_funcs", ("~/r.py:f", "length"), ["/home/someone/r.py:f", "length"]),
        ("system_prompt", "~/run", "~/run"),
        ("learning_rate", "5e-7", 5e-7),
        ("beta", 1, 1.0),
        ("max_steps", 1e3, 1000),
        ("seed", "9007199254740993", 9007199254740993),
        ("use_4bit", "No", False),
        ("loss_type", "GRPO", "grpo"),
        ("reward_weights", (1, "0.5"), [1.0, 0.5]),
        ("verifier_weights", {"V1": 1}, {"V1": 1.0}),
        ("save_total_limit", None, None),
    ],
)
def test_values_take_their_fields_type(monkeypatch, key, given, expected):
    monkeypatch.setenv("HOME", "/home/someone")
    assert repr(getattr(GRPOConfig(**{key: given}), key)) == repr(expected)


@pytest.mark.parametrize(
    ("key", "given", "message"),
    [
        ("beta", float("nan"), "beta must be a finite number"),
        ("beta", "inf", "beta must be a finite number"),
        ("beta", "0,02", "decimal point"),
        ("lora_r", 1.5, "lora_r must be a whole number, but is 1.5"),
        ("lora_r", "1.2.3e4", "whole number"),
        ("lora_r", True, "whole number"),
        ("seed", "9" * 30, "whole number"),
        ("use_4bit", "maybe", "true or false"),
        ("loss_type", "drgrpo", "one of grpo, dapo, dr_grpo, cispo.*Did you mean 'dr_grpo'"),
        ("reward_funcs", 3, "must be a list"),
        ("reward_weights", [1, "x"], r"reward_weights must be a list \(each a finite number\), but is"),
        ("verifier_weights", {"V1": "x"}, "verifier_weights must be .* or name: value pairs"),
        ("system_prompt", "\ud83e", "lone surrogate"),
        ("output_dir", "runs\new", "control character"),
    ],
)
def test_wrong_values_are_named(key, given, message):
    with pytest.raises(UserError, match=message):
        GRPOConfig(**{key: given})
