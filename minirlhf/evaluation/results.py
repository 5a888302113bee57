"""Compares models with each other and with constant answers. What it returns is results.json."""

import itertools
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from minirlhf.config import EvalConfig
from minirlhf.data.examples import Prompt
from minirlhf.evaluation.statistics import Tally, bootstrap, interval, pass_at_k, tally
from minirlhf.evaluation.summary import correctness, given_answer, mean, summarise
from minirlhf.rewards.score import Score

FORMAT_VERSION = 1
CONSTANT = "constant"  # stands for the best constant answer where a model's name would
ONE_ANSWER_SHARE, ONE_ANSWER_QUESTIONS = 0.9, 5
Figures = dict[str, Any]


@dataclass(frozen=True)
class Answers:
    """One model's completions, question by question, with as many for each."""

    texts: Sequence[str]
    scores: Sequence[Score]
    lengths: Sequence[int] = ()
    truncated: Sequence[bool] = ()


class Comparison:
    def __init__(
        self,
        config: EvalConfig,
        models: Mapping[str, Answers],
        constants: Mapping[str, Sequence[Score]],
        episodes: Sequence[int] = (),
    ) -> None:
        """`episodes` has each question's, if they are steps: an episode's are right or wrong together."""
        self.episodes = episodes
        self.config, self.models, self.group = config, models, config.num_generations
        self.constants = {text: Answers([text] * len(scores), scores) for text, scores in constants.items()}
        judged = any(score.correct is not None for answers in models.values() for score in answers.scores)
        self.threshold = None if judged else config.correct_threshold
        self.kinds = [score.kind for score in next(iter(models.values())).scores[:: self.group]]

    def results(self) -> dict[str, Any]:
        everything = range(len(self.kinds))
        kinds: dict[str, list[int]] = {}
        for question in everything if any(self.kinds) else ():
            kinds.setdefault(self.kinds[question] or "other", []).append(question)
        by_kind = {kind: self._scope(questions) for kind, questions in kinds.items()}
        overall = self._scope(everything)
        return {
            "format_version": FORMAT_VERSION,
            "correct_means": "judged by a reward"
            if self.threshold is None
            else f"reward > {self.threshold:g}",
            **overall,
            "differences": self._bootstrap(overall),
            "by_kind": by_kind,
            "flags": list(_flags(overall, by_kind)),
        }

    def samples(self, prompts: Sequence[Prompt]) -> Iterator[dict[str, Any]]:
        for name, answers in self.models.items():
            for index, (score, correct) in enumerate(zip(answers.scores, self._correct(answers))):
                question, sample = divmod(index, self.group)
                yield {
                    "format_version": FORMAT_VERSION,
                    "model": name,
                    "question": question,
                    "sample": sample,
                    "row": prompts[question].row.where,
                    "prompt": prompts[question].prompt,
                    "completion": answers.texts[index],
                    "tokens": answers.lengths[index],
                    "truncated": answers.truncated[index],
                    "reward": score.reward,
                    "rewards": score.parts,
                    "correct": correct,
                    **{
                        key: getattr(score, key)
                        for key in ("reasons", "confidence", "answer", "label", "kind")
                    },
                }

    def _correct(self, answers: Answers) -> list[bool | None]:
        return correctness(answers.scores, self.threshold)

    def _scope(self, questions: Sequence[int]) -> dict[str, Any]:
        chosen = [question * self.group + sample for question in questions for sample in range(self.group)]
        models = {}
        for name, answers in self.models.items():
            texts, scores = [answers.texts[i] for i in chosen], [answers.scores[i] for i in chosen]
            correct = correctness(scores, self.threshold)
            models[name] = summarise(texts, scores, correct) | {
                "pass_at_k": pass_at_k(correct, self.group),
                "one_answer": _one_answer(texts, scores, self.group),
                "completion_length": mean(answers.lengths[i] for i in chosen),
                "truncated": mean(answers.truncated[i] for i in chosen),
            }
        tried = {}
        for text, answers in self.constants.items():
            scores = [answers.scores[question] for question in questions]
            tried[text] = flatten(
                summarise([text] * len(scores), scores, correctness(scores, self.threshold))
            )
        return {"questions": len(questions), "models": models, CONSTANT: _best_of(tried)}

    def _bootstrap(self, overall: dict[str, Any]) -> list[dict[str, Any]]:
        """Give each model its intervals, and return the differences with theirs."""
        values: dict[tuple[str, str], float] = {}
        tallies: dict[tuple[str, str], Tally] = {}
        keys = ("reward", "accuracy", "balanced_accuracy", "brier")
        for name, figures in overall["models"].items():
            figures["intervals"] = {}
            known = figures | (figures["calibration"] or {})
            for key in (key for key in keys if known.get(key) is not None):
                values[name, key] = known[key]
                tallies[name, key] = self._tally(self.models[name], key, self.group)
        for key in (key for key in keys if key in overall[CONSTANT]):
            values[CONSTANT, key] = overall[CONSTANT][key]["value"]
            tallies[CONSTANT, key] = self._tally(self.constants[overall[CONSTANT][key]["answer"]], key, 1)
        if self.episodes:
            tallies = {key: entry.pooled(self.episodes) for key, entry in tallies.items()}
        if all(len(entry.sums) < 2 for entry in tallies.values()):  # one question resamples to itself
            return []
        draws = dict(
            zip(tallies, bootstrap([*tallies.values()], self.config.bootstrap_samples, self.config.seed))
        )
        for (name, key), estimates in draws.items():
            if name != CONSTANT:
                overall["models"][name]["intervals"][key] = interval(estimates)
        return [
            {
                "model": later,
                "against": earlier,
                "figure": key,
                "difference": values[later, key] - values[earlier, key],
                "interval": interval(draws[later, key] - draws[earlier, key]),
            }
            for key in keys
            for earlier, later in itertools.combinations([CONSTANT, *self.models], 2)
            if (earlier, key) in draws and (later, key) in draws
        ]

    def _tally(self, answers: Answers, key: str, group: int) -> Tally:
        scores, correct = answers.scores, self._correct(answers)
        if key == "reward":
            return tally([score.reward for score in scores], group)
        if key == "brier":
            pairs = zip((score.confidence for score in scores), correct)
            return tally(
                [None if c is None or right is None else (c - right) ** 2 for c, right in pairs], group
            )
        return tally(
            correct, group, [score.label for score in scores] if key == "balanced_accuracy" else None
        )


