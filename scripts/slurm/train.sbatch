#!/usr/bin/env bash
#SBATCH --job-name=olmo-resume
#SBATCH --output=%x-%j.log
#SBATCH --open-mode=append
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --requeue
#SBATCH --no-kill
#SBATCH --signal=B:USR1@90
#
# Carries one run to its last step, through lost ranks and nodes, preemptions and time limits:
#
#   sbatch --nodes=8 --gpus-per-node=8 --time=24:00:00 scripts/slurm/train.sbatch CONFIG [overrides]
#
# Settings come from the environment of that command. `olmo-resume docs slurm` describes them:
# PYTHON, CONTAINER, CONTAINER_MOUNTS, NPROC_PER_NODE, MASTER_ADDR, MASTER_PORT, MIN_NODES,
# MAX_IDLE, NODE_TIMEOUT, MAX_FAILURES, TRAIN_SCRIPT.

set -uo pipefail

# For srun: the other nodes go on when one fails, or its task ends.
step_options=(--no-kill --wait=0 --overlap)

# One task of an array has the array's id, by which Slurm's commands would act on them all.
this_job() { echo "${SLURM_ARRAY_JOB_ID:-$SLURM_JOB_ID}${SLURM_ARRAY_JOB_ID:+_$SLURM_ARRAY_TASK_ID}"; }

say() { printf '%(%F %T)T job %s: %s\n' -1 "$(this_job)" "$*"; }

# Prints the value of one NAME=VALUE field of what `scontrol show` wrote to stdin.
field() { grep -Eo "(^| )$1=[^ ]*" | head -n 1 | cut -d= -f2-; }

# Of a JobState, or of none if Slurm gave no answer. A job is SIGNALING until all of its nodes have
# answered a SIGCONT, and Slurm sends one just before each warning.
is_running() { [[ ${1:-RUNNING} =~ ^(RUNNING|SIGNALING)$ ]]; }

# A busy controller drops requests now and then.
retry() {
    local pause
    for pause in 1 2 4 8; do
        "$@" && return
        sleep "$pause"
    done
    "$@"
}

