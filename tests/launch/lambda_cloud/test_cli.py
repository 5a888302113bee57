"""Everything that needs no machine: the API's errors and limits, choosing a type, and failed launches."""

import io
import json
import os
import shutil
import signal
from itertools import pairwise

import pytest

from minirlhf.launch.lambda_cloud import api, renting
from tests.launch.lambda_cloud import fake_lambda
from tests.launch.lambda_cloud.fake_lambda import LAUNCH, TERMINATE, refusal
from tests.launch.wheels import write_program

RUN = "lambda run config.yaml --max-cost 5 --no-watchdog"
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not all(map(shutil.which, ("ssh-keygen", "rsync"))), reason="needs ssh and rsync"),
]


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(renting, "BOOT_LIMIT", 0)
    monkeypatch.setattr(renting, "UNCLEAR_LAUNCH", 0)


def grow_model(tmp_path, layers):
    """Of 0.4 GB a layer."""
    path = tmp_path / "model/config.json"
    shape = {"hidden_size": 4096, "intermediate_size": 11008, "num_attention_heads": 32}
    path.write_text(json.dumps(json.loads(path.read_text()) | shape | {"num_hidden_layers": layers}))


def test_the_check_against_the_spec_can_fail():
    if not fake_lambda.SPEC.exists():
        pytest.skip("../shared/contracts is absent")
    body = {"region_name": "us-east-1", "instance_type_name": "a", "ssh_key_names": ["k"]}
    reply = {"data": {"instance_ids": ["a"]}}
    assert not fake_lambda.spec_faults([["POST", LAUNCH, body, 200, reply]])
    assert fake_lambda.spec_faults([["POST", LAUNCH, body | {"quantity": 1}, 200, reply]])
    assert fake_lambda.spec_faults([["POST", LAUNCH, body, 200, {"data": {}}]])


def test_list_shows_prices_and_regions_cheapest_first(cloud, fake_api):
    fake_api.capacity["gpu_1x_a100"] = []
    rows = [line.split() for line in cloud("lambda list").out.splitlines()]
    assert rows[1][0] == "gpu_1x_a10" and rows[1][-3:] == ["0.75", "us-east-1,", "us-west-1"]
    assert rows[2][0] == "gpu_1x_a100" and rows[2][-2:] == ["1.29", "-"]


def test_requests_keep_their_distance(cloud, fake_api, monkeypatch):
    monkeypatch.setattr(api, "REQUEST_GAP", 0.05)
    monkeypatch.setattr(api, "LAUNCH_GAP", 0.3)
    fake_api.faults = {LAUNCH: [refusal(400, api.NO_CAPACITY)] * 2, "/instance-types": [(429, "slow down")]}
    assert cloud("lambda launch --type gpu_1x_a10").code == 2
    times = [when for _, when in fake_api.times]
    first, second = (when for path, when in fake_api.times if path == LAUNCH)
    assert times[1] - times[0] >= 1 and second - first >= 0.3
    assert min(b - a for a, b in pairwise(times)) >= 0.05


