"""`minirlhf eval`: the base and its adapters answer the held-out prompts, on one set of base weights."""

import dataclasses
import json
import os
import time
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from minirlhf import __version__
from minirlhf.config import EvalConfig, PolicyConfig, TrainConfig
from minirlhf.config.loading import load_config, read_settings
from minirlhf.data.examples import Prompt
from minirlhf.errors import collected_warnings, notice, warn
from minirlhf.evaluation import report, tables
from minirlhf.evaluation.blind import BlindPlayer
from minirlhf.evaluation.candidates import Candidate, find_candidates, starting_points, with_stops
from minirlhf.evaluation.findings import flags, verdict
from minirlhf.evaluation.results import Answers, Comparison
from minirlhf.evaluation.runs import differing_settings
from minirlhf.evaluation.settings import eval_config, of_training
from minirlhf.evaluation.swap import name_of_results, swap_prompts, swap_results
from minirlhf.jobs.evaluation import load_evaluation
from minirlhf.records.folder import eval_folder, trained_adapter
from minirlhf.records.outputs import check_outputs, journal_path, write_outputs
from minirlhf.rewards.by_model import find_models, load_models
from minirlhf.rewards.combined import Rewards
from minirlhf.seeds import held_out_seeds
from minirlhf.spec import Spec, shared_keys
from minirlhf.turns.episodes import ReplaceResult
from minirlhf.turns.metrics import call_metrics, failure_warning

if TYPE_CHECKING:
    from minirlhf.policy import Policy

__all__ = ["EvalConfig", "evaluate"]

USAGE = """usage: minirlhf eval config.yaml [key=value ...]
       minirlhf eval --episodes PATH --adapter FOLDER --output DIR

Scores the base and each of `adapters` on the held-out prompts, and writes results.json, samples.jsonl
and report.html. Given a training config, it compares the base, sft_model_path and that run's adapter."""
FILES = ("results.json", "samples.jsonl", "report.html")
_RECORDED = (
    "num_generations",
    "temperature",
    "top_p",
    "top_k",
    "max_completion_length",
    "seed",
    "bootstrap_samples",
)

Rows = Iterable[Any]  # of dicts, or of GUI episodes
Functions = Sequence[Callable[..., Any]]


def evaluate(
    config: EvalConfig | TrainConfig, rows: Rows | None = None, rewards: Functions | None = None
) -> dict[str, Any]:
    """Writes the three files, and returns what results.json holds.

    If `rows` are the very rows that an adapter was trained from, only those that it held out are scored.
    """
    of_run = not isinstance(config, EvalConfig)
    with collected_warnings() as warnings:
        settled = config if isinstance(config, EvalConfig) else of_training(config)
        return _evaluate(settled, rows, rewards, of_run, warnings)[0]


def _evaluate(
    config: EvalConfig, rows: Rows | None, functions: Functions | None, of_run: bool, warnings: list[str]
) -> tuple[dict[str, Any], list[tables.Section]]:
    """`of_run` is true of a training config. `warnings` grows with every warning, up to the report."""
    if config.temperature == 0 and config.num_generations > 1:
        notice("At temperature 0 all completions are alike, so one is drawn. For pass@k, set a temperature.")
        config = dataclasses.replace(config, num_generations=1)
    config, loaded = load_evaluation(config, rows, functions)
    task, output = loaded.task, Path(config.output_dir).expanduser()
    if of_run and not config.adapters and not trained_adapter(output):
        warn(f"{config.output_dir} holds no trained adapter yet. Name others with adapters=FOLDER,FOLDER.")
    candidates = find_candidates(config, loaded.held_out, loaded.turns)
    candidates = [dataclasses.replace(c, format=task.prompt_format(c.format, config)) for c in candidates]
    folder = output / "eval" if of_run else eval_folder(output)
    paths = [folder / name for name in FILES]
    check_outputs("eval", paths, [config.dataset_path, config.eval_dataset_path, config.episodes_path])
    folder.mkdir(parents=True, exist_ok=True)

    starts = starting_points(config, candidates)
    answers = _answer(config, with_stops(candidates, starts), loaded.rewards, paths[1])
    if loaded.turns:
        loaded.turns.close()

    prompts = candidates[0].prompts
    asked = [prompt.row for prompt in prompts]
    player = BlindPlayer(loaded.rewards, prompts, candidates[0].format.tokenizer)
    blind = player.constants([text for own in answers.values() for text in own.texts])
    for policy in task.blind_policies(config, asked, loaded.train):
        blind += player.play(policy)
    clusters = task.clusters(config, asked)
    comparison = Comparison(config, answers, blind, clusters.of_rows)
    weights = {function.name: function.weight for function in loaded.rewards.functions}
    results = comparison.results(starts, task.groups(config, asked), weights)
    samples = list(comparison.samples(prompts))

    _add_set_up(results, config, candidates, answers, weights)
    results["left_out"] = loaded.left_out
    of_task = task.report(config, candidates, loaded.train, results, samples)
    results["warnings"] = list(dict.fromkeys(warnings))  # first among the flags, as they bear on every score
    results = {"verdict": verdict(results), "flags": [*results["warnings"], *flags(results)], **results}
    sections = list(tables.sections(results, clusters.unit, of_task))
    lines = "".join(json.dumps(sample, default=str) + "\n" for sample in samples)
    contents = json.dumps(results, indent=2) + "\n", lines, report.page(results, sections, samples)
    write_outputs("eval", dict(zip(paths, contents)))
    notice(f"Wrote results.json, samples.jsonl and report.html to {folder}")
    return results, sections


