import json

import pytest

from minirlhf import grpo
from minirlhf.errors import UserError
from tests.bio.samples import write_tables
from tests.tiny import read_lines, write_adapter, write_model


@pytest.mark.slow
@pytest.mark.parametrize("source", ["own", "BioRLHF"])
def test_a_config_trains_on_questions_built_from_the_tables(request, tmp_path, source):
    if source == "own":
        config, tables = tmp_path / "grpo.json", write_tables(tmp_path / "tables")
        keys = {"hold_out_tissues": ["eye"], "active_verifiers": ["V1", "V4"], "use_multi_reward": True}
        config.write_text(json.dumps(keys | {"batch_size": 8}))
    else:
        shared = request.getfixturevalue("shared")
        config, tables = shared / "biorlhf/grpo_full_v2.json", shared / "fgsea"
    model = write_model(tmp_path / "model")
    paths = {
        "model_name": model,
        "sft_model_path": write_adapter(tmp_path / "sft", model, rank=64),
        "fgsea_dir": tables,
        "output_dir": tmp_path / "out",
    }
    sizes = ["max_steps=2", "max_completion_length=4", "use_wandb=false"]
    grpo.main([str(config), *(f"{k}={v}" for k, v in paths.items()), *sizes])
    last = read_lines(tmp_path / "out/metrics.jsonl")[-1]
    assert last["step"] == 2 and {"rewards/V1", "rewards/V4", "eval_reward"} <= set(last)


def test_a_config_named_like_the_status_file_is_not_written_over(tmp_path):
    text = f'{{"model_name": "{write_model(tmp_path / "model")}", "output_dir": "{tmp_path}"}}'
    (tmp_path / "run.json").write_text(text)
    (tmp_path / "rows.csv").write_text("prompt,answer\nWhy?,1\n")
    with pytest.raises(UserError, match=r"already holds run\.json"):
        grpo.main(
            [str(tmp_path / "run.json"), f"dataset_path={tmp_path}/rows.csv", "reward_funcs=exact_match"]
        )
    assert (tmp_path / "run.json").read_text() == text
