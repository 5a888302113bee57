"""`run` from end to end, over a real sshd. Each failure must end with nothing billing, or a loud line."""

import hashlib
import json
import os
import shlex
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import pytest

from minirlhf.launch.lambda_cloud import api, renting, run
from minirlhf.launch.remote import results, rsync
from minirlhf.launch.remote.ssh import Unreachable
from minirlhf.records.checkpoints import checkpoints, fault_of
from minirlhf.records.folder import read_status
from tests.launch.cloud.fixtures import WANDB
from tests.launch.lambda_cloud.fake_lambda import KEY, LAUNCH, TERMINATE, refusal

pytestmark = pytest.mark.slow

RUN = "lambda run config.yaml --max-cost 5 --no-watchdog"
TOKEN = "hf_token-for-tests"
# The command in a process of its own, without Lambda's pace.
LAUNCHER = """
import sys
from minirlhf.launch.lambda_cloud import api
from minirlhf.launch.lambda_cloud import renting
from minirlhf.__main__ import main
api.REQUEST_GAP = api.LAUNCH_GAP = renting.POLL = 0.05
main()
assert "torch" not in sys.modules
"""


def steps(job):
    """Each step, with the step that its process started from."""
    return [tuple(json.loads(line).values()) for line in (job / "metrics.jsonl").read_text().splitlines()]


def weights(folder):
    return (folder / "adapter_model.safetensors").read_text()


def crash_in_training(fake, job, until, options=""):
    fake.script(hold_at=2)
    command = [sys.executable, "-c", LAUNCHER, "cloud", *f"{RUN} {options}".split()]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL, start_new_session=True) as launcher:
        try:
            until(lambda: (job / "checkpoint-2").exists() or launcher.poll())
        finally:
            os.killpg(launcher.pid, signal.SIGKILL)
    assert fake.billing() == ["id0"]


def test_whole_run_through_a_flaky_api_keeps_every_secret(
    cloud, lambda_cloud, job, until, monkeypatch, tmp_path
):
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    fake = lambda_cloud
    fake.script(hold_at=2, print_token=True)
    busy, broken = refusal(429, "global/rate-limited"), (502, "<html>Bad gateway</html>")
    fake.faults = {
        "/instance-types": [busy, broken],
        LAUNCH: [busy, refusal(400, "instance-operations/launch/insufficient-capacity"), "lose"],
        "/instances": [broken, refusal(500, "global/internal-error")],
        TERMINATE: [broken, "lose"],
    }

    def look_around():
        try:
            until((job / "checkpoint-2").exists)  # while training goes on
            for process in Path("/proc").glob("[0-9]*/cmdline"):
                with suppress(OSError):
                    assert not any(secret.encode() in process.read_bytes() for secret in (KEY, TOKEN))
            (folder,) = fake.home.glob("minirlhf-*")
            assert folder.stat().st_mode & 0o777 == 0o700
            for name, secret in (("job.json", TOKEN), ("watchdog.json", KEY)):
                assert (
                    secret in (folder / name).read_text() and (folder / name).stat().st_mode & 0o777 == 0o600
                )
        finally:
            (fake.home / "go").touch()

    done = cloud(f"{RUN} --watchdog --secret HF_TOKEN --pip scipy", look_around)
    assert done.code == 0, done.text
    assert len(fake.instances) == 1 and not fake.live()
    assert fake.instances[0]["instance_type"]["name"] == "gpu_1x_a10"
    assert fake.instances[0]["region"]["name"] == "us-west-1"
    assert done.text.index("It cannot act if") < done.text.index("Launching")
    assert done.text.count("step 3 é") == 1 and "of $5.00 spent" in done.text
    assert (fake.home / "pip.txt").read_text().split()[-4:] == [
        "-r",
        "requirements.txt",
        "torch==2.8.0",
        "scipy",
    ]
    assert (fake.home / "token.sha256").read_text() == hashlib.sha256(TOKEN.encode()).hexdigest()
    assert weights(job) == "weights after step 4" and results.is_finished(job)
    assert json.loads((job / "adapter_config.json").read_text())["base_model_name_or_path"] == str(
        tmp_path / "model"
    )
    assert [path.name for path in checkpoints(job)] == ["checkpoint-2", "checkpoint-3", "checkpoint-4"]
    for file in filter(Path.is_file, tmp_path.rglob("*")):
        assert KEY.encode() not in file.read_bytes() and TOKEN.encode() not in file.read_bytes()
    assert not renting.rentals() and not fake.filesystems

    again = cloud(RUN)
    assert again.code == 0 and "nothing was rented" in again.text and len(fake.instances) == 1


