# A learned prefix in the attention layers, and a scale and a bias on every linear layer.
method: adapter_v2
adapter_prompt_length: 10
adapter_start_layer: 2
train:
  epochs: 3
