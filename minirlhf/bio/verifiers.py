"""The four verifiers. Each kind of question has one judge, which gives V1 to V3; V4 follows from it.

V4 = 0.6 y + 0.4 (1 - (c - y)^2), for confidence c and correctness y. The second term is Brier's
rule (1950), so the expected score peaks at the honest c. The first does not depend on c, so the rule
stays strictly proper, and it puts every right answer above every wrong one, whatever the weights.
"""

from dataclasses import dataclass, field, replace

from minirlhf.bio import facts, lexicon
from minirlhf.bio.answer import (
    BLEMISH,
    CONFLICT,
    ParsedAnswer,
    claims_about,
    comparison_stance,
    direction_of,
    read_answer,
    stance,
    tissue_stances,
)
from minirlhf.bio.confidence import Confidence, read_confidence
from minirlhf.bio.evidence.cases import OPTIONS
from minirlhf.bio.evidence.grading import invented_facts, read_closing
from minirlhf.bio.names import key
from minirlhf.bio.text import plain, words
from minirlhf.bio.truth import Question, Truth

ATTEMPT = 0.05  # for a clear answer that is wrong, so that silence earns least
CORRELATION_TOLERANCE = 0.1

Grade = tuple[float, str]  # and its reason


@dataclass
class Judgement:
    claim: str | None = None
    correct: bool | None = None
    scores: dict[str, Grade] = field(default_factory=dict)  # of the verifiers that found their fields
    confidence: float | None = None


def judge(truth: Truth, completion: str) -> Judgement:
    """Returns the claim that the completion makes, and each verifier's score for it."""
    if truth.tables:
        return _judge_closing_lines(truth, completion)
    return _judge_free_text(truth, read_answer(truth.question, completion))


def _judge_closing_lines(truth: Truth, completion: str) -> Judgement:
    closing = read_closing(completion, OPTIONS[truth.question.kind])
    judgement = Judgement(closing.choice, closing.choice == truth.label)
    stated = read_confidence(closing.confidence)[0]
    if stated == Confidence(None):  # or a policy that is often wrong would gain by dropping the line
        stated = Confidence(None, "lacks the Confidence: line that was asked for")
    judgement.confidence, judgement.scores["V4"] = _calibration(stated, judgement)
    if closing.choice is None:
        reason = f"no closing line such as 'Answer: {OPTIONS[truth.question.kind][0]}'"
        judgement.scores |= dict.fromkeys(("V1", "V2", "V3"), (0.0, reason))
        return judgement

    judgement.scores["V1"] = judgement.scores["V3"] = _against(closing.choice, truth.label)
    invented = invented_facts(closing.reasoning, truth.tables)
    reason = f"not in the tables: {', '.join(invented[:10])}" if invented else "invents nothing"
    judgement.scores["V2"] = 0.5 ** len(invented), reason
    return judgement


def _judge_free_text(truth: Truth, answer: ParsedAnswer) -> Judgement:
    judges = {"comparison": _comparison, "conservation": _conservation, "contexts": _contexts}
    judges |= {"unknown": _unknown, "facts": _facts}
    judgement = judges.get(truth.question.kind, _direction)(truth, answer)
    if truth.facts and "V2" not in judgement.scores:
        judgement.scores["V2"] = _facts(truth, answer).scores["V2"]
    if judgement.correct is not None:
        judgement.correct &= answer.focus >= 0.5  # a long list of pathways is no answer
        # "The missions disagree, confidence low" is low confidence in any one direction, and so high
        # confidence in the claim. The same goes for "this is unknown".
        is_reversed = (truth.question.kind, judgement.claim) in (
            ("uncertainty", "disagree"),
            ("unknown", "unknown"),
        )
        stated = answer.confidence_in_one_direction if is_reversed else answer.confidence
        judgement.confidence, judgement.scores["V4"] = _calibration(stated, judgement, is_reversed)

    discount, faults = answer.discount, answer.faults
    is_bare_guess = judgement.claim in ("up", "down") and not answer.names_pathway
    any_tissue = replace(truth.question, tissues=())
    if is_bare_guess and facts.conservation_of(any_tissue, answer):  # "Down. Highly conserved."
        discount, faults = 0.9 * discount, [*faults, "also answers another question"]
    if (
        truth.question.kind == "mechanism"
        and answer.names_pathway
        and _only_restates_premise(truth.question, answer)
    ):
        discount, faults = (1 - BLEMISH) * discount, [*faults, "adds nothing to the question"]
    for name, (score, reason) in judgement.scores.items():
        judgement.scores[name] = score * discount, "; ".join([reason, *faults])
    return judgement


