# GDN layers only, at the size of gdn2-1.3b.
block_size: 4096
vocab_size: 32000
n_layer: 18
n_embd: 2304
n_head: 18
delta_key_heads: 16
intermediate_size: 7040
layer_types: [gdn]
