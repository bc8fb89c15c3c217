#!/usr/bin/env bash
# From the checkout: sbatch train/slurm.sh [lm] CONFIG [key=value ...]
# Ten minutes before the time limit the run saves and leaves. The same command resumes it.
#SBATCH --job-name=vlm-merger
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=64
#SBATCH --mem=0
#SBATCH --time=24:00:00
#SBATCH --signal=USR1@600
set -euo pipefail

MASTER_ADDR=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
export MASTER_ADDR NNODES=$SLURM_JOB_NUM_NODES MASTER_PORT=${MASTER_PORT:-29500}
# sbatch runs a copy of this file from elsewhere, so launch.sh is found from the folder of submission.
# Slurm 22.05 to 23.11 does not pass the cores on to srun by itself.
srun --kill-on-bad-exit=1 --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" \
  bash -c 'NODE_RANK=$SLURM_NODEID exec "$0" "$@"' "$SLURM_SUBMIT_DIR/train/launch.sh" "$@"
