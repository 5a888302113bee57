import subprocess

import pytest

from minirlhf.errors import UserError
from minirlhf.slurm.cli import main
from minirlhf.slurm.environment import activation
from minirlhf.slurm.script import TEMPLATES
from minirlhf.slurm.site import Site, read_site
from tests.launch.slurm.samples import AWKWARD


def test_the_examples_load_and_are_copied_without_overwriting(tmp_path):
    (tmp_path / "grpo.sbatch").write_text("mine")
    main(["templates", str(tmp_path)])
    assert (tmp_path / "grpo.sbatch").read_text() == "mine" and (tmp_path / "job.sh").exists()
    assert read_site(str(tmp_path / "site-conda.yaml")).gpu_bytes() == 44 * 2**30
    assert read_site(str(TEMPLATES / "site-container.yaml")).time == "12:00:00"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("partiton: gpu", "line 2: unknown key 'partiton'. Did you mean 'partition'"),
        ("gpu_driver: 12.6", "line 2: gpu_driver must be the driver's version"),
        ("time: 2h", "line 2: time must be"),
        ("scratch: /scratch/$USER", "line 2: scratch: variables are not expanded"),
        ("scratch: /a%j", "line 2: scratch cannot hold a %"),
        ("scratch: here", "line 2: scratch must be a path"),
        ('partition: "a\\nb"', "line 2: partition must be one word"),
        ("conda: /c\nvenv: /v", "line 3: venv and conda are both set"),
        ("env: {HF_TOKEN: hf_x}", "line 2: env: HF_TOKEN looks like a secret"),
        ("env: {OPENAI_KEY: hf_x}", "line 2: env: OPENAI_KEY looks like a secret"),
        ("env: {PGPASSWORD: hf_x}", "line 2: env: PGPASSWORD looks like a secret"),
        ("packages: ['git+https://hf_x@lab.invalid/x']", "line 2: packages holds a password"),
        ("sbatch_options: ['--export=ALL,DSN=hf_x']", "line 2: sbatch_options: --export"),
        ("host: -oProxyCommand=x", "line 2: host must be"),
    ],
)
def test_a_wrong_site_names_its_line(tmp_path, text, message):
    (tmp_path / "site.yaml").write_text(f"account: 007\n{text}\n")
    with pytest.raises(UserError, match=message) as caught:
        read_site(str(tmp_path / "site.yaml"))
    assert "hf_x" not in str(caught.value)


def bash(script, folder):
    return subprocess.run(
        ["bash", "-c", script], cwd=folder, capture_output=True, text=True, check=True
    ).stdout


def test_a_container_gets_the_gpu_its_binds_and_the_code(tmp_path):
    site = Site(container=f"/{AWKWARD}.sif", scratch="/s s", binds=["/data"], modules=["a b"])
    fakes = 'module() { echo "$2"; }; apptainer() { printf "%s\\n" "$APPTAINERENV_PYTHONPATH" "$@"; }'
    said = bash(f'{fakes}\n{activation(site, "/code", gpu=True)}\n"${{python[@]}}"', tmp_path)
    words = ["exec", "--nv", "--bind", "/s s", "--bind", "/data", f"/{AWKWARD}.sif", "python3"]
    assert said.splitlines() == ["a b", "/code", *words]
