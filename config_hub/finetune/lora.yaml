# LoRA on every linear layer but the head: the defaults, written out.
method: lora
lora_r: 16
lora_alpha: 32
lr: 1e-3
train:
  epochs: 3
  global_batch_size: 8
