"""`minirlhf.generate.load`, and `minirlhf chat` on top of it."""

import dataclasses
import io
import json
import shutil

import pytest

from minirlhf import policy, sft
from minirlhf.cli import chat
from minirlhf.config import DPOConfig, GRPOConfig, SFTConfig
from minirlhf.data.prompts import ALPACA_TEMPLATE
from minirlhf.errors import UserError, printable
from minirlhf.generate import GenerateConfig, generate, load
from minirlhf.model.weights import Weights
from tests import tiny

QUICK = {"max_completion_length": 10, "bf16": False, "device": "cpu", "kernels": "formula"}
QUESTION = "Name a river."
CHAT = [{"role": "user", "content": QUESTION}]


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return tiny.write_model(tmp_path_factory.mktemp("base"))


@pytest.fixture(scope="module")
def config(base, tmp_path_factory):
    settings = {"max_steps": 2, "save_steps": 1, "learning_rate": 0.05, "lr_scheduler_type": "constant"}
    settings |= {
        "lora_r": 2,
        "device": "cpu",
        "kernels": "formula",
        "bf16": False,
        "system_prompt": "Be brief.",
    }
    config = SFTConfig(model_name=base, output_dir=tmp_path_factory.mktemp("run"), **settings)
    sft.train(config, [{"prompt": QUESTION, "completion": "The Nile."}])
    return config


@pytest.fixture
def live_run(config, tmp_path):
    """The run as it was after its first step."""
    run = tmp_path / "live"
    shutil.copytree(config.output_dir, run, ignore=shutil.ignore_patterns("checkpoint-2"))
    for path in run.glob("adapter_*"):
        path.unlink()
    return run


@pytest.fixture
def prompts(monkeypatch):
    """The text of each prompt that reaches the engine."""
    seen, engine = [], policy.complete

    def watched(model, adapters, ids, seeds, sampling, *rest, **hooks):
        seen.extend(sampling.tokenizer.decode(prompt, skip_special=False) for prompt in ids)
        return engine(model, adapters, ids, seeds, sampling, *rest, **hooks)

    monkeypatch.setattr(policy, "complete", watched)
    return seen


def once(model, prompt=QUESTION, **settings):
    config = GenerateConfig(model_name=model, **QUICK | settings)
    return [row["completion"] for row in generate(config, [{"prompt": prompt}])]


def test_later_calls_read_no_weights_and_agree_with_generate(config, monkeypatch):
    sampled, greedy = once(config.output_dir), once(config.output_dir, temperature=0)
    long = once(config.output_dir, QUESTION * 60, temperature=0, num_generations=3)
    model = load(config.output_dir, **QUICK)
    monkeypatch.setattr(Weights, "__getitem__", lambda *_: pytest.fail("the base was read"))
    monkeypatch.setattr("minirlhf.policy_state.load_adapter", lambda *_: pytest.fail("the adapter was read"))
    assert model.generate(QUESTION) == sampled != model.generate(QUESTION)
    assert model.generate(QUESTION, seed=42) == sampled
    assert model.generate(CHAT, temperature=0) == greedy
    assert model.generate([QUESTION, CHAT, {"prompt": QUESTION}], temperature=0) == greedy * 3
    assert model.generate(QUESTION * 60, temperature=0, num_generations=3) == long
    assert len(model.generate(QUESTION, temperature=0, max_new_tokens=1)[0]) < len(greedy[0])


def test_any_stages_config_stands_for_its_result(base, config, tmp_path):
    trained = once(config.output_dir, temperature=0)
    assert trained != once(base, temperature=0, system_prompt="Be brief.")
    shared = {"model_name": base, "output_dir": config.output_dir, "bf16": False, "kernels": "formula"}
    (tmp_path / "train.yaml").write_text(f"model_name: {base}\noutput_dir: {config.output_dir}\nlora_r: 2\n")
    for stage in (config, DPOConfig(**shared), GRPOConfig(**shared), tmp_path / "train.yaml"):
        assert load(stage, **QUICK).generate(QUESTION, temperature=0) == trained
    grpo = GRPOConfig(**shared, max_completion_length=10, top_k=1, num_generations=2)
    assert [row["completion"] for row in generate(grpo, [{"prompt": QUESTION}])] == trained * 2


