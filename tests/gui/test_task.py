"""From episodes to rows, splits and jobs, with no weights."""

import json
import re
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from minirlhf.config import EPISODE_MODEL, EvalConfig, GRPOConfig, SFTConfig
from minirlhf.config.loading import load_config
from minirlhf.errors import UserError
from minirlhf.gui import Action, load_episodes, write_parquet
from minirlhf.gui.rows import grammar
from minirlhf.gui.task import GuiTask
from minirlhf.gui.training import episode_rows
from minirlhf.jobs import check
from minirlhf.jobs.checksums import fingerprint_rows
from minirlhf.jobs.job import load_job
from minirlhf.jobs.tasks import load_task
from tests.gui import recordings
from tests.gui.login import ACTIONS, login
from tests.tiny_vision import write_vision_model

settle = GuiTask().settle


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return str(write_vision_model(tmp_path_factory.mktemp("model")))


def rows_of(*episodes, **settings):
    return episode_rows(SFTConfig(**settings), episodes)[0]


def parquet(path, episodes):
    write_parquet(episodes, path)
    return str(path)


def test_a_row_has_the_goal_the_true_history_and_its_own_screenshot(tmp_path):
    episode = login(tmp_path)
    first, _, third, *_ = rows = rows_of(episode)
    assert [row["images"] for row in rows] == [[str(step.screenshot)] for step in episode.steps]
    assert first["prompt"] == [
        {"role": "system", "content": grammar(False)},
        {"role": "user", "content": "Goal: Log in\nNo actions so far."},
    ]
    history = '1. CLICK(x=0.50, y=0.25)\n2. TYPE(text="ann\'s")'
    assert third["prompt"][1]["content"] == f"Goal: Log in\nActions so far:\n{history}"


@pytest.mark.parametrize("use_som", [False, True])
def test_a_prompt_tells_nothing_of_what_follows(tmp_path, use_som):
    long, short = login(tmp_path), login(tmp_path, actions=[*ACTIONS[:2], Action("fail")])
    prompts = [[row["prompt"] for row in rows_of(episode, use_som=use_som)] for episode in (long, short)]
    assert prompts[0][:3] == prompts[1]
    assert not re.search(r"\d", grammar(use_som))


def test_a_thought_is_the_steps_own_or_absent(tmp_path):
    episode = login(tmp_path, actions=ACTIONS[:2])
    episode.steps[0] = replace(episode.steps[0], reasoning="Focus\nthe field.")
    answers = [row["completion"][0]["content"] for row in rows_of(episode, use_som=True)]
    assert answers == ["Thought: Focus the field.\nAction: CLICK([1])", 'Action: TYPE([1], "ann\'s")']


def test_the_loss_is_on_the_answer_alone(tmp_path, model):
    job = load_job(SFTConfig(model_name=model), iter([login(tmp_path)]))
    assert len(job.train) == len(ACTIONS)
    for example in job.train:
        trained = [token for token, counts in zip(example.ids, example.trained) if counts]
        text = job.source.tokenizer.decode(trained, skip_special=False)
        assert text == example.row["completion"][0]["content"] + "<|im_end|>"


def test_a_step_without_a_screenshot_is_reported_and_stays_in_the_history(tmp_path, capsys):
    episode = login(tmp_path)
    episode.steps[1] = replace(episode.steps[1], screenshot=None)
    rows = rows_of(episode)
    assert "episode login, step 1" in capsys.readouterr().err
    assert [row["step"] for row in rows] == [0, 2, 3, 4, 5, 6] and "2. TYPE" in rows[1]["prompt"][1][
        "content"
    ]
    with pytest.raises(UserError, match="screenshot"):
        rows_of(replace(episode, steps=episode.steps[1:2]))


