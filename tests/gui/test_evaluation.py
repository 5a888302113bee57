"""`minirlhf eval` on GUI episodes. The replies are scripted, so that every figure is known."""

import base64
import io
import json
import re
from dataclasses import replace

import pytest
from PIL import Image

from minirlhf import eval as evaluation
from minirlhf.config import EvalConfig
from minirlhf.errors import UserError
from minirlhf.evaluation.results import Answers
from minirlhf.gui import report, write_parquet
from minirlhf.sampling.completion import Completion
from tests.gui.login import ACTIONS, login
from tests.tiny_vision import random_image, write_vision_model
from tests.turns.scripts import answering

pytestmark = pytest.mark.slow

STEPS = [ACTIONS[0], ACTIONS[1], ACTIONS[-1]]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return str(write_vision_model(tmp_path_factory.mktemp("model")))


@pytest.fixture
def config(model, tmp_path, monkeypatch):
    """The base clicks one place. An adapter is right in the first episode, and silent in the others."""

    def reply(candidate, row):
        if not candidate.adapter:
            return "Action: CLICK(x=0.90, y=0.10)"
        return "<b>no</b>" if row["episode"] else row["completion"][0]["content"]

    def answer(config, candidates, rewards, output):
        answers = {}
        for candidate in candidates:
            texts = [reply(candidate, prompt.row) for prompt in candidate.prompts]
            scores = rewards.score(candidate.prompts, texts, [[1]] * len(texts))
            answers[candidate.name] = Answers(texts, scores, [1] * len(texts), [False] * len(texts))
        return answers

    monkeypatch.setattr(evaluation, "_answer", answer)
    return EvalConfig(model_name=model, output_dir=str(tmp_path / "out"))


def adapter(folder, model, **saved):
    folder.mkdir()
    (folder / "adapter_config.json").write_text(json.dumps({"r": 2, "base_model_name_or_path": model}))
    (folder / "minirlhf.json").write_text(json.dumps(saved))
    return str(folder)


def page(tmp_path):
    return (tmp_path / "out/report.html").read_text(encoding="utf-8")


def test_the_metrics_reach_the_terminal_the_results_and_the_page(config, model, tmp_path, capsys):
    write_parquet([login(tmp_path, n, STEPS, f"e{n}") for n in range(2)], path := tmp_path / "e.parquet")
    tuned = adapter(tmp_path / "tuned", model, use_som=False)
    evaluation.main(["--parquet", str(path), "--adapter", tuned, "--output", config.output_dir])
    results, out = json.loads((tmp_path / "out/results.json").read_text()), capsys.readouterr().out
    assert results["episodes"] == {"count": 2, "steps": 6, "clicks": 2, "use_som": False}
    assert results["data"] == [str(path)]
    for name, base in (("action_type_accuracy", 1 / 3), ("click_hit_rate", 0), ("episode_success_rate", 0)):
        assert [figures["actions"][name] for figures in results["models"].values()] == [base, 0.5]
        assert re.search(rf"{name.replace('_', ' ')} +{base:.3f} +0.500", out)
        assert f"<td>{name.replace('_', ' ')}</td><td>{base:.3f}</td><td>0.500</td>" in page(tmp_path)
    # Two episodes are two draws, however many steps they have, and so too few for an interval.
    assert results["models"]["tuned"]["intervals"]["accuracy"] is None


def test_the_metrics_do_not_need_the_action_reward(config, tmp_path):
    config = replace(config, reward_funcs=["regex"], reward_pattern="CLICK")
    base = evaluation.evaluate(config, [login(tmp_path, 0, STEPS)])["models"]["base"]
    assert (base["reward"], base["actions"]["click_hit_rate"]) == (1, 0)


def test_an_action_that_was_only_considered_counts_nowhere(config, tmp_path, monkeypatch):
    def answer(config, candidates, rewards, output):
        (prompts,) = [candidate.prompts for candidate in candidates]
        texts = [f"<think>\n{prompt.row['completion'][0]['content']}" for prompt in prompts]
        return {"base": Answers(texts, rewards.score(prompts, texts, [[1]] * 3), [1] * 3, [True] * 3)}

    monkeypatch.setattr(evaluation, "_answer", answer)
    base = evaluation.evaluate(config, [login(tmp_path, 0, STEPS)])["models"]["base"]
    assert base["reward"] == base["actions"]["action_type_accuracy"] == 0


