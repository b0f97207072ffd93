# A small GDN2 hybrid from random weights. Give it plain text with --data.
model: gdn2-hybrid-tiny
method: full
train:
  max_steps: 200
  max_seq_length: 128
eval:
  interval: 50
