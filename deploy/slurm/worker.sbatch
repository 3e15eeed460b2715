#!/bin/bash
# One reelq worker, which gives its GPUs back when the queue is empty. See docs/guides/slurm.md.
#
#   sbatch --gpus-per-node=8 worker.sbatch nvidia/Cosmos3-Nano --replicas 8
#
#SBATCH --job-name=reelq
#SBATCH --nodes=1
#SBATCH --gpus-per-node=1
#SBATCH --cpus-per-gpu=8
#SBATCH --mem-per-gpu=96G
#SBATCH --time=04:00:00
#SBATCH --signal=B:TERM@60
#SBATCH --requeue
set -euo pipefail

# A job keeps its id when Slurm requeues it, and so the worker keeps its name. With exec, Slurm's
# signals reach the worker and not this shell.
exec reelq worker --name "slurm-$SLURM_JOB_ID" --exit-when-idle 300 "$@"
