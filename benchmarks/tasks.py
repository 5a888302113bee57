"""The tasks of the time to a result: short answers, on which SmolLM2 is sometimes right to begin with.

All but `animals`, the quickstart's, come from reasoning-gym. `letters` had no part in choosing the defaults.
"""

import csv
import random
from typing import Any, NamedTuple

from benchmarks.harness import ROOT

TEMPLATE = "Question: {prompt}\nAnswer:"
SAMPLING = {"max_completion_length": 8, "stop_strings": ["\n"]}
UNSEEN = "letters"
HELD_OUT = 40  # prompts
GENERATED = 1200  # of which some are alike


class Task(NamedTuple):
    target: float  # the held-out reward to reach, at temperature 1
    name_in_gym: str = ""
    settings: dict[str, Any] | None = None


TWO_TERMS = {"min_terms": 2, "max_terms": 2, "min_digits": 1, "max_digits": 2}
TASKS = {
    "animals": Task(0.7),
    "sums": Task(0.3, "chain_sum", TWO_TERMS),
    "needle": Task(0.4, "needle_haystack", {"min_num_statements": 2, "max_num_statements": 3}),
    "letters": Task(0.4, "letter_counting", {"min_words": 1, "max_words": 2}),
}


def rows_of(name: str) -> tuple[list[dict[str, str]], list[dict[str, str]]]:
    """Returns the training rows and the held-out ones, with their prompts in the template."""
    task = TASKS[name]
    if task.name_in_gym:
        import reasoning_gym

        entries = reasoning_gym.create_dataset(task.name_in_gym, size=GENERATED, seed=0, **task.settings)
        answers = {entry["question"]: entry["answer"] for entry in entries}
    else:
        with open(ROOT / "configs/quickstart.csv", encoding="utf-8") as file:
            answers = {row["prompt"]: row["answer"] for row in csv.DictReader(file)}
    rows = [{"prompt": TEMPLATE.format(prompt=text), "answer": answer} for text, answer in answers.items()]
    random.Random(0).shuffle(rows)
    return rows[HELD_OUT:], rows[:HELD_OUT]


def is_right(completions: list[str], answer: list[str], **_: Any) -> list[float]:
    """The reward: the first line is the answer, and nothing else but a full stop."""
    lines = (text.partition("\n")[0].strip().removesuffix(".") for text in completions)
    return [float(line == wanted) for line, wanted in zip(lines, answer)]
