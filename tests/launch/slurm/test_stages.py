import dataclasses

import pytest

from minirlhf import eval as evaluation
from minirlhf.config.loading import read_settings
from minirlhf.slurm.stages import _eval_config, read_stages
from tests.launch.slurm.samples import edit


@pytest.mark.parametrize(
    ("file", "overrides", "output_dir"),
    [
        ("eval.yaml", [], "runs/eval"),
        ("eval.yaml", ["learning_rate=0.1"], "runs/eval"),  # meant for the submission's other configs
        ("grpo.yaml", [], "runs/grpo/eval"),
        ("grpo.yaml", ["temperature=0.3", "num_generations=2"], "runs/grpo/eval"),
    ],
)
def test_an_evaluation_is_read_as_the_eval_command_reads_it(desk, monkeypatch, file, overrides, output_dir):
    edit(desk.work / file, temperature=0.7, num_generations=4)
    local = []
    monkeypatch.setattr(evaluation, "_evaluate", lambda config, *_: local.append(config) or ())
    monkeypatch.setattr(evaluation.tables, "terminal", lambda *_: "")
    evaluation.main([file, *overrides])
    adapters = local[0].adapters or [local[0].output_dir]
    adapters = {folder.rpartition("/")[2]: folder for folder in adapters}
    expected = dataclasses.replace(local[0], adapters=adapters, output_dir=output_dir)
    assert _eval_config(read_settings([file, *overrides])) == expected


def test_a_later_stage_is_checked_with_the_template_that_it_will_inherit(desk):
    template = "{% for m in messages %}LENT {{ m.content }}{{ eos_token }}{% endfor %}"
    edit(desk.work / "sft.yaml", chat_template=template)
    edit(desk.work / "grpo.yaml", sft_model_path="runs/sft")
    _, grpo = read_stages(["sft.yaml", "grpo.yaml"], [], [])
    assert grpo.job.format.settings()["chat_template"] == template
