"""Every Azure command, through the real SDKs, and the job on its node."""

import hashlib
import json
import os
import shutil
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest

pytest.importorskip("azure.ai.ml")

from azure.ai.ml.constants._common import LROConfigurations
from azure.core.exceptions import ClientAuthenticationError
from requests.adapters import HTTPAdapter

from minirlhf.errors import Stopped, UserError
from minirlhf.launch.azure import account, jobs, node
from minirlhf.launch.remote import results
from minirlhf.records.checkpoints import fault_of
from minirlhf.records.folder import read_status
from tests.launch.azure.fake_azure import (
    A100,
    GROUP,
    PASSWORD,
    STORAGE_KEY,
    SUBSCRIPTION,
    WORKSPACE,
    Credential,
    FakeAzure,
    error,
)
from tests.launch.cloud.fixtures import STAND_IN, WANDB

SETUP, RUN = f"azure setup --subscription {SUBSCRIPTION}", "azure run config.yaml"
QUOTA = f"azure quota --subscription {SUBSCRIPTION}"
TOKEN = "hf_token-for-tests"
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:.*marshmallow 4")]  # the SDK's own


@pytest.fixture
def azure(monkeypatch, tmp_path):
    fake = FakeAzure(tmp_path / "blobs")
    monkeypatch.setattr(HTTPAdapter, "send", lambda adapter, request, **_: fake.send(adapter, request))
    monkeypatch.setattr(account, "credential", Credential)
    monkeypatch.setattr(node, "identity", Credential)
    monkeypatch.setattr(LROConfigurations, "SLEEP_TIME", 0)
    for module, name in ((jobs, "POLL"), (node, "POLL"), (node, "VAULT_WAIT")):
        monkeypatch.setattr(module, name, 0.02)
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "script.json").write_text("{}")
    return fake


@pytest.fixture
def on_node(azure, tmp_path, monkeypatch):
    """Runs the latest job on an empty node, with the stand-in trainer, and ends it as Azure would."""

    def run(**script):
        job = azure.named("jobs")[-1]["properties"]
        (tmp_path / "script.json").write_text(json.dumps(script))
        shutil.rmtree(tmp_path / "node", ignore_errors=True)
        shutil.copytree(azure.place(job["inputs"]["job"]["uri"]), tmp_path / "node")
        shutil.copy(STAND_IN, tmp_path / "node/minirlhf/sft.py")
        before, job["status"] = signal.getsignal(signal.SIGTERM), "Failed"
        with monkeypatch.context() as patch:
            patch.chdir(tmp_path / "node")
            for name in [name for name in os.environ if name.startswith(("HF_TOKEN", "WANDB_"))]:
                patch.delenv(name)
            try:
                node.main([str(store(azure))])
            finally:
                signal.signal(signal.SIGTERM, before)
        job["status"] = "Completed"

    return run


def store(azure):
    return azure.place(azure.named("jobs")[-1]["properties"]["outputs"]["run"]["uri"])


def write_log(azure, text):
    name = azure.named("jobs")[-1]["name"]
    folder = azure.place(
        f"azureml://datastores/workspaceartifactstore/paths/ExperimentRun/dcid.{name}/user_logs"
    )
    with open(folder / "std_log.txt", "a") as log:
        log.write(text)


