#!/usr/bin/env bash
# Usage: data_prep/weekend.sh ROOT [options of `vlm-merger data prepare`]
# Checks the data of study/weekend under ROOT, and writes data/stage1 and data/weekend. download.sh fetches it.
set -euo pipefail
PATH=$(dirname "$0")/../.venv/bin:$PATH
OUT=data/stage1 "$(dirname "$0")/stage1.sh" "$@"
exec vlm-merger data prepare weekend --root "$1" --out data/weekend "${@:2}"
