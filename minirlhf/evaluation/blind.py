"""Blind policies: ways to answer that use no knowledge of the subject. A model must beat the best of them."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from minirlhf.data.examples import Prompt
from minirlhf.data.tokenizer import Tokenizer
from minirlhf.errors import UserError, warn
from minirlhf.rewards.combined import Rewards
from minirlhf.rewards.score import Score

COMMONEST = 5  # constant answers tried from each source
MAX_KINDS = 20


@dataclass(frozen=True)
class BlindPolicy:
    """A policy with a choice left open, such as which template to use. The best choice is made for it."""

    name: str
    forms: Sequence[str]  # for each question; the questions of one form get the same choice
    choices: Sequence[Sequence[str]]  # for each question, its text under each choice


@dataclass(frozen=True)
class BlindAnswers:
    """A blind policy with its choices made, and its score on each question."""

    policy: str
    scores: Sequence[Score]
    text: str | None = None  # of a constant answer


@dataclass
class BlindPlayer:
    """Scores blind policies on some prompts."""

    rewards: Rewards
    prompts: Sequence[Prompt]
    tokenizer: Tokenizer
    poll: Callable[[], None] = lambda: None

    def constants(self, completions: Sequence[str]) -> list[BlindAnswers]:
        """Returns the texts worth trying on everything: the models' favourites, and the labels."""
        known = [*self.rewards.constant_answers, *_commonest(completions), ""]
        tried = self._constants(known)
        labels = [
            (score.kind, score.label or prompt.row.get(self.rewards.answer_column))
            for prompt, score in zip(self.prompts, tried[0].scores if tried else [])
        ]
        texts = _commonest(label for _, label in labels)
        for kind, _ in Counter(kind for kind, _ in labels).most_common(MAX_KINDS):
            texts += _commonest(label for other, label in labels if other == kind)[:1]
        return tried + self._constants(text for text in texts if text not in known)

    def play(self, policy: BlindPolicy) -> list[BlindAnswers]:
        """Returns the policy at its best for the reward, for accuracy and for balanced accuracy."""
        asked = [prompt for prompt, texts in zip(self.prompts, policy.choices) for _ in texts]
        scored = self._scores(policy.name, asked, [text for texts in policy.choices for text in texts])
        if not scored:
            return []
        in_turn = iter(scored)
        scores = [[next(in_turn) for _ in texts] for texts in policy.choices]  # [questions][choices]
        label_counts = Counter(options[0].label for options in scores)
        worths: list[Callable[[Score], float]] = [
            lambda score: score.reward or 0.0,
            lambda score: bool(score.correct),
            lambda score: bool(score.correct) / (label_counts[score.label] or 1),
        ]
        played = []
        for worth in worths:
            best = {}
            for form in set(policy.forms):
                of_form = [options for other, options in zip(policy.forms, scores) if other == form]
                totals = [sum(map(worth, column)) for column in zip(*of_form, strict=True)]
                best[form] = totals.index(max(totals))
            chosen = [options[best[form]] for form, options in zip(policy.forms, scores)]
            played.append(BlindAnswers(policy.name, chosen))
        return played

    def _constants(self, texts: Iterable[str]) -> list[BlindAnswers]:
        found = []
        for text in dict.fromkeys(texts):
            if scores := self._scores(f"{text!r:.60}", self.prompts, [text] * len(self.prompts)):
                found.append(BlindAnswers(f"the constant answer {text!r}", scores, text))
        return found

    def _scores(self, name: str, prompts: Sequence[Prompt], texts: Sequence[str]) -> list[Score]:
        """Returns nothing if a reward fails: no model wrote these texts, so they must not end a run."""
        ids = {text: [*self.tokenizer.encode(text), self.tokenizer.eos_id] for text in set(texts)}
        try:
            return self.rewards.score(prompts, texts, [ids[text] for text in texts], self.poll)
        except UserError as error:
            warn(f"the blind answer {name} could not be scored. {error}")
            return []


def _commonest(values: Iterable[object]) -> list[str]:
    counts = Counter(str(value) for value in values if isinstance(value, str | int | float))
    return [text for text, _ in counts.most_common(COMMONEST)]
