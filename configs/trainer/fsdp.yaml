# FSDP2: shards the optimiser's state, the gradients and the weights. Add it to any task as a second --config.
# It uses every GPU that there is. On a CPU, choose the number of processes with --trainer.devices.

trainer:
  strategy:
    class_path: lightning.pytorch.strategies.ModelParallelStrategy
