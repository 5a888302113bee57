"""The report's sections, as tables of text for the terminal and the page alike."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from minirlhf.errors import printable
from minirlhf.evaluation.findings import BLIND, CONSTANT, Results, floor_of, title
from minirlhf.evaluation.statistics import FEWEST
from minirlhf.evaluation.summary import flatten
from minirlhf.pages.charts import Chart, Line, line_chart
from minirlhf.pages.text import Table, aligned, brief, number

_CALIBRATION = {
    "ece": "ECE",
    "mce": "MCE",
    "brier": "Brier",
    "constant_brier": "Brier of the best constant confidence",
    "overconfidence": "wrong when above 0.8",
    "underconfidence": "right when below 0.3",
}


class Section(NamedTuple):
    """A part of the report. The terminal shows the note and the first table of those that are `printed`."""

    title: str
    note: str
    tables: Sequence[Table] = ()
    printed: bool = True
    charts: Sequence[Chart] = ()
    html: str = ""  # a task's own, from pages.render


def sections(results: Results, unit: str, of_task: Sequence[Section]) -> Iterator[Section]:
    """Yields the sections that have something to show. `unit` is what the intervals resample."""
    models, main = results["models"], results["main_figure"]
    note = f"{results['questions']} questions. Brackets hold 95% intervals over {unit}s."
    if results["correct_means"]:
        note += f" Correct: {results['correct_means']}."
    if best := results["blind"].get(main):
        note += f" A blind policy knows nothing of the subject; the best is {brief(best['policy'], 80)}."
    yield Section("Scores", note, [_scores(results), _completions(models)])
    figures = dict.fromkeys([main, *(entry["figure"] for entry in results["differences"])])
    if tables := [table for figure in figures if len(table := _differences(results, figure)) > 1]:
        note = f"Paired by {unit}. Unclear if the interval includes 0, or a permutation test disagrees."
        yield Section("Differences", note, tables)
    if len(table := _swap_control(models)) > 1:
        note = "Given another row's evidence, images or tool results, a model that uses them gets worse."
        yield Section("Swap control", note, [table])
    if len(table := by_model(models, lambda figures: figures.get("tools", {}))) > 1:
        yield Section("Tools", "", [table])
    yield from of_task
    if len(results["by_kind"]) > 1:
        yield Section("By question type", "", by_group(results, "kind"), printed=False)
    if any(figures["calibration"] for figures in models.values()):
        yield _calibration(models)
    if differing := results["run_differences"]:
        names = [name for name in models if any(name in values for values in differing.values())]
        rows = [[key, *(brief(str(values.get(n, "-"))) for n in names)] for key, values in differing.items()]
        note = "The training settings that are not the same. A dash stands where a stage has no such setting."
        yield Section("How the runs differ", note, [[["", *names], *rows]], printed=False)


def terminal(results: Results, shown: Sequence[Section]) -> str:
    blocks = [results["verdict"]]
    for section in shown:
        if section.printed:
            heading = f"{section.title}. {section.note}".rstrip()
            blocks.append("\n".join([heading, *map(aligned, section.tables[:1])]))
    blocks.append("\n".join(f"! {flag}" for flag in results["flags"]))
    return printable("\n\n".join(filter(None, blocks)))


def by_model(models: Results, part: Callable[[Results], Mapping[str, Any]]) -> Table:
    """Returns a column for each model, and a row for each number in that `part` of its figures."""
    found = list(map(part, models.values()))
    keys = dict.fromkeys(key for numbers in found for key, value in numbers.items() if value is not None)
    rows = [[title(key), *(number(numbers.get(key)) for numbers in found)] for key in keys]
    return [["", *models], *rows]


def by_group(results: Results, grouping: str) -> list[Table]:
    """Returns a table for each score, the main one first, with a row for each group of questions."""
    tables = []
    for key in dict.fromkeys([results["main_figure"], "accuracy", "reward"]):
        table = [[title(key), "questions", *results["models"], BLIND]]
        for name, scope in results[f"by_{grouping}"].items():
            values = [figures[key] for figures in scope["models"].values()]
            blind = scope["blind"].get(key, {}).get("value")
            if any(value is not None for value in values):
                table.append([name, str(scope["questions"]), *map(number, [*values, blind])])
        tables.append(table)
    return [table for table in tables if len(table) > 1]


def _span(ends: Sequence[float] | None) -> str:
    return f" [{ends[0]:.3f}, {ends[1]:.3f}]" if ends else ""


def _scores(results: Results) -> Table:
    """Returns a row for each score, with a column for each model and one for the best blind policy."""
    models = results["models"].values()
    flat = [
        flatten(own) | {f"pass@{k}": v for k, v in own["pass_at_k"].items() if k != "1"} for own in models
    ]
    table = [["", *results["models"], BLIND]]
    for key in dict.fromkeys(key for scores in flat for key in scores):
        is_whole_reward = key == f"rewards/{next(iter(results['settings']['reward_weights']))}"
        if is_whole_reward and all(scores.get(key) == scores.get("reward") for scores in flat):
            continue
        cells = [number(row.get(key)) + _span(own["intervals"].get(key)) for row, own in zip(flat, models)]
        # A blind policy's tries are all alike, so its pass@k is its accuracy.
        blind = results["blind"].get("accuracy" if key.startswith("pass@") else key, {})
        table.append([title(key), *cells, number(blind.get("value"))])
    return table


def _completions(models: Results) -> Table:
    def row(heading: str, cell: Callable[[Results], str]) -> list[str]:
        return [heading, *map(cell, models.values())]

    return [
        ["", *models],
        row("mean tokens", lambda own: f"{own['completion_length']:.1f}"),
        row("no readable answer", lambda own: "{unreadable} of {completions}".format(**own["counts"])),
        row("cut off", lambda own: "{cut_off} of {completions}".format(**own["counts"])),
        row("commonest answer", lambda own: brief(own["commonest_answer"], 30) or "-"),
        row("its share", lambda own: f"{own['commonest_answer_share']:.0%}"),
    ]


def _differences(results: Results, figure: str) -> Table:
    table = [["Brier (lower is better)" if figure == "brier" else title(figure), "difference", "reading"]]
    for entry in results["differences"]:
        is_outdone = entry["against"] == CONSTANT != floor_of(results)  # by a better blind policy
        if entry["figure"] == figure and entry["interval"] and not is_outdone:
            gap = f"{entry['difference']:+.3f}{_span(entry['interval'])}"
            table.append([f"{entry['model']} - {entry['against']}", gap, entry["reading"]])
    return table


def _swap_control(models: Results) -> Table:
    table = [["swapped", "own score", "another row's", "drop", "answers changed", "uses them"]]
    for name, figures in models.items():
        if swap := figures.get("swapped"):
            scores = [number(figures[swap["figure"]]), number(swap["value"])]
            drop, changed = f"{swap['drop']:+.3f}{_span(swap['interval'])}", f"{swap['answers_changed']:.0%}"
            uses = "yes" if swap["uses_them"] else "not clearly"
            table.append([f"{name}: {swap['what']}", *scores, drop, changed, uses])
    return table


def _calibration(models: Results) -> Section:
    stated = {name: figures["calibration"] or {"count": 0} for name, figures in models.items()}
    enough = {name: own if own["count"] >= FEWEST else {} for name, own in stated.items()}
    errors = by_model(enough, lambda own: {label: own.get(key) for key, label in _CALIBRATION.items()})
    errors.insert(1, ["answers with a confidence", *(str(own["count"]) for own in stated.values())])
    bins = [["model", "bin", "answers", "mean confidence", "accuracy"]]
    lines = []
    for name, own in enough.items():
        points = [(one["confidence"], one["accuracy"]) for one in own.get("bins", [])]
        radii = [2 + 7 * (one["count"] / own["count"]) ** 0.5 for one in own.get("bins", [])]
        lines.append(Line(name, points, dots=radii))
        for one, point in zip(own.get("bins", []), points):
            span = f"{one['from']:.1f} to {one['to']:.1f}"
            bins.append([name, span, str(one["count"]), *map(number, point)])
    lines.append(Line("perfectly calibrated", [(0, 0), (1, 1)]))
    note = "Of the answers that state a confidence. Lower errors are better."
    chart = line_chart("accuracy", lines, "stated confidence")
    return Section("Calibration", note, [errors, bins], charts=[chart])
