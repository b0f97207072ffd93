# GDN2 and sliding-window attention in turn. The vocabulary is SmolLM2's.
block_size: 4096
vocab_size: 49152
n_layer: 12
n_embd: 768
n_head: 6
intermediate_size: 2048
tie_embeddings: true
layer_types: [gdn2, sliding_attention]
sliding_window_size: 1024
