"""What an evaluation on GUI episodes adds: its action mode, its metrics, and each step's actions."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import Any

from minirlhf.config import EPISODE_MODEL, EvalConfig
from minirlhf.data.row import Row
from minirlhf.data.source import stage_settings
from minirlhf.errors import UserError, notice, warn
from minirlhf.evaluation.candidates import Candidate, named_adapters
from minirlhf.gui.actions import as_written, format_action
from minirlhf.gui.episode import CLICKS
from minirlhf.gui.scoring import action_metrics, judge
from minirlhf.gui.training import MODES


def settle(config: EvalConfig) -> EvalConfig:
    """The config with the action mode and system prompt that its adapters were trained with."""
    named = named_adapters(config)
    if not (config.model_name or config.sft_model_path or named):
        config = replace(config, model_name=EPISODE_MODEL)
    adapters = [*filter(None, [config.sft_model_path, *named.values()])]
    stages = {name: stage_settings(name) for name in filter(None, [config.model_name, *adapters])}
    modes = {
        name: bool(saved["use_som"]) for name, saved in stages.items() if saved.get("use_som") is not None
    }
    use_som = config.use_som
    if use_som is None:
        if len(set(modes.values())) > 1:
            listed = ", ".join(f"{name} by {MODES[mode]}" for name, mode in modes.items())
            raise UserError(
                f"The adapters act in different modes: {listed}. Evaluate them apart, or set use_som."
            )
        use_som = any(modes.values())
        if use_som:
            notice(f"Actions are by {MODES[True]}, as in training.")
        for name, saved in stages.items():
            if name not in modes and (saved or name in adapters):
                warn(f"{name} records no action mode, and is asked for {MODES[use_som]}. use_som chooses.")
    for name, mode in modes.items():
        if mode != use_som:
            warn(f"{name} was trained to act by {MODES[mode]}, but use_som asks it for {MODES[use_som]}.")
    systems = {stages[name].get("system_prompt") for name, mode in modes.items() if mode == use_som}
    if config.system_prompt is None and len(systems) > 1:
        raise UserError("The adapters were trained with different system prompts. Evaluate them apart.")
    system = next(iter(systems), None) if config.system_prompt is None else config.system_prompt
    return replace(config, adapters=named, use_som=use_som, system_prompt=system)


def add_actions(
    config: EvalConfig,
    candidates: Sequence[Candidate],
    results: dict[str, Any],
    samples: Sequence[dict[str, Any]],
) -> None:
    """Extend results.json and samples.jsonl, whichever rewards scored the replies."""
    use_som = bool(config.use_som)
    rows = [prompt.row for prompt in candidates[0].prompts]
    for candidate in candidates:
        own = [sample for sample in samples if sample["model"] == candidate.name]
        verdicts = [judge(rows[sample["question"]], sample["completion"], use_som) for sample in own]
        results["models"][candidate.name]["actions"] = action_metrics(rows, verdicts, config.num_generations)
        for sample, verdict in zip(own, verdicts):
            predicted = verdict.predicted
            sample["step"] = _place(rows[sample["question"]]) | {
                "true": asdict(verdict.true),
                "true_text": format_action(verdict.true, use_som),
                "predicted": predicted and asdict(predicted),
                "predicted_text": predicted and as_written(predicted, use_som),
                "mistake": verdict.mistake,
            }
    steps = {row["episode"]: row["episode_steps"] for row in rows}
    if missing := sum(steps.values()) - len(rows):
        warn(f"{missing} steps are too long or were trained on, so their episodes cannot succeed.")
    clicks = sum(row["action"]["type"] in CLICKS for row in rows)
    results["episodes"] = {"count": len(steps), "steps": len(rows), "clicks": clicks, "use_som": use_som}
    results["data"] = list(dict.fromkeys(row.source.partition(", episode ")[0] for row in rows))


def _place(row: Row) -> dict[str, Any]:
    return {
        "episode_id": row["episode_id"],
        "index": row["step"],
        "goal": row["goal"],
        "screenshot": row["images"][0],
    }


def describe_episodes(results: dict[str, Any]) -> str:
    counts = results["episodes"]
    return (
        f"Episodes: {counts['count']}. Steps: {counts['steps']}. Clicks: {counts['clicks']}. Actions are by "
        f"{'mark number' if counts['use_som'] else 'coordinates'}, and each step is given the true history."
    )