@pytest.mark.parametrize("use_som", [False, True])
def test_the_page_draws_true_and_predicted_clicks_and_keeps_text_as_text(config, model, tmp_path, use_som):
    episodes = [login(tmp_path, n, STEPS, '<i a="', "<script>x</script>") for n in range(2)]
    tuned = adapter(tmp_path / "tuned", model, use_som=use_som)
    evaluation.evaluate(replace(config, adapters={"<u>": tuned}), episodes)
    first, second = re.findall('<div class="screen">.*?</div>', text := page(tmp_path))[::3]
    dots = r'class="dot (\w*) " style="left:([\d.]+)%;top:([\d.]+)%[^>]*>(\d?)'
    true, base = ("true", "50.00", "25.00", ""), ("", "90.00", "10.00", "1")
    assert re.findall(dots, first) == [true, base, ("", "50.00", "25.00", "2")]
    assert re.findall(dots, second) == [true, base]
    assert "left:20.00%;top:20.00%;width:60.00%;height:10.00%" in first
    picture = Image.open(io.BytesIO(base64.b64decode(re.search('base64,([^"]+)', second)[1])))
    assert picture.getpixel((5, 5)) == pytest.approx((20, 0, 200), abs=4)
    assert not re.search("<script|<i |<u>|<b>no", text) and "&lt;script&gt;x" in text
    assert not re.search('src="(?!data:)', text)


def test_the_pages_pictures_are_bounded(config, tmp_path, monkeypatch):
    monkeypatch.setattr(report, "MAX_SCREENS", 2)
    episode = login(tmp_path, 0, STEPS[:1] * 5)
    random_image(900, 700).save(episode.steps[0].screenshot)  # noise hardly compresses
    evaluation.evaluate(replace(config, max_pixels=56 * 56), [episode])
    sizes = [len(base64.b64decode(data)) for data in re.findall('jpeg;base64,([^"]+)', page(tmp_path))]
    assert len(sizes) == 2 and report.MAX_BYTES / 4 < max(sizes) <= report.MAX_BYTES
    assert "2 of the 5 steps" in page(tmp_path)


def test_an_adapter_is_asked_as_it_was_trained(config, model, tmp_path):
    marks = adapter(tmp_path / "marks", model, use_som=True, system_prompt="Act.")
    results = evaluation.evaluate(replace(config, sft_model_path=marks), [login(tmp_path)])
    sample = json.loads((tmp_path / "out/samples.jsonl").read_text().splitlines()[1])
    assert results["episodes"]["use_som"] and sample["prompt"][0]["content"] == "Act."
    assert "1. CLICK([1])" in sample["prompt"][1]["content"]


def test_the_other_mode_is_never_used_in_silence(config, model, tmp_path, capsys):
    marks, places = (adapter(tmp_path / f"{mode}", model, use_som=mode) for mode in (True, False))
    episodes = [login(tmp_path)]
    with pytest.raises(UserError, match="different modes"):
        evaluation.evaluate(replace(config, adapters=[marks, places]), episodes)
    results = evaluation.evaluate(replace(config, adapters=[marks, places], use_som=False), episodes)
    message = "True was trained to act by Set-of-Marks, but use_som asks it for coordinates."
    assert results["flags"][0].endswith(message) and message in capsys.readouterr().err
    evaluation.evaluate(replace(config, adapters=[adapter(tmp_path / "peft", model)]), episodes)
    assert "peft records no action mode" in capsys.readouterr().err


def test_a_run_that_recorded_no_prompts_is_warned_of(config, model, tmp_path, capsys):
    write_parquet([login(tmp_path, n, STEPS, f"e{n}") for n in range(4)], path := tmp_path / "e.parquet")
    tuned = adapter(tmp_path / "tuned", model, use_som=False)
    status = {"format_version": 1, "status": "finished", "identity": {"test_size": 0.5, "seed": 7}}
    (tmp_path / "tuned/run.json").write_text(json.dumps(status))
    evaluation.evaluate(replace(config, adapters=[tuned], episodes_path=str(path), test_size=0.5))
    assert "does not record its training prompts" in capsys.readouterr().err


def test_clicks_that_coincide_stand_side_by_side(config, model, tmp_path):
    tuned = {name: adapter(tmp_path / name, model, use_som=False) for name in "abc"}
    evaluation.evaluate(replace(config, adapters=tuned), [login(tmp_path, 0, STEPS)])
    screen = re.search('<div class="screen">.*?</div>', page(tmp_path))[0]
    dots = re.findall(r'left:50.00%;top:25.00%;background:#\w+(?:;margin-left:(\d+)px)?">(\d)', screen)
    assert dots == [("", "2"), ("15", "3"), ("30", "4")]


def test_a_model_that_ignores_its_screenshots_is_flagged(model, tmp_path, monkeypatch):
    def generate(prompts, _):
        shown.append(prompts)
        return [Completion([5], [0.0], False) for _ in prompts]

    shown = []
    answering(monkeypatch, generate)
    episodes = [login(tmp_path, n, STEPS, f"e{n}") for n in range(2)]
    results = evaluation.evaluate(EvalConfig(model_name=model, output_dir=str(tmp_path / "out")), episodes)
    for own, swapped in zip(*shown, strict=True):  # an image's tokens are negative, and tell which it is
        assert own != swapped and [i for i in own if i >= 0] == [i for i in swapped if i >= 0]
    assert any(flag.startswith("base may ignore its images") for flag in results["flags"])
