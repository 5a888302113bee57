"""`minirlhf generate`: completions of one prompt or of a file of them, from a model or an adapter.

`generate` loads the model for one call. `load` keeps it, for a notebook, an agent or `minirlhf chat`.
"""

import json
import sys
from collections.abc import Container, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from minirlhf.config import GenerateConfig, ModelConfig
from minirlhf.config.loading import read_settings
from minirlhf.data.dataset import read_dataset
from minirlhf.data.generation import STOP_KEYS
from minirlhf.data.rows import Row, as_rows
from minirlhf.errors import UserError, notice
from minirlhf.jobs.answering import for_loading, from_any_stage, from_command_line
from minirlhf.loaded import LoadedModel, as_response
from minirlhf.records.outputs import check_outputs, journal_path, write_outputs
from minirlhf.seeds import held_out_seeds
from minirlhf.spec import Model, Spec

__all__ = ["GenerateConfig", "generate", "load"]

USAGE = """\
usage: minirlhf generate [config.yaml] --model NAME (--prompt TEXT | --dataset FILE) [key=value ...]

--model may be an adapter. One prompt's completions are printed as text. A file's rows come out as
JSON Lines, each with `completion` and `truncated` added."""


def load(model: Model, **settings: Any) -> LoadedModel:
    """Returns a model that keeps its weights, with `generate` and, for a GUI adapter, `act`.

    `model` is a run's folder, an adapter, a model, or any stage's config. `settings` are config keys.
    """
    config = for_loading(model, settings)
    return LoadedModel(config, Spec.find(config, _typed_stops(config, settings)))


def generate(config: ModelConfig, rows: Iterable[Mapping[str, Any]] | None = None) -> list[dict[str, Any]]:
    """Returns each row `num_generations` times, with a completion, and writes them to any `output_path`.

    A training stage's config stands for the adapter in its `output_dir`.
    """
    return _generate(from_any_stage(config), rows, typed=())


def _generate(
    config: GenerateConfig, rows: Iterable[Mapping[str, Any]] | None, typed: Container[str]
) -> list[dict[str, Any]]:
    if rows is None and config.prompt is not None:
        rows = [{config.prompt_column: config.prompt}]
    if rows is None and not config.dataset_path:
        raise UserError("there is nothing to complete. Pass --prompt TEXT or --dataset FILE.")
    table = read_dataset(config) if rows is None else as_rows(rows)
    output = Path(config.output_path).expanduser() if config.output_path else None
    if output:
        check_outputs("generate", [output], [config.dataset_path])
    spec = Spec.find(config, _typed_stops(config, typed), table)
    prompts = spec.encode(table)
    kept_as = _free_names(table, ["completion", "truncated", *(["turns"] if spec.turns else [])])

    from minirlhf.policy import Policy  # torch is slow to import, so every check comes first

    policy = Policy(spec.for_sampling([prompt.ids for prompt in prompts], spec.source.adapter_parameters))
    seeds = held_out_seeds(config.seed, len(prompts))
    groups = policy.sample(prompts, seed=seeds, journal=output and journal_path(output))
    results: list[dict[str, Any]] = []
    for prompt, group in zip(prompts, groups):
        row = {kept_as.get(column, column): value for column, value in prompt.row.items()}
        for sample in group:
            response = as_response(spec.format, sample)
            turns = {"turns": response.turns} if spec.turns else {}
            results.append(row | {"completion": response.text, "truncated": response.truncated} | turns)
    if cut := sum(result["truncated"] for result in results):
        notice(f"{cut} of {len(results)} completions reached max_completion_length.")
    if output:
        write_outputs("generate", {output: _json_lines(results)})
    return results


def _typed_stops(config: GenerateConfig, typed: Container[str]) -> dict[str, Any]:
    """An empty list stands for the stops of training, unless the user has typed it."""
    return {key: getattr(config, key) for key in STOP_KEYS if key in typed}


def _free_names(rows: Sequence[Row], added: Sequence[str]) -> dict[str, str]:
    """Returns new names for the columns that a result would overwrite, and announces them."""
    columns = {column for row in rows for column in row}
    names = {column: column for column in added if column in columns}
    for column in names:
        while names[column] in columns:
            names[column] = f"original_{names[column]}"
        notice(f"The rows' own `{column}` is kept as `{names[column]}`.")
    return names


def _json_lines(results: list[dict[str, Any]]) -> str:
    return "".join(json.dumps(result, default=str) + "\n" for result in results)


def main(argv: Sequence[str]) -> None:
    config = from_command_line(argv, USAGE)
    results = _generate(config, None, read_settings(argv, {"output": "output_path"}))
    if config.output_path:
        notice(f"Wrote {len(results)} completions to {config.output_path}")
    elif config.prompt is None:
        sys.stdout.write(_json_lines(results))
    else:
        print("\n-----\n".join(result["completion"] for result in results))


if __name__ == "__main__":
    from minirlhf.__main__ import main as command

    command("generate")
