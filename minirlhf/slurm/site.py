"""The site file: what differs between clusters."""

import posixpath
import re
from dataclasses import dataclass, field
from typing import Any, Literal

from minirlhf.config import parse_bytes
from minirlhf.config.syntax import read_entries
from minirlhf.config.types import check_types, field_types
from minirlhf.errors import UserError, suggest
from minirlhf.launch.install import parse_driver
from minirlhf.launch.remote.credentials import refuse_passwords
from minirlhf.launch.remote.ssh import Host
from minirlhf.slurm.units import parse_memory, parse_time

# Such a variable is refused in `env`, and never handed to Slurm. The rest are kept out of scripts too.
SECRET_NAMES = "SECRET|PASSWORD|PASSWD|(^|_)(TOKEN|PASS|KEY|APIKEY)($|_)"
LOGIN_KEYS = ("host", "user", "port", "identity_file", "ssh_options")
_NAME = r"\w[\w.,+@:=/-]*"


@dataclass(frozen=True, kw_only=True)
class Site:
    host: str | None = None  # unset: this machine is the login node
    user: str | None = None
    port: int | None = None
    identity_file: str | None = None
    ssh_options: list[str] = field(default_factory=list)  # each as for `ssh -o`

    partition: str | None = None
    cpu_partition: str | None = None  # for jobs without a GPU
    account: str | None = None
    qos: str | None = None
    gpu_type: str | None = None
    gpu_memory: dict[str, str] | str | None = None  # one size, or one for each type
    gpu_driver: str | None = None  # the GPU nodes' NVIDIA driver, such as 560
    cpus_per_gpu: int | None = None  # the fair share; unset: read from the nodes
    memory_per_gpu: str | None = None
    time: str | None = None  # of one attempt
    max_restarts: int = 100
    mail: str | None = None
    sbatch_options: list[str] = field(default_factory=list)  # such as --constraint=avx512

    scratch: str = "~"
    hub_cache: str | None = None  # unset: in the scratch folder
    modules: list[str] = field(default_factory=list)
    env: dict[str, str] = field(default_factory=dict)
    conda: str | None = None  # its base folder
    conda_env: str | None = None
    venv: str | None = None
    container: str | None = None
    container_runtime: Literal["apptainer", "singularity"] = "apptainer"
    binds: list[str] = field(default_factory=list)
    packages: list[str] = field(default_factory=list)  # for setup, beyond minirlhf's own
    torch_index_url: str | None = None  # for setup: take torch from this index

    def __post_init__(self) -> None:
        check_types(self)
        self.login()
        for key in ("partition", "cpu_partition", "account", "qos", "gpu_type", "mail"):
            value = getattr(self, key)
            self._expect(key, value is None or re.fullmatch(_NAME, value), "one word")
        for key in ("scratch", "hub_cache", "conda", "venv", "container"):
            value = getattr(self, key)
            is_whole = value is None or re.match(r"/|~/|~$", value)
            self._expect(key, is_whole, "a path on the cluster that starts with / or ~/ ($VAR stays text)")
            if value and re.search(r"\$\{?(USER|HOME|SCRATCH)\b", value):
                raise UserError(f"{key}: variables are not expanded. Write {value!r} out in full.")
        is_version = self.gpu_driver is None or parse_driver(self.gpu_driver)
        self._expect("gpu_driver", is_version, "the driver's version that nvidia-smi shows, such as 560")
        self._expect("port", self.port is None or 0 < self.port < 65536, "from 1 to 65535")
        self._expect("cpus_per_gpu", self.cpus_per_gpu is None or self.cpus_per_gpu > 0, "above 0")
        self._expect("max_restarts", self.max_restarts >= 0, "0 or more")
        is_long = all(re.fullmatch(r"--[a-z][a-z-]+(=.+)?", option) for option in self.sbatch_options)
        self._expect("sbatch_options", is_long, "a list of --name=value")
        if self.time is not None:
            parse_time(self.time, "time")
        if self.memory_per_gpu is not None:
            parse_memory(self.memory_per_gpu, "memory_per_gpu")
        for size in self.gpu_memory.values() if isinstance(self.gpu_memory, dict) else [self.gpu_memory]:
            parse_bytes(size or "1", "gpu_memory")
        self._check_environment()

    def _check_environment(self) -> None:
        if len(kinds := [key for key in ("conda", "venv", "container") if getattr(self, key)]) > 1:
            raise UserError(f"{kinds[1]} and {kinds[0]} are both set. Keep one.")
        if self.conda_env and not self.conda:
            raise UserError("conda_env needs conda, the folder that `conda info --base` prints. Add it.")
        # Slurm rewrites \ and % in a log's path, a colon parts PYTHONPATH, and a comma parts --bind.
        if odd := re.search(r"[\\%:,]" if self.container else r"[\\%:]", self.scratch):
            raise UserError(f"scratch cannot hold a {odd[0]}. Choose another folder.")
        refuse_passwords("torch_index_url", [self.torch_index_url or ""])
        refuse_passwords("packages", self.packages)
        if any(re.match(r"--export=.*=", option) for option in self.sbatch_options):
            raise UserError("sbatch_options: --export would write a value into the script. Set it under env.")
        for name in self.env:
            if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
                raise UserError(f"env: {name!r} is not a variable's name.")
            if re.search(SECRET_NAMES, name.upper()):
                raise UserError(
                    f"env: {name} looks like a secret, and would be stored with the job. Remove it. "
                    "Set HF_TOKEN in your own shell, and others in your profile on the cluster."
                )

    def _expect(self, key: str, holds: object, rule: str) -> None:
        if not holds:
            raise UserError(f"{key} must be {rule}, but is {getattr(self, key)!r}.")

    def login(self) -> Host:
        return Host(self.host, self.user, self.port, self.identity_file, tuple(self.ssh_options))

    def folder(self, *parts: str) -> str:
        return posixpath.join(self.scratch, "minirlhf", *parts)

    def partition_for(self, gpus: int) -> str | None:
        return self.partition if gpus else self.cpu_partition or self.partition

    def gpu_bytes(self) -> int | None:
        size = self.gpu_memory
        size = size.get(self.gpu_type or "") if isinstance(size, dict) else size
        if slice := re.search(r"\dg\.(\d+)gb", self.gpu_type or ""):  # MIG: only the memory in its name
            return parse_bytes(slice[1])
        return parse_bytes(size) if size else None


def read_site(path: str) -> Site:
    types = field_types(Site)
    values: dict[str, Any] = {}
    lines: dict[str, int] = {}
    for written, value, line in read_entries(path):
        key = written.strip().lower().replace("-", "_")
        if key not in types:
            hint = suggest(key, types) or f" The keys are {', '.join(types)}."
            raise UserError(f"{path} line {line}: unknown key {written!r}.{hint}")
        if key in lines:
            raise UserError(f"{path} line {line}: {key} is already set on line {lines[key]}. Keep one.")
        lines[key] = line
        if isinstance(value, str) and types[key] == list[str]:
            value = value.replace(",", " ").split() if key == "modules" else [value]
        values |= {} if value is None else {key: value}
    try:
        return Site(**values)
    except UserError as error:  # its messages start with the key
        at = lines.get(re.split(r"\W", str(error))[0])
        raise UserError(f"{path}{f' line {at}' if at else ''}: {error}") from None
