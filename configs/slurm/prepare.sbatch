#!/usr/bin/env bash
# Fills a cache that all nodes share, on machines without GPUs. Each task of the array takes its own part:
#
#     sbatch configs/slurm/prepare.sbatch --config configs/pretrain.yaml --data.cache_dir /shared/cache
#
#SBATCH --job-name=lightning-llm-prepare
#SBATCH --array=0-7
#SBATCH --cpus-per-task=16
#SBATCH --mem-per-cpu=4G
#SBATCH --time=12:00:00
#SBATCH --requeue
set -euo pipefail

exec lightning-llm prepare --processes "$SLURM_CPUS_PER_TASK" "$@"
