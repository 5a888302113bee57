"""`evaluate` on a tiny model: its controls, its warnings, and which rows it scores."""

import json

import pytest
from markupsafe import escape

from minirlhf import grpo, sft
from minirlhf.bio.task import build_questions
from minirlhf.config import EvalConfig, GRPOConfig, SFTConfig
from minirlhf.data.tokenizer import load_tokenizer
from minirlhf.eval import evaluate
from minirlhf.sampling.completion import Completion
from tests import tiny
from tests.bio.samples import write_tables
from tests.turns.scripts import answering, scripted_engine, tagged

ROWS = [{"prompt": f"Say {n}", "completion": str(n), "answer": n} for n in range(10)]


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return str(tiny.write_model(tmp_path_factory.mktemp("base")))


def samples_of(folder):
    return [json.loads(line) for line in (folder / "samples.jsonl").read_text().splitlines()]


@pytest.mark.parametrize("reads", [True, False])
def test_evidence_is_swapped_for_any_task(base, tmp_path, monkeypatch, reads):
    tokenizer = load_tokenizer(base)

    def generate(prompts, _):
        """Both models are right: one copies the evidence, and the other knows each question by heart."""
        said = [tokenizer.decode(ids).split("=")[1 if reads else 2][0] for ids in prompts]
        return [Completion([*tokenizer.encode(text), tokenizer.eos_id], [0.0], False) for text in said]

    answering(monkeypatch, generate)
    rows = [{"prompt": f"x={n} q={n}", "evidence": f"x={n}", "answer": n} for n in range(10)] * 2
    config = EvalConfig(model_name=base, reward_funcs=["final_number"], output_dir=str(tmp_path))
    results = evaluate(config, rows)
    swap = results["models"]["base"]["swapped"]
    assert (swap["value"], swap["uses_them"]) == ((0, True) if reads else (1, False))
    assert ("may ignore its evidence" in (tmp_path / "report.html").read_text()) != reads


def test_biology_has_its_blind_policies_beside_each_score(base, tmp_path):
    questions = build_questions(
        write_tables(tmp_path / "t"), hold_out=["eye", "thymus"], evidence="table", rows=120
    )
    (tmp_path / "train.jsonl").write_text("".join(json.dumps(row) + "\n" for row in questions.train))
    settings = {"dataset_path": str(tmp_path / "train.jsonl"), "output_dir": str(tmp_path / "out")}
    config = EvalConfig(model_name=base, max_completion_length=1, swap_control=False, **settings)
    results = evaluate(config, questions.held_out)
    assert results["blind_policies"] == ["a template per question form", "a lookup of the training labels"]
    assert results["by_kind"]["direction"]["blind"]["accuracy"]["value"] >= 1 / 4
    assert results["blind"]["balanced_accuracy"]["value"] >= 2 / 6
    assert "swapped" not in results["models"]["base"]
    assert set(results["by_tissue"]) == {"eye", "thymus", "eye and thymus"}
    page = (tmp_path / "out/report.html").read_text()
    assert (
        "Held-out tissues: eye and thymus. Gene sets: hallmark. A mission counts where padj &lt; 0.05."
        in page
    )
    assert all(f"V{number}. " in page for number in range(1, 5))


def test_every_warning_is_in_the_results_and_the_page(base, tmp_path, capsys):
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in ROWS))
    settings = {"dataset_path": str(tmp_path / "rows.jsonl"), "output_dir": str(tmp_path / "out")}
    results = evaluate(
        GRPOConfig(model_name=base, reward_funcs=["final_number"], max_completion_length=1, **settings)
    )
    printed = [line[9:] for line in capsys.readouterr().err.splitlines() if line.startswith("warning: ")]
    assert any("holds no trained adapter yet" in line for line in printed)
    assert results["warnings"] == results["flags"][: len(printed)] == printed
    page = (tmp_path / "out/eval/report.html").read_text()
    places = [page.index(escape(text)) for text in (*results["verdict"].splitlines(), *results["flags"])]
    assert places == sorted(places)


@pytest.mark.slow
def test_the_prompts_that_were_trained_on_are_counted_in_the_verdict(base, tmp_path):
    adapter = sft.train(SFTConfig(model_name=base, max_steps=1, output_dir=str(tmp_path / "run")), ROWS[:7])
    task = {"reward_funcs": ["final_number"], "max_completion_length": 2, "output_dir": str(tmp_path / "out")}
    results = evaluate(EvalConfig(adapters=[str(adapter)], **task), iter(ROWS))
    assert (results["questions"], results["models"]["run"]["started_from"]) == (3, "base")
    assert "7 prompts were trained on, and are left out." in results["verdict"]


@pytest.mark.slow
def test_the_tool_of_biology_is_played_swapped_and_shown(base, tmp_path, monkeypatch):
    questions = build_questions(write_tables(tmp_path / "t"), hold_out=["eye"], evidence="tool", rows=12)
    tokenizer = load_tokenizer(base)
    pathways = [row["prompt"].partition(",")[0] for row in questions.train]
    scripts = [[tagged("lookup", json.dumps({"pathway": name})), "Answer: up"] for name in pathways]
    given = []

    def sample(_, conversations):
        completions = scripted_engine(tokenizer, scripts, 2000)(conversations)
        given.append([conversation.transcript.results[0] for conversation in conversations])
        return completions

    answering(monkeypatch, sample)
    results = evaluate(EvalConfig(model_name=base, output_dir=str(tmp_path)), questions.train)
    own, swapped = given
    assert own == [lesson["messages"][2]["content"] for lesson in questions.sft]
    assert set(swapped) <= set(own) and all(one != other for one, other in zip(own, swapped))
    assert any("may ignore its tool results" in flag for flag in results["flags"])
    assert [turn["role"] for turn in samples_of(tmp_path)[0]["turns"]] == ["assistant", "tool", "assistant"]
    assert f"<small>tool lookup</small><pre>\n{own[0]}</pre>" in (tmp_path / "report.html").read_text()


def test_a_games_replies_are_swapped(base, tmp_path, monkeypatch):
    class Secret:
        def reset(self, seed):
            self.secret, self.said = str(seed), []

        def on_message(self, text):
            self.said.append(text)
            return self.secret if len(self.said) == 1 else None

        def get_reward(self):
            return float(self.said[-1] == self.secret)

    def repeat_the_reply(conversation):
        yield "Tell me."
        yield conversation.messages[-1]["content"]

    def sample(_, conversations):
        engine = scripted_engine(load_tokenizer(base), map(repeat_the_reply, conversations), 2000)
        return engine(conversations)

    answering(monkeypatch, sample)
    config = EvalConfig(model_name=base, environment_factory=Secret, output_dir=str(tmp_path))
    results = evaluate(config, ROWS)
    assert results["verdict"].endswith(
        "uses its environment's replies: given another row's, it scores 0.000."
    )


def test_sft_and_grpo_show_the_tool_alike(base, tmp_path):
    questions = build_questions(write_tables(tmp_path), hold_out=["eye"], evidence="tool", rows=6)
    example = sft.load_job(SFTConfig(model_name=base, max_length=2000), questions.sft).train[0]
    prompt = grpo.load_job(GRPOConfig(model_name=base), questions.train).train[0]
    assert example.ids[: example.trained.index(True)] == prompt.ids
