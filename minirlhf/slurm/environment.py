"""The site's Python environment, as bash: how to enter it, and how `setup` builds it."""

import re
import shlex
from collections.abc import Sequence
from typing import NamedTuple

from minirlhf.errors import UserError, warn
from minirlhf.launch.install import ASK_DRIVER, CUDA_12_TORCH, LEAST_DRIVER, TorchBuild, parse_driver
from minirlhf.launch.remote import rsync
from minirlhf.launch.remote.ssh import quote_path
from minirlhf.launch.remote.staging import INSTALLER, code_files, requirements
from minirlhf.slurm.site import SECRET_NAMES, Site

# sbatch and srun hand Slurm the whole environment, which it stores. A secret may have any name, so only
# the variables that say where things are stay. The job starts a login shell, which reads the profile anew.
_KEPT = (
    "[A-Z_]*PATH|[A-Z0-9_]*_(HOME|DIR|ROOT|PREFIX|CACHE)|HOME|USER|LOGNAME|SHELL|TERM|LANG|TZ|TMPDIR"
    "|KRB5CCNAME|VIRTUAL_ENV|LOADEDMODULES|_LMFILES_|_*(MODULE|ModuleTable|LMOD_).*"
    "|(LC|SLURM|SBATCH|SRUN|CONDA|CUDA|NCCL|GLOO|OMP|PYTORCH|TORCH|TRITON)_.*"
)
FORGET_SECRETS = (
    f"for name in $(compgen -e | grep -vxE '{_KEPT}'; compgen -e | grep -E '{SECRET_NAMES}'); "
    'do export -n "$name"; done'
)
_ENV_FILE = ".site-env"  # hidden, so that no copy takes it
# Fails if a package is missing, and otherwise prints torch/version.py. It imports none of them.
_PROBE = """\
import sys
if sys.version_info < (3, 10):
    sys.exit("The environment lacks Python 3.10 or later")
import importlib.metadata, importlib.util, pathlib
missing = [name for name in sys.argv[1:] if not any(importlib.metadata.distributions(name=name))]
if missing:
    sys.exit("The environment lacks " + ", ".join(missing))
print(pathlib.Path(importlib.util.find_spec("torch").origin).with_name("version.py").read_text())"""
_IS_RECENT = "-c 'import sys; sys.exit(sys.version_info < (3, 10))' 2>/dev/null"
_PYTHONS = "python3 python3.11 python3.12 python3.13 python3.10 python3.14"
_BREAK = "--- driver ---"
_SET_UP = "and run: minirlhf slurm setup --site FILE"


def activation(site: Site, code: str, *, gpu: bool = False, offline: bool = False) -> str:
    """Lines after which `"${python[@]}"` is the site's Python, with the minirlhf in the folder `code`."""
    lines = _modules(site)
    if site.conda:
        lines += [_source_conda(site), f"conda activate {_conda_env(site)} || exit"]
    elif site.venv:
        lines += [f"source {quote_path(site.venv + '/bin/activate')} || exit"]
    lines += [f"export PYTHONPATH={quote_path(code)}${{PYTHONPATH:+:$PYTHONPATH}}"]
    lines += [f"export HF_HUB_CACHE={quote_path(site.hub_cache or site.folder('hub'))}"]
    lines += ["export HF_HUB_OFFLINE=1 WANDB_MODE=offline"] if offline else []
    lines += _exports(site, code)
    if site.container:  # an image's own PYTHONPATH would win over the host's
        lines += [f"export {site.container_runtime.upper()}ENV_PYTHONPATH={quote_path(code)}"]
    program = "python" if site.conda or site.venv else "python3"
    return "\n".join([*lines, f"python=({container_prefix(site, gpu)}{program})"])


def container_prefix(site: Site, gpu: bool) -> str:
    """No --cleanenv: the job needs Slurm's variables, CUDA_VISIBLE_DEVICES among them."""
    if not site.container:
        return ""
    binds = dict.fromkeys(filter(None, [site.scratch, site.hub_cache, *site.binds]))
    words = [site.container_runtime, "exec", *(["--nv"] if gpu else [])]
    words += [f"--bind {quote_path(folder)}" for folder in binds]
    return " ".join([*words, quote_path(site.container), ""])


def _modules(site: Site) -> list[str]:
    return [f"module load {shlex.quote(name)} || exit" for name in site.modules]


def store_env(site: Site, folder: str) -> None:
    """Writes the site's `env` where only its owner can read it, which is not so of a script."""
    exports = "".join(f"export {name}={shlex.quote(value)}\n" for name, value in site.env.items())
    write = f"umask 077 && printf %s {shlex.quote(exports)} > {quote_path(f'{folder}/{_ENV_FILE}')}"
    if exports:
        site.login().run(f"mkdir -p {quote_path(folder)} && {write}", purpose="storing the site's env")


def send_code(site: Site) -> None:
    """Puts this package where `setup` and `shell` use it."""
    rsync.send(site.login(), code_files(), site.folder("code"))
    store_env(site, site.folder("code"))


def _exports(site: Site, folder: str) -> list[str]:
    return [f"source {quote_path(f'{folder}/{_ENV_FILE}')} || exit"] if site.env else []


def _source_conda(site: Site) -> str:
    """Batch shells do not read the lines that `conda init` puts into .bashrc."""
    return f"source {quote_path(f'{site.conda}/etc/profile.d/conda.sh')} || exit"


def _conda_env(site: Site) -> str:
    return quote_path(site.conda_env or "minirlhf")


