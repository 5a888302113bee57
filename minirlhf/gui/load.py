"""`load_episodes`: finds the episodes in a source, and refuses them all if any has a fault."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import astuple, replace
from pathlib import Path
from typing import Any

from minirlhf.data.row import few
from minirlhf.errors import UserError, notice, warn
from minirlhf.gui.capture import DATABASES, read_capture
from minirlhf.gui.episode import Episode
from minirlhf.gui.episode_files import NoEpisodes, json_records, parquet_records, unwrapped
from minirlhf.gui.fields import first
from minirlhf.gui.image_files import is_stored
from minirlhf.gui.masking import HIDDEN, masked, password_steps
from minirlhf.gui.read_episode import UNREADABLE, Draft, read_episode

SUFFIXES = (".json", ".jsonl", ".json.gz", ".jsonl.gz", ".parquet")
FAULTS_SHOWN = 10


def load_episodes(source: Any, mask: str | Sequence[str] = ()) -> list[Episode]:
    """Checked episodes from a Parquet or JSON file, a capture, a folder, Python objects, or a list of those.

    What is typed into a password field is hidden. `mask` hides more: "all", or steps as "EPISODE:STEP".
    "none" hides nothing. It raises a UserError that counts the faults, and names the first few.
    """
    drafts = []
    for position, item in enumerate(_items(source), 1):
        if isinstance(item, str | os.PathLike):
            drafts += _from_path(item)
        else:
            name = item.source if isinstance(item, Episode) and item.source else "Python"
            drafts.append(read_episode(item, name, position, Path.cwd()))
    if not drafts:
        raise UserError("There are no episodes: the list is empty.")
    if faults := [fault for draft in drafts for fault in draft.faults]:
        if len(faults) == 1:
            raise UserError(faults[0])
        more = [f"... and {len(faults) - FAULTS_SHOWN:,} more."] if len(faults) > FAULTS_SHOWN else []
        heading = f"the episodes have {len(faults):,} faults:"
        raise UserError("\n  ".join([heading, *faults[:FAULTS_SHOWN], *more]))
    return _masked(drafts, {mask} if isinstance(mask, str) else set(mask))


def _masked(drafts: list[Draft], mask: set[str]) -> list[Episode]:
    episodes = [draft.episode for draft in drafts]
    typing = {f"{each.id}:{step.index}" for each in episodes for step in each.steps if step.action.text}
    if unknown := sorted(mask - typing - {"all", "none"}):
        raise UserError(f"mask: {unknown[0]!r} is not all, none, or the EPISODE:STEP of a step that types.")
    hidden = []
    for episode, draft in zip(episodes, drafts):
        numbers = [] if "none" in mask else [*password_steps(episode.steps), *draft.secret_in_copies]
        numbers += [step.index for step in episode.steps if mask & {"all", f"{episode.id}:{step.index}"}]
        hidden.append(masked(episode, numbers))
    if changed := [new.id for old, new in zip(episodes, hidden) if new != old]:
        notice(f"Typed text is now {HIDDEN} in {len(changed)} episode(s): {few(changed)}.")
    return hidden


def _items(source: Any) -> list[Any]:
    if isinstance(source, Mapping):
        return unwrapped(source)
    if isinstance(source, str | os.PathLike) or first(source, "steps") is not None:
        return [source]  # a pydantic model is iterable too
    if isinstance(source, bytes) or not isinstance(source, Iterable) or hasattr(source, "iterrows"):
        raise UserError(f"Episodes come from a path or a list of episodes, not a {type(source).__name__}.")
    return list(source)


def _from_path(name: str | os.PathLike[str]) -> list[Draft]:
    if not os.fspath(name):
        raise UserError("The path of the episodes is empty. Name a file or a folder.")
    path = Path(os.path.expanduser(name))
    if not os.path.isdir(path):
        return _from_file(path)
    drafts, others = [], []
    for file in _files(path, set()):
        try:
            drafts += _from_file(file)
        except NoEpisodes:
            others.append(str(file.relative_to(path)))
        except UserError as error:
            drafts.append(Draft(Episode("", "", [], str(file)), [str(error)]))
    if not drafts:
        raise UserError(f"{path} holds no episodes: no episode JSON, Parquet, {' or '.join(DATABASES)}.")
    if others:
        notice(f"{path}: passed over {len(others)} file(s) that hold no episodes: {few(others)}.")
    return _without_copies(drafts, path)


def _files(folder: Path, visited: set[Path]) -> Iterator[Path]:
    """In a fixed order. A capture is its database, whatever else lies beside it."""
    if folder.resolve() in visited:  # by way of a link
        return
    visited.add(folder.resolve())
    if database := next((folder / name for name in DATABASES if (folder / name).exists()), None):
        yield database
        return
    entries = sorted(path for path in folder.iterdir() if not path.name.startswith((".", "__MACOSX")))
    for path in entries:
        name = path.name.lower()
        if name.endswith(SUFFIXES) and not name.endswith("_summary.parquet") and not path.is_dir():
            yield path
    for path in filter(Path.is_dir, entries):
        yield from _files(path, visited)


def _from_file(path: Path) -> list[Draft]:
    start = b""
    if os.path.isfile(path):
        with open(path, "rb") as file:
            start = file.read(16)
    if start.startswith(b"SQLite format") or (path.name in DATABASES and path.exists()):
        return [read_capture(path)]
    is_parquet = start.startswith(b"PAR1") or path.suffix.lower() == ".parquet"
    records = parquet_records(path) if is_parquet else json_records(path)
    folder = path.parent.resolve()
    return [read_episode(record, str(path), place, folder) for place, record in enumerate(records, 1)]


def _without_copies(drafts: list[Draft], folder: Path) -> list[Draft]:
    """A folder may hold an episode in several files. The copy that says the most is kept."""
    kept: list[Draft] = []
    places: dict[tuple[object, ...], list[int]] = {}
    for draft in drafts:
        episode = draft.episode
        shots = [step.screenshot for step in episode.steps]
        key = (episode.id, *(shot.name if shot and is_stored(shot) else shot for shot in shots))
        alike = places.setdefault(key, [])
        rivals = [place for place in alike if shots and kept[place].episode.source != episode.source]
        twin = next((place for place in rivals if _agree(kept[place], draft)), None)
        if twin is not None:
            secret = _secret_steps(kept[twin]) + _secret_steps(draft)
            kept[twin] = replace(max(kept[twin], draft, key=_preference), secret_in_copies=secret)
            continue
        if same_goal := [place for place in rivals if kept[place].episode.goal == episode.goal]:
            other = kept[same_goal[0]].episode.source
            warn(f"episode {episode.id} differs between {other} and {episode.source}. Both are used.")
        alike.append(len(kept))
        kept.append(draft)
    if len(kept) < len(drafts):
        notice(
            f"{folder}: {len(kept)} episode(s), after leaving out {len(drafts) - len(kept)} copies of them."
        )
    return kept


def _secret_steps(draft: Draft) -> tuple[int | None, ...]:
    """One copy may be masked already, or be alone in naming a password field."""
    steps = draft.episode.steps
    hidden = [step.index for step in steps if step.action.text == HIDDEN]
    return *hidden, *password_steps(steps), *draft.secret_in_copies


def _agree(draft: Draft, rival: Draft) -> bool:
    """Whether they are the same wherever both say something. Parquet may have lost a key's modifiers."""
    secret = _secret_steps(draft) + _secret_steps(rival)
    one, other = masked(draft.episode, secret), masked(rival.episode, secret)
    if one.goal != other.goal:
        return False
    for a, b in zip((step.action for step in one.steps), (step.action for step in other.steps)):
        if UNREADABLE in (a, b):
            continue
        if a.type != b.type and {a.type, b.type} != {"key", "hotkey"}:
            return False
        if any(
            x not in (None, ()) and y not in (None, (), x) for x, y in zip(astuple(a)[1:], astuple(b)[1:])
        ):
            return False
    return True


def _preference(draft: Draft) -> tuple[int, ...]:
    """A copy with a fault wins, to be reported, unless it is Parquet, whose export may have caused that."""
    is_json = not draft.episode.source.lower().endswith(".parquet")
    values = (value for step in draft.episode.steps for value in (step.reasoning, *astuple(step.action)))
    detail = sum(value not in (None, ()) for value in values)
    return is_json and bool(draft.faults), not draft.faults, detail, is_json