def steps(folder):
    return [tuple(json.loads(line).values()) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def test_setup_dry_then_twice_then_teardown(cloud, azure, tmp_path):
    dry = cloud(f"{SETUP} --dry-run --service-principal")
    assert dry.code == 0 and dry.out.count("would create") == 6
    assert not azure.changes() and not account.saved_settings()

    done = cloud(f"{SETUP} --service-principal --spot --location 'East US'")
    assert done.code == 0, done.text
    (cluster,) = azure.named("computes")
    nodes = cluster["properties"]["properties"]
    assert (nodes["vmSize"], nodes["vmPriority"]) == ("Standard_NC24ads_A100_v4", "LowPriority")
    assert (nodes["scaleSettings"]["minNodeCount"], nodes["scaleSettings"]["maxNodeCount"]) == (0, 1)
    (role,) = azure.named("roleAssignments")
    assert role["id"].startswith(f"{GROUP}/providers/Microsoft.Authorization")
    (file,) = tmp_path.rglob("principal.env")
    assert file.stat().st_mode & 0o777 == 0o600 and PASSWORD not in done.text
    script = '. "$0"; printf %s "$AZURE_CLIENT_SECRET"'
    assert subprocess.check_output(["sh", "-c", script, file], text=True) == PASSWORD

    changes = azure.changes()
    assert cloud("azure setup --service-principal").out.count("exists:") == 6 and azure.changes() == changes
    assert "cannot move" in cloud("azure setup --location westeurope").text
    assert cloud("azure teardown --dry-run").code == 0 and "--yes" in cloud("azure teardown").text
    assert azure.changes() == changes
    assert cloud("azure teardown --yes").code == 0
    assert not azure.resources and not azure.directory and not file.exists()


def test_setup_and_teardown_pick_up_after_a_failure(cloud, azure):
    azure.faults = {"PUT .*/deployments/": [error(403, "AuthorizationFailed")]}
    failed = cloud(SETUP)
    assert failed.code == 2 and "AuthorizationFailed" in failed.text and "Contributor" in failed.text
    assert "exists: container registry" in cloud(SETUP).out and azure.named("computes")
    azure.faults = {"DELETE .*/workspaces/minirlhf$": [error(409, "Conflict")]}
    assert cloud("azure teardown --yes").code == 2
    assert cloud("azure teardown --yes").code == 0 and not azure.resources


def test_teardown_leaves_what_setup_did_not_make(cloud, azure):
    cloud(SETUP)
    theirs = azure.add(f"{GROUP}/providers/Microsoft.Storage/storageAccounts/theirs", {})
    assert "also holds: theirs" in cloud("azure teardown --yes").text
    assert (
        theirs in azure.resources.values() and not azure.named("workspaces") and not azure.named("registries")
    )

    cloud(SETUP)
    azure.resources[WORKSPACE.lower()]["tags"] = {}
    assert "did not make it" in cloud("azure teardown --yes").text
    assert azure.named("workspaces") and azure.named("vaults") and not azure.named("computes")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("azure setup", "--subscription"),
        ("azure setup --subscription 'My account'", "must be an ID"),
        (f"{SETUP} --workspace a/b", "--workspace must be"),
        (f"{SETUP} --size Standard_NC6s_v3", "has retired"),
        (f"{SETUP} --size Standard_NC4as_T4_v4", "Did you mean 'Standard_NC4as_T4_v3'"),
        (f"{SETUP} --location westeurope", f"{A100}: a new limit of 24 dedicated cores"),
        ("azure status", "First run"),
    ],
)
def test_mistakes_create_nothing(cloud, azure, line, message):
    done = cloud(line)
    assert done.code == 2 and message in done.text and not azure.resources


def test_no_login_and_no_sdk_are_explained(cloud, azure, monkeypatch):
    def refuse(*args, **options):
        raise ClientAuthenticationError("No account is logged in.")

    monkeypatch.setattr(Credential, "get_token", refuse)
    assert "Run `az login`" in cloud(SETUP).text
    monkeypatch.delattr("minirlhf.launch.azure.account")
    monkeypatch.delitem(sys.modules, "minirlhf.launch.azure.account")
    monkeypatch.setitem(sys.modules, "azure.ai.ml", None)
    assert "'azure' extra" in cloud(SETUP).text


