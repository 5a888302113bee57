"""The `judge` reward: a model's chance of saying yes to each of some criteria, as a weighted mean.

    chance = P(yes) / (P(yes) + P(no)),  at the first token of the judge's reply

Nothing is sampled or parsed. A criterion with a negative weight counts its chance of no.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence

from minirlhf.config import TaskConfig
from minirlhf.data.beside import Beside, find_beside
from minirlhf.data.examples import Prompt
from minirlhf.data.placeholders import as_text, cell_text, fill, names_in, require_column
from minirlhf.data.prompts import PromptFormat
from minirlhf.data.row import Row
from minirlhf.data.source import Source
from minirlhf.data.turn import as_turn, open_thought
from minirlhf.errors import UserError
from minirlhf.rewards.by_model import ModelReward, defused, turn_markers
from minirlhf.rewards.played import Played
from minirlhf.rewards.score import Score

# The criterion comes last, so that all before it is computed once.
QUESTION = """Read this request and the response to it. Then answer my question about the response.

Request:
{request}

Response:
{response}

Question: {criterion}
Answer only Yes or No."""
WHERE = "The judge's question"
SPELLINGS = ("Yes", "yes", " Yes", " yes"), ("No", "no", " No", " no")


class Judge(ABC):
    """Turns completions into questions, and the chances of yes into scores."""

    def __init__(self, config: TaskConfig, splits: Sequence[Sequence[Row]]) -> None:
        if not (criteria := config.judge_criteria):
            raise UserError(
                "The judge reward needs judge_criteria: a list of yes-or-no questions, such as "
                '"Does the response agree with {answer}?"'
            )
        self.config, self.rows = config, [row for rows in splits for row in rows]
        self.weights = criteria if isinstance(criteria, dict) else dict.fromkeys(criteria, 1.0)
        for name in names_in("\n".join(criteria)):
            for row in (row for row in self.rows if not cell_text(row, name)):
                require_column("judge_criteria", name, row)
                raise UserError(f"{row.where}: '{name}' is empty, but judge_criteria names it. Fill it in.")

    @abstractmethod
    def chances(self, questions: list[str]) -> Sequence[float | None]:
        """Returns each question's chance of yes; None where the judge would say neither word."""

    def __call__(self, prompts: Sequence[Prompt], texts: Sequence[str], ids: object) -> list[Score]:
        questions = [*map(self._questions, prompts, texts)]
        distinct = list(dict.fromkeys(question for own in questions for question in own))
        chance_of = dict(zip(distinct, self.chances(distinct), strict=True))
        return [self._weighed([chance_of[question] for question in own]) for own in questions]

    def _questions(self, prompt: Prompt, text: str) -> list[str]:
        """The judge reads no thinking: an answer that stands only there was never given."""
        said = prompt.transcript.messages if isinstance(prompt, Played) else as_turn(text).reply
        quoted = {"request": _quoted(prompt.prompt), "response": _quoted(said)}
        return [QUESTION.format(**quoted, criterion=fill(each, prompt.row)) for each in self.weights]

    def _weighed(self, chances: list[float | None]) -> Score:
        """An unanswered criterion earns nothing, or it would pay to throw the judge off."""
        earned, said = 0.0, []
        for (criterion, weight), chance in zip(self.weights.items(), chances):
            if chance is not None:
                earned += abs(weight) * (chance if weight > 0 else 1 - chance)
            said.append(f"{criterion} {'unanswered' if chance is None else format(chance, '.2f')}")
        return Score(earned / sum(map(abs, self.weights.values())), reasons={"judge": "; ".join(said)})


def _quoted(said: object) -> str:
    """Marks every line, so that none can pass for one of ours."""
    return "\n".join(f"> {line}" for line in as_text(said).strip().splitlines() or [""])


class LocalJudge(Judge, ModelReward):
    """A judge on this machine. By default it is the run's base, with no adapter, so it never drifts."""

    def find(self, policy: Source) -> Beside:
        name = self.config.judge_model
        use_4bit = self.config.reward_use_4bit if name else None
        source = find_beside("judge_model", name or policy.base, use_4bit, policy)
        tokenizer = source.tokenizer
        plain = None if tokenizer.chat_template else "{prompt}\nAnswer:"
        self.format = PromptFormat(tokenizer, plain, not plain, None, {"enable_thinking": False})
        self.markers = turn_markers(tokenizer)
        opening = self.format.render(QUESTION, WHERE)
        if open_thought(opening):
            raise UserError(f"judge_model: {source.base} always thinks first. Name one that answers at once.")
        yes, no = ({tokenizer.encode_after(opening, word)[0] for word in words} for words in SPELLINGS)
        self.yes, self.no = sorted(yes - no), sorted(no - yes)  # a lone space may begin both
        longest = max((fill("\n".join(self.weights), row) for row in self.rows), key=len)
        return Beside("judge_model", source, len(tokenizer.encode(opening + longest)))

    def chances(self, questions: list[str]) -> list[float]:
        asked = [self.format.encode(defused(text, self.markers), WHERE) for text in questions]
        logits = self.logits(asked, self.yes + self.no)
        odds = [[math.exp(logit - max(own)) for logit in own] for own in logits]
        return [sum(own[: len(self.yes)]) / sum(own) for own in odds]