def flatten(figures: Figures) -> dict[str, float]:
    """The scores that apply and are better when higher, each under one name."""
    flat = {"reward": figures["reward"]}
    flat |= {f"rewards/{name}": value for name, value in figures["rewards"].items()}
    flat |= {key: figures[key] for key in ("accuracy", "balanced_accuracy")}
    return {key: value for key, value in flat.items() if value is not None}


def _best_of(tried: dict[str, dict[str, float]]) -> dict[str, Any]:
    """For each score, the constant answer that does best at it."""
    best: dict[str, Any] = {}
    for text, figures in tried.items():
        for key, value in figures.items():
            if key not in best or value > best[key]["value"]:
                best[key] = {"value": value, "answer": text}
    return best


def _one_answer(texts: Sequence[str], scores: Sequence[Score], group: int) -> dict[str, Any] | None:
    """The answer that a model gives to nearly everything that it answers; "" if it hardly ever answers."""
    answers = list(map(given_answer, texts, scores))
    counts = Counter(answers)
    if len(answers) < ONE_ANSWER_QUESTIONS * group:
        return None
    if counts[""] >= ONE_ANSWER_SHARE * len(answers):
        return {"answer": "", "count": counts[""], "of": len(answers)}
    answered = len(answers) - counts.pop("", 0)
    answer, count = counts.most_common(1)[0]
    # Where the questions nearly all have that answer, giving it is no fault.
    misplaced = sum(
        given == answer and score.label != answer and not score.correct
        for given, score in zip(answers, scores)
    )
    if (
        answered >= ONE_ANSWER_QUESTIONS * group
        and count >= ONE_ANSWER_SHARE * answered
        and misplaced > 0.05 * count
    ):
        return {"answer": answer, "count": count, "of": answered}
    return None


def _flags(overall: dict[str, Any], by_kind: dict[str, Any]) -> Iterator[str]:
    for name, figures in overall["models"].items():
        # One answer overall says it all; otherwise a model may still have one for a kind of question.
        scopes = (
            {"": overall} if figures["one_answer"] else {f" to {k} questions": s for k, s in by_kind.items()}
        )
        for where, scope in scopes.items():
            if one := scope["models"][name]["one_answer"]:
                often = f"in {one['count']} of {one['of']}"
                if one["answer"]:
                    yield f"{name} gives one answer{where}: {one['answer'][:80]!r}, {often} answers."
                else:
                    yield f"{name} gives no readable answer{where} {often} completions."
        best = overall[CONSTANT].get("reward")
        if figures["reward"] is None:
            yield f"No reward applies to any completion of {name}."
        elif best and figures["reward"] <= best["value"] + 1e-12:
            yield f"{name} scores no higher than the best constant answer."
        if figures["truncated"] > 0.5:
            share = f"{figures['truncated']:.0%}"
            yield f"{share} of {name}'s completions were cut off. Raise max_completion_length."
