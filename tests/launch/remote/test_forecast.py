import pytest

from minirlhf.config import SFTConfig
from minirlhf.jobs.estimate import Estimate
from minirlhf.jobs.job import load_job
from minirlhf.launch.remote.forecast import forecast, known_gpu
from minirlhf.plan.gpus import GPUS
from tests.launch.slurm.samples import write_weightless_model


@pytest.mark.parametrize(
    ("description", "key"),
    [
        ("A10 (24 GB PCIe)", "a10"),
        ("A100 (40 GB SXM4)", "a100"),
        ("Standard_NC4as_T4_v3", "t4"),
        ("nvidia_l40s", "l40s"),
        ("rtx4090", "4090"),
        ("RTX A4000", None),
        ("GH200 (96 GB)", None),
        ("a100_1g.5gb", None),
    ],
)
def test_a_providers_name_for_a_card(description, key):
    assert known_gpu(description) == GPUS.get(key)


def test_only_the_steps_that_are_left_count(tmp_path):
    write_weightless_model(tmp_path)
    job = load_job(SFTConfig(model_name=str(tmp_path), max_steps=100), [{"prompt": "a", "completion": "b"}])
    whole_run = Estimate(job, GPUS["a40"]).hours()
    assert forecast(job, "a40", None, 1, done=75) == pytest.approx([h / 4 for h in whole_run])
