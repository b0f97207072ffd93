# Three GDN layers to one of full attention. The vocabulary is SmolLM2's.
block_size: 4096
vocab_size: 49152
n_layer: 12
n_embd: 768
n_head: 6
intermediate_size: 2048
tie_embeddings: true
n_query_groups: 2
layer_types: [gdn, gdn, gdn, attention]
