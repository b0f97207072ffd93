# For long examples, or a model that barely fits.
method: lora
lora_r: 8
activation_checkpointing: true
train:
  global_batch_size: 16
  micro_batch_size: 1
