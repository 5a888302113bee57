"""`minirlhf show`: what some runs did, live or finished, as a summary and as one page. It needs no torch."""

import argparse
import html
import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

import yaml

from minirlhf.config.types import PATHS
from minirlhf.errors import UserError, notice, printable
from minirlhf.files import AnyPath, read_text
from minirlhf.pages.charts import Chart, Line, line_chart
from minirlhf.pages.render import render
from minirlhf.pages.text import Table, aligned, brief
from minirlhf.records.folder import CONFIG_FILE, LOG_FILES, PAGE, is_live, read_status, run_of
from minirlhf.records.history import Curves, early_and_late, read_curves, trend
from minirlhf.records.identity import FUNCTIONS, HARMLESS, STAMP
from minirlhf.records.outputs import write_outputs
from minirlhf.records.symptoms import symptoms
from minirlhf.records.unnamed import LATEST
from minirlhf.records.verdict import reward_verdict

__all__ = ["show"]

# The keys that are shown, in order, with their titles. Each may have parts, and a held-out twin.
TITLES = {
    "reward": "reward",
    "rewards": "reward",
    "loss": "loss",
    "accuracy": "accuracy",
    "balanced_accuracy": "balanced accuracy",
    "margin": "margin",
    "completion_length": "tokens an answer",
    "entropy": "entropy",
    "kl": "KL",
    "truncated": "share cut off",
    "equal_groups": "share of all-equal groups",
}


@dataclass(frozen=True)
class Logged:
    """One run, as its folder tells it."""

    folder: Path
    status: dict[str, Any]
    settings: dict[str, Any]  # all that decides its result
    curves: Curves

    @property
    def state(self) -> str:
        word = str(self.status.get("status", "logged"))
        if word == "running" and not is_live(self.folder):
            word = "killed, or running on another machine,"
        step = max([self.status.get("step", 0), *self.curves.get("step", ())])
        total = f" of {self.status['total_steps']}" if "total_steps" in self.status else ""
        return f"{word}{' early' * bool(self.status.get('ended_early'))} at step {step}{total}"

    @property
    def verdict(self) -> str | None:
        return reward_verdict(self.curves, self.status.get("usual_rate"))

    @property
    def findings(self) -> list[str]:
        failure = [f"It failed: {self.status.get('message')}"] * (self.status.get("status") == "failed")
        return [*failure, *symptoms(self.curves)]


@dataclass(frozen=True)
class Shown:
    """What `show` returns. A notebook shows its page inline, and `print` its summary."""

    summary: str
    page: str  # HTML

    def __repr__(self) -> str:
        return self.summary

    def _repr_html_(self) -> str:
        """A frame keeps the page's styles apart from the notebook's."""
        style = "width: 100%; height: 50rem; border: 0"
        return f'<iframe sandbox style="{style}" srcdoc="{html.escape(self.page)}"></iframe>'


def show(*runs: AnyPath) -> Shown:
    """Returns the summary and the page of these runs, or of the runs in these folders."""
    groups = _grouped([_read(folder) for folder in _folders(runs)])
    logged = [run for group in groups.values() for run in group]
    keys = _shown_keys(logged)
    table = _changes(logged, keys) if len(groups) == 1 else _sweep(groups, keys)
    lines = [aligned(table) + "\n"] if table[1:] else []
    for run in logged:
        said = [run.verdict] if run.verdict and len(logged) == 1 else []  # else the table says it
        said += [f"! {finding}" for finding in run.findings]
        lines.append("\n  ".join([f"{run.folder}: {run.state}", *said]))
    examples = [(name, group[0], early_and_late(group[0].folder)) for name, group in groups.items()]
    charts = [_chart(key, groups) for key in keys]
    page = render(
        "pages/show.html", groups=groups, runs=logged, table=table, charts=charts, examples=examples
    )
    return Shown(printable("\n".join(lines)), str(page))


def _folders(names: Sequence[AnyPath]) -> list[Path]:
    """Returns each run once, so that runs/* does not count runs/latest twice."""
    found: dict[Path, Path] = {}
    for name in names or [LATEST]:
        if not (path := Path(name).expanduser()).exists():
            raise UserError(f"{name}: no such folder. Name a run's output_dir.")
        places = [run_of(path) or path]
        if not _is_run(places[0]):
            places = sorted(filter(_is_run, path.glob("[!.]*")))
        if not places and names[1:]:
            notice(f"{name} holds no run, and is left out.")
        for place in places:
            target = place.parent / place.readlink() if place.is_symlink() else place
            found.setdefault(place.resolve(), target)
    if not found:
        raise UserError(f"{(names or [LATEST])[0]} holds no run. Name a run's output_dir.")
    return list(found.values())


def _is_run(folder: Path) -> bool:
    return (folder / LOG_FILES[0]).is_file() or bool(read_status(folder))


