"""From tables to the questions without evidence."""

import json
import re
from collections import defaultdict
from functools import partial

import pytest

from minirlhf.bio import task
from minirlhf.bio.fgsea import read_tissues
from minirlhf.bio.names import display_name
from minirlhf.bio.task import Verifiers
from minirlhf.bio.truth import read_truth
from minirlhf.config import GRPOConfig
from minirlhf.errors import UserError
from minirlhf.jobs.checksums import fingerprint_rows
from minirlhf.jobs.tasks import load_task
from tests.bio.samples import table, write_tables
from tests.saved_forms import SAVED_FORMS

HELD = ["eye", "thymus"]
build_questions = partial(task.build_questions, evidence=None)
KINDS = {"direction", "mechanism", "uncertainty", "comparison", "conservation"}


@pytest.fixture
def tables(tmp_path):
    return write_tables(tmp_path / "fgsea")


@pytest.fixture(scope="module", params=["invented", "real"])
def questions(request, tmp_path_factory):
    if request.param == "real":
        return build_questions(request.getfixturevalue("shared") / "fgsea", hold_out=HELD)
    return build_questions(write_tables(tmp_path_factory.mktemp("fgsea")), hold_out=HELD)


def test_votes_become_labels(tables):
    truths = map(read_truth, build_questions(tables, hold_out=HELD).train)
    labels = {
        (t.question.kind, t.question.pathway.removeprefix("HALLMARK_"), *t.question.tissues): t.label
        for t in truths
    }
    assert {about[1:]: label for about, label in labels.items() if about[0] == "direction"} == {
        ("ANGIOGENESIS", "liver"): "up",
        ("HYPOXIA", "liver"): "down",
        ("ANGIOGENESIS", "kidney"): "down",
        ("HYPOXIA", "kidney"): "down",
        ("DNA_REPAIR", "kidney"): "up",
    }
    assert labels["uncertainty", "GLYCOLYSIS", "liver"] == "disagree"
    assert labels["comparison", "ANGIOGENESIS", "kidney", "liver"] == "tissue-specific"
    assert labels["comparison", "HYPOXIA", "kidney", "liver"] == "consistent"


def test_both_sides_have_every_kind(questions):
    for rows in (questions.train, questions.held_out):
        assert {read_truth(row).question.kind for row in rows} == KINDS


def test_no_held_out_tissue_reaches_training(questions):
    assert not re.search(r"\b(eye|thymus)\b", json.dumps(questions.train + questions.sft), re.IGNORECASE)
    assert {tissue for row in questions.held_out for tissue in read_truth(row).question.tissues} == set(HELD)


def test_the_wording_of_a_kind_is_the_same_whatever_the_answer(questions):
    wordings, labels = defaultdict(set), defaultdict(set)
    for truth in map(read_truth, questions.train + questions.held_out):
        wording = truth.question.prompt.partition("\n")[0].replace(
            display_name(truth.question.pathway) or "#", ""
        )
        wordings[truth.question.kind].add(
            re.sub(rf"(?:(?:{'|'.join(truth.question.tissues)})(?:, | and )?)+", "", wording)
        )
        labels[truth.question.kind].add(truth.label)
    assert all(len(wordings[kind]) == 1 and len(labels[kind]) > 1 for kind in KINDS)


def test_no_two_rows_contradict_each_other(questions):
    said = defaultdict(set)
    for truth in map(read_truth, questions.train + questions.held_out):
        for tissue in truth.question.tissues:
            said[tissue, truth.question.pathway].add(truth.directions.get(tissue, truth.label))
    assert max(map(len, said.values())) == 1


def test_sft_rows_show_the_training_prompt_and_earn_its_reward(questions):
    assert [row["prompt"] for row in questions.sft] == [row["prompt"] for row in questions.train]
    for row, lesson in zip(questions.train, questions.sft):
        verdict = Verifiers().score(row, lesson["completion"])
        assert verdict.correct and verdict.scores["V4"] > 0.9, lesson
        assert "End with these lines" in row["prompt"]


def test_without_hold_out_a_pathway_stays_on_one_side(shared):
    questions = build_questions(shared / "fgsea")
    train, held_out = (
        {read_truth(r).question.pathway for r in rows} for rows in (questions.train, questions.held_out)
    )
    assert held_out and not train & held_out


def test_correlations_match_the_published_ones(shared):
    published = json.loads((shared / "fgsea" / "NES_conservation_hallmark.json").read_text())["data"]
    ours = {tissue.name: tissue.mean_correlation() for tissue in read_tissues(shared / "fgsea", "hallmark")}
    assert ours == pytest.approx({name: found["nes_mean_r"] for name, found in published.items()}, abs=0.001)


LAYOUTS = {
    "semicolons and decimal commas": lambda text: text.replace(",", ";").replace(".", ",").encode(),
    "tabs": lambda text: text.replace(",", "\t").encode(),
    "a title and blank rows": lambda text: ("Flight vs ground\n\n" + text.replace("\n", "\n,,,\n")).encode(),
    "header case": lambda text: text.replace("pathway,padj,NES", "Pathway,PADJ,nes").encode(),
    "no mission column": lambda text: re.sub(r",(mission|RR-\d)", "", text).encode(),
}


@pytest.mark.parametrize("form", SAVED_FORMS | LAYOUTS)
def test_tables_read_however_they_were_saved(form, tables, tmp_path):
    saved = write_tables(tmp_path / "saved", (SAVED_FORMS | LAYOUTS)[form])
    assert build_questions(saved, hold_out=HELD) == build_questions(tables, hold_out=HELD)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("NES", "score", "nes"),
        ("1.25", "high", "line 2: nes is 'high'"),
        ("1.5e-03", "15", "line 2: padj is 15"),
        ("HYPOXIA", "ANGIOGENESIS", "line 3: HALLMARK_ANGIOGENESIS is listed twice"),
        ("HALLMARK_HYPOXIA", "", "line 3: the pathway is empty"),
        ("RR-1", "RR-2", "another liver table has mission RR-2"),
    ],
)
def test_a_bad_table_is_named(old, new, message, tables):
    (tables / "liver" / "RR-1_fgsea_hallmark.csv").write_text(table("liver", 0).replace(old, new))
    with pytest.raises(UserError, match=message):
        build_questions(tables)


def test_bad_settings_are_explained(tables):
    with pytest.raises(UserError, match="Did you mean 'thymus'"):
        build_questions(tables, hold_out=["thymis"])
    with pytest.raises(UserError, match="no training questions"):
        build_questions(tables, hold_out=["liver", "kidney", *HELD])
    with pytest.raises(UserError, match="no tables named"):
        build_questions(tables, "kegg")


@pytest.mark.parametrize(("held", "checksum"), [(None, "49ff945dfcc4"), (HELD, "5bafb4ca4b2d")])
def test_a_stopped_run_of_the_first_release_keeps_its_rows(tables, held, checksum):
    """The checksums are of the rows that release 0.1.0 builds from these tables."""
    train = load_task(GRPOConfig(fgsea_dir=str(tables), hold_out_tissues=held, data_version=1)).train
    assert fingerprint_rows(train).startswith(checksum) and "\nAnswer: <" in train[0]["prompt"]
