#!/usr/bin/env bash
# Check the GPU path on one GPU of 80 GB, with 16 cores, within 10 minutes. It runs from a bare
# checkout, and uses no network.
#
#   scripts/gpu_check.sh [DIR]      # leaves summary.md and logs.tar.gz; default: runs/gpu-check
#
# It exits 1 if a part fails or overruns its time, and the others still run. A missed speed target
# is named, and changes no exit code.
#   PYTHON      names the interpreter.
#   WHEELS      is a folder of wheels that the image lacks. They are unpacked in a temporary folder.
#   PARTS       picks some of: throughput profile experts checkpoint verify resume kernels tests.
#   TIME_SCALE  multiplies every time limit, for a machine with fewer cores.
#   DEVICE=cpu  runs the same parts with no GPU, at toy sizes.
set -euo pipefail

out=$(realpath -m "${1:-runs/gpu-check}")
wheels=${WHEELS:+$(realpath -m "$WHEELS")}
cd "$(dirname "$0")/.."
python=${PYTHON:-$([[ -x .venv/bin/python ]] && echo .venv/bin/python || echo python3)}
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
export PYTHONPATH=$PWD:$scratch/site${PYTHONPATH:+:$PYTHONPATH} PYTHONUNBUFFERED=1

if [[ -n $wheels ]]; then
    files=("$wheels"/*.whl)
    if [[ ! -f ${files[0]} ]]; then
        echo "WHEELS names $wheels, which holds no .whl file. Fill it with \`pip download\`." >&2
        exit 2
    fi
    "$python" -m pip install --quiet --disable-pip-version-check --no-index --no-deps --no-compile \
        --target "$scratch/site" "${files[@]}" || exit 2
fi

# In the background, so that a signal reaches it, and it ends its parts before their files go.
"$python" -m benchmarks.gpu_check "$out" "$scratch" "$SECONDS" &
check=$!
trap 'kill -TERM "$check"; wait "$check"' INT TERM HUP
wait "$check"
