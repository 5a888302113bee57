"""Which models an evaluation compares, and how each is prompted. Reads no weights."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from minirlhf.config import EvalConfig
from minirlhf.data.examples import Prompt, encode_prompts
from minirlhf.data.generation import Stops
from minirlhf.data.hub import model_folder
from minirlhf.data.prompts import PromptFormat, choose_format
from minirlhf.data.rows import Row
from minirlhf.data.source import Source, find_source
from minirlhf.errors import UserError, notice, warn
from minirlhf.evaluation.findings import BASE, RESERVED
from minirlhf.evaluation.runs import has_checksum, run_settings, starting_adapter
from minirlhf.files import read_optional_json
from minirlhf.records.folder import trained_adapter
from minirlhf.spec import trained_stops
from minirlhf.turns.episodes import Turns


@dataclass(frozen=True)
class Candidate:
    name: str
    adapter: str | None
    source: Source
    format: PromptFormat
    prompts: list[Prompt]  # of the same rows, for every candidate
    turns: Turns | None = None  # the tools and environments, if there are any
    stops: Stops = field(default_factory=dict)  # where its answers end, unless the config says


def find_candidates(config: EvalConfig, rows: Sequence[Row], turns: Turns | None = None) -> list[Candidate]:
    """The base, then each adapter. They share the first one's base weights."""
    base, sources = _sources(config)
    encode = turns.encode if turns else encode_prompts
    found = []
    for name, source in sources.items():
        format = choose_format(source.tokenizer, config, source.inherited, rows, config.prompt_column)
        found.append(Candidate(name, source.adapter, source, format, encode(rows, format, config), turns))
        base.check_ids((prompt.ids for prompt in found[-1].prompts), name)
    if config.include_base and BASE not in sources:
        found.insert(0, replace(found[0], name=BASE, adapter=None))
    # max_prompt_length may turn a row away in one format only; a paired comparison needs it in all.
    kept = set.intersection(*({id(prompt.row) for prompt in candidate.prompts} for candidate in found))
    if not kept:
        raise UserError("No prompt fits max_prompt_length in every adapter's format. Raise it.")
    return [replace(c, prompts=[prompt for prompt in c.prompts if id(prompt.row) in kept]) for c in found]


def starting_points(config: EvalConfig, candidates: Sequence[Candidate]) -> dict[str, str | None]:
    """Returns the name of the model that each adapter was trained from; None if that is no candidate."""
    adapters = {c.name: (c.adapter, c.source.stages) for c in candidates if c.adapter}

    def start(adapter: str, stages: list[dict[str, Any]]) -> str | None:
        others = {name: pair for name, pair in adapters.items() if pair[0] != adapter}
        if "sft_model_path" in (recorded := run_settings(adapter)):
            if not (checksum := recorded["sft_model_path"]):
                return BASE
            same = (n for n, (folder, _) in others.items() if has_checksum(model_folder(folder), checksum))
            return next(same, None)
        if len(stages) > 1:  # away from its run, an adapter still lists the stages behind it
            return next((name for name, (_, earlier) in others.items() if earlier == stages[:-1]), None)
        given = config.sft_model_path  # all that is known of another program's adapter
        return next((name for name, (folder, _) in others.items() if given and _same(folder, given)), BASE)

    return {name: start(*pair) for name, pair in adapters.items()}


def with_stops(candidates: Sequence[Candidate], starts: Mapping[str, str | None]) -> list[Candidate]:
    """Returns the candidates, each with the stops of its own training, or else those of a later stage.

    So a model that had no stops does not lose to its successor merely by running on.
    """
    trained = [c for c in candidates if c.adapter == c.source.adapter]  # the base may borrow a source
    stops = {c.name: own for c in trained if (own := trained_stops(c.source))}
    for name, own in list(stops.items()):
        while (name := starts.get(name) or BASE) not in stops:
            stops[name] = own
    return [replace(c, stops=stops.get(c.name, {})) for c in candidates]


def _sources(config: EvalConfig) -> tuple[Source, dict[str, Source]]:
    named = named_adapters(config)
    start = config.sft_model_path or (None if config.model_name else next(iter(named.values()), None))
    first = find_source(config.model_name, start, config.use_4bit)
    starts = map(starting_adapter, list(named.values()) if config.include_base else [])
    for earlier in filter(None, [first.adapter, *starts]):
        if not any(_same(earlier, folder) for folder in named.values()):
            named = {_free(_stage(earlier), earlier, named): earlier, **named}
    sources = {}
    for name, folder in named.items():
        if name in RESERVED or not name.strip():
            raise UserError(f"adapters: the name '{name}' is reserved. Give {folder} another.")
        known = first.adapter and _same(first.adapter, folder)
        sources[name] = first if known else find_source(first.base, folder, config.use_4bit)
        if sources[name].adapter is None:
            raise UserError(f"adapters: {folder} is a full model, not an adapter. Set it as model_name.")
    if not sources and not config.include_base:
        raise UserError("There is nothing to evaluate: include_base is false and no adapter was found.")
    base = next(iter(sources.values()), first)
    if len({source.nf4 for source in sources.values()}) > 1:
        warn(f"only some adapters were trained in 4 bits; all run with use_4bit={str(base.nf4).lower()}.")
    return base, sources or {BASE: first}


def named_adapters(config: EvalConfig) -> dict[str, str]:
    if isinstance(config.adapters, dict) and config.adapters:
        return dict(config.adapters)
    named: dict[str, str] = {}
    for folder in config.adapters:
        if any(_same(folder, other) for other in named.values()):
            raise UserError(f"adapters lists {folder} twice. Keep one.")
        named[_free(Path(folder).absolute().name, folder, named)] = folder
    if not named and (trained := trained_adapter(Path(config.output_dir).expanduser())):
        final = trained == Path(config.output_dir).expanduser()
        notice(f"Evaluating the {'final' if final else 'unfinished'} adapter in {trained}.")
        named[_free(_stage(config.output_dir), str(trained), named)] = str(trained)
    return named


def _stage(folder: str) -> str:
    """sft, dpo or grpo if the folder is one of our runs, else its name."""
    path = Path(folder).expanduser().absolute()
    stage = read_optional_json(path / "run.json").get("stage")
    return str(stage or path.name)


def _free(name: str, folder: str, taken: dict[str, str]) -> str:
    """`name`, or as much of the folder's path as tells it from the others."""
    parts = Path(folder).expanduser().absolute().parts
    options = (name, *("/".join(parts[-count:]) for count in range(1, len(parts))))
    return next((option for option in options if option not in (*RESERVED, *taken)), folder)


def _same(first: str, second: str) -> bool:
    return Path(first).expanduser().resolve() == Path(second).expanduser().resolve()
