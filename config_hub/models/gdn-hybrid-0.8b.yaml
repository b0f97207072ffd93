# The shape of Qwen3.5-0.8B.
block_size: 262144
vocab_size: 248320
n_layer: 24
n_embd: 1024
layer_types: [gdn, gdn, gdn, attention]
tie_embeddings: true
norm_eps: 1.0e-6
norm_unit_offset: true
n_head: 8
n_query_groups: 2
head_size: 256
attn_output_gate: true
norm_qk: head
rope_base: 10000000
rotary_percentage: 0.25
delta_key_heads: 16
delta_key_size: 128
intermediate_size: 3584
