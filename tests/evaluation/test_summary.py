import pytest

from minirlhf.config import TaskConfig
from minirlhf.data.tokenizer import load_tokenizer
from minirlhf.errors import Stopped
from minirlhf.evaluation.summary import best_constant, training_metrics
from minirlhf.jobs.tasks import load_task
from minirlhf.rewards.score import Score
from tests.rewards.scoring import direction_row, prompts_of
from tests.tiny_tokenizer import write_tokenizer

SUMS = [{"prompt": f"Sum {n}?", "answer": answer} for n, answer in enumerate([7, 7, 7, 1, 2])]


@pytest.fixture
def constant(tmp_path):
    def find(rows, texts, functions=None, poll=lambda: None, **settings):
        write_tokenizer(tmp_path)
        task = load_task(TaskConfig(**settings), rows, functions)
        return best_constant(task.rewards, prompts_of(task.train), texts, load_tokenizer(tmp_path), poll)

    return find


def test_training_metrics_leave_out_what_does_not_apply():
    scores = [Score(1, {"a": 1, "b": None}, metrics={"calls": 2}), Score(None, {"a": None, "b": None})]
    assert training_metrics(["x", "y"], scores) == {
        "eval_reward": 1,
        "eval_rewards/a": 1,
        "eval_calls": 2,
        "eval_commonest_answer_share": 0.5,
    }
    assert training_metrics([], []) == {}


def test_training_metrics_expose_a_model_that_always_says_down():
    scores = [
        Score(0.5, correct=label == "down", answer="down", label=label, confidence=confidence)
        for label, confidence in [("down", 1.0), ("down", None), ("down", None), ("up", 1.0)]
    ]
    found = training_metrics(list("abcd"), scores)
    assert (found["eval_accuracy"], found["eval_balanced_accuracy"]) == (0.75, 0.5)
    assert (found["eval_commonest_answer_share"], found["eval_confidence_stated"]) == (1, 0.5)
    assert (found["eval_ece"], found["eval_brier"]) == (0.5, 0.5)


def test_the_commonest_label_is_tried_though_no_model_wrote_it(constant):
    assert constant(SUMS, ["1"] * 5, reward_funcs=["final_number"]) == ("7", 0.6)


def test_a_models_favourite_text_is_tried(constant):
    assert constant(SUMS, ["Sure!"] * 5, reward_funcs=["regex"], reward_pattern="!") == ("Sure!", 1)


def test_on_biology_rows_it_is_the_commoner_direction(constant):
    rows = [direction_row(name, "DOWN") for name in ("Hypoxia", "Apoptosis")] + [
        direction_row("Glycolysis", "UP")
    ]
    text, reward = constant(rows, [])
    assert text.startswith("Answer: down") and 0.5 < reward < 0.9


def test_a_reward_that_chokes_on_a_made_up_text_ends_no_run(constant, capsys):
    def first_character(completions):
        return [text[0] == "7" for text in completions]

    assert constant(SUMS, ["1"], first_character) == ("7", 1)
    assert "the blind answer '' could not be scored" in capsys.readouterr().err


def test_a_stop_ends_the_search(constant):
    def poll():
        raise Stopped

    with pytest.raises(Stopped):
        constant(SUMS, ["1"], poll=poll, reward_funcs=["final_number"])
