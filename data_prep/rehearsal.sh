#!/usr/bin/env bash
# Usage: data_prep/rehearsal.sh ROOT [options of `vlm-merger data prepare`]
# Checks whatever part of stage 2's data is under ROOT, and writes data/rehearsal (or $OUT). download.sh fetches a part.
# Most rows name media that are not in that part. The report counts them.
set -euo pipefail
PATH=$(dirname "$0")/../.venv/bin:$PATH
exec vlm-merger data prepare rehearsal --root "${1:?give the folder of the downloads}" --min-kept 0 \
  --out "${OUT:-data/rehearsal}" "${@:2}"