class Readiness(NamedTuple):
    """Whether the site's torch can use its GPUs, as far as the login node can tell."""

    torch: TorchBuild
    problem: str | None  # why no job could use a GPU, with the remedy
    question: str | None  # what the user has to find out, if torch needs a driver that many clusters lack


def _problem(site: Site, torch: TorchBuild, driver: int | None) -> str | None:
    cause = torch.gpu_problem(driver)
    if site.container:  # NVIDIA's images bring libraries that suit older drivers
        remedy = "Use an image whose torch is built for CUDA 12."
        remedy += f" If this one works there, set gpu_driver: {torch.least_driver}." if torch.cuda else ""
    elif site.torch_index_url:
        remedy = f"Change or remove torch_index_url, {_SET_UP}"
    else:
        remedy = f"To replace it, add {CUDA_12_TORCH} to packages, {_SET_UP}"
    if cause and torch.cuda and not site.gpu_driver:
        remedy += "\nThat is the login node's driver. If the GPU nodes have a newer one, set gpu_driver."
    if "v100" in (site.gpu_type or "").lower() and torch.least_driver > LEAST_DRIVER[12]:
        cause = cause or f"{torch} has no code for a V100"
    return cause and f"the environment on {site.login()} cannot use a GPU: {cause}. {remedy}"


def check(site: Site, extras: Sequence[str] = ()) -> Readiness:
    """Finds out now, not after the queue, that a package is missing."""
    names = [re.split(r"[^\w-]", line)[0] for line in requirements() if ";" not in line]
    store_env(site, site.folder("code"))
    lines = [
        activation(site, site.folder("code")),
        f'"${{python[@]}}" -c {shlex.quote(_PROBE)} {shlex.join([*names, *extras])} || exit',
        f"echo '{_BREAK}'",
        f"timeout 60 {ASK_DRIVER} 2>/dev/null || true",
    ]
    done = site.login().run("\n".join(lines), login=True, check=False)
    about_torch, _, about_driver = done.stdout.partition(f"{_BREAK}\n")
    torch = TorchBuild.parse(about_torch)
    if done.returncode or not torch.is_supported:
        remedy = f"Check the site file, list extras under packages, {_SET_UP}"
        if site.container:
            remedy = "Check the site file, and install what is missing into the image."
        said = "\n".join(done.stderr.strip().splitlines()[-5:])
        cause = said if done.returncode else f"It has {torch}, and needs 2.5 or later."
        raise UserError(f"the environment on {site.login()} is not ready. {remedy}\n{cause}")
    driver = parse_driver(site.gpu_driver or about_driver)
    question = (
        f"{torch} needs NVIDIA driver {torch.least_driver} or later. Which one do the GPU nodes have? "
        f"`srun --gres=gpu:1 nvidia-smi` shows it. Put it into the site file as gpu_driver, {_SET_UP}"
    )
    is_open = not driver and torch.least_driver > LEAST_DRIVER[12]
    return Readiness(torch, _problem(site, torch, driver), question if is_open else None)


def setup_script(site: Site) -> str:
    """Returns the bash that makes the environment if there is none, and installs what it lacks."""
    lines = [*_modules(site), *_exports(site, site.folder("code"))]
    if site.conda:
        flag = "--prefix" if "/" in (site.conda_env or "") else "--name"
        create = f"conda create --yes --override-channels -c conda-forge {flag} {_conda_env(site)}"
        lines += [
            _source_conda(site),
            f"conda activate {_conda_env(site)} 2>/dev/null || {create} python=3.11 pip || exit",
            f"conda activate {_conda_env(site)} || exit",
            "prefix=$CONDA_PREFIX",
        ]
    else:
        lines += [
            f"prefix={quote_path(site.venv or '')}",
            "if [[ ! -e $prefix/bin/activate ]]; then",
            f"    base=$(for name in {_PYTHONS}; do",
            f'        "$name" {_IS_RECENT} && echo "$name" && break',
            "    done) || { echo 'There is no Python 3.10 or later: add one to modules.' >&2; exit 1; }",
            '    "$base" -m venv "$prefix" || exit',
            "fi",
        ]
    options = ["--for-cluster"]
    options += [f"--driver={site.gpu_driver}"] if site.gpu_driver else []
    options += [f"--torch-index-url={site.torch_index_url}"] if site.torch_index_url else []
    code = quote_path(site.folder("code"))
    lines += [
        f'"$prefix/bin/python" {_IS_RECENT} ||',
        '    { echo "$prefix has no Python 3.10 or later: name a new environment." >&2; exit 1; }',
        f'"$prefix/bin/python" {code}/{INSTALLER} {shlex.join(options)} \\',
        f"    -- -r {code}/requirements.txt {shlex.join(site.packages)}".rstrip(),
    ]
    return "\n".join(lines)


def setup(site: Site, dry_run: bool) -> None:
    if not (site.conda or site.venv or site.container):
        raise UserError("the site file names no environment to build. Add conda or venv to it.")
    if dry_run:
        print("# An image is only checked, never built." if site.container else setup_script(site))
        return
    send_code(site)
    if not site.container:
        site.login().run(setup_script(site), login=True, capture=False, purpose="building the environment")
    torch, problem, question = check(site)
    if not (obstacle := problem or question):
        needs = f", which needs NVIDIA driver {torch.least_driver} or later" if torch.least_driver else ""
        print(f"The environment on {site.login()} is ready. It has {torch}{needs}.")
    elif torch.cuda or site.gpu_type or site.gpu_memory or site.gpu_driver:
        raise UserError(obstacle)
    else:
        warn(f"{obstacle}\nUntil then it runs only jobs with --gpus 0.")
