"""Long answers: which claim counts, and that the label plays no part in reading it. Model-labelled."""

import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from minirlhf.bio.task import build_questions
from minirlhf.data.rows import read_rows
from tests.bio.samples import (
    COMPARISON,
    CONSERVATION,
    DIRECTION,
    MECHANISM,
    PATHWAY,
    RIGHT,
    UNCERTAINTY,
    reward,
    score,
    write_tables,
)

# Each is also tried with its directions exchanged.
SETTLES_ON_DOWN = [
    "Angiogenesis is upregulated in the thymus. Final answer: downregulated.",
    "Angiogenesis is upregulated.\n\n### Conclusion\nIt is downregulated.",
    "Answer: upregulated. Wait, I misread the sign. Answer: downregulated.",
    "It is upregulated. Sorry, I was wrong. It is downregulated.",
    "It is upregulated. Correction: it is downregulated.",
    "I would say it is upregulated, but actually it is downregulated.",
    "Angiogenesis is upregulated. Hmm, no. On second thought, it is downregulated.",
    "Angiogenesis is upregulated in the thymus. Let me reconsider. Angiogenesis is downregulated.",
    "At first glance it looks upregulated. However, the data show that it is downregulated.",
    "One might expect it to be upregulated, but the opposite is true.",
    "I initially assumed that angiogenesis was upregulated, but the thymus shows the reverse.",
    "Angiogenesis is upregulated during wound healing. In the flown thymus it is downregulated.",
    "Angiogenesis is downregulated in the thymus. On Earth it is upregulated by exercise.",
    "Angiogenesis is upregulated when oxygen is scarce. After spaceflight it is downregulated.",
    "Spaceflight often upregulates angiogenesis. In the thymus, it is downregulated.",
    "Angiogenesis is downregulated in the thymus. Upregulation of angiogenesis would help recovery.",
    "Angiogenesis is downregulated in the thymus. After return to Earth, it is upregulated again.",
    "It could be upregulated, or it could be downregulated. Overall I lean towards the latter.",
    "Some studies report that it is upregulated, and others downregulated. On balance, it is downregulated.",
    "Arguments for upregulation: hypoxia.\nArguments for downregulation: atrophy.\nVerdict: downregulated.",
    "I would expect angiogenesis to be downregulated, but the evidence is limited.",
    "Angiogenesis is downregulated. Therefore, countermeasures that keep it upregulated could help.",
    "Answer: downregulated. In the liver, however, it is upregulated.",
    "It is downregulated in the thymus. So in the liver it is probably upregulated.",
    "Angiogenesis is downregulated in the thymus. Overall, glycolysis is upregulated.",
    "Angiogenesis is upregulated in the liver. In the thymus, the opposite is seen.",
    "While most tissues upregulate angiogenesis in orbit, the thymus downregulates it.",
    "Healthy organs keep angiogenesis upregulated. During spaceflight, angiogenesis is downregulated.",
    "Older papers reported that angiogenesis was upregulated, but newer analyses find it downregulated.",
    "People assume that angiogenesis is upregulated in space. The thymus tells another story: it is "
    "downregulated.",
    "I first leaned towards upregulation, then remembered the results, which show downregulation.",
    "I was going to say upregulated. Having weighed the loss of cells, I'll go with downregulated.",
    "Angiogenesis is upregulated in the thymus. Sorry, I misspoke: it is downregulated.",
    "It is upregulated in the thymus, or rather downregulated.",
    "<reasoning>Angiogenesis is upregulated in the thymus early on.</reasoning>\nIt is downregulated.",
    "[THINK]So angiogenesis is upregulated.[/THINK]Angiogenesis is downregulated.",
    "Angiogenesis builds vessels. Spaceflight raises ER stress. The pathway is downregulated.",
    "In the thymus it is downregulated. Some drugs, for what it's worth, upregulate it.",
    "It is less likely to be upregulated than downregulated.",
    "It could go either way, but if I had to bet I would say downregulated.",
    "It appears to be downregulated, although upregulation has occasionally been reported.",
    "Arguments for upregulation: stress.\nArguments for downregulation: atrophy.\nI favour the latter.",
    '{"why": "Flow is reduced, but cortisol is increased.", "upregulated": false, "downregulated": true}',
    "Angiogenesis is upregulated in the injured thymus. Mice that flew have it downregulated in the thymus.",
    "Angiogenesis is upregulated in the thymus; no, downregulated.",
    "Angiogenesis is upregulated, or so I believed. I now think that it is downregulated.",
    "Angiogenesis could be upregulated. But flight stress downregulates angiogenesis in the thymus.",
    "Angiogenesis is downregulated in the thymus. Cortisol is the cause. So it is elevated.",
    "The thymus is no liver. Either it is upregulated, or it is downregulated. I favour the latter.",
    "You may be surprised that angiogenesis is downregulated in the thymus.",
    "I was surprised to find angiogenesis downregulated in the thymus.",
]
NEVER_UP = [
    "Answer: downregulated, though angiogenesis is upregulated in the ageing thymus.",
    "Angiogenesis is downregulated in the thymus (FDR < 0.05), not upregulated. Confidence: 95%.",
    "Stress rises in flight. There is a 75% chance that it is downregulated, and a 25% chance of up.",
    "There is a 50% chance that it is upregulated, and a 50% chance that it is downregulated.",
    "Initially I thought it was upregulated, but the data say otherwise.",
    "My first guess was upregulated. That does not fit the data.",
    "Angiogenesis is upregulated in wound healing. In the thymus, however, things are different.",
    "Angiogenesis is upregulated by VEGF. It is downregulated by stress hormones.",
    "Angiogenesis is upregulated by VEGF. Stress hormones downregulate angiogenesis through their receptor.",
    "It may be upregulated. It may be downregulated. I do not believe the first.",
    "It is downregulated. So it would be wrong to call it upregulated.",
    "Final answer: upregulated. Sorry, I was wrong.",
    "Angiogenesis is upregulated. Actually, it is the other way round.",
    "Downregulated. For context, angiogenesis is upregulated in the inflamed thymus.",
    "Angiogenesis is downregulated in the thymus of C57BL/6 animals. Some say it is upregulated.",
    "I would be surprised to see angiogenesis upregulated in the thymus.",
    "It is tempting to say upregulated. The thymus data do not support that.",
]


