"""Our SFT and DPO loops against TRL's trainers, on the same rows in the same order."""

import pytest
import trl
from datasets import Dataset

from minirlhf import dpo, sft
from minirlhf.seeds import step_rows
from tests.model.plain import DEVICES
from tests.parity import peers

pytestmark = pytest.mark.slow

WORDS = "salt river stone cloud fern otter ember north"
CURVE = {
    "max_steps": 20,
    "learning_rate": 5e-3,
    "lr_scheduler_type": "cosine",
    "warmup_steps": 4,
    "weight_decay": 0.3,
    "adam_beta2": 0.95,
}
STEPS = {"max_steps": 2, "learning_rate": 5e-3, "adam_epsilon": 1e-3}


def words(start, count):
    return " ".join((WORDS.split() * 3)[start : start + count])


# Some rows have the same prompt, which is then computed once.
PAIRS = [
    {
        "prompt": f"Say {words(row % 5, 1 + row % 5)}:",
        "chosen": f" {words(row, 1 + row % 3)}",
        "rejected": f" {words(7 - row, 4 - row % 4)}",
    }
    for row in range(8)
]
ANSWERS = [{"prompt": pair["prompt"], "completion": pair["chosen"]} for pair in PAIRS]


def both(module, rows, stage, folder, device, settings, only_ours=(), only_theirs=(), spread=0.05):
    name, settings = module.__name__.rpartition(".")[2].upper(), peers.COMMON | settings
    config = getattr(module, f"{name}Config")(
        **stage,
        **settings,
        **dict(only_ours),
        device=device,
        output_dir=str(folder / "ours"),
        lora_r=peers.RANK,
        lora_alpha=peers.ALPHA,
        batch_size=4,
        micro_batch_tokens=40,
        use_chat_template=False,
    )
    ours = peers.run_ours(module.train, config, rows, spread=spread)
    order = [row for step in range(config.max_steps) for row in step_rows(len(rows), 4, config.seed, step)]
    arguments = getattr(trl, f"{name}Config")(
        **settings, **dict(only_theirs), **peers.their_arguments(config), train_sampling_strategy="sequential"
    )
    dataset = Dataset.from_list([rows[row] for row in order])
    trainer = getattr(trl, f"{name}Trainer")
    return ours, peers.run_theirs(trainer, arguments, config, ours.start, train_dataset=dataset)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("completion_only_loss", [True, False])
def test_sft_losses_and_gradients_are_trls(completion_only_loss, device, stage, tmp_path):
    settings = STEPS | {"completion_only_loss": completion_only_loss}
    peers.assert_same_steps(*both(sft, ANSWERS, stage, tmp_path, device, settings), steps=2)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("only_ours", "only_theirs"),
    [
        ({"loss_type": "sigmoid"}, {"loss_type": ["sigmoid"]}),
        ({"loss_type": "ipo"}, {"loss_type": ["ipo"]}),
        ({"loss_type": "hinge"}, {"loss_type": ["hinge"]}),
        ({"sft_weight": 0.4}, {"loss_type": ["sigmoid", "sft"], "loss_weights": [1.0, 0.4]}),
    ],
    ids=["sigmoid", "ipo", "hinge", "sft-term"],
)
def test_dpo_losses_and_gradients_are_trls(only_ours, only_theirs, device, stage, tmp_path):
    ours, theirs = both(dpo, PAIRS, stage, tmp_path, device, STEPS | {"beta": 0.5}, only_ours, only_theirs)
    peers.assert_same_steps(ours, theirs, steps=2)
    names = {"margin": "margins", "accuracy": "accuracies", "rewards/chosen": "chosen"}
    for our_name, their_name in (names | {"rewards/rejected": "rejected"}).items():
        assert ours.series(our_name) == pytest.approx(theirs.series(f"rewards/{their_name}"), abs=1e-4)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("module", "rows", "settings"),
    [
        (sft, ANSWERS, {"max_grad_norm": 3.0}),
        (dpo, PAIRS, {"max_grad_norm": 1.0, "lr_scheduler_type": "linear", "learning_rate": 2e-3}),
    ],
    ids=["sft", "dpo"],
)
def test_twenty_steps_stay_with_trls(module, rows, settings, device, stage, tmp_path):
    ours, theirs = both(module, rows, stage, tmp_path, device, CURVE | settings, spread=0)
    peers.assert_same_curves(ours, theirs, steps=20)
    losses, norms = ours.series("loss"), ours.series("grad_norm")
    assert losses[-1] < 0.8 * losses[0]
    assert min(norms) < settings["max_grad_norm"] < max(norms)  # some steps are clipped and some are not
