"""The commands against fakes of Slurm's. live.py has the real thing."""

import hashlib
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from minirlhf.errors import UserError
from tests.launch.cloud.stand_in import write_checkpoint
from tests.launch.slurm.samples import AWKWARD, AWKWARD_FOLDER, edit, node

pytestmark = pytest.mark.slow

needs_rsync = pytest.mark.skipif(not shutil.which("rsync"), reason="needs rsync")


def test_a_dry_run_prints_the_template_filled_in_and_needs_no_torch(desk):
    edit(desk.work / "site.yaml", host="cluster.invalid", mail="me@example.org", cpus_per_gpu=3)
    program = "import sys; sys.modules['torch'] = None; from minirlhf.__main__ import main; main()"
    argv = ["slurm", "submit", "grpo.yaml", "--site", "site.yaml", "--dry-run", "--gpus", "2", "seed=1"]
    script = subprocess.run([sys.executable, "-c", program, *argv], capture_output=True, text=True).stdout
    for directive in ("gres=gpu:a40:2", "cpus-per-task=6", "signal=B:USR1@300", "mail-user=me@example.org"):
        assert f"\n#SBATCH --{directive}\n" in script
    assert "HF_HUB_OFFLINE=1" in script and script.endswith("\nrun_stage grpo\n")


def test_a_time_limit_is_suggested_where_the_card_is_known(desk):
    def said(*argv):
        return desk.run("submit", "sft.yaml", "--dry-run", *argv).stderr

    assert "Estimated time on A40, not measured" in said() and "--time 00:30:00 covers" in said()
    assert re.search(r"--time \d+-\S+ covers the slow case. With less", said("max_steps=100000000"))
    assert "Estimated" not in said("--gpu-type", "mi300") + said("--gpus", "0")


def test_awkward_names_stay_text_in_the_script(desk):
    edit(desk.work / "site.yaml", scratch=f"/{AWKWARD_FOLDER}")
    name = f"{AWKWARD}\ntouch made"
    script = desk.run("submit", "sft.yaml", f"output_dir={AWKWARD}", "--dry-run", "--name", name).stdout
    probe = script.replace("run_stage sft", 'printf "%s|%s" "$output_dir" "$config"')
    said = subprocess.run(["bash", "-c", probe], capture_output=True, text=True).stdout
    assert said.startswith(f"{desk.work}/{AWKWARD}|/{AWKWARD_FOLDER}/minirlhf/")
    assert not (desk.work / "made").exists()


@pytest.mark.parametrize(
    ("argv", "site", "message"),
    [
        (["dataset_path=absent.jsonl"], {}, "absent.jsonl: no such file"),
        (["learning_rat=1"], {}, "Did you mean 'learning_rate'"),
        (["--time", "9:00:00"], {}, "over the partition's limit of 08:00:00"),
        (["--gpus", "5"], {}, "0 nodes with 5 GPUs"),
        (["--gpu-type", "a100"], {}, "has no a100, only a40"),
        (["--partition", "gpus"], {}, "Did you mean 'gpu'"),
        (["--cpus", "33"], {}, "no node is large enough"),
        (["--gpu", "1"], {}, "unknown argument '--gpu'"),
        (["--gpus", "-1"], {}, "must be a whole number"),
        (["sft.yaml", "output_dir=same"], {}, "the same output_dir"),
        ([], {"gpu_memory": "1GiB"}, "this job needs at least"),
        ([], {"venv": "/absent"}, "(?s)minirlhf slurm setup.*/absent/bin/activate"),
    ],
)
def test_a_wrong_job_never_reaches_the_queue(desk, argv, site, message):
    edit(desk.work / "site.yaml", **site)
    with pytest.raises(UserError, match=message):
        desk.run("submit", "grpo.yaml", *argv)
    assert not desk.calls("sbatch") and not (desk.home / "scratch").exists()


