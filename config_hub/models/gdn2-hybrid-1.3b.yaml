# The shape of NVlabs' GDN2 hybrid.
block_size: 4096
vocab_size: 32000
n_layer: 18
n_embd: 2304
n_head: 18
delta_key_heads: 16
intermediate_size: 6784
layer_types: [gdn2, sliding_attention]
sliding_window_size: 2048
