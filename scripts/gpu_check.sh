#!/usr/bin/env bash
# Check the GPU path on one GPU within 10 minutes: the device tests, `verify` and the benchmarks.
#
#   scripts/gpu_check.sh [DIR]      # logs and JSON go to DIR; default: runs/gpu-check
#
# A part that fails or overruns its share of the time is reported, and the others still run.
# PYTHON names the interpreter. DEVICE=cpu runs the same parts with no GPU, at toy sizes.
set -euo pipefail

out=$(realpath -m "${1:-runs/gpu-check}")
cd "$(dirname "$0")/.."
python=${PYTHON:-$([[ -x .venv/bin/python ]] && echo .venv/bin/python || echo python3)}

tests=(-m gpu) workload=gpu gigabytes=1
model=(--model.d_model=256 --model.mlp_hidden_size=1024 --model.max_sequence_length=1024)
if [[ ${DEVICE:-} == cpu ]]; then
    export CUDA_VISIBLE_DEVICES="" HIP_VISIBLE_DEVICES=""
    tests=(-m "not gpu and not slow" tests/gpu) workload=tiny gigabytes=0.02 model=()
elif ! "$python" -c "import sys, torch; sys.exit(not torch.cuda.is_available())"; then
    echo "$python sees no GPU. Install torch for CUDA or ROCm, or name another in PYTHON." >&2
    exit 2
fi
cases=(core bare off resume loss)
if [[ -x ${OLMO_CLASSIC_PYTHON:-.venv-classic/bin/python} ]]; then
    cases+=(classic)
else
    echo "ai2-olmo is left out of the benchmark. scripts/classic_env.sh installs it."
fi
mkdir -p "$out"
failed=()

part() {
    local name=$1 limit_seconds=$2 code=0
    shift 2
    echo "== $name"
    timeout --kill-after=5 "$limit_seconds" "$python" -m "$@" 2>&1 | tee "$out/$name.log" || code=$?
    case $code in
        0) ;;
        124 | 137) failed+=("$name (over its $limit_seconds s)") ;;
        *) failed+=("$name (exit $code)") ;;
    esac
}

part data 10 olmo_resume init --data-only "$out"
part tests 210 pytest -q "${tests[@]}"
part verify 90 olmo_resume verify configs/tiny.yaml --nproc 1 --output "$out/verify.json" \
    "--data.paths=\${path.glob:'$out/data/tiny/*.npy'}" --precision=amp_bf16 --fused_loss=true \
    --model.flash_attention=true "${model[@]}"
part throughput 160 benchmarks.throughput --ranks 1 --workload "$workload" --cases "${cases[@]}" \
    --rounds 5 --json "$out/throughput.json"
part checkpoint 100 benchmarks.checkpoint --ranks 1 --rounds 2 --only save --gigabytes "$gigabytes" \
    --json "$out/checkpoint.json"

if ((${#failed[@]})); then
    printf 'FAILED: %s\n' "${failed[@]}"
    exit 1
fi
echo "Every part ran and passed its checks. The benchmarks' figures are in $out."
