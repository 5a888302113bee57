"""report.html: one file, with no script and nothing to fetch.

Every element is made by `_tag`, which escapes whatever is not itself an element.
"""

import base64
import html
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from importlib import resources
from typing import Any

from minirlhf.errors import UserError, notice
from minirlhf.evaluation import charts, tables
from minirlhf.evaluation.tables import number

MAX_QUESTIONS, MAX_SAMPLES = 500, 4  # on the page, which a browser must open; samples.jsonl has them all
_POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:"
# Control codes, and the marks that reverse the text after them.
_INVISIBLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
Sample = Mapping[str, Any]


class _Html(str):
    """Markup that we wrote."""


def _escaped(text: str) -> str:
    return text if isinstance(text, _Html) else html.escape(_INVISIBLE.sub(lambda m: ascii(m[0])[1:-1], text))


def _tag(name: str, *children: str, **attributes: str) -> _Html:
    opening = name + "".join(f' {key.rstrip("_")}="{_escaped(value)}"' for key, value in attributes.items())
    return _Html(f"<{opening}>" + ("" if name == "img" else f"{''.join(map(_escaped, children))}</{name}>"))


def _note(text: str) -> _Html:
    return _tag("p", text, class_="note")


def _cell(text: str) -> _Html:
    if with_interval := re.fullmatch(r"(\S+ )(\[[-\d., ]+\])", text):
        return _tag("td", with_interval[1], _tag("small", with_interval[2]))
    return _tag("td", text)


def _table(table: tables.Table) -> _Html:
    rows = (_tag("tr", *(_cell(c) if i else _tag("th", c) for c in row)) for i, row in enumerate(table))
    return _tag("div", _tag("table", *rows), class_="table") if table else _Html()


def render(results: dict[str, Any], samples: Sequence[Sample], curves: Mapping[str, charts.Curves]) -> str:
    missing: list[str] = []

    def picture(draw: Callable[[Any], bytes], data: Any, description: str) -> _Html:
        try:
            return _tag(
                "img", src=f"data:image/png;base64,{base64.b64encode(draw(data)).decode()}", alt=description
            )
        except UserError as error:
            missing.append(str(error))
            return _note(str(error))

    body = [*_scores(results)]
    if calibration := tables.calibration(results):
        diagram = picture(charts.reliability_diagram, results["models"], "Reliability diagram")
        body += [
            _tag("h2", "Calibration"),
            _note(
                "Of the answers that state a confidence; a dot's area is its share of them. "
                "Dots below the diagonal are overconfident. Lower errors are better."
            ),
            _tag("div", diagram, _table(calibration), class_="beside"),
            _tag("details", _tag("summary", "Bins"), _table(tables.reliability(results))),
        ]
    if any(curves.values()):
        body.append(_tag("h2", "Training"))
    for name in filter(curves.get, curves):
        body += [_tag("h3", name), picture(charts.training_curves, curves[name], f"Curves of {name}")]
    body += [*_samples(samples, results), *_setup(results)]
    if missing:
        notice(f"The report has no charts. {missing[0]}")
    style = resources.files("minirlhf.evaluation").joinpath("report.css").read_text(encoding="utf-8")
    return (
        f'<!doctype html>\n<html lang="en"><head><meta charset="utf-8">\n'
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">\n'
        '<meta name="viewport" content="width=device-width, initial-scale=1">\n'
        f"<title>minirlhf evaluation</title>\n<style>\n{style}</style></head>\n<body>\n"
        + "\n".join(body)
        + "\n</body></html>\n"
    )