require_job() {
    if [[ -z ${SLURM_JOB_ID:-} || $# -eq 0 ]]; then
        echo "Usage: sbatch [options] SCRIPT CONFIG [overrides]" >&2
        exit 2
    fi
}

# Signals for this shell go to the step through Slurm: srun itself would kill it on SIGTERM.
pass_on_signal() {
    local state
    state=$(scontrol show job "$(this_job)" | field JobState)
    # Otherwise Slurm has signalled the step itself, and scancel would wait for the next attempt.
    is_running "$state" || return
    say "passing on a signal"
    scancel --signal=USR1 "$(this_job)" 2>/dev/null
}

# The nodes meet on the one that runs this script, which the job cannot lose in any case.
choose_endpoint() {
    local node=${SLURMD_NODENAME:-$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)}
    : "${MASTER_ADDR:=$(retry scontrol show node "$node" | field NodeAddr)}"
    : "${MASTER_PORT:=$((20000 + (SLURM_JOB_ID * 7 + ${SLURM_RESTART_COUNT:-0}) % 10000))}"
    export MASTER_ADDR=${MASTER_ADDR:-$node} MASTER_PORT
}

# Under --no-kill, Slurm does not requeue a job that loses the node of its script. This does, from
# another node: when it next looks, or when Slurm ends the job.
guard() {
    local node=$1 job=$2 only_once=$3 last=false
    trap '' USR1
    trap last=true TERM
    until $last; do
        sleep 30 &
        wait $!
        if [[ $(scontrol show node "$node" | field State) == *DOWN* ]]; then
            mkdir "$only_once" && retry scontrol requeue "$job"
            return
        fi
    done
}

start_guards() {
    local count=$((SLURM_JOB_NUM_NODES > 3 ? 3 : SLURM_JOB_NUM_NODES - 1))
    srun --nodes="$count" --ntasks="$count" --exclude="$SLURMD_NODENAME" "${step_options[@]}" \
        bash -c "$(declare -f field retry guard); guard \"\$@\"" guard "$SLURMD_NODENAME" \
        "$(this_job)" "$OLMO_RESUME_JOB_FOLDER/requeued.${SLURM_RESTART_COUNT:-0}" &>/dev/null &
    disown
}

# srun waits for frozen nodes too. This ends it soon after the first node has ended, or gone quiet.
watch_step() {
    local step=$1 files=$2 beat='' last quiet=0 since_end=0
    while kill -0 "$step" 2>/dev/null && ((quiet < 120 && since_end < 10)); do
        sleep 1
        last=$beat
        beat=$(cat "$files/alive.${SLURM_RESTART_COUNT:-0}" 2>/dev/null)
        [[ -n $beat && $beat == "$last" ]] && quiet=$((quiet + 1)) || quiet=0
        [[ -e $files/ended.${SLURM_RESTART_COUNT:-0} ]] && since_end=$((since_end + 1))
    done
    kill -KILL "$step" 2>/dev/null # Slurm then ends the step's tasks.
}

# Runs `python ARGUMENTS` on every node, passes signals on, and returns the job's exit code.
launch() {
    local python=${PYTHON:-python3} mounts=$PWD:$PWD${CONTAINER_MOUNTS:+,$CONTAINER_MOUNTS}
    # One task a node, with all of the job's CPUs there.
    local options=(--nodes="$SLURM_JOB_NUM_NODES" --ntasks="$SLURM_JOB_NUM_NODES"
        --ntasks-per-node=1 --whole --cpu-bind=none --kill-on-bad-exit=0 --export=ALL
        "${step_options[@]}")
    # `sbatch --cpus-per-task` leaves these behind, and they would cancel --whole.
    unset SLURM_CPUS_PER_TASK SRUN_CPUS_PER_TASK SLURM_TRES_PER_TASK
    # Container engines mount the home folder, whose packages would hide the image's.
    [[ -n ${CONTAINER:-} ]] && export PYTHONNOUSERSITE=1
    local container=()
    case ${CONTAINER:-} in
    "")
        [[ -z ${PYTHON:-}${VIRTUAL_ENV:-} && -x .venv/bin/python ]] && python=$PWD/.venv/bin/python
        ;;
    *.sif)
        container=(apptainer exec --nv --bind "$mounts" "$CONTAINER")
        [[ -e /dev/kfd ]] && container[2]=--rocm
        ;;
    *)
        options+=(--container-image="$CONTAINER" --container-mounts="$mounts"
            --container-workdir="$PWD")
        ;;
    esac

    export PYTHONUNBUFFERED=1
    trap pass_on_signal USR1 TERM
    srun "${options[@]}" "${container[@]}" "$python" "$@" &
    local step=$! files=${OLMO_RESUME_JOB_FOLDER:-} watcher=''
    if [[ -n $files ]]; then
        (trap '' USR1 TERM && watch_step "$step" "$files") &
        watcher=$!
    fi
    while kill -0 "$step" 2>/dev/null; do
        wait "$step" 2>/dev/null # Returns early after each trap.
    done
    trap '' USR1 TERM
    wait "$step" 2>/dev/null
    local code=$?
    [[ -n $watcher ]] && disown "$watcher" && kill -KILL "$watcher" 2>/dev/null
    # srun's code is the worst of any node, and the job may have outlived some.
    [[ -s $files/ended.${SLURM_RESTART_COUNT:-0} ]] && code=$(<"$files/ended.${SLURM_RESTART_COUNT:-0}")
    return "$code"
}

# Prints the value that the job's status gives for one key.
statuses() {
    grep -Ehos "[{, ]\"$1\": *\"?[a-z0-9]+" "$OLMO_RESUME_JOB_FOLDER"/status.*.json |
        grep -Eo '[a-z0-9]+$'
}

# Leaves word for later attempts that the run has a checkpoint, as the trainer itself does.
# A crash reports its step too, but may have come before any save.
note_saves() {
    if [[ $(statuses saved_step) == *[1-9]* ]] ||
        [[ $(statuses state) == *preempted* && $(statuses step) == *[1-9]* ]]; then
        touch "$OLMO_RESUME_JOB_FOLDER/saved"
    fi
}

# For a job that may yet be requeued, by Slurm or by hand. It must still know that it has saved.
end_attempt() {
    say "$2"
    [[ -e $OLMO_RESUME_JOB_FOLDER/saved ]] || rm -rf -- "$OLMO_RESUME_JOB_FOLDER"
    exit "$1"
}

end_job() {
    (($1)) || rm -rf -- "$OLMO_RESUME_JOB_FOLDER"
    end_attempt "$@"
}

