"""Our episodes against TRL's. Both sides are handed the same turns, and read, call and mask by themselves."""

import json

import pytest
import trl
from datasets import Dataset

from minirlhf.grpo import GRPOConfig, train
from tests import tiny
from tests.parity.peers import ALPHA, COMMON, RANK, assert_same_steps, run_ours, run_theirs, their_arguments
from tests.turns.callers import ROWS, twice
from tests.turns.scripts import answering, scripted_engine, write_family

pytestmark = pytest.mark.slow

GROUP = 3
SETTINGS = {
    **COMMON,
    "num_generations": GROUP,
    "max_completion_length": 400,
    "max_tool_calling_iterations": 2,
    "temperature": 0.8,
    "num_iterations": 2,
    "max_steps": 2,
    "beta": 0.3,
    "use_bias_correction_kl": False,
    "learning_rate": 0.01,
    "adam_epsilon": 1e-3,  # or Adam turns the rounding error of a tiny gradient into a whole step
}


def call(n, name="twice"):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': {'n': n}})}\n</tool_call>"


SCRIPTS = [
    ["No need."],
    [call(21), "It is 42."],
    [call(5), call(6), "That failed, then gave 12."],
    ["Both:\n" + call(1) + "\n" + call(2), "2 and 4."],
    [call(3, "thrice"), "There is no such tool."],
    [call(7), call(14), call(28)],  # the last is past the limit
]


class Tally:
    def reset(self, **row):
        self.total = 0
        return " Keep count."

    def count(self, n: int) -> int:
        """Adds to the total.

        Args:
            n: How much.
        """
        self.total += n
        return self.total

    def get_reward(self):
        return self.total / 10


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("qwen")
    size = write_family(folder, "qwen2_5")
    write_family(tiny.write_model(folder, vocab_size=size), "qwen2_5")
    return str(folder)


@pytest.mark.parametrize(("loss_type", "environment"), [("dapo", None), ("grpo", Tally)])
def test_ids_losses_and_gradients_are_trls(loss_type, environment, model, tmp_path, monkeypatch):
    settings, seen = SETTINGS | {"loss_type": loss_type}, []
    options = {"tools": [twice], "environment_factory": environment}
    sizes = {"lora_r": RANK, "lora_alpha": ALPHA, "batch_size": len(SCRIPTS)}
    config = GRPOConfig(model_name=model, **settings, **sizes, **options, output_dir=str(tmp_path / "ours"))
    scripts = [
        *SCRIPTS[:-1],
        [turn.replace("twice", "count" if environment else "twice") for turn in SCRIPTS[-1]],
    ]

    def noted(completions, completion_ids, **_):
        seen.append((completions, completion_ids))
        return [sum(ids) % 7 / 7 for ids in completion_ids]

    def generate(_, conversations):
        asked.extend(conversation.prompt.row["prompt"] for conversation in conversations[::GROUP])
        tokenizer = conversations[0].dialect.format.tokenizer
        return scripted_engine(tokenizer, scripts, config.max_completion_length)(conversations)

    class Replaying(trl.GRPOTrainer):
        turn = 0

        def _generate_single_turn(self, *_, **__):
            turns = [script[self.turn] + "<|im_end|>" for script in scripts if len(script) > self.turn]
            self.turn += 1
            return self.processing_class(turns, add_special_tokens=False)["input_ids"], None, None

    asked = []
    answering(monkeypatch, generate)
    ours = run_ours(train, config, ROWS, [noted])
    monkeypatch.setenv("TRL_EXPERIMENTAL_SILENCE", "1")
    monkeypatch.setattr("trl.trainer.grpo_trainer.shuffle_sequence_dict", lambda batch: batch)
    theirs = run_theirs(
        Replaying,
        trl.GRPOConfig(**settings, **their_arguments(config, micro_batches=2), shuffle_dataset=False),
        config,
        ours.start,
        reward_funcs=[noted],
        train_dataset=Dataset.from_list([{"prompt": prompt} for prompt in asked]),
        **options,
    )
    assert seen[0] == seen[1]
    assert_same_steps(ours, theirs, config.max_steps)
    first, their_first = ours.metrics[0], theirs.metrics[0]
    assert first["completion_length"] == pytest.approx(their_first["completions/mean_length"])
    assert first["tools/call_frequency"] == pytest.approx(their_first["tools/call_frequency"]) == 8 / 6
    assert first["tools/failure_frequency"] == their_first["tools/failure_frequency"] == 2 / 8
    assert first["kl"] > 0.01 and ours.metrics[1]["clip_ratio"] > 0