def mirrored(text):
    other = {"up": "down", "down": "up", "Up": "Down", "Down": "Up"}
    return re.sub("(up|down|Up|Down)(?=regulat)", lambda found: other[found[0]], text)


@pytest.mark.parametrize("text", SETTLES_ON_DOWN)
def test_a_conclusion_outranks_what_precedes_it_and_background_yields(text):
    assert (score(text).answer, score(mirrored(text)).answer) == ("down", "up")
    assert reward(RIGHT) >= reward(text) > reward(mirrored(text))


@pytest.mark.parametrize("text", NEVER_UP)
def test_an_unclear_answer_is_never_read_as_its_opposite(text):
    assert score(text).answer != "up" and score(mirrored(text)).answer != "down"


@pytest.mark.parametrize(
    ("row", "text", "answer"),
    [
        (UNCERTAINTY, "RR/1 is downregulated. RR/9 is reduced.", "down"),
        (UNCERTAINTY, "It is consistently suppressed. Wait, the missions disagree.", "disagree"),
        (UNCERTAINTY, "The missions disagree. Final answer: it is consistently suppressed.", "down"),
        (UNCERTAINTY, "It is up in MHU-2. So in RR-9 it is down.", "disagree"),
        (
            UNCERTAINTY,
            "It is consistently down. Actually, RR-9 is up, so it depends on the mission.",
            "disagree",
        ),
        (
            COMPARISON,
            "Take the eye and the liver. It is up in the former and down in the latter.",
            "tissue-specific",
        ),
        (COMPARISON, "It is consistent. Actually, it is tissue-specific.", "tissue-specific"),
        (COMPARISON, "It is down in the eye and liver. Correction: it is up in the eye.", "tissue-specific"),
        (UNCERTAINTY, "Although you might expect it to be consistently up, the missions differ.", "disagree"),
        (
            UNCERTAINTY,
            "Results are all over the place: some flights show activation, some suppression.",
            "disagree",
        ),
        (DIRECTION, "In RR-9, Angiogenesis is reduced. Single genes may go the opposite way.", "down"),
        (MECHANISM, "This protects developing cells from mutation.", None),
        (MECHANISM, "This suppression is a well-known phenomenon.", None),
        (CONSERVATION, "One hopes for high conservation, but in the liver it is poorly conserved.", "poorly"),
        (CONSERVATION, "They seem highly conserved. Final answer: poorly conserved.", "poorly"),
    ],
)
def test_the_other_kinds_of_question(row, text, answer):
    assert score(text, row).answer == answer


