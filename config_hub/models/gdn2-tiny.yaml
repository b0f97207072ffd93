# GDN2 layers only. The vocabulary is SmolLM2's.
block_size: 2048
vocab_size: 49152
n_layer: 4
n_embd: 128
n_head: 4
intermediate_size: 384
tie_embeddings: true
layer_types: [gdn2]
