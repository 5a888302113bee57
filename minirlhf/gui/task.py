"""GUI episodes as a task: each step is a row, and the reward compares an action with the recorded one."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from minirlhf.config import EpisodeConfig, EvalConfig, ModelConfig, TaskConfig
from minirlhf.data.chat import Message
from minirlhf.data.prompts import PromptFormat
from minirlhf.data.row import Row
from minirlhf.data.source import Source
from minirlhf.data.split import Split
from minirlhf.errors import UserError
from minirlhf.evaluation.candidates import Candidate
from minirlhf.evaluation.tables import Section, by_model
from minirlhf.gui import actions, evaluation, scoring, screens, training
from minirlhf.gui.episode import Action
from minirlhf.gui.rows import next_step_chat
from minirlhf.rewards.builtin import BUILT_IN, Judge, Splits
from minirlhf.rewards.score import Score
from minirlhf.task import Clusters, Config, Task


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


class GuiTask(Task):
    built_in_rewards = BUILT_IN | {"action": _action_reward}
    default_rewards = ("action",)

    def settle(self, config: Config, source: Source | None = None) -> Config:
        assert isinstance(config, EpisodeConfig)
        return training.settle(config, source)

    def settle_evaluation(self, config: EvalConfig) -> EvalConfig:
        return evaluation.settle(config)

    def prompt_format(self, format: PromptFormat, config: ModelConfig) -> PromptFormat:
        return training.with_action_mode(format, config)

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
        evaluation.add_actions(config, candidates, results, samples)
        metrics = by_model(results["models"], lambda figures: figures["actions"])
        return [
            Section("Actions", evaluation.describe_episodes(results), [metrics]),
            *screens.sections(samples),
        ]