@needs_rsync
def test_the_request_keeps_to_the_share_and_slurm_stores_no_secret(desk, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_hidden")
    for name in ("WANDB_API_KEY", "PGPASSWORD", "DATABASE_URL", "CONDA_TOKEN", "x"):
        monkeypatch.setenv(name, "hf_hidden")
    (desk.home / "nodes").write_text(node(CPUEfctv=8, RealMemory=16384) + node("other", Partitions="x"))
    said = desk.run("submit", "grpo.yaml")
    (call,) = desk.calls("sbatch")
    assert "--cpus-per-task=2 --mem=4G --time=08:00:00" in call and "its fair share" in said.stderr
    assert re.search(r"(?m)^PATH=", (desk.home / "sbatch.env").read_text())
    assert not [f for f in desk.home.parent.rglob("*") if f.is_file() and b"hf_hidden" in f.read_bytes()]

    (desk.home / "squeue").write_text(f"101 {re.search('--comment=(.+?) ', call)[1]}\n")
    with pytest.raises(UserError, match="job 101 is already in the queue"):
        desk.run("submit", "grpo.yaml")


@needs_rsync
def test_a_timed_out_sbatch_is_not_repeated(desk):
    taken = """echo "55 $(grep -o 'minirlhf:[^ ]*' ~/sbatch.calls)" > ~/squeue"""
    (desk.home / "sbatch").write_text(f"{taken}; echo 'Socket timed out on send/recv' >&2; exit 1")
    assert "Submitted job 55" in desk.run("submit", "sft.yaml").stdout and len(desk.calls("sbatch")) == 1


def test_a_chain_over_ssh(laptop):
    edit(laptop.work / "grpo.yaml", sft_model_path="runs/sft/best")
    laptop.run("submit", "sft.yaml", "grpo.yaml", "eval.yaml")
    after = [re.findall(r"afterok:(\d+)", call) for call in laptop.calls("sbatch")]
    assert after == [[], ["101"], ["102"]]
    evaluation, grpo, sft = sorted(laptop.home.glob("*/minirlhf/jobs/*"))
    sent = {job: yaml.safe_load((job / "config.yaml").read_text()) for job in (grpo, evaluation)}
    assert sent[grpo]["sft_model_path"] == f"../{sft.name}/output/best"
    assert sent[evaluation]["adapters"] == {"sft": f"../{sft.name}/output", "grpo": f"../{grpo.name}/output"}
    for file in ("my rows.jsonl", "reward.py", "model/config.json", "minirlhf/slurm/measure.py"):
        assert (grpo / file).is_file()


def test_a_chain_names_the_folders_that_it_hands_on(desk):
    edit(desk.work / "sft.yaml", output_dir=None)
    with pytest.raises(UserError, match=r"sft\.yaml needs an output_dir"):
        desk.run("submit", "sft.yaml", "grpo.yaml", "--dry-run")
    assert re.search(r"output_dir=\S+/runs/sft-\w{7}\n", desk.run("submit", "sft.yaml", "--dry-run").stdout)


def test_a_judge_that_the_same_chain_trains_is_refused(desk):
    edit(desk.work / "grpo.yaml", judge_model="runs/sft")
    with pytest.raises(UserError, match=r"grpo\.yaml: judge_model is the result of sft\.yaml"):
        desk.run("submit", "sft.yaml", "grpo.yaml", "--dry-run")


def test_a_run_that_release_0_1_stopped_on_the_cluster_goes_on_and_another_is_refused(laptop):
    stored = Path(__file__).parents[2] / "fixtures/format-2"
    shutil.copytree(stored, laptop.work / "old")
    keys = ["model_name=old/model", "dataset_path=old/grpo.jsonl", "output_dir=runs/old"]
    keys += ["reward_funcs=old/reward.py:vowels"]
    laptop.run("submit", "old/grpo.json", *keys)
    (job,) = laptop.home.glob("*/minirlhf/jobs/*")
    shutil.copytree(stored / "grpo", job / "output")
    assert "Submitted job" in laptop.run("submit", "old/grpo.json", *keys).stdout
    assert yaml.safe_load((job / "config.yaml").read_text())["data_version"] is None  # for the run to fill in
    with pytest.raises(UserError, match=r"different run: lora_r was 2, is now 4\."):
        laptop.run("submit", "old/grpo.json", *keys, "lora_r=4")


def test_results_are_overwritten_at_neither_end(laptop):
    laptop.run("submit", "sft.yaml")
    with pytest.raises(UserError, match="no results yet"):
        laptop.run("pull")
    (job,) = laptop.home.glob("*/minirlhf/jobs/*")
    remote, local = job / "output", laptop.work / "runs/sft"
    write_checkpoint(remote, 2)
    (remote / "adapter_config.json").write_text("{}")
    run = {
        "format_version": 1,
        "status": "finished",
        "sha256": {"adapter_config.json": hashlib.sha256(b"{}").hexdigest()},
    }
    (remote / "run.json").write_text(json.dumps(run))
    laptop.run("pull", "sft")
    assert json.loads((local / "adapter_config.json").read_text()) == {
        "base_model_name_or_path": str(laptop.work / "model")
    }
    assert not (local / "checkpoint-2").exists() and (local / "slurm/job.sbatch").exists()
    laptop.run("pull", "runs/sft", "--checkpoints")
    assert (local / "checkpoint-2").exists()

    (local / "run.json").write_text("trained further here")
    laptop.run("submit", "sft.yaml", "--copy", "runs")
    assert json.loads((remote / "run.json").read_text()) == run
    with pytest.raises(UserError, match="would be overwritten"):
        laptop.run("pull")
    (remote / "adapter_config.json").write_text("damaged")
    with pytest.raises(UserError, match="not what the run wrote"):
        laptop.run("pull", "--to", "elsewhere")
    assert not (laptop.work / "elsewhere/adapter_config.json").exists()


@needs_rsync
def test_status_logs_and_cancel(desk):
    desk.run("submit", "grpo.yaml")
    (desk.home / "squeue").write_text("101|PENDING|Priority|0:00|8:00:00\n")
    assert "PENDING (Priority: other jobs are ahead)\n  no step yet" in desk.run("status").stdout
    with pytest.raises(UserError, match="It has not started"):
        desk.run("logs")

    (desk.home / "squeue").write_text("101|RUNNING|None|5:00|8:00:00\n")
    (desk.work / "runs/grpo").mkdir(parents=True)
    step = {"step": 3, "total_steps": 9, "reward": 0.5, "seconds_left": 61, "gpu_utilization": 87}
    (desk.work / "runs/grpo/metrics.jsonl").write_text(json.dumps(step) + '\n{"step": 4')
    expected = "RUNNING for 5:00 of 8:00:00\n  step 3/9, reward 0.5, 0:01:01 left, GPU 87% busy"
    assert expected in desk.run("status", "grpo.yaml").stdout
    desk.run("cancel", "101")

    (desk.home / "squeue").write_text("101|CANCELLED|None|5:00|8:00:00\n")
    (next(desk.home.glob("scratch/minirlhf/jobs/*/launch")) / "slurm-101.log").write_text("one\ntwo\n")
    assert desk.run("logs", "-n", "1").stdout == "two\n" and desk.run("logs", "-f").stdout.endswith(
        "one\ntwo\n"
    )
    assert "already ended" in desk.run("cancel").stdout and desk.calls("scancel") == ["101"]
    with pytest.raises(UserError, match="Did you mean 'grpo'"):
        desk.run("cancel", "grp")


def test_a_chain_on_episodes_takes_its_screenshots_and_needs_no_torch(laptop):
    pytest.importorskip("pyarrow")
    from minirlhf.gui import Action, load_episodes, write_parquet
    from tests.gui.login import login
    from tests.tiny_vision import write_vision_model

    write_vision_model(laptop.work / "seeing")
    by_mark_alone = [Action("click", mark=2), Action("done")]  # so the later stages must inherit use_som
    write_parquet([login(laptop.work.parent, actions=by_mark_alone)], laptop.work / "marks.parquet")
    own = {"sft": {"model_name": "seeing", "use_som": True}, "eval": {"adapters": ["runs/grpo"]}}
    own["grpo"] = {"sft_model_path": "runs/sft", "num_generations": 2}
    for stage, settings in own.items():
        settings |= {"episodes_path": "marks.parquet", "output_dir": f"runs/{stage}"}
        (laptop.work / f"{stage}.yaml").write_text(yaml.safe_dump(settings))
    program = "import sys; sys.modules['torch'] = None; from minirlhf.__main__ import main; main()"
    argv = ["slurm", "submit", "sft.yaml", "grpo.yaml", "eval.yaml", "--site", "site.yaml"]
    done = subprocess.run([sys.executable, "-c", program, *argv], capture_output=True, text=True)
    assert done.returncode == 0 and len(laptop.calls("sbatch")) == 3, done.stderr
    jobs = list(laptop.home.glob("*/minirlhf/jobs/*"))
    assert len(jobs) == 3
    for job in jobs:
        (episode,) = load_episodes(job / yaml.safe_load((job / "config.yaml").read_text())["episodes_path"])
        assert [step.action for step in episode.steps] == by_mark_alone
        assert all(step.screenshot.resolve().is_relative_to(job.resolve()) for step in episode.steps)


@needs_rsync
def test_the_sites_variables_reach_the_job_but_no_script_or_record(desk):
    value = f"postgres://me:hidden@db/{AWKWARD}"
    edit(desk.work / "site.yaml", env={"DATABASE_URL": value})
    for command in (["submit", "sft.yaml"], ["shell"], ["setup"]):
        assert "hidden@" not in desk.run(*command, "--dry-run").stdout
    desk.run("submit", "sft.yaml")
    files = [file for file in desk.home.parent.rglob("*") if file.is_file() and file.name != "site.yaml"]
    modes = {file.stat().st_mode & 0o777 for file in files if b"hidden@" in file.read_bytes()}
    assert modes == {0o600}

    (script,) = desk.home.rglob("job.sbatch")
    settings = script.read_text().partition("# --- end of settings ---")[0]
    job = subprocess.run(
        ["bash", "-c", f'{settings}printf %s "$DATABASE_URL"'], capture_output=True, text=True
    )
    assert job.stdout == value


@needs_rsync
def test_a_record_whose_site_todays_checks_would_refuse_still_opens(desk, tmp_path):
    desk.run("submit", "sft.yaml")
    (file,) = (tmp_path / "state/minirlhf/slurm").iterdir()
    file.write_text(file.read_text().replace('"env": {}', '"env": {"OPENAI_KEY": "x"}'))
    assert "OPENAI_KEY" in file.read_text() and "101 sft" in desk.run("status").stdout