def test_marks_need_numbers_and_coordinates_need_points(tmp_path):
    path = parquet(tmp_path / "e.parquet", [login(tmp_path, actions=[Action("click", point=(0.1, 0.1))])])
    with pytest.raises(UserError, match=r"e.parquet, episode login, step 0: .*element_index.*use_som=false"):
        load_job(load_config(SFTConfig, ["--parquet", path, "--use-som"]))
    with pytest.raises(UserError, match=r"step 0: the click has no point, only a mark number.*--use-som"):
        rows_of(login(tmp_path, actions=[Action("click", mark=1)]))


def test_recorded_marks_reach_the_answers(tmp_path):
    done = [{"type": "click"}, {"type": "type", "text": "user0"}, {"type": "click"}]
    done += [{"type": "type", "text": "pass0123"}, {"type": "click"}]
    marked = [action | {"raw": {"element_index": 1 + place // 2}} for place, action in enumerate(done)]
    path = recordings.save_json(tmp_path, recordings.episode(tmp_path, *marked, {"type": "done"}))
    rows = rows_of(*load_episodes(path), use_som=True)
    assert [row["completion"][0]["content"].partition("Action: ")[2] for row in rows[:6]] == [
        *("CLICK([1])", 'TYPE([1], "user0")', "CLICK([2])", 'TYPE([2], "pass0123")', "CLICK([3])", "DONE()")
    ]


@pytest.mark.parametrize("flag", ["--parquet", "--capture", "--episodes"])
def test_flags_and_the_default_model(flag):
    config = load_config(SFTConfig, [flag, "data", "--use-som", "--epochs", "3"])
    assert (config.episodes_path, config.use_som, config.model_name) == ("data", True, EPISODE_MODEL)
    assert load_config(GRPOConfig, [flag, "data", "--adapter", "sft"]).model_name == ""
    assert settle(SFTConfig()).model_name == EPISODE_MODEL


def test_the_shipped_config_is_a_job(tmp_path, model):
    path = parquet(tmp_path / "e.parquet", [login(tmp_path, n, name=f"login {n}") for n in range(5)])
    config = Path(__file__).resolve().parents[2] / "configs/gui-sft.yaml"
    job = load_job(check.config_of([str(config), "--parquet", path, "--model", model]))
    assert (job.stage, len(job.train), len(job.held_out)) == ("sft", 28, 7)


def test_a_run_of_the_first_release_keeps_its_length_limit():
    given = ({}, {"data_version": 1}, {"data_version": 1, "max_length": 900})
    assert [settle(SFTConfig(**keys)).max_length for keys in given] == [None, 32768, 900]


def test_failed_episodes_are_left_out_and_counted(tmp_path, capsys):
    episodes = [
        replace(login(tmp_path, n, name=str(n)), success=s) for n, s in enumerate([True, False, None])
    ]
    for config in (SFTConfig(), GRPOConfig()):
        assert {row["episode_id"] for row in episode_rows(config, episodes)[0]} == {"0", "2"}
        assert "1 of 3 episodes left out" in capsys.readouterr().err


def test_every_stage_holds_out_the_same_whole_episodes(tmp_path, model):
    (data := tmp_path / "data").mkdir()
    for number in range(8):  # one id in every file
        parquet(data / f"{number}.parquet", [login(data, number, ACTIONS[: 2 + number % 3])])
    keys = {"model_name": model, "episodes_path": str(data), "test_size": 0.3}
    sft, grpo = load_job(SFTConfig(**keys)), load_job(GRPOConfig(**keys, use_som=True))
    held_out = [row.where for row in load_task(EvalConfig(**keys)).held_out]
    assert held_out == [item.row.where for item in sft.held_out] == [item.row.where for item in grpo.held_out]
    seen, unseen = ({item.row.where.partition(",")[0] for item in part} for part in (sft.train, sft.held_out))
    assert not seen & unseen and len(seen | unseen) == 8 and 1 <= len(unseen) <= 3


def test_copies_of_an_episode_stay_on_one_side(tmp_path):
    episodes = [login(tmp_path, number % 4) for number in range(12)]
    train, held_out = episode_rows(SFTConfig(test_size=0.5), episodes)
    assert held_out and not {row["images"][0] for row in train} & {row["images"][0] for row in held_out}
    with pytest.raises(UserError, match="whole episodes, but there is only one"):
        episode_rows(SFTConfig(test_size=0.5), episodes[:1])


def test_a_file_of_held_out_episodes(tmp_path, model):
    train, test = (parquet(tmp_path / f"{n}.parquet", [login(tmp_path, n)]) for n in (0, 1))
    job = load_job(GRPOConfig(model_name=model, episodes_path=train, eval_dataset_path=test))
    assert [item.row.where.partition(",")[0] for item in job.held_out] == [test] * 7  # the texts are the same


def test_a_later_stage_keeps_the_action_mode(tmp_path, capsys):
    (tmp_path / "minirlhf.json").write_text(json.dumps({"use_som": True, "system_prompt": "Act."}))
    config = GRPOConfig(sft_model_path=str(tmp_path), test_size=0.25, seed=1)
    assert (settle(config).use_som, settle(config).system_prompt) == (True, "Act.")
    assert not capsys.readouterr().err
    assert settle(replace(config, use_som=False, seed=2)).system_prompt is None
    assert "by Set-of-Marks, but use_som asks it for coordinates" in capsys.readouterr().err


def test_keys_that_do_not_go_with_the_data_are_refused(model):
    with pytest.raises(UserError, match="use_som is for GUI episodes"):
        load_job(SFTConfig(model_name=model, use_som=True), [{"text": "a b"}])
    with pytest.raises(UserError, match="action reward is for GUI episodes"):
        load_task(GRPOConfig(reward_funcs=["action"]), [{"prompt": "a"}])
    with pytest.raises(UserError, match="episodes_path and dataset_path are both set"):
        SFTConfig(episodes_path="a", dataset_path="b")


@pytest.mark.parametrize(("keys", "stage"), [([], "sft"), (["beta=0.1"], "grpo")])
def test_check_describes_the_episodes(tmp_path, model, capsys, keys, stage):
    path = parquet(tmp_path / "e.parquet", [login(tmp_path, n, name=f"login {n}") for n in range(4)])
    check.main(
        ["--parquet", path, "--model", model, "--use-som", "test_size=0.25", "--gpu-memory", "24", *keys]
    )
    out = capsys.readouterr().out
    assert f"Stage: {stage}" in out and "Set-of-Marks" in out
    assert "Episodes: 3, and 1 held out\nActions: click 3, type 3" in out


def test_step_numbers_with_gaps_survive_python_and_an_export(tmp_path, model):
    episode = login(tmp_path, actions=ACTIONS[:3])
    episode = replace(episode, steps=[replace(step, index=n) for step, n in zip(episode.steps, (1, 2, 5))])
    given = load_job(SFTConfig(model_name=model), [episode])
    exported = load_job(SFTConfig(model_name=model, episodes_path=parquet(tmp_path / "e.parquet", [episode])))
    assert [example.row["step"] for example in exported.train] == [1, 2, 5]
    first, second = (fingerprint_rows(item.row for item in job.train) for job in (given, exported))
    assert first == second


def test_a_copied_screenshot_counts_as_trained_on(tmp_path, model):
    (first := tmp_path / "first").mkdir()
    data = parquet(first / "e.parquet", [login(first)])
    copy = shutil.copytree(first, tmp_path / "copy") / "e.parquet"
    assert not load_job(SFTConfig(model_name=model, episodes_path=data, eval_dataset_path=copy)).held_out


def test_episodes_may_be_dicts_but_a_row_with_steps_is_still_a_row(tmp_path, model):
    step = {"screenshot_path": str(login(tmp_path).steps[0].screenshot), "action": {"type": "done"}}
    episode = {"episode_id": "e", "instruction": "Log in", "steps": [step]}
    (example,) = load_job(SFTConfig(model_name=model), [episode]).train
    assert example.row["completion"][0]["content"] == "Action: DONE()"
    (example,) = load_job(
        SFTConfig(model_name=model), [{**episode, "prompt": "Hi", "completion": "Ho"}]
    ).train
    assert example.row["completion"] == "Ho"