def test_mistakes(base, live_run):
    model = load(base, **QUICK)
    shutil.rmtree(live_run / "checkpoint-1")
    for mistake, message in [
        (lambda: load(live_run), "no adapter yet"),
        (lambda: load(base, temprature=0), "Did you mean 'temperature'"),
        (lambda: load(base, prompt="Hi"), "not for a model that stays loaded"),
        (lambda: model.generate(QUESTION, use_4bit=True), "fixed once a model is loaded"),
        (lambda: model.generate(QUESTION, temperature=-1), "0 or more"),
        (lambda: model.generate([]), "prompts is empty"),
        (lambda: model.generate([QUESTION] * 2, images=["a.png"]), "is for one prompt"),
        (lambda: model.act("screen.png", "Log in"), "not trained on GUI episodes"),
    ]:
        with pytest.raises(UserError, match=message):
            mistake()


def talk(monkeypatch, capsys, lines, *arguments):
    monkeypatch.setattr("sys.stdin", io.StringIO("\n".join(lines)))
    capsys.readouterr()
    chat.main([*map(str, arguments), *(f"{key}={value}" for key, value in QUICK.items()), "temperature=0"])
    return capsys.readouterr()


def test_a_chat_keeps_its_history_under_the_runs_system_prompt(config, prompts, monkeypatch, capsys):
    said = talk(
        monkeypatch, capsys, [QUESTION, "Why\\", "so?", "/reset", "//x", "/quit", "Lost"], config.output_dir
    )
    opening = "<s><|system|>\nBe brief.\n<|user|>\n"
    assert prompts[::2] == [f"{opening}{text}\n<|assistant|>\n" for text in (QUESTION, "/x")]
    (first,) = once(config.output_dir, temperature=0)
    assert prompts[1] == f"{prompts[0]}{first}</s>\n<|user|>\nWhy\nso?\n<|assistant|>\n"
    assert said.out.startswith(printable(first.lstrip()) + "\n")


def test_a_chat_wraps_each_question_as_training_did(base, tmp_path, prompts, monkeypatch, capsys):
    adapter = tiny.write_adapter(tmp_path, base)
    (adapter / "minirlhf.json").write_text(json.dumps({"prompt_template": ALPACA_TEMPLATE}))
    talk(monkeypatch, capsys, [QUESTION, "Why?"], "--adapter", adapter)
    assert prompts[0] == "<s>" + ALPACA_TEMPLATE.format(prompt=QUESTION)
    assert prompts[1].startswith(prompts[0])
    assert prompts[1].endswith("</s>\n\n" + ALPACA_TEMPLATE.format(prompt="Why?"))


def test_an_answer_is_streamed(base):
    model, parts = load(base, **QUICK), []
    (response,) = model.respond(model._rows(QUESTION, None, {}), {"max_completion_length": 40}, parts.append)
    assert len(set(parts)) > 3 and all(response.text.startswith(part) for part in parts)


def test_base_shows_both_answers(base, config, monkeypatch, capsys):
    texts = {"Trained": once(config.output_dir, temperature=0)[0]}
    texts["Base"] = once(base, temperature=0, system_prompt="Be brief.")[0]
    monkeypatch.setenv("COLUMNS", "80")
    assert talk(monkeypatch, capsys, [QUESTION, "/base"], config.output_dir).out.endswith(
        chat.side_by_side(texts, 80) + "\n"
    )
    lines = chat.side_by_side({"A": "one two " * 4, "B": "\x1b[2J"}, 43).splitlines()
    assert lines[2:] == ["one two one two one  | \\x1b[2J", "two one two          |"]


