"""Questions with evidence: their rows, their tool, their exact grading and the blind policies' scores."""

import json
import re
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from minirlhf.bio.cli import main
from minirlhf.bio.evidence.wording import TableLookup
from minirlhf.bio.task import build_questions
from minirlhf.bio.truth import read_truth
from minirlhf.config import GRPOConfig
from minirlhf.data.rows import read_rows
from minirlhf.errors import UserError
from minirlhf.jobs.job import load_job
from minirlhf.jobs.tasks import load_task
from tests.bio.samples import make_row, reward, score, write_tables

HELD = ["eye", "thymus"]
TABLES = {
    "liver": {"HALLMARK_HYPOXIA": {"RR-1": [1.84, 0.0031, ["Ldha"]], "RR-3": [-1.21, 0.306, ["Pgk1"]]}},
    "skin": {"HALLMARK_HYPOXIA": {"MHU-2_dorsal": [-2.0, 1.5e-7, ["H2-Ab1"]]}},
}
ROW = make_row("?", {"pathway": "HALLMARK_HYPOXIA", "answer": "up", "tables": TABLES}, "V1 V2 V4", "liver")
CLOSING = "\nAnswer: up\nConfidence: 100%"


@pytest.fixture(scope="module")
def tables(tmp_path_factory):
    return write_tables(tmp_path_factory.mktemp("fgsea"))


@pytest.fixture(scope="module", params=["table", "tool"])
def questions(request, tables):
    return build_questions(
        tables, hold_out=HELD, evidence=request.param, rows=120, genes=2, distractors=4, missions=4
    )


def shown_table(row):
    if "evidence" in row:
        return row["prompt"]
    environment = TableLookup()
    environment.reset(row["ground_truth"])
    return environment.lookup(row["prompt"].partition(",")[0])


def answer_from_text(row):
    """The answer by the stated rule, from nothing but the text that the model gets."""
    pathway, places = re.search(r"(.+?), (.+?): (?:do|are) the", row["prompt"]).groups()
    directions = []
    for tissue in re.sub(r" \(.*?\)", "", places).split(" and "):
        block = re.search(rf"^{pathway}, {tissue}:((?:\n\S+ [-+].*)+)", shown_table(row), re.MULTILINE)[1]
        lines = [line.split() for line in block.strip().splitlines()]
        votes = {"up" if float(line[1]) > 0 else "down" for line in lines if float(line[2]) < 0.05}
        directions.append("disagree" if len(votes) == 2 else next(iter(votes), "none"))
    return directions[0] if len(directions) == 1 else ("same", "opposite")[len(set(directions)) - 1]


def test_labels_are_balanced_and_follow_from_what_is_shown(questions):
    for rows in (questions.train, questions.held_out):
        counts = Counter(read_truth(row).label for row in rows)
        assert len(counts) == 6 and len(set(counts.values())) == 1
        assert len({row["prompt"] for row in rows}) == len(rows)
        assert [answer_from_text(row) for row in rows] == [read_truth(row).label for row in rows]


def test_there_are_distracting_rows_and_genes_but_none_from_the_other_side(questions):
    assert not re.search(r"\b(eye|thymus)\b", json.dumps(questions.train + questions.sft))
    assert not re.search(r"\b(liver|kidney)\b", json.dumps(questions.held_out))
    for row in questions.train:
        truth = read_truth(row)
        assert len(truth.tables) > len(truth.question.tissues)
        assert re.search(r"Abc\d Xyz\d$", shown_table(row), re.MULTILINE)


def test_worked_answers_earn_their_reward_and_the_tool_gives_what_they_show(questions):
    for row, lesson in zip(questions.train, questions.sft, strict=True):
        if "messages" in lesson:
            assert lesson["messages"][2]["content"] == shown_table(row)
        assert reward(lesson.get("completion") or lesson["messages"][-1]["content"], row) > 0.99


def test_only_tool_rows_bring_the_tool(questions):
    turns = load_task(GRPOConfig(), questions.train).turns
    if "evidence" in questions.train[0]:
        assert turns is None
    else:
        assert turns.schemas(questions.train[0]) == questions.sft[0]["tools"]


def test_the_tool_is_an_environment_so_overlap_is_refused(tables):
    rows = build_questions(tables, hold_out=HELD, evidence="tool", rows=30).train
    with pytest.raises(UserError, match="their task brings an environment"):
        load_job(GRPOConfig(overlap_rollouts=True), rows)


def test_an_echo_earns_nothing(questions):
    prompt = questions.train[0]["prompt"]
    assert {reward(prompt[:end], questions.train[0]) for end in range(len(prompt) + 1)} == {0}


@pytest.mark.parametrize("evidence", ["table", "tool"])
@pytest.mark.slow
def test_the_real_tables_yield_thousands_of_rows(shared, evidence):
    questions = build_questions(shared / "fgsea", hold_out=HELD, evidence=evidence)
    assert len(questions.train) >= 2000
    assert all(answer_from_text(row) == read_truth(row).label for row in questions.held_out)


def test_without_hold_out_a_pathway_stays_on_one_side(shared):
    questions = build_questions(shared / "fgsea", evidence="table", rows=300)
    train, held_out = (
        {block.pathway for row in rows for block in read_truth(row).tables}
        for rows in (questions.train, questions.held_out)
    )
    assert held_out and not train & held_out


