"""`minirlhf eval`: the base and its adapters answer the held-out prompts, on one set of base weights."""

import dataclasses
import json
import os
import tempfile
import time
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from minirlhf import __version__
from minirlhf.config import EvalConfig, PolicyConfig, TrainConfig
from minirlhf.config.loading import load_config, read_settings
from minirlhf.config.types import field_types
from minirlhf.data.examples import Prompt
from minirlhf.errors import UserError, collected_warnings, notice, warn
from minirlhf.evaluation import charts, report, tables
from minirlhf.evaluation.blind import play_blind
from minirlhf.evaluation.candidates import (
    Candidate,
    find_candidates,
    starting_point,
    with_swapped_prompts,
)
from minirlhf.evaluation.findings import add_warnings
from minirlhf.evaluation.results import Answers, Comparison
from minirlhf.evaluation.runs import differing_settings
from minirlhf.evaluation.settings import eval_config
from minirlhf.evaluation.summary import constant_scores
from minirlhf.evaluation.swap import name_of_results, swap_results
from minirlhf.files import write_atomically
from minirlhf.jobs.evaluation import load_evaluation
from minirlhf.jobs.tasks import choose_task
from minirlhf.records.folder import trained_adapter
from minirlhf.records.journals import journal_path, remove_journal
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
_RUN_FILES = ("run.json", "metrics.jsonl", "adapter_config.json", "config.json", ".lock")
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
    with collected_warnings() as warnings:
        if isinstance(config, EvalConfig):
            return _evaluate(config, rows, rewards, False, warnings)
        shared = {key: getattr(config, key) for key in field_types(EvalConfig) if hasattr(config, key)}
        shared |= {"num_generations": 1, "temperature": getattr(config, "eval_temperature", 0.0)}
        return _evaluate(EvalConfig(**shared), rows, rewards, True, warnings)


def _evaluate(
    config: EvalConfig, rows: Rows | None, functions: Functions | None, of_run: bool, warnings: list[str]
) -> dict[str, Any]:
    """`of_run` is true of a training config. `warnings` grows with every warning, up to the report."""
    if config.temperature == 0 and config.num_generations > 1:
        notice("At temperature 0 all completions are alike, so one is drawn. For pass@k, set a temperature.")
        config = dataclasses.replace(config, num_generations=1)
    # The default folder is everybody's, so only a training config can mean the run in it.
    with_run = of_run or config.output_dir != EvalConfig.output_dir
    config, loaded = load_evaluation(config, rows, functions, with_run)
    task = loaded.task
    if of_run and not config.adapters and not trained_adapter(Path(config.output_dir).expanduser()):
        warn(f"{config.output_dir} holds no trained adapter yet. Name others with adapters=FOLDER,FOLDER.")
    candidates = find_candidates(config, loaded.held_out, with_run, loaded.turns)
    candidates = [dataclasses.replace(c, format=task.prompt_format(c.format, config)) for c in candidates]
    if config.swap_control:
        candidates = [with_swapped_prompts(candidate, config) for candidate in candidates]
    folder = _output_folder(config, of_run)

    answers = _answer(config, candidates, loaded.rewards, folder / "samples.jsonl")

    prompts, tokenizer = candidates[0].prompts, candidates[0].format.tokenizer
    asked = [prompt.row for prompt in prompts]
    texts = [text for model in answers.values() for text in model.texts]
    constants = constant_scores(loaded.rewards, prompts, texts, tokenizer)
    policies = task.blind_policies(config, asked, loaded.train)
    blind = [
        played for policy in policies for played in play_blind(policy, loaded.rewards, prompts, tokenizer)
    ]
    clusters = task.clusters(config, asked)
    comparison = Comparison(config, answers, constants, clusters.of_rows, blind)

    results = comparison.results(start=starting_point(config, candidates))
    samples = list(comparison.samples(prompts))
    results |= _set_up(config, candidates, loaded.rewards)
    for candidate in candidates:
        figures = results["models"][candidate.name]
        figures |= {"adapter": candidate.adapter, "prompt_format": candidate.format.describe()}
        if transcripts := answers[candidate.name].transcripts:
            figures["tools"] = call_metrics(transcripts)
            if failing := failure_warning(transcripts):
                warn(f"{candidate.name}: {failing}")
    task.extend_results(config, candidates, results, samples)
    curves = {c.name: charts.read_curves(Path(c.adapter)) for c in candidates if c.adapter}
    add_warnings(results, warnings)

    write_atomically(folder / "samples.jsonl", "".join(json.dumps(s, default=str) + "\n" for s in samples))
    write_atomically(folder / "results.json", json.dumps(results, indent=2) + "\n")
    page = report.render(results, samples, curves, task.page_section(results, samples), clusters.unit)
    write_atomically(folder / "report.html", page)
    remove_journal(folder / "samples.jsonl")
    notice(f"Wrote results.json, samples.jsonl and report.html to {folder}")
    return results


