#!/usr/bin/env bash
# Build an environment with the oldest torch and Triton that are supported, and only the packages
# that training and fp8 need. `make test-oldest` uses it. It needs micromamba, as conda-forge has a small
# CPU build of that torch.
#
#   scripts/oldest_env.sh [DIR]      # default: .venv-oldest
set -euo pipefail

folder=$(realpath -m "${1:-.venv-oldest}")
[[ -x $folder/bin/pip ]] || micromamba create --yes --quiet --prefix "$folder" \
    --channel conda-forge python=3.11 pip "pytorch=2.10.0=cpu_generic*"
install=("$folder/bin/python" -m pip install --quiet --no-compile)
"${install[@]}" numpy "omegaconf>=2.4,<2.5" pyyaml msgspec xxhash rich \
    "triton==3.6.*" "torchao==0.16.*" pytest pytest-timeout pytest-xdist
"${install[@]}" --no-deps "tokenizers<1"  # It would bring the hub's client.
echo "The oldest torch is in $folder"
