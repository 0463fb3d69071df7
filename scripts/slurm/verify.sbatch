#!/usr/bin/env bash
#SBATCH --job-name=olmo-verify
#SBATCH --output=%x-%j.log
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --no-requeue
#SBATCH --time=01:00:00
#
# Proves exact resume on this cluster: with clean stops, a SIGKILL and one node fewer.
#
#   sbatch --nodes=8 --gpus-per-node=8 scripts/slurm/verify.sbatch CONFIG [--steps N] [overrides]
#
# The table goes to the log and to olmo-verify-JOB.json. Settings are those of train.sbatch.

set -uo pipefail

# Slurm runs a copy of this file, but remembers where it came from.
submitted=$(scontrol show job "${SLURM_JOB_ID:?Submit this script with sbatch.}" |
    sed -n 's/^ *Command=\(.*\.sbatch\)\( .*\)\{0,1\}$/\1/p' | tail -n 1)
submitted=${submitted%%.sbatch *}
# shellcheck source-path=SCRIPTDIR source=train.sbatch
source "$(dirname "$submitted")/train.sbatch" || exit 2

require_job "$@"
# torchrun starts one verifier a node, and that starts the node's ranks for each leg.
ranks=(${NPROC_PER_NODE:+"--nproc=$NPROC_PER_NODE"})
export NPROC_PER_NODE=1
step_options=(--wait=60) # When one node ends, the others get a minute.
choose_endpoint
launch -m olmo_resume.launch.node -m olmo_resume verify "$1" \
    --output="olmo-verify-$SLURM_JOB_ID.json" "${ranks[@]}" "${@:2}"