def test_the_credential_is_named_outright(monkeypatch):
    for name in ("AzureCliCredential", "ClientSecretCredential"):
        monkeypatch.setattr(account, name, lambda *args, name=name: (name, *args))
    assert account.credential() == ("AzureCliCredential",)
    monkeypatch.setenv("AZURE_CLIENT_SECRET", "secret")
    with pytest.raises(UserError, match="must be too"):
        account.credential()
    monkeypatch.setenv("AZURE_TENANT_ID", "tenant")
    monkeypatch.setenv("AZURE_CLIENT_ID", "client")
    assert account.credential() == ("ClientSecretCredential", "tenant", "client", "secret")


def test_quota_across_regions_and_requests(cloud, azure):
    lines = [line.split() for line in cloud(QUOTA).out.splitlines()]
    assert lines[2] == ["eastus", "0/24", "4/100", "yes"] and lines[4] == ["westeurope", "0/0", "4/100", "no"]
    assert lines[3] == ["norwayeast", "?", "?", "not", "offered"]
    assert cloud(f"{QUOTA} --size Standard_NC6s_v3").code == 2
    assert "4/8" in cloud(f"{QUOTA} --size Standard_NC4as_T4_v3 --location eastus").out
    assert "no limit" in cloud(f"{QUOTA} --spot").out
    assert "nothing was requested" in cloud(f"{QUOTA} --request").out and not azure.changes()

    azure.grants_quota = False
    refused = cloud(f"{QUOTA} --request --location westeurope")
    assert refused.code == 2 and "ml.azure.com/quota" in refused.text and "a new limit of 24" in refused.text
    azure.grants_quota = True
    assert "Granted" in cloud(f"{QUOTA} --request --location westeurope").out
    assert azure.quota["westeurope"][A100] == 24


def test_the_sdk_validates_the_job(cloud, azure, job):
    cloud(SETUP)
    changes = azure.changes()
    text = cloud(f"{RUN} --dry-run --max-hours 2 --pip 'a>=1; b'").out
    assert azure.changes() == changes and "'a>=1; b'" in text.replace("''", "'")
    definition = jobs.validated(text)
    assert definition.limits.timeout == 7200 and definition._validate().passed
    with pytest.raises(UserError, match="sideways"):
        jobs.validated(text.replace("rw_mount", "sideways"))
    assert "--max-hours must be" in cloud(f"{RUN} --max-hours 600").text


@pytest.mark.parametrize("classic", [True, False])
def test_run_follows_and_fetches_and_the_token_goes_only_through_the_vault(
    cloud, azure, job, on_node, monkeypatch, tmp_path, classic
):
    azure.classic = classic
    cloud(SETUP)
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    azure.on_submit = lambda _: (on_node(), write_log(azure, "all done\n"))
    azure.faults = {"GET .*/jobs/": [error(400, "Hiccup")], "GET /secrets": [error(403, "NotYet")]}
    done = cloud(f"{RUN} --secret HF_TOKEN")
    assert done.code == 0 and done.out.count("all done") == 1 and STORAGE_KEY not in done.text, done.text
    assert (job / "adapter_model.safetensors").read_text() == "weights after step 4" and results.is_finished(
        job
    )
    assert (tmp_path / "token.sha256").read_text() == hashlib.sha256(TOKEN.encode()).hexdigest()
    (carrier,) = (path for _, path, body in azure.requests if TOKEN.encode() in body)
    assert carrier.endswith("/vaults/vault/secrets/minirlhf-hf-token")
    assert not any(TOKEN.encode() in file.read_bytes() for file in tmp_path.rglob("*") if file.is_file())
    assert "nothing was rented" in cloud(RUN).text and len(azure.named("jobs")) == 1


def test_wandbs_server_and_entity_go_with_its_key(cloud, azure, job, on_node, monkeypatch, tmp_path):
    cloud(SETUP)
    for name, value in WANDB.items():
        monkeypatch.setenv(name, value)
    cloud(f"{RUN} use_wandb=true --detach")
    on_node()
    assert json.loads((tmp_path / "wandb.json").read_text()) == WANDB