@pytest.mark.parametrize(
    ("text", "answer", "confidence"),
    [
        ("It is down, surely. Confidence: 5%.\nAnswer: up\nConfidence: 80%", "up", 0.8),
        ("**Answer:** Upregulated.\r\n**Confidence:** high", "up", 0.85),
        ("Answer: down\nNo, wait.\nFinal answer: none. Confidence: 0.6", "none", 0.6),
        ("Answer:\nup", "up", None),
        ("Answer: up\nConfidence: 10%\nConfidence: 90%", None, None),
        ("<think>Down?</think>Answer: up\nConfidence: 80%", "up", 0.8),
        ("Answer: up or down", None, None),
        ("Answer: not up", None, None),
        ("Answer: same", None, None),
        ("Answer: up\nAnswer: perhaps", None, None),
        ("Answer: up\nConfidence: 90%\nNo, that was wrong.", None, None),
    ],
)
def test_only_the_closing_lines_are_read(text, answer, confidence):
    verdict = score(text, ROW)
    assert (verdict.answer, verdict.confidence) == (answer, confidence)
    assert (verdict.reward == 0) == (answer is None)


@settings(max_examples=60)
@given(
    st.lists(st.sampled_from(["Answer: down", "Confidence: 3%", "\n", " "]) | st.text(max_size=8), max_size=8)
)
@pytest.mark.slow
def test_no_reasoning_changes_the_grade_of_the_closing_lines(pieces):
    scores = score("".join(pieces) + CLOSING, ROW).scores
    assert (scores["V1"], scores["V4"]) == (1, 1)


@pytest.mark.parametrize(
    ("reasoning", "invented"),
    [
        ("In RR-1, Hypoxia has an NES of +1.8 (padj 0.003 < 0.05), led by Ldha. RR-3 has padj 0.30.", None),
        ("MHU-2_dorsal: NES −2.0, padj 1.5e-7, H2-Ab1. So 1 of 2 missions (50%) is Up.", None),
        (
            "1. RR-1 has NES 1.84.\n2. RR-3 has NES -1.2, which is not significant. The NES of RR-1 wins.",
            None,
        ),
        ("RR-1 has an NES of 2.7.", "2.7"),
        ("RR-1 has an NES of 5.", "5"),
        ("RR-1 has an NES of -1.8.", "-1.8"),
        ("RR-3 has padj 0.003.", "0.003"),
        ("RR-9 agrees.", "RR-9"),
        ("It is driven by Vegfa and Ldha.", "Vegfa"),
        ("Slc2a1 leads.", "Slc2a1"),
        ("Leading-edge genes: Ldha, VEGFA", "VEGFA"),
        ("RR-1 is led by Pgk1.", "Pgk1"),
    ],
)
def test_an_invented_number_mission_or_gene_costs(reasoning, invented):
    verdict = score(reasoning + CLOSING, ROW)
    expected = (0.5, f"not in the tables: {invented}") if invented else (1, "invents nothing")
    assert (verdict.scores["V2"], verdict.reasons["V2"]) == expected
    assert verdict.reward > reward("Answer: down\nConfidence: 0%", ROW)


def test_the_default_questions_carry_their_evidence(tables, tmp_path, capsys):
    arguments = ["questions", str(tables), "--hold-out", "eye", "--output", str(tmp_path)]
    main([*arguments, "--evidence", "none"])
    assert "cannot work the answers out" in capsys.readouterr().err
    main([*arguments, "--rows", "60"])
    balance, warnings = capsys.readouterr()
    assert "cannot work" not in warnings and re.search(r"comparison +same +10 +0\n", balance)
    from_config = load_task(GRPOConfig(fgsea_dir=str(tables), hold_out_tissues=HELD)).train
    for rows in (read_rows(tmp_path / "train.jsonl"), from_config):
        assert rows and all(answer_from_text(row) == read_truth(row).label for row in rows)


@pytest.mark.parametrize("evidence", ["table", None])
def test_held_out_tables_that_give_no_question_are_told_of(tmp_path, capsys, evidence):
    for path in sorted(write_tables(tmp_path).glob("eye/*"))[1:]:
        path.unlink()
    sizes = {"rows": 12} if evidence else {}
    assert not build_questions(tmp_path, hold_out=["eye"], evidence=evidence, **sizes).held_out
    assert "held out give no questions" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("settings_", "message"),
    [
        ({"evidence": "images"}, "Use table or tool"),
        ({"evidence": "table", "rows": 0}, "rows is 0"),
        ({"evidence": "table", "missions": 1}, "missions is 1"),
        ({"evidence": None, "genes": 3}, "genes is for questions with evidence"),
        ({"evidence": "tool", "hold_out": ["liver", "kidney", *HELD]}, "no training questions"),
    ],
)
def test_bad_settings(tables, settings_, message):
    with pytest.raises(UserError, match=message):
        build_questions(tables, **settings_)


@pytest.mark.parametrize("change", [{"answer": "left"}, {"tables": {"liver": {"A": {"RR-1": [1]}}}}])
def test_bad_rows(change):
    with pytest.raises(UserError, match=rf"{min(change)}\S* in ground_truth"):
        score("", ROW | {"ground_truth": json.dumps(json.loads(ROW["ground_truth"]) | change)})


@pytest.mark.parametrize("answer", ["up", "down"])
@pytest.mark.parametrize("stated", ["0%", "low", "high", "100%"])
def test_dropping_the_confidence_line_never_pays(answer, stated):
    assert reward(f"Answer: {answer}\nConfidence: {stated}", ROW) >= reward(f"Answer: {answer}", ROW)
