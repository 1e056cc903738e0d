# A whole model on every device. Add it to any task: --config configs/sft.yaml --config configs/trainer/ddp.yaml
# It uses every GPU that there is. On a CPU, choose the number of processes with --trainer.devices.

trainer:
  strategy: ddp
