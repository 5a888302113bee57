"""Distillation against TRL's trainer, on the completions that we drew; and a reward model's scores."""

import re

import pytest
import torch
import transformers
import trl
from datasets import Dataset

from minirlhf.distill import DistillConfig, train
from minirlhf.eval import EvalConfig, evaluate
from tests import tiny
from tests.model.plain import relative_error
from tests.parity.peers import ALPHA, COMMON, RANK, run_ours, run_theirs, their_arguments, their_model

pytestmark = pytest.mark.slow

QUESTIONS = ["Name a river.", "Why is the sea salt, and the rain not?", "Count.", "What is a star made of?"]
ROWS = [{"prompt": [{"role": "user", "content": question}]} for question in QUESTIONS]


@pytest.mark.parametrize("beta", [0.0, 0.5, 1.0])
def test_loss_and_gradient_are_trls(beta, stage, tmp_path):
    teacher = tiny.write_model(tmp_path / "teacher", seed=1, hidden_size=128)
    settings = COMMON | {"beta": beta, "temperature": 0.8, "max_completion_length": 10, "max_steps": 2}
    settings |= {"learning_rate": 0.01, "adam_epsilon": 1e-3}
    shape = {"lora_r": RANK, "lora_alpha": ALPHA, "batch_size": 4, "micro_batch_tokens": 48, "device": "cpu"}
    config = DistillConfig(
        **stage, **settings, **shape, teacher_model_name_or_path=teacher, output_dir=tmp_path / "ours"
    )
    rollouts = []

    def noted(prompts, completion_ids, **_):
        rollouts.append((prompts, completion_ids))
        return [0.0] * len(prompts)

    ours = run_ours(train, config, ROWS, [noted])
    waiting = [completion_ids for _, completion_ids in rollouts]

    class Replaying(trl.DistillationTrainer):
        def _generate_single_turn(self, *_, **__):
            return waiting.pop(0)

    theirs = run_theirs(
        Replaying,
        trl.DistillationConfig(**settings, **their_arguments(config, micro_batches=2), shuffle_dataset=False),
        config,
        ours.start,
        teacher_model=their_model(teacher),
        train_dataset=Dataset.from_list(
            [{"prompt": prompt} for prompts, _ in rollouts for prompt in prompts]
        ),
    )
    assert not waiting and len({len(ids) for ids in rollouts[0][1]}) > 1
    assert ours.series("loss") == pytest.approx(theirs.series("loss"), rel=1e-5)
    errors = [
        relative_error(got[key], wanted[key])
        for got, wanted in zip(ours.gradients, theirs.gradients, strict=True)
        for key in wanted
    ]
    assert max(errors) < 1e-5


@pytest.mark.parametrize(
    ("family", "pad", "chat"), [("llama", 2, True), ("qwen3", 0, True), ("mistral", 2, False)]
)
def test_a_reward_models_scores_are_transformers(family, pad, chat, stage, tmp_path):
    folder = tiny.write_model(tmp_path / "language", family, chat=chat, tie_word_embeddings=True)
    torch.manual_seed(0)
    classifier = transformers.AutoModelForSequenceClassification.from_pretrained(
        folder, num_labels=1, pad_token_id=pad
    )
    torch.nn.init.normal_(classifier.score.weight)
    classifier.save_pretrained(tmp_path / "rm")
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    tokenizer.save_pretrained(tmp_path / "rm")

    rows = ROWS if chat else [{"prompt": question} for question in QUESTIONS]
    keys = {"bf16": False, "max_completion_length": 10, "output_dir": tmp_path / "eval"}
    evaluate(EvalConfig(model_name=stage["model_name"], reward_funcs=[str(tmp_path / "rm")], **keys), rows)
    samples = tiny.read_lines(tmp_path / "eval" / "samples.jsonl")
    for row, sample in zip(rows, samples, strict=True):
        answer = re.sub(r"<(?=\|\w+\|>|unk>)", "< ", sample["completion"])  # no completion may open a turn
        if chat:
            text = tokenizer.apply_chat_template(
                [*row["prompt"], {"role": "assistant", "content": answer}], tokenize=False
            )
        else:
            text = row["prompt"] + answer
        wanted = classifier(**tokenizer(text, add_special_tokens=False, return_tensors="pt")).logits.item()
        assert sample["reward"] == pytest.approx(wanted, abs=1e-4, rel=1e-5)
