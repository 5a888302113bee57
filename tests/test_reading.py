"""The guided reading in docs/architecture.md holds what a default GRPO step runs, which is shallow."""

import re
import sys
from collections import defaultdict
from pathlib import Path
from unittest import mock

import pytest

import minirlhf
from minirlhf import grpo
from minirlhf.run import Run
from tests import tiny

PACKAGE = Path(minirlhf.__file__).parent
PAGE = (Path(__file__).parents[1] / "docs/architecture.md").read_text(encoding="utf-8")
READING = dict(re.findall(r"^\| \d+ \| `(\S+\.py)` \| ([^|]+) \|", PAGE, flags=re.MULTILINE))


class Trace:
    """The lines of the package that run, and how many calls below the loop each token is drawn."""

    def __init__(self):
        self.lines = defaultdict(set)
        self.depths = []

    def __call__(self, frame, event, _):
        file = frame.f_code.co_filename
        if not file.startswith(f"{PACKAGE}/"):
            return None
        if event == "line":
            self.lines[file.removeprefix(f"{PACKAGE}/")].add(frame.f_lineno)
        if event == "call" and frame.f_code.co_name == "draw":
            depth = 0
            while frame.f_code is not grpo.loop.__code__:
                frame, depth = frame.f_back, depth + 1
            self.depths.append(depth)
        return self


@pytest.fixture(scope="module")
def trace(tmp_path_factory):
    """Of the second step, on the formulas: the loop's body, from its prompts to its update."""
    folder, trace, earlier = tmp_path_factory.mktemp("reading"), Trace(), sys.gettrace()

    def steps(run, evaluate, real=Run.steps):
        for step in real(run, evaluate):
            if step == 1:
                sys._getframe(1).f_trace = trace
                sys.settrace(trace)
            yield step
            sys.settrace(earlier)

    base = tiny.write_model(folder / "base", "mistral", eos_token_id=[2, *range(200, 220)])
    config = grpo.GRPOConfig(model_name=base, output_dir=folder / "run", max_steps=2, kernels="formula")
    rows = [{"prompt": f"Name river number {number}."} for number in range(16)]
    with mock.patch.object(Run, "steps", steps):
        grpo.train(config, rows, [lambda completions, **_: [len(text) for text in completions]])
    return trace


def test_the_reading_is_fifteen_files_and_three_thousand_lines_at_most():
    texts = {path: (PACKAGE / path).read_text(encoding="utf-8") for path in READING}
    assert 10 < len(texts) <= 15
    assert sum(text.count("\n") for text in texts.values()) <= 3000
    for path, to_read in READING.items():
        for name in re.findall(r"\w+", " ".join(re.findall(r"`(.*?)`", to_read))):
            assert re.search(rf"(def|class) {name}\b", texts[path]), f"{path} has no {name}"


def test_the_reading_holds_three_quarters_of_the_lines_that_a_step_runs(trace):
    counts = {path: len(lines) for path, lines in trace.lines.items()}
    share = sum(counts[path] for path in READING) / sum(counts.values())
    assert share >= 3 / 4, {path: count for path, count in counts.items() if path not in READING}


def test_a_token_is_drawn_seven_calls_below_the_loop_at_most(trace):
    assert 0 < max(trace.depths) <= 7