def _set_up(config: EvalConfig, candidates: list[Candidate], rewards: Rewards) -> dict[str, Any]:
    """Returns the entries of results.json that say how the evaluation was run."""
    first = candidates[0]
    settings = {key: getattr(config, key) for key in _RECORDED} | {
        "use_4bit": first.source.nf4,
        "reward_weights": {function.name: function.weight for function in rewards.functions},
        "minirlhf": __version__,
    }
    return {
        "data": list(dict.fromkeys(prompt.row.source.removesuffix(" line") for prompt in first.prompts)),
        "base": first.source.base,
        "settings": settings,
        "run_differences": differing_settings({c.name: c.adapter for c in candidates if c.adapter}),
    }


def _answer(
    config: EvalConfig, candidates: list[Candidate], rewards: Rewards, output: Path
) -> dict[str, Answers]:
    """Returns each model's scored completions, with those of its swap control."""
    from minirlhf.policy import Policy  # torch is slow to import, so every check comes first

    batches = [prompts for c in candidates for prompts in (c.prompts, c.swapped_prompts) if prompts]
    longest = max(batches, key=lambda prompts: max(len(prompt.ids) for prompt in prompts))
    ranks = sum(candidate.source.adapter_rank for candidate in candidates if candidate.adapter)
    settings = shared_keys(PolicyConfig, config)
    specs = [
        Spec(settings, dataclasses.replace(c.source, adapter=c.adapter), c.format, c.turns)
        for c in candidates
    ]
    first = Policy(specs[0].for_sampling([prompt.ids for prompt in longest], ranks))
    policies = [first, *map(first.with_adapter, specs[1:])]
    answers = {}
    for candidate, policy in zip(candidates, policies):
        start = time.perf_counter()
        ask = partial(_ask, policy, candidate, rewards, journal_path(output))
        own = ask(candidate.prompts, None)
        replace_result = swap_results(own, candidate.prompts, config.seed) if config.swap_control else None
        if parts := candidate.swapped_parts + [name_of_results(own)] * bool(replace_result):
            swapped = ask(candidate.swapped_prompts or candidate.prompts, replace_result)
            own = dataclasses.replace(own, swapped=swapped, what_was_swapped=" and ".join(parts))
        answers[candidate.name] = own
        count = f"{len(own.texts)} completions" + ", and as many for the swap control," * bool(parts)
        notice(f"{candidate.name}: {count} in {time.perf_counter() - start:.1f} s")
    return answers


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
    prompts = [
        sample.episode or prompt for group, prompt in zip(groups, candidate.prompts) for sample in group
    ]
    texts = [sample.text for sample in samples]
    scores = rewards.score(prompts, texts, [sample.scored_ids for sample in samples])
    episodes = [sample.episode for sample in samples if sample.episode]
    return Answers(
        texts,
        scores,
        [sample.length for sample in samples],
        [sample.truncated for sample in samples],
        [episode.transcript for episode in episodes],
        [episode.prompt for episode in episodes],
    )


def _output_folder(config: EvalConfig, of_run: bool) -> Path:
    """Never a run's or a model's own folder. It is tried now, not after the generation."""
    folder = Path(config.output_dir).expanduser()
    if of_run or any((folder / name).exists() for name in _RUN_FILES):
        folder /= "eval"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise UserError(f"output_dir: cannot write to {folder}: {error.strerror}. Choose another.") from None
    return folder


def main(argv: Sequence[str]) -> None:
    if os.environ.get("LOCAL_RANK") and os.environ.get("RANK", "0") != "0":
        return  # under torchrun, the first process evaluates alone
    if "-h" in argv or "--help" in argv:
        load_config(EvalConfig, argv, usage=USAGE)
    with collected_warnings() as warnings:
        config, of_run = eval_config(read_settings(argv))
        results = _evaluate(config, None, None, of_run, warnings)
    print(tables.terminal(results, choose_task(config).terminal_section(results)))


if __name__ == "__main__":
    from minirlhf.__main__ import main as command

    command("eval")