def _read(folder: Path) -> Logged:
    status, config = read_status(folder), {}
    with suppress(UserError, yaml.YAMLError, TypeError, ValueError):
        config = dict(yaml.safe_load(read_text(folder / CONFIG_FILE)))
    known = status.get("identity") or {}
    config = {key: value for key, value in config.items() if not (known and key in PATHS)}  # by content there
    settings = known | config | (known.get(FUNCTIONS) or {}) | {"steps": status.get("total_steps")}
    settings = {key: value for key, value in settings.items() if key not in (*HARMLESS, FUNCTIONS, STAMP)}
    curves = read_curves(folder)
    if "reward" in curves:  # a policy gradient's loss is about 0, whatever is learnt
        curves.pop("loss", None)
    return Logged(folder, status, settings if known or config else {"folder": str(folder)}, curves)


def _grouped(runs: list[Logged]) -> dict[str, list[Logged]]:
    """Returns the runs that differ only in seed together, named by what sets them apart from the others."""
    values = [{key: json.dumps(value, default=str) for key, value in run.settings.items()} for run in runs]
    keys = dict.fromkeys(key for own in values for key in own if key != "seed")
    telling = [key for key in keys if len({own.get(key, "null") for own in values}) > 1]
    groups: dict[tuple[str, ...], list[Logged]] = {}
    for run, own in zip(runs, values):
        groups.setdefault(tuple(own.get(key, "null") for key in telling), []).append(run)
    # A checksum tells a reader nothing, and neither does a long list of keys.
    is_plain = 0 < len(telling) <= 3 and not any(key in (*PATHS, "folder") or ": " in key for key in telling)
    names = [", ".join(f"{key}={brief(value, 30)}" for key, value in zip(telling, own)) for own in groups]
    if not is_plain or len(set(names)) < len(names):
        names = [f"{group[0].folder}{' and its other seeds' * (len(group) > 1)}" for group in groups.values()]
    return dict(zip(names, groups.values()))


def _shown_keys(runs: list[Logged]) -> list[str]:
    logged = dict.fromkeys(key for run in runs for key in run.curves)
    if sum(key.startswith("rewards/") for key in logged) == 1:  # it would repeat the total
        logged = {key: None for key in logged if "rewards/" not in key}
    order = [prefix + name for prefix in ("", "eval_") for name in TITLES]
    return [key for name in order for key in logged if key.partition("/")[0] == name]


def _title(key: str) -> str:
    name, _, part = key.removeprefix("eval_").partition("/")
    return f"{'held-out ' * key.startswith('eval_')}{TITLES[name]}{f': {part}' if part else ''}"


def _figure(runs: list[Logged], key: str, is_last: bool) -> str:
    """Returns the runs' mean, and its spread, at the start or at the end."""
    curves = [[*run.curves[key].values()] for run in runs if key in run.curves]
    if key.startswith("eval_"):  # each is a mean over many prompts already
        values = [curve[-1 if is_last else 0] for curve in curves]
    else:
        values = [trend(curve).last if is_last else trend(curve).first for curve in curves]
    return (f"{fmean(values):.3g}" + (f" ± {stdev(values):.2g}" if values[1:] else "")) if values else "-"


def _changes(runs: list[Logged], keys: list[str]) -> Table:
    header = [f"mean ± deviation of {len(runs)} seeds" if runs[1:] else "", "early", "late"]
    return [header, *([_title(key), _figure(runs, key, False), _figure(runs, key, True)] for key in keys)]


def _sweep(groups: dict[str, list[Logged]], keys: list[str]) -> Table:
    scores = [key for key in keys if key.removeprefix("eval_") in ("reward", "loss", "accuracy")]
    rows = (
        [name, str(len(runs)), *(_figure(runs, k, True) for k in scores)] for name, runs in groups.items()
    )
    return [["late", "seeds", *map(_title, scores)], *rows]


def _chart(key: str, groups: dict[str, list[Logged]]) -> Chart:
    lines = []
    for runs in groups.values():
        curves = [run.curves[key] for run in runs if key in run.curves]
        steps = sorted({step for curve in curves for step in curve})
        values = {step: [curve[step] for curve in curves if step in curve] for step in steps}
        means = {step: fmean(own) for step, own in values.items()}
        spreads = {step: stdev(own) for step, own in values.items() if own[1:]}
        band = [(step, means[step] - spread, means[step] + spread) for step, spread in spreads.items()]
        lines.append(Line("", [*means.items()], band, dots=key.startswith("eval_")))
    return line_chart(_title(key), lines)


def main(argv: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(prog="minirlhf show", description="Summarises runs, live or finished.")
    parser.add_argument("runs", nargs="*", metavar="RUN", help=f"a run, or a folder of runs; unset: {LATEST}")
    parser.add_argument("--output", metavar="FILE", help=f"the page; unset: {PAGE}, in the run if it is one")
    options = parser.parse_intermixed_args(argv)
    folders = _folders(options.runs)
    shown = show(*folders)
    print(shown.summary)
    output = Path(options.output or (PAGE if folders[1:] else folders[0] / PAGE)).expanduser()
    write_outputs("show", {output: shown.page})
    notice(f"\nThe page, with curves and answers: {output}")
