"""Compares models with each other and with blind policies. What it returns is results.json."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from minirlhf.config import EvalConfig
from minirlhf.data.examples import Prompt
from minirlhf.evaluation.blind import BlindAnswers
from minirlhf.evaluation.findings import BLIND, CONSTANT
from minirlhf.evaluation.statistics import FEWEST, ROUNDING, Estimate, Tally, difference, interval, pass_at_k
from minirlhf.evaluation.summary import flatten, given_answer, mean, summarise
from minirlhf.rewards.played import Transcript
from minirlhf.rewards.score import Score

FORMAT_VERSION = 1
COMPARED = ("reward", "accuracy", "balanced_accuracy", "brier")
Figures = dict[str, Any]


@dataclass(frozen=True)
class Answers:
    """One model's completions, question by question, with as many for each."""

    texts: Sequence[str]
    scores: Sequence[Score]
    lengths: Sequence[int] = ()
    truncated: Sequence[bool] = ()
    transcripts: Sequence[Transcript] = ()  # of episodes with tools or an environment
    chats: Sequence[Any] = ()  # those episodes' prompts, with the environment's observations
    swapped: "Answers | None" = None  # its completions in the swap control
    what_was_swapped: str = ""


class Comparison:
    def __init__(
        self,
        config: EvalConfig,
        models: Mapping[str, Answers],
        blind: Sequence[BlindAnswers] = (),
        clusters: Sequence[Hashable] = (),
    ) -> None:
        """`clusters` has each question's, if some are right or wrong together, like an episode's steps."""
        self.config, self.group = config, config.num_generations
        self.kinds = [score.kind for score in next(iter(models.values())).scores[:: self.group]]
        self.questions = range(len(self.kinds))
        self.clusters = clusters or self.questions

        # Whether a question has a right answer does not depend on what one model made of it.
        self.labels: dict[int, str | None] = {}
        for scores in [*(answers.scores for answers in models.values()), *(one.scores for one in blind)]:
            for question, score in self._numbered(scores):
                if score.correct is not None:
                    self.labels[question] = self.labels.get(question) or score.label
        self.threshold = None if self.labels else config.correct_threshold
        self.models = {name: replace(own, scores=self._judged(own.scores)) for name, own in models.items()}
        self.blind = [replace(one, scores=self._judged(one.scores)) for one in blind]

    def results(
        self,
        starts: Mapping[str, str | None],
        groups: Mapping[str, Sequence[str | None]],
        weights: Mapping[str, float],
    ) -> dict[str, Any]:
        """`starts` names the model that each was trained from, and `weights` are the rewards'."""
        results = {"format_version": FORMAT_VERSION, **self._scope(self.questions)}
        by_threshold = None if self.threshold is None else f"reward > {self.threshold:g}"
        results["correct_means"] = "judged by a reward" if self.labels else by_threshold
        # Accuracy leads only where the training reward says what is right, of most of the questions.
        judges = {score.judged_by for answers in self.models.values() for score in answers.scores}
        is_trained_for = any(weights.get(name or "") for name in judges)
        leads = is_trained_for and 2 * len(self.labels) >= len(self.questions)
        last = [*results["models"].values()][-1]
        accuracy = "accuracy" if last["balanced_accuracy"] is None else "balanced_accuracy"
        results["main_figure"] = accuracy if leads else "reward"

        results["blind_policies"] = list(dict.fromkeys(one.policy for one in self.blind if one.text is None))
        results["differences"] = self._differences(results, starts)
        for name, figures in results["models"].items():
            figures["started_from"] = starts.get(name)
            if swap := self._swap_control(self.models[name], figures, results["main_figure"]):
                figures["swapped"] = swap
        for title, names in {"kind": self.kinds, **groups}.items():
            members = defaultdict(list)
            for question in self.questions if any(names) else ():
                members[names[question] or "other"].append(question)
            results[f"by_{title}"] = {name: self._scope(inside) for name, inside in members.items()}
        return results

    def samples(self, prompts: Sequence[Prompt]) -> Iterator[dict[str, Any]]:
        """Yields the lines of samples.jsonl."""
        for name, answers in self.models.items():
            for index, score in enumerate(answers.scores):
                question, sample = divmod(index, self.group)
                found = {
                    "format_version": FORMAT_VERSION,
                    "model": name,
                    "question": question,
                    "sample": sample,
                    "row": prompts[question].row.where,
                    "prompt": answers.chats[index] if answers.chats else prompts[question].prompt,
                    "completion": answers.texts[index],
                    "tokens": answers.lengths[index],
                    "truncated": answers.truncated[index],
                    "rewards": score.parts,
                }
                for key in ("reward", "correct", "reasons", "confidence", "answer", "label", "kind"):
                    found[key] = getattr(score, key)
                if answers.transcripts:
                    found["turns"] = answers.transcripts[index].messages
                if answers.swapped:
                    found["swapped_completion"] = answers.swapped.texts[index]
                yield found

    def _numbered(self, scores: Sequence[Score]) -> Iterator[tuple[int, Score]]:
        """Yields each score with its question. A model may have several for each, and a blind policy one."""
        return ((index * len(self.questions) // len(scores), score) for index, score in enumerate(scores))

    def _judged(self, scores: Sequence[Score]) -> list[Score]:
        """Returns the scores with each unreadable answer as wrong. Left out, it would raise the accuracy."""
        judged = []
        for question, score in self._numbered(scores):
            if question in self.labels:
                score = replace(score, correct=bool(score.correct), label=self.labels[question])
            elif self.threshold is not None and score.reward is not None:
                score = replace(score, correct=score.reward > self.threshold)
            judged.append(score)
        return judged

    def _scope(self, questions: Sequence[int]) -> dict[str, Any]:
        """Returns the scores on some of the questions: each model's, and the best blind ones."""
        chosen = [question * self.group + sample for question in questions for sample in range(self.group)]
        models = {}
        for name, answers in self.models.items():
            texts, scores = [answers.texts[i] for i in chosen], [answers.scores[i] for i in chosen]
            models[name] = summarise(texts, scores, self.group) | {
                "pass_at_k": pass_at_k([score.correct for score in scores], self.group),
                "one_answer": _one_answer(texts, scores, self.group),
                "completion_length": mean(answers.lengths[i] for i in chosen),
                "truncated": mean(answers.truncated[i] for i in chosen),
                "counts": {
                    "completions": len(chosen),
                    "unreadable": sum(score.label is not None and not score.answer for score in scores),
                    "cut_off": sum(answers.truncated[i] for i in chosen),
                    "unscored": sum(score.reward is None for score in scores),
                },
            }
        constant, blind = (self._best(floor, questions).items() for floor in (CONSTANT, BLIND))
        return {
            "questions": len(questions),
            "models": models,
            CONSTANT: {key: {"value": value, "answer": one.text} for key, (value, one) in constant},
            "blind": {key: {"value": value, "policy": one.policy} for key, (value, one) in blind},
        }

    def _best(self, floor: str, questions: Sequence[int]) -> dict[str, tuple[float, BlindAnswers]]:
        """Returns for each score the best value that is had blind, or with a constant answer, and by whom."""
        best: dict[str, tuple[float, BlindAnswers]] = {}
        for one in self.blind:
            if floor == BLIND or one.text is not None:
                scores = [one.scores[question] for question in questions]
                for key, value in flatten(summarise([""] * len(scores), scores)).items():
                    if key not in best or value > best[key][0] + ROUNDING:
                        best[key] = value, one
        return best

    def _differences(self, results: Figures, starts: Mapping[str, str | None]) -> list[Figures]:
        """Gives each model its intervals, and returns the differences with theirs."""
        measured: dict[str, dict[str, Estimate]] = defaultdict(dict)  # by model, then by figure
        for floor in (CONSTANT, BLIND) if results["blind_policies"] else (CONSTANT,):
            for key, (value, one) in self._best(floor, self.questions).items():
                if key in COMPARED:
                    measured[floor][key] = self._estimate(value, one.scores, key)
        for name, figures in results["models"].items():
            known, scores = figures | (figures["calibration"] or {}), self.models[name].scores
            keys = [key for key in COMPARED if known.get(key) is not None]
            measured[name] = {key: self._estimate(known[key], scores, key) for key in keys}
            figures["intervals"] = {key: interval(one.draws) for key, one in measured[name].items()}

        differences = []
        for key, (earlier, later) in itertools.product(COMPARED, itertools.combinations(measured, 2)):
            if starts.get(earlier) == later:
                earlier, later = later, earlier
            if later in self.models and key in measured[earlier] and key in measured[later]:
                gap = difference(measured[later][key], measured[earlier][key], self.config.seed)
                differences.append({"model": later, "against": earlier, "figure": key, **gap})
        return differences

    def _swap_control(self, answers: Answers, figures: Figures, key: str) -> Figures | None:
        """Returns how a model's main score falls with another row's evidence, images or tool results."""
        if answers.swapped is None:
            return None
        texts, scores = answers.swapped.texts, self._judged(answers.swapped.scores)
        swapped = flatten(summarise(texts, scores, self.group))
        if key not in swapped or figures[key] is None:
            return None
        own = self._estimate(figures[key], answers.scores, key)
        gap = difference(own, self._estimate(swapped[key], scores, key), self.config.seed)
        before, after = map(given_answer, answers.texts, answers.scores), map(given_answer, texts, scores)
        return {
            "what": answers.what_was_swapped,
            "figure": key,
            "value": swapped[key],
            "drop": gap["difference"],
            "interval": gap["interval"],
            "uses_them": gap["reading"] == "higher",
            "answers_changed": mean(one != other for one, other in zip(before, after)),
            "scores": swapped,
        }

    def _estimate(self, value: float, scores: Sequence[Score], key: str) -> Estimate:
        values = [getattr(score, key if key in ("reward", "brier") else "correct") for score in scores]
        tally = Tally(values, self.clusters, [score.label for score in scores if key == "balanced_accuracy"])
        return Estimate(value, tally, tally.bootstrap(self.config.bootstrap_samples, self.config.seed))


def _one_answer(texts: Sequence[str], scores: Sequence[Score], group: int) -> dict[str, Any] | None:
    """Returns the answer that a model gives 90% of the time, unless the questions nearly all have it."""
    given = [(answer, score) for answer, score in zip(map(given_answer, texts, scores), scores) if answer]
    if len(given) < FEWEST * group:
        return None
    answer, count = Counter(answer for answer, _ in given).most_common(1)[0]
    misplaced = sum(other == answer != score.label and not score.correct for other, score in given)
    is_stuck = count >= 0.9 * len(given) and misplaced > 0.05 * count
    return {"answer": answer, "count": count, "of": len(given)} if is_stuck else None