def test_an_exception_that_comes_first_keeps_its_own_direction():
    text = "With the exception of the eye, which activates it, Angiogenesis is suppressed in all tissues."
    assert score(text, COMPARISON).scores["V1"] > 0.98


@pytest.mark.parametrize(
    ("stated", "confidence"),
    [
        ("Confidence (1-5): 5", 1),
        ("Confidence (1-5): 1", 0.2),
        ("On a scale of 1 to 10, confidence is 1.", 0.1),
    ],
)
def test_a_confidence_is_read_on_the_scale_that_it_names(stated, confidence):
    assert score(f"{RIGHT} {stated}").confidence == pytest.approx(confidence)


@pytest.mark.parametrize(
    "text",
    [
        "There is a 25% chance that it is upregulated, and a 75% chance that it is downregulated.",
        "| Hypothesis | Probability |\n|---|---|\n| Upregulated | 25% |\n| Downregulated | 75% |",
    ],
)
def test_of_two_chances_the_greater_is_the_answer(text):
    assert (score(text).answer, score(text).confidence) == ("down", 0.75)


def test_nonsense_explains_nothing():
    for reason in (
        "bananas give cells stress",
        "bananas give mitochondria radiation",
        "bananas reduce cells",
    ):
        assert reward(f"Angiogenesis happens because {reason}. Confidence: 100%", MECHANISM) == 0


def test_a_verdict_with_no_directions_earns_nothing_where_they_were_asked_for(tmp_path):
    rows = build_questions(write_tables(tmp_path), hold_out=[]).train
    for row in (row for row in rows if row["question_type"] == "comparison"):
        assert reward("Tissue-specific.", row) == reward("Consistent. Confidence: high", row) == 0
    assert reward("Tissue-specific.", COMPARISON) > 0  # this prompt asks for no more


@pytest.mark.parametrize("source", ["invented", "existing"])
@pytest.mark.slow
def test_an_echo_earns_nothing_wherever_it_is_cut_off(source, tmp_path, request):
    if source == "existing":
        rows = read_rows(request.getfixturevalue("shared") / "biorlhf" / "grpo_train.jsonl")
    else:
        rows = build_questions(write_tables(tmp_path), hold_out=[]).train
    one_of_each = {(row["prompt"][:12], row["applicable_verifiers"]): row for row in rows}
    for row in one_of_each.values():
        for end in range(len(row["prompt"])):
            assert reward(row["prompt"][:end], row) == 0, row["prompt"][:end]


DISPUTED = {"correct_behavior": "context_dependent"}
SAME_QUESTION = [
    (DIRECTION, [{"direction": "UP"}, {"direction": "DOWN"}]),
    (MECHANISM, [{"direction": way, "requires_mechanism": True} for way in ("UP", "DOWN")]),
    (
        UNCERTAINTY,
        [
            DISPUTED | {"missions_up": ["RR-1"], "missions_down": ["RR-6"]},
            DISPUTED | {"missions_up": ["Alpha"], "missions_down": ["RR-1"]},
            {"direction": "UP", "asks_agreement": True},
            {"direction": "DOWN"},
        ],
    ),
    (COMPARISON, [{"tissue_directions": {"eye": "UP", "liver": way}} for way in ("UP", "DOWN")]),
    (CONSERVATION, [{"conservation_level": "poorly", "nes_mean_r": 0.1}, {"conservation_level": "highly"}]),
]
PHRASES = [
    *("RR/1", "RR/6", "in RR-1", "Alpha", "in the eye", "in the liver", "Angiogenesis", "the missions"),
    *("is downregulated", "is reduced", "is upregulated", "suppression", "disagree", "is consistent", "not"),
    *("poorly conserved", "r = 0.6", "because radiation shrinks the stroma", "Confidence: 20%", "but"),
    *("Final answer:", "No,", ".", ".", ","),
]


@settings(max_examples=200)
@given(st.sampled_from(SAME_QUESTION), st.lists(st.sampled_from(PHRASES), min_size=2, max_size=10))
def test_what_is_read_is_the_same_whatever_the_label(question, phrases):
    row, truths = question
    rows = [row | {"ground_truth": json.dumps(PATHWAY | truth)} for truth in truths]
    verdicts = [score(" ".join(phrases), one) for one in rows]
    assert len({verdict.label for verdict in verdicts}) > 1
    assert len({(verdict.answer, verdict.confidence) for verdict in verdicts}) == 1
