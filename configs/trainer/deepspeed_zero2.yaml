# Shards the optimiser's state and the gradients. Add it to any task as a second --config.
# It uses every GPU that there is. On a CPU, choose the number of processes with --trainer.devices.
# To move the shards from the GPUs to host memory: --trainer.strategy.offload_optimizer true

trainer:
  strategy:
    class_path: lightning.pytorch.strategies.DeepSpeedStrategy
    init_args:
      stage: 2
      offload_optimizer: false
