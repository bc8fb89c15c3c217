#!/usr/bin/env bash
# Usage: data_prep/stage2.sh ROOT [options of `vlm-merger data prepare`]
# Checks LLaVA-NeXT, M4-Instruct and LLaVA-Video under ROOT, and writes data/stage2 (or $OUT). download.sh fetches them.
set -euo pipefail
PATH=$(dirname "$0")/../.venv/bin:$PATH
exec vlm-merger data prepare instructions-1.4m --root "${1:?give the folder of the downloads}" --out "${OUT:-data/stage2}" "${@:2}"
