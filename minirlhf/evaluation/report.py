"""report.html: what its template is given. The training curves come from each run's logs."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from minirlhf.evaluation.findings import Results, title
from minirlhf.evaluation.tables import Section
from minirlhf.pages.charts import Chart, Line, line_chart
from minirlhf.pages.render import render
from minirlhf.records.folder import run_of
from minirlhf.records.history import read_curves

MAX_QUESTIONS, MAX_SAMPLES = 500, 4  # on the page, which a browser must open; samples.jsonl has them all
SampleRecord = Mapping[str, Any]  # a line of samples.jsonl


def page(results: Results, sections: Sequence[Section], samples: Sequence[SampleRecord]) -> str:
    # Evenly spaced, since files are often sorted by type.
    shown = {index * results["questions"] // MAX_QUESTIONS for index in range(MAX_QUESTIONS)}
    questions: dict[int, list[SampleRecord]] = {}
    for sample in samples:
        if sample["question"] in shown and sample["sample"] < MAX_SAMPLES:
            questions.setdefault(sample["question"], []).append(sample)
    adapters = {name: own["adapter"] for name, own in results["models"].items() if own["adapter"]}
    return render(
        "evaluation/report.html",
        results=results,
        sections=sections,
        curves={name: charts for name, adapter in adapters.items() if (charts := training_curves(adapter))},
        questions=list(questions.values()),
        total=len(samples),
        as_json=lambda value: json.dumps(value, default=str, ensure_ascii=False),
    )


def training_curves(adapter: str) -> list[Chart]:
    """Returns the charts of what the run that saved an adapter has logged."""
    curves = read_curves(run) if (run := run_of(adapter)) else {}
    charts = []
    for key in ("reward", "loss", "kl", "completion_length"):
        training, held_out = (sorted(curves.get(name, {}).items()) for name in (key, f"eval_{key}"))
        if training or held_out:
            lines = [Line("training", training), Line("held out" if held_out else "", held_out, dots=True)]
            charts.append(line_chart("KL" if key == "kl" else title(key), lines))
    return charts
