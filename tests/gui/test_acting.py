"""A trained GUI adapter, asked for its next action."""

import json

import pytest
from PIL import Image

from minirlhf import sft
from minirlhf.cli.chat import Chat
from minirlhf.errors import UserError
from minirlhf.generate import load
from minirlhf.gui import Action
from minirlhf.gui.rows import next_step_chat, step_rows
from minirlhf.model.weights import Weights
from minirlhf.sampling.completion import Completion
from tests.gui.login import login
from tests.tiny_vision import write_vision_model
from tests.turns.scripts import answering

pytestmark = pytest.mark.slow

STEPS = [Action("click", point=(0.5, 0.5), mark=2), Action("done")]


@pytest.mark.parametrize("use_som", [False, True])
def test_the_prompt_is_that_of_training(tmp_path, use_som):
    episode = login(tmp_path, 0, [STEPS[0], *STEPS])
    for number, row in enumerate(step_rows([episode], use_som)):
        assert next_step_chat(episode.goal, [STEPS[0]] * number, use_som, None) == row["prompt"]


def test_it_acts_as_it_was_taught_and_reads_its_tower_once(tmp_path, monkeypatch, capsys):
    model = write_vision_model(tmp_path / "model", text={"num_hidden_layers": 2})
    episode, small = login(tmp_path, 0, STEPS), {"device": "cpu", "bf16": False}
    learn = {
        "max_steps": 60,
        "learning_rate": 0.01,
        "adam_beta2": 0.95,
        "system_prompt": "Act.",
        "use_som": True,
    }
    run = sft.train(sft.SFTConfig(model_name=model, output_dir=tmp_path / "run", **learn, **small), [episode])
    agent, (first, second) = load(run, max_completion_length=24, temperature=0, **small), episode.steps

    action = agent.act(first.screenshot, episode.goal)
    assert action == Action("click", mark=2)
    monkeypatch.setattr(Weights, "__getitem__", lambda *_: pytest.fail("weights were read"))
    assert agent.act(Image.open(second.screenshot), episode.goal, [action]) == Action("done")
    with pytest.raises(UserError, match="no readable action"):
        agent.act(first.screenshot, episode.goal, max_completion_length=2)
    with pytest.raises(UserError, match="history item 1 must be"):
        agent.act(first.screenshot, episode.goal, ["CLICK([2])"])

    chat = Chat(agent, run)
    chat.add_image(str(first.screenshot))
    chat.ask(f"Goal: {episode.goal}\nNo actions so far.")
    assert capsys.readouterr().out == "Action: CLICK([2])\n"
    chat.ask("And now?")
    assert len(chat.messages) == 4 and len(chat.images) == 1


def test_it_does_not_act_on_a_thought_that_was_cut_off(tmp_path, monkeypatch):
    model = write_vision_model(tmp_path / "model")
    (model / "minirlhf.json").write_text(json.dumps({"format_version": 1, "use_som": True}))
    agent, episode = load(model, device="cpu", bf16=False), login(tmp_path, 0, STEPS)
    ids = agent.format.tokenizer.encode("<think>\nAction: CLICK([2])\nNo, that would delete it")
    answering(monkeypatch, lambda *_: [Completion(ids, [0.0] * len(ids), True)])
    with pytest.raises(UserError, match="no readable action"):
        agent.act(episode.steps[0].screenshot, episode.goal)
