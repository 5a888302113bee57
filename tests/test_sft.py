"""What the SFT loop trains on. tests/parity compares its steps with TRL's."""

import json

import pytest
import torch

from minirlhf import sft
from minirlhf.data.tokenizer import load_tokenizer
from minirlhf.generate import GenerateConfig, generate
from minirlhf.model.adapter_files import load_adapter
from tests import tiny
from tests.model import plain

ROWS = [
    {"prompt": "Name a river.", "completion": "Nile"},
    {"prompt": "Two and two?", "completion": "It is 4"},
]


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return tiny.write_model(tmp_path_factory.mktemp("base"))


def run(base, folder, rows, **settings):
    defaults = {"max_steps": 1, "bf16": False, "device": "cpu", "lora_r": 8}
    sft.train(sft.SFTConfig(model_name=str(base), output_dir=str(folder), **defaults | settings), rows)
    return tiny.read_lines(folder / "metrics.jsonl")


def chat_loss(base, chats, adapter=None):
    """The mean over every assistant turn's tokens and its EOS, from text that is written out here."""
    model, tokenizer, logprobs = plain.load(base), load_tokenizer(base), []
    adapters = [load_adapter(str(adapter), model.shape)] if adapter else []
    for chat in chats:
        text = "<s>"
        for question, answer in zip(chat[::2], chat[1::2]):
            text += f"<|user|>\n{question}\n<|assistant|>\n"
            logprobs += plain.logprobs(
                model, tokenizer.encode(text), [*tokenizer.encode(answer), 2], adapters
            )
            text += f"{answer}</s>\n"
    return -torch.stack(logprobs).mean().item()


@pytest.mark.parametrize("micro_batch_tokens", [1, 1000])
def test_the_loss_is_the_mean_over_every_answers_tokens_and_eos(base, tmp_path, micro_batch_tokens):
    chats = [["Hello.", "Good morning to you.", "Name a river.", "Nile"], ["Hello.", "Yes?"], ["Why?", "So."]]
    rows = [
        {
            "messages": [
                {"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(chat)
            ]
        }
        for chat in chats
    ]
    (line,) = run(base, tmp_path, rows, micro_batch_tokens=micro_batch_tokens)
    assert line["loss"] == pytest.approx(chat_loss(base, chats), rel=1e-5)


def test_the_held_out_loss_is_the_saved_adapters_without_dropout(base, tmp_path):
    (tmp_path / "held.json").write_text(json.dumps(ROWS[1:]))
    settings = {"eval_dataset_path": str(tmp_path / "held.json"), "lora_dropout": 0.5, "learning_rate": 0.01}
    run(base, tmp_path / "run", ROWS[:1], **settings)
    chats = [list(ROWS[1].values())]
    wanted = [chat_loss(base, chats), chat_loss(base, chats, tmp_path / "run")]
    assert abs(wanted[0] - wanted[1]) > 0.01
    got = [line["eval_loss"] for line in tiny.read_lines(tmp_path / "run" / "eval.jsonl")]
    assert got == pytest.approx(wanted, rel=1e-5)


@pytest.mark.parametrize("device", plain.DEVICES)
def test_it_learns_its_answers_and_to_stop_although_pad_is_eos(base, tmp_path, device):
    run(base, tmp_path, ROWS, max_steps=30, learning_rate=5e-3, device=device, bf16=None)
    config = GenerateConfig(model_name=str(tmp_path), temperature=0, max_completion_length=12, device=device)
    results = generate(config, [{"prompt": row["prompt"]} for row in ROWS])
    assert results == [row | {"truncated": False} for row in ROWS]


def test_the_command_needs_no_config_file(base, tmp_path):
    (tmp_path / "rows.json").write_text(json.dumps(ROWS))
    sft.main(
        [
            "--model",
            str(base),
            "--dataset",
            str(tmp_path / "rows.json"),
            "--output",
            str(tmp_path / "run"),
            "--epochs",
            "2",
        ]
    )
    assert [line["step"] for line in tiny.read_lines(tmp_path / "run" / "metrics.jsonl")] == [1, 2]