@pytest.mark.parametrize(
    ("status", "code", "remedy"),
    [
        (400, "global/quota-exceeded", "at its limit"),
        (400, "global/invalid-parameters", "Check the names"),
        (400, "instance-operations/launch/file-system-in-wrong-region", "its own region"),
        (404, "global/object-does-not-exist", "that you named"),
        (401, "global/invalid-api-key", "Make a new key"),
        (403, "global/account-inactive", "payment method"),
        (403, "global/invalid-address", "billing address"),
        (429, "global/rate-limited", "Try again in a minute"),
    ],
)
def test_each_refusal_is_explained(cloud, fake_api, status, code, remedy):
    fake_api.faults[LAUNCH] = [refusal(status, code)] * 9
    done = cloud("lambda launch --type gpu_1x_a10")
    assert done.code == 2 and code in done.text and remedy in done.text
    assert not fake_api.instances and not renting.rentals()


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("LAMBDA_API_KEY", "", "is not set"),
        ("LAMBDA_API_KEY", "two\nlines", "odd character"),
        ("LAMBDA_API_URL", "ftp://127.0.0.1", "https address"),
        ("LAMBDA_API_URL", "http://[", "https address"),
    ],
)
def test_bad_environment(cloud, fake_api, monkeypatch, name, value, message):
    monkeypatch.setenv(name, value)
    done = cloud("lambda list")
    assert done.code == 2 and message in done.text and not fake_api.exchanges


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--max-cost nan", "above 0"),
        ("--max-cost 0.05", "Give $0.21 or more"),
        ("--type gpu_1x_a1000", "Did you mean 'gpu_1x_a100'"),
        ("--type gpu_1x_gh200", "Arm CPU"),
        ("--gpus 0", "no such type with 0 GPUs"),
        ("--gpus 3", "no such type with 3"),
        ("--filesystem nowhere", "no 'nowhere'"),
        ("--region us-east1", "fits, in us-east-1, us-west-1"),
        ("--copy missing.csv", "missing.csv"),
        ("lora_rr=3", "lora_r"),
        ("dataset_path=missing.jsonl", "missing.jsonl"),
        ("--secret UNSET_KEY", "a variable that is set"),
        ("--pip git+https://me:hidden@lab.invalid/x", "--pip holds a password"),
        ("--pip https://lab.invalid/x.whl?sig=hidden", "--pip holds a password"),
        ("--type gpu_1x_a10 --gpus 2", "Change --gpus or --type"),
        ("use_wandb=true", "WANDB_API_KEY"),
    ],
)
def test_mistakes_cost_nothing(cloud, fake_api, job, options, message):
    done = cloud(f"{RUN} {options}")
    assert done.code == 2 and message in done.text and not fake_api.launches()


def test_a_cost_is_suggested_and_too_small_a_budget_is_named(cloud, fake_api, job):
    short, long = (cloud(f"{RUN} --dry-run max_steps={steps}").text for steps in (4, 10**8))
    assert "Estimated time on A10" in short and "about $0.13" in short and "--max-cost 1 covers" in short
    assert "probably end first" in long and "probably end first" not in short


def test_an_rsync_that_cannot_copy_costs_nothing(cloud, fake_api, job, tmp_path, monkeypatch, impatient):
    write_program(tmp_path / "bin/rsync", "echo 'rsync: unrecognized option' >&2; exit 1")
    monkeypatch.setenv("PATH", f"{tmp_path}/bin:{os.environ['PATH']}")
    done = cloud(RUN)
    assert done.code == 2 and "unrecognized option" in done.text and not fake_api.launches()


def test_a_folder_of_other_results_is_not_overwritten(cloud, fake_api, job, monkeypatch, tmp_path, impatient):
    monkeypatch.setenv("HOME", str(tmp_path))
    done = cloud(f"{RUN} output_dir=~/model")
    assert done.code == 2 and "already holds a model" in done.text and not fake_api.launches()


def test_model_without_weights_costs_nothing(cloud, fake_api, job, tmp_path):
    (tmp_path / "model/model.safetensors").unlink()
    done = cloud(RUN)
    assert done.code == 2 and "safetensors" in done.text and not fake_api.launches()


@pytest.mark.parametrize(
    ("layers", "kind"), [(32, "gpu_1x_a10"), (64, "gpu_1x_a100"), (128, "gpu_1x_h100_pcie")]
)
def test_the_cheapest_type_that_fits_is_chosen(cloud, fake_api, job, tmp_path, layers, kind):
    grow_model(tmp_path, layers)
    done = cloud(f"{RUN} --dry-run")
    assert done.code == 0 and done.text.startswith(f"{kind} (") and "memory plan" in done.text
    assert not fake_api.launches()


def test_no_capacity_offers_only_types_that_fit(cloud, fake_api, job, tmp_path):
    grow_model(tmp_path, 64)
    fake_api.capacity["gpu_1x_a100"] = []
    done = cloud(f"{RUN} --type gpu_1x_a100")
    offers = [line.split()[1] for line in done.text.splitlines() if line.startswith("  --type")]
    assert done.code == 2 and offers == ["gpu_1x_h100_pcie"] and not fake_api.launches()