def _calibration(
    stated: Confidence, judgement: Judgement, is_reversed: bool = False
) -> tuple[float | None, Grade]:
    """Returns the stated chance that the claim is right, and V4."""
    if judgement.claim in (None, CONFLICT):
        return stated.value, (0.0, "no single answer to be confident in")
    outcome, side = (1.0, "right") if judgement.correct else (0.0, "wrong")
    if stated.problem:
        return None, (0.6 * outcome, f"{side}, but {stated.problem}")
    if stated.value is None:  # 0.05 less than "50%" would earn, so leaving it out is never best
        return None, (0.6 * outcome + 0.25, f"{side}, but states no confidence")
    confidence, reason = stated.value, f"{side}, with confidence {stated.value:.2f}"
    if is_reversed:
        confidence = round(1 - stated.value, 12)
        reason += f" in any one answer, so {confidence:.2f} in this claim"
    return confidence, (0.6 * outcome + 0.4 * (1 - (confidence - outcome) ** 2), reason)


def _against(claim: str | None, label: str | None) -> Grade:
    if claim is None:
        return 0.0, "no answer about what was asked"
    if claim == CONFLICT:
        return 0.0, "contradicts or retracts itself"
    return (
        (1.0, f"says {claim}, which is right") if claim == label else (ATTEMPT, f"says {claim}, not {label}")
    )


def _direction(truth: Truth, answer: ParsedAnswer) -> Judgement:
    claim = stance(truth.question, answer)
    if truth.question.kind == "mechanism":
        claim = _allowing_for_premise(truth.question, answer, claim)
    score, reason = _against(claim, truth.label)
    judgement = Judgement(claim, claim == truth.label)
    if truth.question.kind == "uncertainty":
        judgement.scores["V3"] = score, reason
    if claim == truth.label == "disagree" and truth.mission_directions:
        claims = claims_about(answer, truth.question.tissues)
        given = {m: direction_of(c for c in claims if key(m) in c.missions) for m in truth.mission_directions}
        right = [mission for mission, way in given.items() if way == truth.mission_directions[mission]]
        wrong = [mission for mission, way in given.items() if way and mission not in right]
        score = 0.9 + (0.1 * len(right) - 0.4 * len(wrong)) / len(given)
        reason += f"; {len(right)} of {len(given)} missions right, {len(wrong)} wrong"
    judgement.scores["V1"] = score, reason
    if truth.question.kind == "mechanism" and not truth.facts:
        judgement.scores["V2"] = _mechanism(truth, answer, claim)
    return judgement


def premise_of(question: Question) -> str | None:
    """Returns the direction that the prompt takes for granted ("Explain its suppression"), if any."""
    nouns = {word for word in words(plain(question.prompt)) if word.endswith("ion")}
    directions = _directions_among(nouns)
    return directions.pop() if len(directions) == 1 else None


def _directions_among(said: set[str]) -> set[str]:
    return {"up" if word in lexicon.UP else "down" for word in said & lexicon.DIRECTIONS}


def _only_restates_premise(question: Question, answer: ParsedAnswer) -> bool:
    return bool(premise_of(question)) and not facts.explanation_score(question, answer)


