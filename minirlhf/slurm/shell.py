"""`minirlhf slurm shell`: an interactive shell on a compute node, in the site's environment."""

import os
import shlex

from minirlhf.errors import notice
from minirlhf.launch.remote.ssh import quote_path
from minirlhf.slurm import cluster, script
from minirlhf.slurm.advice import Request
from minirlhf.slurm.environment import FORGET_SECRETS, activation, container_prefix, send_code
from minirlhf.slurm.site import Site
from minirlhf.slurm.sizing import Wishes, size_request, time_limit
from minirlhf.slurm.units import time_text

_MINUTES = 60  # a forgotten shell holds its GPU for no longer


def shell(site: Site, wishes: Wishes, dry_run: bool) -> int:
    gpus = 1 if wishes.gpus is None else wishes.gpus
    survey = None if dry_run else cluster.survey(site, site.partition_for(gpus))
    request = size_request(site, survey, wishes, Request.usual(gpus, site.gpu_type))
    minutes = time_limit(site, survey, wishes, _MINUTES) if wishes.minutes else _MINUTES
    minutes = min(minutes, (survey and survey.max_minutes) or minutes)
    options = {"job-name": "shell", "ntasks": "1", "export": "ALL", "pty": "" if os.isatty(0) else None}
    flags = script.flags(site, request, minutes, options)
    on_node = [
        activation(site, site.folder("code"), gpu=gpus > 0, offline=True),
        f"cd {quote_path(site.folder() if site.host else os.getcwd())} || exit",
        # Without --norc, the lines of `conda init` would leave the environment again.
        f"exec {container_prefix(site, gpus > 0)}bash --norc",
    ]
    lines = [FORGET_SECRETS, "exec " + shlex.join(["srun", *flags, "bash", "-lc", "\n".join(on_node)])]
    if dry_run:
        print("\n".join(lines))
        return 0
    send_code(site)
    notice(f"Asking for {request.flags()} --time {time_text(minutes)}. There, try: python -m minirlhf doctor")
    return site.login().interact("\n".join(lines), login=True)