@pytest.mark.parametrize(
    ("layers", "code", "words"), [(64, 2, "nothing was"), (44, 0, "may leave"), (8, 0, "")]
)
def test_a_model_that_would_fill_the_disk_is_refused(
    cloud, azure, job, tmp_path, monkeypatch, layers, code, words
):
    """With 64 layers it has the 32B parameters of Qwen2.5-32B."""
    shape = {"hidden_size": 5120, "intermediate_size": 27648, "num_attention_heads": 40}
    shape |= {"num_key_value_heads": 8, "vocab_size": 152064, "num_hidden_layers": layers}
    repository = tmp_path / "hub/models--lab--large"
    cached = shutil.copytree(tmp_path / "model", repository / "snapshots/abc")
    (cached / "config.json").write_text(json.dumps(json.loads((cached / "config.json").read_text()) | shape))
    (cached / "generation_config.json").write_text("{}")
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text("abc")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    cloud(SETUP)
    done = cloud(f"{RUN} model_name=lab/large use_4bit=true --detach")
    assert done.code == code and words in done.text, done.text
    assert ("--size Standard_NC48ads_A100_v4" in done.text) == bool(words)
    assert bool(azure.named("jobs")) == (code == 0)


def test_a_time_limit_is_suggested(cloud, azure, job):
    cloud(SETUP)
    short, long = (cloud(f"{RUN} --dry-run max_steps={steps}").text for steps in (4, 10**8))
    assert "Estimated time on A100" in short and "--max-hours 1 covers" in short
    assert "probably end first" in long and "probably end first" not in short


def test_spot_is_the_tier_that_was_called_low_priority(cloud, azure, job):
    assert cloud(f"{SETUP} --spot").code == 0 and "exists: cluster" in cloud(f"{SETUP} --spot").out
    (cluster,) = azure.named("computes")
    assert cluster["properties"]["properties"]["vmPriority"] == "LowPriority"
    assert "Spot node: the price varies" in cloud(f"{RUN} --dry-run").text


def test_checkpoints_outlive_an_eviction(cloud, azure, job, on_node, tmp_path, monkeypatch):
    cloud(f"{SETUP} --spot")
    cloud(f"{RUN} --detach")
    mirror, started = results.mirror, []

    def evict(source, target, keep, **options):
        """The node goes with no warning, while checkpoint-3 is half stored."""
        new = mirror(source, target, keep, **options)
        if (store(azure) / "checkpoint-2").exists():
            started[0].kill(), started[0].wait()
            (store(azure) / "checkpoint-3").mkdir()
            (store(azure) / "checkpoint-3/adapter_model.safetensors").write_text("weig")
            raise SystemExit
        return new

    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        popen = subprocess.Popen
        patch.setattr(subprocess, "Popen", lambda *a, **k: started.append(popen(*a, **k)) or started[-1])
        patch.setattr(results, "mirror", evict)
        on_node(hold_at=2)
    azure.named("jobs")[-1]["properties"]["status"] = "Queued"
    assert "checkpoint-2 is whole" in cloud("azure pull").out
    on_node()
    assert "nothing was rented" in cloud(RUN).text and len(azure.named("jobs")) == 1
    assert "matches its digests" in cloud("azure pull --output elsewhere").out
    assert steps(job)[-2:] == [(3, 2), (4, 2)] and not fault_of(job / "checkpoint-3")


def test_logs_from_before_the_first_checkpoint_do_not_come_back(cloud, azure, job, on_node):
    cloud(SETUP)
    cloud(f"{RUN} --detach")
    (store(azure) / "metrics.jsonl").write_text('{"step": 1, "resumed_from": 0}\n')
    (store(azure) / "run.json").write_text('{"status": "running", "step": 1}')
    on_node()
    assert "matches its digests" in cloud("azure pull").out
    assert steps(job) == [(1, 0), (2, 0), (3, 0), (4, 0)]