main() {
    require_job "$@"
    local max_failures=${MAX_FAILURES:-3} nodes=${SLURM_JOB_NUM_NODES:-1}
    # By default a job may lose half of its nodes, or three if that is more.
    local fewest=$((nodes > 6 ? (nodes + 1) / 2 : nodes > 3 ? nodes - 3 : 1))

    # What must outlive a requeue: the furthest step, the attempts that did not pass it, and
    # whether the run has saved.
    export OLMO_RESUME_JOB_FOLDER=$PWD/.olmo-resume-job-$SLURM_JOB_ID
    local record=$OLMO_RESUME_JOB_FOLDER/attempts furthest=0 failures=0
    ((${SLURM_RESTART_COUNT:-0})) || rm -rf -- "$OLMO_RESUME_JOB_FOLDER" # Slurm reuses job ids.
    mkdir -p "$OLMO_RESUME_JOB_FOLDER" || end_job 2 "submit the job from a folder you can write to"
    local attempt=$((${SLURM_RESTART_COUNT:-0} + 1))
    touch "$OLMO_RESUME_JOB_FOLDER/began.$attempt"
    note_saves # The last attempt's script may have been killed.
    rm -f "$OLMO_RESUME_JOB_FOLDER"/status.*.json
    [[ -s $record ]] && read -r furthest failures <"$record"
    [[ -e $OLMO_RESUME_JOB_FOLDER/saved ]] && export OLMO_RESUME_EXPECT_CHECKPOINT=1

    local end # Slurm sets this variable itself only from 23.02 on.
    end=$(SLURM_TIME_FORMAT=%s retry scontrol show job "$(this_job)" | field EndTime)
    [[ $end =~ ^[0-9]+$ ]] && export SLURM_JOB_END_TIME=$end

    say "attempt $attempt on $SLURM_JOB_NODELIST"
    export OLMO_RESUME_STATUS_FILE=$OLMO_RESUME_JOB_FOLDER/status.0.json
    choose_endpoint
    # So that no other user of the network can give the job orders, or read its snapshots.
    OLMO_RESUME_JOB_KEY=$(od -An -N24 -tx1 /dev/urandom | tr -d ' \n')
    export OLMO_RESUME_JOB_KEY
    ((nodes > 1)) && start_guards
    # Slurm starts every node, and adds none later.
    local options=(--nnodes="${MIN_NODES:-$fewest}:$nodes" --last-call=300 --wait-for-nodes=15
        --rdzv-endpoint="$MASTER_ADDR:$MASTER_PORT" --max-idle="${MAX_IDLE:-0.4}"
        ${NPROC_PER_NODE:+"--nproc-per-node=$NPROC_PER_NODE"}
        ${NODE_TIMEOUT:+"--node-timeout=$NODE_TIMEOUT"} ${TRAIN_SCRIPT:+"--script=$TRAIN_SCRIPT"})
    launch -m olmo_resume launch "${options[@]}" "$@" --try_load_latest_save=true
    local code=$? state step verdict job
    # A node that Slurm has given up on may still be running this script.
    if [[ -e $OLMO_RESUME_JOB_FOLDER/began.$((attempt + 1)) ]]; then
        say "attempt $attempt has been replaced"
        exit 1
    fi
    note_saves
    state=$(statuses state | sort -u | paste -sd+)
    step=$(statuses step | sort -n | tail -n 1)
    verdict=$({ statuses exit_code; echo "$code"; } | grep -Ex '2|3' | head -n 1)

    [[ $state == finished || $state == stopped ]] && end_job "$code" "$state at step $step"
    [[ -z $state && $code -eq 0 ]] && end_job 0 "ended, and wrote no status"
    [[ -n $verdict ]] && end_job "$verdict" "not requeued: the error above would only recur"

    job=$(retry scontrol show job "$(this_job)")
    local job_state preempted=false
    job_state=$(field JobState <<<"$job")
    [[ $(field PreemptTime <<<"$job") =~ [0-9] ]] && preempted=true
    if ! is_running "$job_state" && [[ $(field Reason <<<"$job") != TimeLimit ]]; then
        # Cancelled, or already on its way back to the queue.
        end_attempt "$code" "Slurm has ended this attempt, at step ${step:-0}"
    fi

    if ((${step:-0} > furthest)); then
        furthest=$step failures=0
    elif ! $preempted; then
        failures=$((failures + 1))
    fi
    ((failures >= max_failures)) &&
        end_job 1 "giving up: $failures attempts in a row got no further than step $furthest"
    echo "$furthest $failures" >"$record"

    [[ $state == preempted ]] || state="failed (exit code $code)"
    say "$state at step ${step:-0}; requeueing"
    retry scontrol requeue "$(this_job)" ||
        end_job 1 "Slurm refused to requeue. Submit the same command again to resume"
}

# verify.sbatch borrows the functions.
[[ ${BASH_SOURCE[0]} != "$0" ]] || main "$@"