def test_wait_for_capacity_then_an_instance_that_never_boots(cloud, fake_api, job, until, impatient):
    fake_api.capacity["gpu_1x_a100"] = []

    def free_one():
        until(lambda: [path for path, _ in fake_api.times].count("/instance-types") > 3)
        fake_api.capacity["gpu_1x_a100"] = ["us-west-1"]

    done = cloud(f"{RUN} --type gpu_1x_a100 --wait", free_one)
    assert done.code == 2 and "nothing bills meanwhile" in done.text and "did not come up" in done.text
    assert len(fake_api.instances) == 1 and not fake_api.live() and not renting.rentals()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_interrupt_while_booting_terminates(cloud, fake_api, job, until, number):
    done = cloud(RUN, lambda: (until(fake_api.live), os.kill(os.getpid(), number)))
    assert done.code == 130 and len(fake_api.instances) == 1 and not fake_api.live()


def test_unclear_launch_is_never_repeated_and_a_late_arrival_is_known(cloud, fake_api, job, impatient):
    fake_api.faults[LAUNCH] = [refusal(500, "global/internal-error")]
    done = cloud(RUN)
    (request,) = fake_api.launches()
    assert done.code == 2 and f"MAY BE BILLING: {request['name']}" in done.text
    fake_api.add(request["name"], tags=request["tags"])
    assert str(job) in cloud("lambda status").out
    assert "already has an instance" in cloud(RUN).text and len(fake_api.launches()) == 1


def test_terminate_that_fails_is_loud_and_stays_on_record(cloud, fake_api, job, impatient, monkeypatch):
    monkeypatch.setattr(renting, "TERMINATE_LIMIT", 0.2)
    fake_api.faults[TERMINATE] = [(503, "Unavailable")] * 999
    done = cloud(RUN)
    assert done.code == 2 and "STILL BILLING: id0 (gpu_1x_a10) at $0.75 an hour" in done.text
    fake_api.faults = {"/instances": [(503, "Unavailable")] * 6}
    assert "may be billing: id0" in cloud("lambda status").text
    monkeypatch.setattr(renting, "TERMINATE_LIMIT", 60)
    assert cloud("lambda terminate id0").code == 0 and not fake_api.live()


def test_other_instances_end_only_when_named(cloud, fake_api, job, impatient):
    fake_api.add("a colleague's"), fake_api.add("")
    assert cloud(RUN).code == 2 and fake_api.billing() == ["id0", "id1"]
    assert cloud("lambda status").out.count("not launched by minirlhf") == 2
    assert cloud("lambda terminate ''").code == cloud("lambda terminate id").code == 2
    assert cloud("lambda terminate id1").code == 0 and fake_api.billing() == ["id0"]


@pytest.mark.parametrize(("typed", "rents"), [(None, False), ("\n", False), ("n\n", True), ("yes\n", True)])
def test_nothing_is_rented_until_the_user_has_chosen(
    cloud, fake_api, job, monkeypatch, impatient, typed, rents
):
    monkeypatch.setattr(os, "isatty", lambda descriptor: typed is not None)
    monkeypatch.setattr("sys.stdin", io.StringIO(typed))
    done = cloud("lambda run config.yaml --max-cost 5")
    assert ("pass --watchdog or --no-watchdog" not in done.text) == bool(fake_api.launches()) == rents
    assert any(launch["file_system_names"] for launch in fake_api.launches()) == (typed == "yes\n")
    assert not fake_api.filesystems and not fake_api.live()  # it never booted


def test_a_watched_run_is_never_launched_without_a_place_for_its_results(cloud, fake_api, job, impatient):
    fake_api.faults["/filesystems"] = [refusal(400, "global/quota-exceeded")]
    assert "nothing was rented" in cloud(f"{RUN} --watchdog").text and not fake_api.launches()
    fake_api.faults["/filesystems"] = [refusal(400, api.INVALID)]
    assert "us-east-1 is passed over" in cloud(f"{RUN} --watchdog").text
    assert [launch["region_name"] for launch in fake_api.launches()] == ["us-west-1"]