def test_a_live_run_answers_from_its_newest_checkpoint(config, live_run, capsys):
    before, after = (once(f"{config.output_dir}/checkpoint-{step}", temperature=0) for step in (1, 2))
    talking = chat.Chat(load(live_run, **QUICK), live_run, QUICK)
    assert "checkpoint-1" in capsys.readouterr().err
    shutil.rmtree(live_run / "checkpoint-1")  # as save_total_limit does
    assert talking.model.generate(QUESTION, temperature=0) == before != after
    shutil.copytree(f"{config.output_dir}/checkpoint-2", live_run / "checkpoint-2")
    talking.reload()
    assert talking.model.generate(QUESTION, temperature=0) == after


def test_reload_takes_the_whole_set_up_and_refuses_another_base(config, prompts, tmp_path):
    def train(**changes):
        changed = dataclasses.replace(config, output_dir=tmp_path / "run", max_steps=1, **changes)
        return sft.train(changed, [{"prompt": QUESTION, "completion": "The Nile."}], restart=True)

    talking = chat.Chat(load(train(), **QUICK), tmp_path / "run", QUICK)
    train(system_prompt="Answer in French.")
    talking.reload()
    answer = talking.model.generate(QUESTION, temperature=0)
    assert "Answer in French." in prompts[-1] and talking.model.config.max_completion_length == 10
    train(model_name=tiny.write_model(tmp_path / "other", seed=1))
    with pytest.raises(UserError, match="not the base that is loaded"):
        talking.reload()
    assert talking.model.generate(QUESTION, temperature=0) == answer


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("/bse", "Did you mean '/base'"),
        ("/base", "full model"),
        ("/image a.png", "text alone"),
        ("/reload", "no run"),
    ],
)
def test_a_mistake_ends_a_pipe_but_not_a_terminal(base, line, message, monkeypatch, capsys):
    with pytest.raises(UserError, match=message):
        talk(monkeypatch, capsys, [line], base)
    typed = io.StringIO(f"{line}\n/help\n")
    typed.isatty = lambda: True
    monkeypatch.setattr("sys.stdin", typed)
    chat.converse(chat.Chat(load(base, **QUICK), None))
    said = capsys.readouterr()
    assert message in said.err and "/reset" in said.out


def test_a_chat_calls_only_the_tools_that_the_caller_names(base, tmp_path, monkeypatch, capsys):
    (tmp_path / "tools.py").write_text('def roll() -> int:\n    """Rolls."""\n    return 40 + 2\n')
    call = {"type": "function", "function": {"name": "roll", "arguments": {}}}
    turns = [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": "42"}]
    row = {"messages": [*CHAT, *turns, {"role": "assistant", "content": "Done."}]}
    settings = {"max_steps": 70, "learning_rate": 0.01, "adam_beta2": 0.95, "device": "cpu", "bf16": False}
    tools = [f"{tmp_path}/tools.py:roll"]
    run = sft.train(SFTConfig(model_name=base, output_dir=tmp_path / "run", tools=tools, **settings), [row])

    monkeypatch.setitem(QUICK, "max_completion_length", 150)
    said = talk(monkeypatch, capsys, [QUESTION], run)
    assert "tools.py:roll" in said.err and "42" not in said.out
    said = talk(monkeypatch, capsys, [QUESTION], run, f"tools={tools[0]}")
    assert "<tool_response>42</tool_response>" in said.out and said.out.endswith("Done.\n")
    config = GenerateConfig(model_name=run, tools=tools, prompt=QUESTION, temperature=0, **QUICK)
    (result,) = generate(config)
    assert result["completion"] == "Done." and result["turns"][1]["content"] == "42"

    (tmp_path / "tools.py").write_text("raise SystemExit('it ran')")
    assert not load(run, **QUICK).has_tools