def _scores(results: dict[str, Any]) -> Iterator[_Html]:
    settings = results["settings"]
    drawn = f"at temperature {settings['temperature']:g}" if settings["temperature"] else "greedy"
    yield _tag("h1", "Evaluation")
    yield _note(
        f"{results['base']}: {results['questions']} questions × {settings['num_generations']}, {drawn}."
    )
    yield from (_tag("p", flag, class_="flag") for flag in results["flags"])
    yield _tag("h2", "Scores")
    yield _note(
        "A constant answer is one text given to every question. Brackets hold 95% bootstrap intervals over "
        f"questions. Correct: {results['correct_means']}."
    )
    yield _table(tables.scores(results, intervals=True))
    yield _table(tables.completions(results))
    if figures := dict.fromkeys(entry["figure"] for entry in results["differences"]):
        yield _tag("h2", "Differences")
        note = "Paired by question. A difference is unclear when its interval includes 0."
        yield _note(note + (" For Brier, lower is better." if "brier" in figures else ""))
        yield _tag(
            "div", *(_table(tables.differences(results, figure)) for figure in figures), class_="beside"
        )
    if results["by_kind"]:
        yield _tag("h2", "By question type")
    for kind, scope in results["by_kind"].items():
        yield _tag("h3", f"{kind}: {scope['questions']} questions")
        yield _table(tables.scores(scope))


def _samples(samples: Sequence[Sample], results: dict[str, Any]) -> Iterator[_Html]:
    total = results["questions"]
    shown = {
        index * total // MAX_QUESTIONS for index in range(MAX_QUESTIONS)
    }  # files are often sorted by type
    questions: dict[int, list[Sample]] = {}
    for sample in samples:
        if sample["question"] in shown and sample["sample"] < MAX_SAMPLES:
            questions.setdefault(sample["question"], []).append(sample)
    yield _tag("h2", "Samples")
    if (count := sum(map(len, questions.values()))) < len(samples):
        yield _note(
            f"{count} of {len(samples)}, from {len(questions)} evenly spaced questions. "
            "samples.jsonl has them all."
        )
    for position, answers in enumerate(questions.values()):
        first = answers[0]
        prompt = first["prompt"]
        if not isinstance(prompt, str):
            prompt = "\n\n".join(f"{turn['role']}: {turn.get('content') or ''}" for turn in prompt)
        facts = [first["row"], first["kind"], first["label"] and f"expected: {first['label']}"]
        yield _tag(
            "details",
            _tag("summary", *(_mark(a) for a in answers if a["sample"] == 0), " ", prompt[:200]),
            _note(" · ".join(filter(None, facts))),
            _tag("pre", "\n" + prompt),  # HTML drops one newline after <pre>
            _tag("div", *map(_sample, sorted(answers, key=lambda a: a["sample"])), class_="samples"),
            class_="question",
            **({"open": ""} if position == 0 else {}),
        )


def _mark(sample: Sample) -> _Html:
    verdict, sign = {True: ("right", " ✓"), False: ("wrong", " ✗"), None: ("", "")}[sample["correct"]]
    return _tag("span", f"{sample['model']} {number(sample['reward'])}{sign}", class_=f"mark {verdict}")


def _sample(sample: Sample) -> _Html:
    notes = f"{sample['tokens']} tokens" + (", cut off" if sample["truncated"] else "")
    if sample["confidence"] is not None:
        notes += f", confidence {sample['confidence']:.0%}"
    lines = []
    for name in {**sample["rewards"], **sample["reasons"]}:
        value, reason = sample["rewards"].get(name), sample["reasons"].get(name)
        if said := [part for part in (None if value is None else number(value), reason) if part]:
            lines.append(_tag("li", _tag("b", name), " ", ": ".join(said)))
    return _tag("div", _mark(sample), notes, _tag("pre", "\n" + sample["completion"]), _tag("ul", *lines))


def _setup(results: dict[str, Any]) -> Iterator[_Html]:
    yield _tag("h2", "Set-up")
    models = [[name, f["adapter"] or "none", f["prompt_format"]] for name, f in results["models"].items()]
    yield _table([["model", "adapter", "prompts"], *models])
    yield _table([["setting", "value"], *([key, str(value)] for key, value in results["settings"].items())])