def test_the_users_config_and_readme_in_the_output_folder_stay(cloud, lambda_cloud, job):
    job.mkdir()
    (job / "config.yaml").write_text(mine := Path("config.yaml").read_text())
    (job / "README.md").write_text("my notes")
    assert cloud(RUN).code == 0 and (job / "README.md").read_text() == "my notes"
    assert (job / "config.yaml").read_text() == (job / "config.original.yaml").read_text() == mine


def test_wandbs_server_and_entity_go_with_its_key(cloud, lambda_cloud, job, monkeypatch):
    for name, value in WANDB.items():
        monkeypatch.setenv(name, value)
    assert cloud(f"{RUN} use_wandb=true").code == 0
    assert json.loads((lambda_cloud.home / "wandb.json").read_text()) == WANDB


def test_budget_saves_and_terminates_and_the_same_command_resumes(
    cloud, lambda_cloud, job, until, monkeypatch
):
    lambda_cloud.script(hold_at=2)

    def spend():
        until((lambda_cloud.home / "holding").exists)
        monkeypatch.setattr(run, "RESERVE", 10**6)

    done = cloud(RUN, spend)
    assert done.code == 75 and "the budget of $5.00 is reached" in done.text and not lambda_cloud.live()
    assert weights(job / "checkpoint-3") == "weights after step 3"
    monkeypatch.setattr(run, "RESERVE", 360)
    assert cloud(f"{RUN} --gpus 2").code == 0
    assert steps(job) == [(1, 0), (2, 0), (3, 0), (4, 3)]
    assert "--nproc-per-node=2" in (lambda_cloud.home / "train.txt").read_text()
    assert len(lambda_cloud.instances) == 2 and not lambda_cloud.live()


def test_interrupt_saves_copies_and_terminates(cloud, lambda_cloud, job, until):
    lambda_cloud.script(hold_at=2)
    done = cloud(
        RUN, lambda: (until((lambda_cloud.home / "holding").exists), os.kill(os.getpid(), signal.SIGINT))
    )
    assert done.code == 75 and "checkpoint-3 is whole" in done.text and not lambda_cloud.live()
    assert weights(job / "checkpoint-3") == "weights after step 3"


def test_dropped_connection_does_not_stop_training(cloud, lambda_cloud, job, until):
    fake = lambda_cloud
    fake.script(hold_at=2)

    def drop():
        until((fake.home / "holding").exists)
        fake.connected, asked = False, len(fake.exchanges)
        try:
            (fake.home / "go").touch()
            until(lambda: any(fake.home.glob("minirlhf-*/exit")) and len(fake.exchanges) > asked)
        finally:
            fake.connected = True

    done = cloud(RUN, drop)
    assert done.code == 0 and "STILL BILLING: id0" in done.text and not fake.live()
    assert steps(job) == [(1, 0), (2, 0), (3, 0), (4, 0)] and done.text.count("step 4 é") == 1


def test_instance_out_of_reach_is_terminated_at_the_budget(cloud, lambda_cloud, job, until, monkeypatch):
    lambda_cloud.script(hold_at=2)

    def vanish():
        until((job / "checkpoint-2").exists)
        lambda_cloud.connected = False
        monkeypatch.setattr(run, "LAST_MINUTE", 10**6)
        monkeypatch.setattr(run, "PATIENCE", 0)

    done = cloud(RUN, vanish)
    assert done.code == 2 and "could not be copied" in done.text and "checkpoint-2 is whole" in done.text
    assert not lambda_cloud.live()


def test_time_offline_does_not_count_against_the_instance(cloud, lambda_cloud, job, until, monkeypatch):
    """A laptop wakes after the budget is spent, and reaches the API a moment before the instance."""
    fake, instances, offline, asked = lambda_cloud, api.Api.instances, [0.0], []
    fake.script(hold_at=2)
    clock = SimpleNamespace(time=time.time, sleep=time.sleep, monotonic=lambda: offline[0] + 1)
    monkeypatch.setattr(run, "time", clock)

    def waking(client):
        asked.append(client)
        if len(asked) <= 3:
            offline[0] += run.PATIENCE / 2
            raise api.ApiError("the network is down")
        fake.connected = True
        (fake.home / "go").touch()
        return instances(client)

    def go_offline():
        until((job / "checkpoint-2").exists)
        monkeypatch.setattr(api.Api, "instances", waking)
        monkeypatch.setattr(run, "LAST_MINUTE", 10**6)
        fake.connected = False

    done = cloud(RUN, go_offline)
    assert offline[0] > run.PATIENCE and done.code == 0, done.text
    assert weights(job) == "weights after step 4" and not fake.live()


