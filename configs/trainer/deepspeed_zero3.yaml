# Shards the optimiser's state, the gradients and the weights. Add it to any task as a second --config.
# It uses every GPU that there is. On a CPU, choose the number of processes with --trainer.devices.
# To move the shards from the GPUs to host memory: --trainer.strategy.offload_optimizer true
# and for the weights too: --trainer.strategy.offload_parameters true

trainer:
  strategy:
    class_path: lightning.pytorch.strategies.DeepSpeedStrategy
    init_args:
      stage: 3
      offload_optimizer: false
      offload_parameters: false