def _add_set_up(
    results: dict[str, Any],
    config: EvalConfig,
    candidates: list[Candidate],
    answers: dict[str, Answers],
    weights: dict[str, float],
) -> None:
    """Adds the entries of results.json that say how the evaluation was run."""
    first = candidates[0]
    results["data"] = list(dict.fromkeys(prompt.row.source.removesuffix(" line") for prompt in first.prompts))
    results["base"] = first.source.base
    results["settings"] = {key: getattr(config, key) for key in _RECORDED}
    results["settings"] |= {"use_4bit": first.source.nf4, "reward_weights": weights, "minirlhf": __version__}
    results["run_differences"] = differing_settings({c.name: c.adapter for c in candidates if c.adapter})
    for candidate in candidates:
        figures = results["models"][candidate.name]
        figures |= {"adapter": candidate.adapter, "prompt_format": candidate.format.describe()}
        if transcripts := answers[candidate.name].transcripts:
            figures["tools"] = call_metrics(transcripts)
            if failing := failure_warning(transcripts):
                warn(f"{candidate.name}: {failing}")


def _answer(
    config: EvalConfig, candidates: list[Candidate], rewards: Rewards, output: Path
) -> dict[str, Answers]:
    """Returns each model's scored completions, with those of its swap control."""
    from minirlhf.policy import Policy  # torch is slow to import, so every check comes first

    swaps = [swap_prompts(c, config) if config.swap_control else (c.prompts, []) for c in candidates]
    batches = [prompts for c, (swapped, _) in zip(candidates, swaps) for prompts in (c.prompts, swapped)]
    longest = max(batches, key=lambda prompts: max(len(prompt.ids) for prompt in prompts))
    frozen = sum(candidate.source.adapter_parameters for candidate in candidates if candidate.adapter)
    specs = [_spec(config, candidate) for candidate in candidates]
    models = find_models(rewards, specs[0].source)
    first = Policy(specs[0].for_sampling([prompt.ids for prompt in longest], frozen, [*models.values()]))
    load_models(models, first)
    policies = [first, *map(first.with_adapter, specs[1:])]
    answers = {}
    for candidate, policy, (swapped_prompts, parts) in zip(candidates, policies, swaps):
        start = time.perf_counter()
        ask = partial(_ask, policy, candidate, rewards, journal_path(output))
        own = ask(candidate.prompts, None)
        replace_result = swap_results(own, candidate.prompts, config.seed) if config.swap_control else None
        if replace_result:
            parts.append(name_of_results(own))
        if parts:
            swapped = ask(swapped_prompts, replace_result)
            own = dataclasses.replace(own, swapped=swapped, what_was_swapped=" and ".join(parts))
        answers[candidate.name] = own
        count = f"{len(own.texts)} completions" + ", and as many for the swap control," * bool(parts)
        notice(f"{candidate.name}: {count} in {time.perf_counter() - start:.1f} s")
    return answers


def _spec(config: EvalConfig, candidate: Candidate) -> Spec:
    unset: dict[str, Any] = {key: value for key, value in candidate.stops.items() if not getattr(config, key)}
    settings = dataclasses.replace(shared_keys(PolicyConfig, config), **unset)
    source = dataclasses.replace(candidate.source, adapter=candidate.adapter)
    return Spec(settings, source, candidate.format, candidate.turns)


def _ask(
    policy: "Policy",
    candidate: Candidate,
    rewards: Rewards,
    journal: Path | None,
    shown: list[Prompt],
    replace_result: ReplaceResult | None,
) -> Answers:
    """Returns one model's completions of the `shown` prompts, scored as answers to its own."""
    seeds = held_out_seeds(policy.config.seed, len(shown))
    groups = policy.sample(shown, seed=seeds, journal=journal, replace_result=replace_result)
    samples = [sample for group in groups for sample in group]
    prompts = [one.episode or prompt for group, prompt in zip(groups, candidate.prompts) for one in group]
    texts = [sample.text for sample in samples]
    scores = rewards.score(prompts, texts, [sample.scored_ids for sample in samples])
    lengths, truncated = [sample.length for sample in samples], [sample.truncated for sample in samples]
    episodes = [sample.episode for sample in samples if sample.episode]
    transcripts, chats = [one.transcript for one in episodes], [one.prompt for one in episodes]
    return Answers(texts, scores, lengths, truncated, transcripts, chats)


def main(argv: Sequence[str]) -> None:
    if os.environ.get("LOCAL_RANK") and os.environ.get("RANK", "0") != "0":
        return  # under torchrun, the first process evaluates alone
    if "-h" in argv or "--help" in argv:
        load_config(EvalConfig, argv, usage=USAGE)
    with collected_warnings() as warnings:
        config, of_run = eval_config(read_settings(argv))
        print(tables.terminal(*_evaluate(config, None, None, of_run, warnings)))


if __name__ == "__main__":
    from minirlhf.__main__ import main as command

    command("eval")