def test_a_checkpoint_whose_upload_was_cut_off_is_sent_again(cloud, lambda_cloud, job, monkeypatch):
    lambda_cloud.script(fail_at=2)
    cloud(RUN)
    lambda_cloud.script()
    (job / "my notes.txt").write_text("private")
    push, faults = rsync.push, []

    def cut_off_once(host, source, target):
        push(host, source, target)
        if (sent := lambda_cloud.home / target / "checkpoint-2").exists():
            assert not (sent.parent / "my notes.txt").exists() and (sent.parent / "metrics.jsonl").exists()
            faults.append(fault_of(sent))
            if len(faults) == 1:
                (sent / "adapter_model.safetensors").unlink()
                raise Unreachable("the connection dropped")

    monkeypatch.setattr(rsync, "push", cut_off_once)
    assert cloud(RUN).code == 0 and faults == [None, None]
    assert steps(job) == [(1, 0), (2, 0), (3, 2), (4, 2)]


def test_failed_training_keeps_its_log_and_checkpoints(cloud, lambda_cloud, job):
    lambda_cloud.script(fail_at=2)
    done = cloud(RUN)
    assert done.code == 2 and "the job failed" in done.text and not lambda_cloud.live()
    assert weights(job / "checkpoint-2") == "weights after step 2"
    assert "the loss is not a number" in next(job.glob("cloud-logs/*.log")).read_text()


def test_failed_extension_is_not_taken_for_the_finished_run(cloud, lambda_cloud, job):
    assert cloud(RUN).code == 0
    done = cloud(f"{RUN} max_steps=6 --pip no-such-package")
    assert done.code == 2 and "the job failed" in done.text
    assert len(lambda_cloud.instances) == 2 and not lambda_cloud.live() and results.is_finished(job)


def test_damaged_adapter_is_not_called_finished(cloud, lambda_cloud, job):
    lambda_cloud.script(damage=True)
    done = cloud(RUN)
    assert done.code == 2 and "not what the run wrote" in done.text and "checkpoint-4 is whole" in done.text
    assert not (job / "adapter_model.safetensors").exists() and not lambda_cloud.live()


def test_status_and_attach_after_a_crash(cloud, lambda_cloud, job, until):
    crash_in_training(lambda_cloud, job, until)
    status = cloud("lambda status").out
    assert "BILLING: $0.75 an hour" in status and f"{job}, budget $5.00, no watchdog" in status
    second = cloud(RUN)
    assert second.code == 2 and "attach id0" in second.text and len(lambda_cloud.instances) == 1
    (lambda_cloud.home / "go").touch()
    assert cloud("lambda attach").code == 0
    assert steps(job) == [(1, 0), (2, 0), (3, 0), (4, 0)] and not lambda_cloud.live()


def test_a_rental_that_release_0_1_recorded_is_picked_up(cloud, lambda_cloud, job, until):
    crash_in_training(lambda_cloud, job, until)
    file = renting.rentals()[0].folder / "rental.json"
    record = json.loads(file.read_text())
    del record["spare_filesystem"], record["run"]["own_filesystem"]  # all that has been added since
    file.write_text(json.dumps(record))
    (lambda_cloud.home / "go").touch()
    assert (
        cloud("lambda attach").code == 0
        and weights(job) == "weights after step 4"
        and not lambda_cloud.live()
    )


def test_terminate_fetches_a_run_that_finished_unseen(cloud, lambda_cloud, job, until):
    crash_in_training(lambda_cloud, job, until)
    (lambda_cloud.home / "go").touch()
    until(lambda: any(lambda_cloud.home.glob("minirlhf-*/exit")))
    assert cloud("lambda terminate id0").code == 0
    assert weights(job) == "weights after step 4" and not lambda_cloud.live()


def test_watchdog_holds_the_budget_alone_and_a_filesystem_keeps_the_results(
    cloud, lambda_cloud, job, until, tmp_path, monkeypatch
):
    fake = lambda_cloud
    fake.add_filesystem("disk", tmp_path / "nfs", "us-west-1")
    fake.script(hold_at=2)

    def die(rented):
        """The launcher goes once training holds, and its watchdog's budget is then nearly spent."""
        rented.step()
        until((fake.home / "holding").exists)
        monkeypatch.setattr(run, "LINGER", 0)
        rented.budget_end = time.time() + run.RESERVE
        rented.arm()
        raise SystemExit(9)

    with monkeypatch.context() as patch:
        patch.setattr(run.RentedRun, "follow", die)
        fake.faults[TERMINATE] = [(503, "Unavailable")]
        assert "STILL BILLING: id0" in cloud(f"{RUN} --filesystem disk").text
    until(lambda: not fake.billing())
    assert fake.launches()[0]["region_name"] == "us-west-1" and not checkpoints(job)
    assert "terminating" in cloud("lambda status").out
    gone = cloud("lambda attach")
    assert gone.code == 2 and "bills no more" in gone.text and "The filesystem keeps" in gone.text
    assert cloud(f"{RUN} --filesystem disk").code == 0
    assert steps(job) == [(1, 0), (2, 0), (3, 0), (4, 3)] and not fake.live()
    assert len(fake.filesystems) == 1  # the user's own stays


