#!/usr/bin/env bash
# Build a virtual environment that holds the classic OLMo trainer, for the tests that compare
# with it. It cannot share ours, because it pins an old ai2-olmo-core. Safe to run again.
#
#   scripts/classic_env.sh [DIR]      # default: .venv-classic
#   OLMO_CLASSIC_PYTHON=DIR/bin/python make test-slow
set -euo pipefail

folder=${1:-.venv-classic}
packages=("ai2-olmo==0.6.0" "pyarrow==21.*" datasets scikit-learn torchmetrics wandb msgspec)
stamp=$folder/installed.txt

if [[ -f $stamp && $(<"$stamp") == "${packages[*]}" ]]; then
    echo "Classic OLMo is already in $folder"
    exit
fi
[[ -x $folder/bin/pip ]] || "${PYTHON:-python3}" -m venv "$folder"
# torch goes first, so that nothing below picks another version.
"$folder/bin/pip" install --quiet --no-compile torch==2.13.0
"$folder/bin/pip" install --quiet --no-compile torch==2.13.0 "${packages[@]}"
# Compile only what is used: all of it takes minutes, and none of it makes every test slow.
PYTHONDONTWRITEBYTECODE= "$folder/bin/python" -c "import olmo.train, torch._dynamo"
echo "${packages[*]}" >"$stamp"
echo "Classic OLMo is in $folder"
