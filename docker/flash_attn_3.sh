#!/usr/bin/env bash
# Builds and installs flash-attn 3 from one commit, with only the kernels that training calls.
#
#   docker/flash_attn_3.sh REPOSITORY COMMIT      # An empty COMMIT installs nothing.

set -euo pipefail

repository=$1 commit=$2
[[ -n $commit ]] || exit 0
if ! command -v git >/dev/null; then
    apt-get update
    apt-get install --yes --no-install-recommends git
    rm -rf /var/lib/apt/lists/*
fi

sources=$(mktemp --directory)
trap 'rm -rf "$sources"' EXIT
git -C "$sources" init --quiet
git -C "$sources" fetch --quiet --depth=1 "$repository" "$commit"
git -C "$sources" checkout --quiet FETCH_HEAD  # Its setup.py fetches CUTLASS.

for unused in SM80 FP8 SPLIT PAGEDKV APPENDKV SOFTCAP HDIMDIFF64 HDIMDIFF192; do
    export "FLASH_ATTENTION_DISABLE_$unused=TRUE"
done
FLASH_ATTENTION_FORCE_BUILD=TRUE bash "$(dirname "$0")/install.sh" --no-build-isolation "$sources/hopper"
