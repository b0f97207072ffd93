# The shape of NVlabs' recurrent GDN2 model.
block_size: 4096
vocab_size: 32000
n_layer: 18
n_embd: 2304
n_head: 18
delta_key_heads: 16
intermediate_size: 6208
layer_types: [gdn2]
