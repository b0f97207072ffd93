# Every weight, shared out over four devices.
method: full
devices: 4
strategy: fsdp
activation_checkpointing: true
train:
  epochs: 2
  global_batch_size: 64
