"""A model whose numbers are not finite never passes for a result, and never replaces a good checkpoint."""

import math
import shutil
from unittest import mock

import pytest
from safetensors.torch import load_file, save_file

from benchmarks.tiny_runs import STAGES
from minirlhf.config import EvalConfig
from minirlhf.errors import Stopped, UserError
from minirlhf.eval import evaluate
from minirlhf.model.forward import ForwardPass
from minirlhf.model.trainer import Trainer
from minirlhf.policy import Policy
from minirlhf.records.folder import has_adapter
from tests.run.faults import before, saved, send, status

ON_POLICY = {"beta": 0, "num_iterations": 1, "generation_batch_size": 4}


def diverging_in(step):
    """That step's update leaves weights that are huge, but finite."""

    def update(optimizer, rate, norm, real=Trainer.update):
        real(optimizer, 1e30 if optimizer.tensors["updates"] == step - 1 else rate, norm)

    return mock.patch.object(Trainer, "update", update)


@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize(("steps", "save_steps"), [(3, 2), (9, 1), (9, 2)], ids=["last", "saved", "unsaved"])
@pytest.mark.slow
def test_a_diverged_run_fails_and_keeps_its_good_checkpoint(stage, steps, save_steps, train, out):
    settings = {"max_steps": steps, "save_steps": save_steps, "save_total_limit": 1}
    with diverging_in(3), pytest.raises(UserError, match=r"not finite.*lower learning_rate"):
        train(stage, **settings, **(ON_POLICY if stage == "grpo" else {}))
    assert saved(out) == [2] and status(out)["status"] == "failed" and not has_adapter(out)


@pytest.fixture
def base_with_a_nan(jobs, tmp_path):
    weights = shutil.copytree(jobs / "model", tmp_path / "model") / "model.safetensors"
    tensors = load_file(weights)
    tensors["model.layers.0.mlp.down_proj.weight"][0, 0] = math.nan
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, weights)
    return weights.parent


def test_one_nan_in_the_base_stops_the_first_rollout(train, base_with_a_nan, out):
    with pytest.raises(UserError, match="not finite in sampling"):
        train("grpo", model_name=base_with_a_nan, **ON_POLICY)
    assert saved(out) == [] and status(out)["status"] == "failed"


def test_a_huge_learning_rate_is_no_success(train, out):
    with pytest.raises(UserError, match="not finite"):
        train("grpo", learning_rate=1e30, save_steps=1, **ON_POLICY)
    assert status(out)["status"] == "failed" and not has_adapter(out)


def test_eval_reports_no_score_for_a_broken_model(base_with_a_nan, out):
    config = EvalConfig(
        model_name=base_with_a_nan, output_dir=out, reward_funcs=["final_number"], max_completion_length=4
    )
    with pytest.raises(UserError, match="not finite in sampling"):
        evaluate(config, [{"prompt": "1 + 1?", "answer": 2}])
    assert not [*out.rglob("results.json")]


def test_a_stop_does_not_save_a_diverged_model(train, out, capsys):
    with diverging_in(3), before(Policy, "optim_step", 3, send()), pytest.raises(Stopped):
        train(save_steps=2, save_total_limit=1)
    assert saved(out) == [2] and "no new checkpoint: the model's log-probs" in capsys.readouterr().err


def test_weights_that_could_not_be_checked_are_saved_but_replace_nothing(train, out):
    broken = mock.patch.object(ForwardPass, "scores", side_effect=RuntimeError("CUDA error"))

    def stop():
        broken.start()
        send()()

    try:
        with before(Policy, "optim_step", 3, stop), pytest.raises(Stopped):
            train(save_steps=2, save_total_limit=1)
    finally:
        broken.stop()
    assert saved(out) == [2, 3]


def test_a_held_out_loss_that_is_not_finite_is_no_success(train, out, capsys):
    losses = [{"loss": loss} for loss in (5.0, math.nan, math.inf)]
    with (
        mock.patch("minirlhf.sft.evaluate", side_effect=losses),
        pytest.raises(UserError, match="held-out rows is not finite at step 2"),
    ):
        train(test_size=0.2, eval_steps=1, max_steps=2)
    assert "held-out rows is not finite at step 1" in capsys.readouterr().err and not has_adapter(out)