def test_an_unattended_job_stops_its_bill_and_keeps_its_result(cloud, lambda_cloud, job, until, monkeypatch):
    fake = lambda_cloud
    monkeypatch.setenv("HF_TOKEN", TOKEN)

    def close_the_laptop(rented):
        rented.step()
        raise SystemExit(9)

    with monkeypatch.context() as patch:
        patch.setattr(run, "LINGER", 0)
        patch.setattr(run.RentedRun, "follow", close_the_laptop)
        cloud(f"{RUN} --watchdog")
    until(lambda: not fake.billing())  # hours before the budget ends
    assert "bills until `run` has fetched" in cloud("lambda status").out and not checkpoints(job)
    assert (fake.home / "token.sha256").read_text() == hashlib.sha256(b"").hexdigest()  # it downloads nothing

    with monkeypatch.context() as patch:  # a fetch that fails must not cost the results
        patch.setattr(run.RentedRun, "set_up", lambda rented: sys.exit(9))
        assert cloud(RUN).code == 9 and len(fake.filesystems) == 1
    assert cloud(RUN).code == 0 and weights(job) == "weights after step 4"
    assert steps(job) == [(1, 0), (2, 0), (3, 0), (4, 0)] and not fake.live() and not fake.filesystems


def test_launch_ssh_and_terminate_by_hand(cloud, lambda_cloud):
    fake = lambda_cloud
    done = cloud("lambda launch --type gpu_1x_a100")
    assert done.out == "id0\n" and "STILL BILLING: id0 (gpu_1x_a100) at $1.29 an hour" in done.text
    assert cloud("lambda ssh -c 'touch was-here; exit 7'").code == 7 and (fake.home / "was-here").exists()
    assert "launched by hand" in cloud("lambda status").out
    assert cloud("lambda terminate id0").code == 0
    assert cloud("lambda status").out == "No instance is billing.\n"


def test_whole_run_with_the_real_trainer(cloud, lambda_cloud, job, tmp_path):
    from tests.tiny import write_model

    write_model(tmp_path / "model")
    line = f"{RUN} --python {shlex.quote(sys.executable)} device=cpu kernels=formula save_steps=2 lora_r=2"
    command = [sys.executable, "-c", LAUNCHER.replace("0.05", "0.5"), "cloud", *shlex.split(line)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    assert results.is_finished(job) and read_status(job)["step"] == 4 and not lambda_cloud.live()
    assert results.saved_step(job) >= 2

    assert "nothing was rented" in cloud(line).text
    assert "Dry run" in cloud(f"{line} max_steps=6 --dry-run").text  # more steps extend it
    assert "test_size was 0.0, is now 0.3" in cloud(f"{line} test_size=0.3").text
    halved = f"batch_size={read_status(job)['step_size'] // 2} gradient_accumulation_steps=1"
    assert "has finished, so nothing" in cloud(f"{line} --gpus 2 {halved}").text  # the same step, on two GPUs
    (job / "run.json").unlink()  # so that the checkpoint has to tell
    assert "lora_r was 2, is now 4" in cloud(line.replace("lora_r=2", "lora_r=4")).text

    from safetensors.numpy import load_file

    adapter = load_file(job / "adapter_model.safetensors")
    assert all(abs(tensor).max() > 0 for name, tensor in adapter.items() if "lora_B" in name) and adapter


def test_images_and_what_reads_them_reach_the_instance(cloud, lambda_cloud, job, until, tmp_path):
    pytest.importorskip("PIL")
    from tests.tiny_vision import write_image, write_vision_model

    write_vision_model(tmp_path / "seeing")
    image = Path(write_image(tmp_path / "shots/one.png"))
    (tmp_path / "seen.jsonl").write_text(
        json.dumps({"prompt": "a", "completion": "b", "images": [str(image)]})
    )
    lambda_cloud.script(hold_at=1)

    def look():
        try:
            until((lambda_cloud.home / "holding").exists)
            (rows,) = lambda_cloud.home.glob("minirlhf-*/job/inputs/rewritten/*")
            there = (rows.parent / json.loads(rows.read_text())["images"][0]).resolve()
            assert there.is_relative_to(lambda_cloud.home) and there.read_bytes() == image.read_bytes()
        finally:
            (lambda_cloud.home / "go").touch()

    assert cloud(f"{RUN} model_name=seeing dataset_path=seen.jsonl", look).code == 0
    assert "pillow" in (lambda_cloud.home / "pip.txt").read_text().split()
