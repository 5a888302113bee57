# shellcheck shell=bash
# shellcheck disable=SC2154  # the template sets python, config, overrides, output_dir and the limits
# What the templates share: run a stage, and carry it across time limits and pre-emption.
#
# Slurm sends USR1 to this shell alone before the time limit. The shell answers with a STOP file,
# for which every rank saves and exits, and then it requeues the job. A signal would not do: torchrun
# dies of USR1. Pre-emption and scancel send TERM to every process, and only the first requeues.

say() { echo "minirlhf: $*" >&2; }

# One field of this job's record. A job's name is free text, and has the first line to itself.
job_field() {
    SLURM_TIME_FORMAT=standard scontrol show job "$SLURM_JOB_ID" |
        sed -n "2,\$s/.* $1=\([^ ]*\).*/\1/p" | head -n 1
}

# One field of run.json, if this attempt wrote it.
run_field() {
    [[ $output_dir/run.json -nt $output_dir/.attempt ]] &&
        grep -o "\"$1\": *\"\?[a-z0-9]*" "$output_dir/run.json" | sed -n '1s/.*[ :"]//p'
}

# Whether Slurm pre-empted this attempt, which began at $1, and has not requeued the job itself.
pre_empted() {
    local since
    since=$(job_field PreemptTime)
    [[ $since == [0-9]* && ! $since < $1 ]] && (($(job_field Restarts) == ${SLURM_RESTART_COUNT:-0}))
}

requeue() {
    local step
    step=$(run_field step)
    echo "$SLURM_JOB_ID ${step:-0}" >>"$output_dir/.requeues"
    if ((${SLURM_RESTART_COUNT:-0} >= max_restarts)); then
        say "not requeued: the job has restarted $max_restarts times. Submit it again to go on."
    elif (($(grep -cx "$SLURM_JOB_ID ${step:-0}" "$output_dir/.requeues") >= 3)); then
        say "not requeued: three attempts ended at step ${step:-0}. Submit it again with a longer --time."
    else
        say "$1 at step ${step:-0}: requeueing"
        scontrol requeue "$SLURM_JOB_ID" || say "Slurm refused the requeue. Submit the job again to go on."
    fi
}

# Runs a command in the background, because bash holds traps back while one is in the foreground.
supervise() {
    local child status began warned='' terminated=''
    mkdir -p -- "$output_dir" && touch -- "$output_dir/.attempt" || exit
    trap 'warned=${warned:-$SECONDS}' USR1
    trap 'terminated=yes' TERM
    say "job $SLURM_JOB_ID, attempt $((${SLURM_RESTART_COUNT:-0} + 1)), on $HOSTNAME at $(date)"
    began=$(job_field StartTime)
    MINIRLHF_TIME_LIMIT=$(job_field TimeLimit) "$@" &
    child=$!
    while kill -0 "$child" 2>/dev/null; do
        # Again and again: a run that is still starting takes an earlier STOP for a stale one.
        [[ $warned$terminated ]] && touch -- "$output_dir/STOP"
        if [[ $warned && ! $terminated ]] && ((SECONDS - warned >= save_seconds - 5)); then
            [[ $(job_field JobState) == RUNNING ]] && requeue "no checkpoint in time for the limit"
            exit 75
        fi
        sleep 1 &
        wait $!
    done
    wait "$child"
    status=$?
    rm -f -- "$output_dir/STOP"

    if ((status == 0)); then
        "${python[@]}" -m minirlhf.slurm.usage "$output_dir" "$SLURM_JOB_ID"
        exit 0
    fi
    # torchrun and srun hide the exit code of a run that saved and stopped.
    [[ $(run_field status) == stopped ]] && status=75
    if [[ $terminated || $status == 75 ]] && pre_empted "$began"; then
        requeue "pre-empted"
    elif [[ $warned && ! $terminated && $status == 75 && $(job_field JobState) == RUNNING ]]; then
        requeue "time limit"
    elif [[ $terminated || $status == 75 ]]; then
        say "stopped. Unless Slurm requeues the job itself, submit it again to go on."
    else
        say "failed with exit code $status: not requeued"
    fi
    exit "$status"
}

# Runs sft, dpo, grpo or eval on all that the job was given: one process a GPU, on every node.
run_stage() {
    local gpus=${SLURM_GPUS_ON_NODE:-0} nodes=${SLURM_JOB_NUM_NODES:-1} cpus=${SLURM_CPUS_PER_TASK:-1}
    local processes=$((gpus > 1 ? gpus : 1)) first_node spread=() torchrun=()
    [[ $1 == eval ]] && processes=1
    export OMP_NUM_THREADS=$((cpus > processes ? cpus / processes : 1)) PYTHONUNBUFFERED=1
    if ((nodes > 1)); then
        first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
        first_node=$(scontrol show node "$first_node" | sed -n 's/.*NodeAddr=\([^ ]*\).*/\1/p')
        # srun in 22.05 and 23.02 does not inherit --cpus-per-task.
        spread=(srun --export=ALL --ntasks-per-node=1 --cpus-per-task="$cpus" --kill-on-bad-exit=1)
        torchrun=(-m torch.distributed.run --nnodes="$nodes" --nproc-per-node="$processes"
            --rdzv-backend=c10d --rdzv-id="$SLURM_JOB_ID"
            --rdzv-endpoint="$first_node:$((20000 + SLURM_JOB_ID % 10000))")
    elif ((processes > 1)); then
        torchrun=(-m torch.distributed.run --standalone --nproc-per-node="$processes")
    fi
    # `measure` runs the same Python with the remaining arguments, and notes what it used.
    supervise "${spread[@]}" "${python[@]}" -m minirlhf.slurm.measure "$output_dir" "$processes" \
        "${torchrun[@]}" -m "minirlhf.$1" "$config" "${overrides[@]}" "output_dir=$output_dir"
}
