"""GUI episodes as a task: each step is a row, and the reward compares an action with the recorded one."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

from minirlhf.config import EPISODE_MODEL, EpisodeConfig, EvalConfig, ModelConfig, SFTConfig, TaskConfig
from minirlhf.data.chat import Message
from minirlhf.data.prompts import PromptFormat
from minirlhf.data.row import Row
from minirlhf.data.source import Source, stage_settings
from minirlhf.data.split import Split
from minirlhf.errors import UserError, warn
from minirlhf.evaluation.candidates import Candidate, named_adapters
from minirlhf.evaluation.tables import Section
from minirlhf.gui import actions, report, scoring, training
from minirlhf.gui.episode import Action
from minirlhf.gui.rows import next_step_chat
from minirlhf.rewards.builtin import BUILT_IN, Judge, Splits
from minirlhf.rewards.score import Score
from minirlhf.task import Clusters, Config, Task

FIRST_MAX_LENGTH = 32768  # what release 0.1.0 made of max_length's default, for episodes
MODES = {False: "coordinates", True: "Set-of-Marks"}


def _action_reward(config: TaskConfig, splits: Splits) -> Judge:
    use_som = bool(config.use_som)

    def judge(row: Row, text: str, ids: Sequence[int]) -> Score:
        verdict = scoring.judge(row, text, use_som)
        label = actions.format_action(verdict.true, use_som)
        return Score(
            verdict.reward,
            reasons={"action": f"{verdict.mistake or 'right'}; expected {label:.80}"},
            correct=verdict.mistake is None,
            answer=actions.as_written(verdict.predicted, use_som) if verdict.predicted else None,
            label=label,
            kind=verdict.true.type,
            metrics=verdict.figures,
        )

    return judge


@dataclass(frozen=True)
class _EpisodeFormat(PromptFormat):
    """A format that also saves the action mode with the adapter."""

    use_som: bool = False

    def describe(self) -> str:
        return f"Each step is a chat about its screenshot; actions are by {MODES[self.use_som]}."

    def settings(self) -> dict[str, Any]:
        return super().settings() | {"use_som": self.use_som}


def _as_trained(config: Config, stages: dict[str, dict[str, Any]]) -> Config:
    """Returns the config with the action mode and system prompt of these stages, where it sets none."""
    assert isinstance(config, EpisodeConfig)
    modes = {
        name: bool(saved["use_som"]) for name, saved in stages.items() if saved.get("use_som") is not None
    }
    if config.use_som is None and len(set(modes.values())) > 1:
        listed = ", ".join(f"{name} by {MODES[mode]}" for name, mode in modes.items())
        raise UserError(
            f"The adapters act in different modes: {listed}. Evaluate them apart, or set use_som."
        )
    use_som = any(modes.values()) if config.use_som is None else config.use_som
    for name, mode in modes.items():
        if mode != use_som:
            warn(f"{name} was trained to act by {MODES[mode]}, but use_som asks it for {MODES[use_som]}.")
    # Another task's or mode's system prompt would hide the grammar.
    systems = {stages[name].get("system_prompt") for name, mode in modes.items() if mode == use_som}
    if config.system_prompt is None and len(systems) > 1:
        raise UserError("The adapters were trained with different system prompts. Evaluate them apart.")
    system = next(iter(systems), None) if config.system_prompt is None else config.system_prompt
    return replace(config, use_som=use_som, system_prompt=system)


class GuiTask(Task):
    built_in_rewards = BUILT_IN | {"action": _action_reward}
    default_rewards = ("action",)

    def settle(self, config: Config, source: Source | None = None) -> Config:
        if not (config.model_name or config.sft_model_path):
            config = replace(config, model_name=EPISODE_MODEL)
        if isinstance(config, SFTConfig) and config.data_version == 1 and config.max_length in (None, 1024):
            config = replace(config, max_length=FIRST_MAX_LENGTH)
        start = config.sft_model_path or config.model_name
        return _as_trained(config, {start: source.inherited if source else stage_settings(start)})

    def settle_evaluation(self, config: EvalConfig) -> EvalConfig:
        named = named_adapters(config)
        adapters = [*filter(None, [config.sft_model_path, *named.values()])]
        if not (config.model_name or adapters):
            config = replace(config, model_name=EPISODE_MODEL)
        stages = {name: stage_settings(name) for name in filter(None, [config.model_name, *adapters])}
        settled = _as_trained(replace(config, adapters=named), stages)
        for name, saved in stages.items():
            if config.use_som is None and saved.get("use_som") is None and (saved or name in adapters):
                mode = MODES[bool(settled.use_som)]
                warn(f"{name} records no action mode, and is asked for {mode}. use_som chooses.")
        return settled

    def prompt_format(self, format: PromptFormat, config: ModelConfig) -> PromptFormat:
        values = {field.name: getattr(format, field.name) for field in fields(format)}
        values |= {"system_prompt": config.system_prompt, "use_som": bool(getattr(config, "use_som", False))}
        return _EpisodeFormat(**values)

    def examples(self, config: Any, given: Iterable[Any] | None, given_held_out: Any = None) -> Split:
        return training.episode_rows(config, given, given_held_out)

    prompts = examples  # a step's row has both its prompt and its answer

    def describe(self, train: Sequence[Row], held_out: Sequence[Row]) -> str:
        episodes = [len({row["episode"] for row in rows}) for rows in (train, held_out)]
        counts = Counter(row["action"]["type"] for row in train).most_common()
        kinds = ", ".join(f"{kind} {count}" for kind, count in counts)
        return f"Episodes: {episodes[0]}, and {episodes[1]} held out\nActions: {kinds}\n"

    def action_prompt(self, goal: str, history: Sequence[Any], source: Source) -> list[Message]:
        trained = source.inherited
        return next_step_chat(goal, history, bool(trained["use_som"]), trained.get("system_prompt"))

    def read_action(self, reply: str) -> Action:
        action = actions.parse_reply(reply)
        if action is None:
            raise UserError(f"the model's reply holds no readable action: {reply!r:.300}. Train it further.")
        return action

    def clusters(self, config: EvalConfig, rows: Sequence[Row]) -> Clusters:
        return Clusters("episode", [row["episode"] for row in rows])

    def report(
        self,
        config: EvalConfig,
        candidates: Sequence[Candidate],
        trained: Sequence[Row],
        results: dict[str, Any],
        samples: Sequence[dict[str, Any]],
    ) -> list[Section]:
        rows = [prompt.row for prompt in candidates[0].prompts]
        return [report.add_actions(config, rows, results, samples), *report.drawn_clicks(samples)]
