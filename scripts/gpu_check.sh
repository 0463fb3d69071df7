#!/usr/bin/env bash
# Check the GPU path on one GPU within 10 minutes, the most telling parts first. It runs from a bare
# checkout, and uses no network.
#
#   scripts/gpu_check.sh [DIR]      # logs, JSON and a profile go to DIR; default: runs/gpu-check
#
# A part that fails or overruns its time is reported, and the others still run.
#   PYTHON      names the interpreter.
#   WHEELS      is a folder of wheels that the image lacks. They are unpacked under DIR.
#   PARTS       picks some of: kernels verify profile throughput checkpoint tests.
#   DEVICE=cpu  runs the same parts with no GPU, at toy sizes.
set -euo pipefail

out=$(realpath -m "${1:-runs/gpu-check}")
wheels=${WHEELS:+$(realpath "$WHEELS")}
cd "$(dirname "$0")/.."
python=${PYTHON:-$([[ -x .venv/bin/python ]] && echo .venv/bin/python || echo python3)}
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
mkdir -p "$out"
export PYTHONPATH=$PWD:$out/site${PYTHONPATH:+:$PYTHONPATH} PYTHONUNBUFFERED=1
export OLMO_RESUME_COMPILE_CACHE=$scratch/compiled

if [[ -n $wheels ]]; then
    "$python" -m pip install --quiet --no-index --no-deps --upgrade --target "$out/site" "$wheels"/*.whl
fi
"$python" - <<'END' || exit 2
import os, sys
from importlib.util import find_spec

needed = "torch numpy omegaconf yaml msgspec zstandard xxhash rich jinja2 tokenizers pytest"
if missing := [name.replace("yaml", "pyyaml") for name in needed.split() if not find_spec(name)]:
    sys.exit(f"Run `pip install {' '.join(missing)}`, or name a folder of those wheels in WHEELS.")
import torch

if os.environ.get("DEVICE") != "cpu" and not torch.cuda.is_available():
    sys.exit(f"{sys.executable} sees no GPU. Install torch for CUDA or ROCm, or set PYTHON.")
END

tuned=(configs/tiny.yaml "--data.paths=\${path.glob:'$scratch/data/tiny/*.npy'}" --precision=amp_bf16
    --fused_loss=true --compile={} --model.flash_attention=true --evaluators=[])
if [[ ${DEVICE:-} == cpu ]]; then
    export CUDA_VISIBLE_DEVICES="" HIP_VISIBLE_DEVICES=""
    kernels=(tests/kernels/test_interpreted.py -k twins) workload=(tiny --eager) gigabytes=0.02
    # g++ would take most of the time.
    tests=(-m "not gpu and not slow" tests/gpu) small=(--compile=null) large=(--compile=null)
else
    first=${CUDA_VISIBLE_DEVICES:-0}
    export CUDA_VISIBLE_DEVICES=${first%%,*}
    kernels=(tests/gpu/test_kernels.py) workload=(gpu) gigabytes=1
    tests=(-m gpu --ignore tests/gpu/test_kernels.py)
    small=(--model.d_model=256 --model.mlp_hidden_size=1024 --model.max_sequence_length=1024)
    large=(--model.d_model=2048 --model.n_heads=16 --model.mlp_hidden_size=16384 --model.n_layers=4
        --model.max_sequence_length=2048 --model.embedding_size=100352
        --global_train_batch_size=8 --device_train_microbatch_size=4)
fi
cases=(bare)
if "$python" -c "import importlib.util as u, sys; sys.exit(not u.find_spec('olmo_core'))"; then
    cases+=(core)
else
    echo "ai2-olmo-core is not installed, and is left out of the benchmarks."
fi
failed=() skipped=()

# part NAME SECONDS MODULE ARGUMENTS...: it gets those seconds, or what is left of the ten minutes.
part() {
    local name=$1 limit=$2 left=$((590 - SECONDS)) began=$SECONDS code=0
    shift 2
    [[ " ${PARTS:-$name} " == *" $name "* ]] || return 0
    if ((left < 20)); then
        skipped+=("$name")
        return
    fi
    echo "== $name"
    timeout --kill-after=5 $((limit < left ? limit : left)) "$python" -m "$@" 2>&1 | tee "$out/$name.log" || code=$?
    echo "== $name took $((SECONDS - began)) s"
    case $code in
        0) ;;
        124 | 137) if ((limit <= left)); then failed+=("$name (over its $limit s)"); else skipped+=("$name"); fi ;;
        *) failed+=("$name (exit $code)") ;;
    esac
}

"$python" -m olmo_resume init --data-only "$scratch" >"$out/data.log"
part kernels 75 pytest -q -p no:cacheprovider "${kernels[@]}"
part verify 270 olmo_resume verify "${tuned[@]}" "${small[@]}" --nproc 1 --steps 8 \
    --output "$out/verify.json"
part profile 75 olmo_resume.train "${tuned[@]}" "${large[@]}" --save_folder="$scratch/profiled" \
    --torch_profiling --stop_at=8 --no_pre_train_checkpoint
[[ ! -d $scratch/profiled/profiler ]] || cp -r "$scratch/profiled/profiler" "$out/"
part throughput 200 benchmarks.throughput --ranks 1 --workload "${workload[@]}" \
    --cases "${cases[@]}" --rounds 5 --json "$out/throughput.json"
part checkpoint 75 benchmarks.checkpoint --ranks 1 --rounds 2 --only save --gigabytes "$gigabytes" \
    --json "$out/checkpoint.json"
part tests 300 pytest -q -p no:cacheprovider "${tests[@]}"

if ((${#skipped[@]})); then
    echo "NOT FINISHED in the ten minutes. For those, run again with PARTS=\"${skipped[*]}\"."
fi
if ((${#failed[@]})); then
    printf 'FAILED: %s\n' "${failed[@]}"
    exit 1
fi
echo "Every part that finished passed its checks. The figures and the profile are in $out."
