#!/usr/bin/env bash
# Trains on several nodes, and survives its time limit and pre-emption:
#
#     sbatch configs/slurm/fit.sbatch --config configs/pretrain.yaml
#
# Submit it with lightning-llm on your PATH, from a folder that all nodes share. Options before the script's name
# override those below. There must be one task for each GPU.
#
#SBATCH --job-name=lightning-llm
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=8
# All of each node's memory. Unasked, many clusters give a job only 2 GB a core.
#SBATCH --mem=0
#SBATCH --time=24:00:00
# Five minutes before the limit the run saves, and puts itself back in the queue.
#SBATCH --signal=USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

# Each node may keep its cache on its own disk. %n stands for its name.
cache=${LIGHTNING_LLM_CACHE:-$HOME/.cache/lightning_llm}

srun --kill-on-bad-exit --cpus-per-task "$SLURM_CPUS_PER_TASK" \
  bash -c 'LIGHTNING_LLM_CACHE=${0//%n/$SLURMD_NODENAME} exec lightning-llm fit "$@"' "$cache" "$@" \
  --trainer.num_nodes "$SLURM_NNODES" --trainer.devices "$SLURM_NTASKS_PER_NODE"
