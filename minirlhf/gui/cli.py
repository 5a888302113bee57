"""`minirlhf gui show` and `minirlhf gui export`. Neither loads a model."""

import argparse
import json
from collections.abc import Sequence
from pathlib import Path

from minirlhf.errors import notice
from minirlhf.gui.episode import Action, Episode
from minirlhf.gui.export import write_parquet
from minirlhf.gui.load import load_episodes
from minirlhf.records.outputs import check_outputs


def main(argv: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(prog="minirlhf gui", description="Check and convert GUI episodes.")
    commands = parser.add_subparsers(dest="command", required=True)
    show = commands.add_parser("show", help="check episodes, and print their actions")
    export = commands.add_parser("export", help="write episodes as Parquet, with marks, boxes and modifiers")
    for command in (show, export):
        command.add_argument("source", nargs="+", help="Parquet, episode JSON, a capture, or a folder")
        command.add_argument(
            "--mask", action="append", default=[], help="hide more: all, or EPISODE:STEP; or none"
        )
    show.add_argument("--screenshots", action="store_true", help="print each step's image file too")
    export.add_argument("--output", required=True, metavar="FILE.parquet")
    arguments = parser.parse_args(argv)
    episodes = load_episodes(arguments.source, arguments.mask)
    if arguments.command == "show":
        return _show(episodes, arguments.screenshots)
    target = Path(arguments.output).expanduser()
    check_outputs("gui export", [target], {episode.source for episode in episodes})
    write_parquet(episodes, target)
    notice(f"Wrote {_count(episodes)} to {target}")


def _count(episodes: list[Episode]) -> str:
    return f"{len(episodes):,} episode(s) with {sum(len(episode.steps) for episode in episodes):,} steps"


def _show(episodes: list[Episode], screenshots: bool) -> None:
    for episode in episodes:
        print(f"{episode.id}: {episode.goal}")
        for step in episode.steps:
            image = f"  {step.screenshot or '(no screenshot)'}" if screenshots or not step.screenshot else ""
            print(f"  {step.index:>3}  {_describe(step.action)}{image}")
    print(_count(episodes))


def _describe(action: Action) -> str:
    parts = [
        action.type,
        action.mark and f"[{action.mark}]",
        action.point and "({:.3f}, {:.3f})".format(*action.point),
        action.end and "to ({:.3f}, {:.3f})".format(*action.end),
        action.text is not None and json.dumps(action.text, ensure_ascii=False),
        "+".join(filter(None, (*action.modifiers, action.key))),
        action.direction,
        action.amount and f"{action.amount:g}",
    ]
    return " ".join(str(part) for part in parts if part)
