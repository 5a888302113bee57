"""`status`, `logs` and `cancel`."""

import re
import shlex
from collections.abc import Sequence

from minirlhf.errors import UserError
from minirlhf.launch.remote.console import Options
from minirlhf.launch.remote.progress import RunReport, parse_progress, progress_script
from minirlhf.launch.remote.ssh import quote_path
from minirlhf.slurm import usage
from minirlhf.slurm.cluster import PLAIN_OUTPUT, ask
from minirlhf.slurm.records import SubmittedJob
from minirlhf.slurm.script import one_line

_ENDED = "COMPLETED|FAILED|CANCELLED|TIMEOUT|OUT_OF_MEMORY|NODE_FAIL|PREEMPTED|BOOT_FAIL|DEADLINE"
_FORGOTTEN = "Invalid job id"  # squeue's answer, some minutes after a job has ended
_OVER = rf"\|({_ENDED})\||{_FORGOTTEN}|^CLUSTER:"  # lines of squeue that show no live job
_REASONS = {
    "Resources": "waits for GPUs, CPUs or memory; see: minirlhf slurm advise",
    "Priority": "other jobs are ahead",
    "Dependency": "waits for the job before it",
    "DependencyNeverSatisfied": "the job before it did not succeed",
    "BeginTime": "requeued; it starts again in about two minutes",
    "PartitionTimeLimit": "it will never start: cancel it, and submit it with a shorter --time",
}
_REMEDIES = {
    "OUT_OF_MEMORY": "Submit it again with a larger --mem.",
    "TIMEOUT": "Submit it again with a longer --time; training goes on from its last checkpoint.",
}


def _on_cluster(record: SubmittedJob) -> str:
    return f" -M {shlex.quote(record.cluster)}" if record.cluster else ""


def _squeue(record: SubmittedJob) -> str:
    return f"squeue{_on_cluster(record)} -h --states=all --jobs={int(record.job_id)} -o '%i|%T|%r|%M|%l' 2>&1"


def _questions(record: SubmittedJob) -> list[str]:
    sacct = f"sacct{_on_cluster(record)} -n -P -X -j {int(record.job_id)} -o JobID,State 2>/dev/null"
    return [
        f"{_squeue(record)} || {sacct}; true",
        progress_script(record.remote_output),
        usage.usage_script(record.remote_output),
    ]


def status(records: Sequence[SubmittedJob]) -> None:
    """One connection for each cluster, since each may ask for a second factor."""
    for host in dict.fromkeys(record.site.login() for record in records):
        there = [record for record in records if record.site.login() == host]
        answers = iter(ask(there[-1].site, *(each for record in there for each in _questions(record))))
        for record in there:
            print(describe(record, next(answers), parse_progress(next(answers)), next(answers)))


def describe(record: SubmittedJob, queue: str, progress: RunReport, measured: str) -> str:
    used = usage.parse_usage(measured, record.job_id)
    rows = [line.split("|") for line in queue.splitlines() if line.startswith(f"{record.job_id}|")]
    _, state, reason, elapsed, limit = (*(rows[-1] if rows else ()), "", "", "", "", "")[:5]
    state = state.split(" ")[0]  # CANCELLED by 123
    if not rows and queue.strip() and _FORGOTTEN not in queue:
        state, reason = "UNKNOWN", queue.strip().splitlines()[-1]
    elif not rows:  # out of the queue, and no accounts are kept
        state = "COMPLETED" if used and used[-1]["exit_code"] == 0 else "ENDED"
    if reason not in ("", "None"):
        state_text = f"{state} ({reason}{': ' + _REASONS[reason] if reason in _REASONS else ''})"
    else:
        state_text = state + (f" for {elapsed} of {limit}" if state == "RUNNING" else "")
    lines = [f"{record.job_id} {one_line(record.name)} on {record.site.login()}: {state_text}"]
    if record.stage != "eval":
        lines.append(progress.describe())
    if state == "COMPLETED":
        lines += usage.report(used, progress).splitlines() if used else []
        lines += [f"Results: minirlhf slurm pull {record.job_id}" if record.site.host else record.output_dir]
    elif state == "ENDED" or re.fullmatch(_ENDED, state):
        lines += [str(progress.run.get("message"))] if progress.status == "failed" else []
        lines += [_REMEDIES.get(state, f"The log: minirlhf slurm logs {record.job_id}")]
    return "\n  ".join(lines)


def logs(record: SubmittedJob, options: Options) -> None:
    """All attempts share one log. Following it ends when the job does."""
    host, log = record.site.login(), quote_path(record.log)
    tail = f"tail -n {'+1' if options.lines is None else options.lines}"
    if not options.follow:
        done = host.run(f"[[ -e {log} ]] || exit 4\n{tail} {log}", check=False)
        if done.returncode:
            why = done.stderr.strip() or "It has not started; -f waits for it."
            raise UserError(f"job {record.job_id} has no log. {why}")
        print(done.stdout, end="")
        return
    script = f"""{PLAIN_OUTPUT}
        ended() {{ ! {_squeue(record)} | grep -qvE '{_OVER}'; }}
        [[ -e {log} ]] || echo 'Waiting for the job to start.' >&2
        until [[ -e {log} ]] || ended; do sleep 10; done
        if ended; then exec {tail} {log}; fi
        {tail} -f {log} & reader=$!
        trap 'kill $reader 2>/dev/null' EXIT
        while kill -0 $reader 2>/dev/null && ! ended; do sleep 10; done
        sleep 2"""
    if (code := host.interact(script, login=True)) not in (0, 130):
        raise UserError(f"following the log of job {record.job_id} on {host} failed (exit {code}).")


def cancel(record: SubmittedJob) -> None:
    queue = ask(record.site, f"{_squeue(record)}; true")[0]
    if all(re.search(_OVER, line) for line in queue.strip().splitlines()):
        print(f"Job {record.job_id} has already ended.")
        return
    ask(record.site, f"scancel{_on_cluster(record)} {int(record.job_id)}", purpose="scancel")
    print(f"Cancelled job {record.job_id}, and any that wait for it. Submitting it again resumes it.")
