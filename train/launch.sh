#!/usr/bin/env bash
# Usage: train/launch.sh [lm] CONFIG [key=value ...]      with `lm`, it runs `vlm-merger lm train`
#
# NPROC        processes on this node; the default is one for each GPU, or one without a GPU
# NNODES       nodes; above 1, also set NODE_RANK and MASTER_ADDR, and run the same command on each
# MASTER_PORT  default 29500
set -euo pipefail

python=${PYTHON:-$(dirname "$0")/../.venv/bin/python}
command -v "$python" >/dev/null || python=python3
nproc=${NPROC:-$("$python" -c 'import torch; print(torch.cuda.device_count() or 1)')}
nnodes=${NNODES:-1}
action=(train)
[[ ${1:-} != lm ]] || { action=(lm train) && shift; }

if ((nnodes > 1)); then
  where=(--nnodes "$nnodes" --node-rank "${NODE_RANK:?set it to the number of this node, from 0}"
    --master-addr "${MASTER_ADDR:?set it to the address of node 0}" --master-port "${MASTER_PORT:-29500}")
elif ((nproc > 1)); then
  where=(--rdzv-backend c10d --rdzv-endpoint "127.0.0.1:${MASTER_PORT:-0}" --local-addr 127.0.0.1)
else
  exec "$python" -m vlm_merger "${action[@]}" "$@"
fi
exec "$python" -m vlm_merger.engine.launcher "${where[@]}" --nproc-per-node "$nproc" -m vlm_merger "${action[@]}" "$@"