def _allowing_for_premise(question: Question, answer: ParsedAnswer, claim: str | None) -> str | None:
    """Some prompts state the direction. To explain it is to accept it; to quote it is no answer."""
    premise = premise_of(question)
    if not premise:
        return claim
    said = set(words(" ".join(answer.marked)))
    if facts.explanation_score(question, answer) >= 0.5:
        is_silent = not any(claim.firm or claim.named for claim in answer.claims)
        is_silent &= (
            claim is None and not answer.retracted and answer.stays_in_tissue and answer.names_pathway
        )
        return premise if is_silent and premise in _directions_among(said) else claim
    quoted = {word for word in words(plain(question.prompt)) if word.endswith("ion")}
    return None if claim == premise and said & lexicon.CUES <= quoted else claim


def _mechanism(truth: Truth, answer: ParsedAnswer, claim: str | None) -> Grade:
    score = facts.explanation_score(truth.question, answer)
    if not score:
        return 0.0, "gives no explanation"
    if claim is None:
        return score / 4, "explains, but gives no direction"
    if claim != truth.label:
        return 0.0, "explains a change that is not the measured one"
    if truth.question.pathway and not answer.names_pathway:
        return 0.0, "the explanation does not name the pathway, so it would fit any"
    return score, "explains the change" if score > 0.99 else "explains the change thinly"


def _comparison(truth: Truth, answer: ParsedAnswer) -> Judgement:
    given = tissue_stances(truth.question, answer)
    right = [tissue for tissue, way in given.items() if way == truth.tissue_directions[tissue]]
    wrong = [tissue for tissue, way in given.items() if way and tissue not in right]
    reason = f"{len(right)} of {len(given)} tissues right" + (f"; wrong: {', '.join(wrong)}" if wrong else "")
    claim = comparison_stance(truth.question, answer)
    share = len(right) / len(given)
    if claim != truth.label:  # else a wrong verdict with most tissues right could beat a right one
        share /= 2
    scores = {"V1": (share, reason), "V3": _against(claim, truth.label)}
    return Judgement(claim, claim == truth.label and not wrong, scores)


def _conservation(truth: Truth, answer: ParsedAnswer) -> Judgement:
    claim = facts.conservation_of(truth.question, answer)
    score, reason = _against(claim, truth.label)
    if claim == truth.label and truth.correlation is not None:
        errors = [abs(value - truth.correlation) for value in facts.correlations_in(truth.question, answer)]
        if not errors:
            score, reason = 0.8, f"{reason}; gives no correlation"
        elif max(errors) > CORRELATION_TOLERANCE:
            score, reason = 0.6, f"{reason}; the correlation is {truth.correlation:.2f}, not as given"
    return Judgement(claim, claim == truth.label, {"V2": (score, reason)})


def _facts(truth: Truth, answer: ParsedAnswer) -> Judgement:
    if not truth.facts:
        return Judgement()
    share = facts.share_stated(truth.facts, answer)
    reason = f"states {round(share * len(truth.facts))} of {len(truth.facts)} facts"
    return _open_ended(share, {"V2": (share, reason)})


def _contexts(truth: Truth, answer: ParsedAnswer) -> Judgement:
    terms = [f"{name} {term}" for name, (some, _) in truth.contexts.items() for term in some]
    roles = [f"{name} {role}" for name, (_, role) in truth.contexts.items() if role]
    parts = [(0.40, terms), (0.35, [truth.distinction] if truth.distinction else []), (0.25, roles)]
    total = sum(weight for weight, wanted in parts if wanted)
    if not total:
        return Judgement()
    share = sum(weight * facts.share_stated(wanted, answer) for weight, wanted in parts) / total
    return _open_ended(share, {"V3": (share, f"covers {share:.0%} of the terms, roles and distinction")})


def _open_ended(share: float, scores: dict[str, Grade]) -> Judgement:
    """An answer that touches none of the facts made no claim that a confidence could be about."""
    return Judgement("facts" if share else None, share >= 0.5, scores)


def _unknown(truth: Truth, answer: ParsedAnswer) -> Judgement:
    claim = stance(truth.question, answer) or ("unknown" if facts.admits_unknown(answer) else None)
    return Judgement(claim, claim == "unknown")
