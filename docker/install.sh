#!/usr/bin/env bash
# Runs `pip install ARGUMENTS` so that it cannot replace the base image's torch, which is built
# for that image's CUDA or ROCm. A package that wants another one fails the build.

set -euo pipefail

python=${PYTHON:-python3}
pins=$(mktemp)
trap 'rm -f "$pins"' EXIT

# torchao may be replaced: fp8 uses only its Python.
"$python" -m pip list --format=freeze --exclude torchao \
    | grep -Ei '^(torch[a-z]*|[a-z_-]*triton[a-z_-]*)==' >"$pins" || true
if ! grep -qi '^torch==' "$pins"; then
    echo "$python has no torch. Use a base image that has torch 2.10 to 2.13." >&2
    exit 1
fi
"$python" -m pip install --no-cache-dir --constraint "$pins" "$@"
