#!/usr/bin/env bash
# Usage: data_prep/stage1.sh ROOT [options of `vlm-merger data prepare`]
# Checks LLaVA-558K under ROOT, and writes data/stage1 (or $OUT). download.sh fetches it.
set -euo pipefail
PATH=$(dirname "$0")/../.venv/bin:$PATH
exec vlm-merger data prepare llava-558k --root "${1:?give the folder of the downloads}" --out "${OUT:-data/stage1}" "${@:2}"