def test_a_signal_on_the_node_stores_a_checkpoint_and_is_no_success(
    cloud, azure, job, on_node, until, tmp_path
):
    cloud(SETUP)
    cloud(f"{RUN} --detach")
    warn = threading.Thread(
        target=lambda: (until((tmp_path / "holding").exists), os.kill(os.getpid(), signal.SIGTERM))
    )
    warn.start()
    with pytest.raises(Stopped):
        on_node(hold_at=1)
    warn.join()
    assert results.saved_step(store(azure)) == 2


def test_time_limit_and_failure_keep_results_for_the_next_job(cloud, azure, job, on_node, monkeypatch):
    cloud(SETUP)
    with monkeypatch.context() as patch:
        patch.setattr(jobs, "RESERVE", 0)
        azure.on_submit = lambda _: on_node(hold_at=1)
        stopped = cloud(f"{RUN} --max-hours 0.00001")
    assert stopped.code == 75 and "checkpoint-2 is whole" in stopped.text

    def fail(_):
        with pytest.raises(UserError, match="exit code 2"):
            on_node(fail_at=3)

    azure.on_submit = fail
    failed = cloud(RUN)
    assert failed.code == 2 and "did not finish" in failed.text and "checkpoint-3 is whole" in failed.text

    shutil.rmtree(azure.root)  # so the checkpoint has to come from here, as after a run on another machine
    azure.on_submit = lambda _: on_node()
    assert cloud(RUN).code == 0 and steps(job) == [(1, 0), (2, 0), (3, 2), (4, 3)]


def test_interrupt_is_loud_and_status_logs_cancel_and_pull_follow(cloud, azure, job, until, tmp_path):
    cloud(SETUP)

    def interrupt():
        until(lambda: any(path == "/workspaceartifactstore" for _, path, _ in azure.requests))
        os.kill(os.getpid(), signal.SIGINT)

    done = cloud(RUN, interrupt)
    name = done.out.strip()
    assert done.code == 130 and f"MAY STILL BE BILLING: {name}" in done.text
    assert "already has a job" in cloud(RUN).text and len(azure.named("jobs")) == 1
    azure.nodes = 1
    status = cloud("azure status").out
    assert f"{name}  Queued  {job} (not pulled)" in status and "BILLING for 1 node" in status
    write_log(azure, "step 1\n")
    assert cloud("azure logs").out == "step 1\n"
    assert f"cancel {name}" in cloud("azure teardown --yes").text
    assert cloud("azure cancel nobody").code == 2
    assert "is Canceled" in cloud(f"azure cancel {name}").out
    assert "only in Azure" in cloud("azure teardown --yes").text and azure.named("workspaces")

    (tmp_path / "other").mkdir()
    (tmp_path / "other/run.json").write_text('{"format_version": 1, "status": "stopped"}')
    assert "holds another run" in cloud("azure pull --output other").text
    assert "holds no checkpoint" in cloud(f"azure pull {name}").out
    assert cloud("azure teardown --yes").code == 0 and not azure.resources


def test_the_jobs_own_command_trains_a_real_model(cloud, azure, job, tmp_path):
    from tests.tiny import write_model

    def run_on_node(definition):
        command = definition["command"]
        for kind, name in (("inputs", "job"), ("outputs", "run")):
            command = command.replace(
                f"${{{{{kind}.{name}}}}}", str(azure.place(definition[kind][name]["uri"]))
            )
        # Everything is installed already, and pip may not look for more.
        env = {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}", "PIP_NO_INDEX": "1"}
        done = subprocess.run(
            ["bash", "-c", command], env=os.environ | env, capture_output=True, text=True, timeout=300
        )
        write_log(azure, done.stdout + done.stderr)
        azure.named("jobs")[-1]["properties"]["status"] = "Failed" if done.returncode else "Completed"

    write_model(tmp_path / "model")
    cloud(SETUP)
    azure.on_submit = run_on_node
    done = cloud(f"{RUN} device=cpu kernels=formula save_steps=2 lora_r=2")
    assert done.code == 0, done.text
    assert results.is_finished(job) and read_status(job)["step"] == 4 and results.saved_step(job) >= 2
