# yaml-language-server: $schema=../topologies/schema.json
# For overload.py: Llama-3.1-8B's shapes, with prefill and decode sharing one 80 GB card.
version: 1
models:
  - name: llama-8b
    checkpoint: ./llama-3.1-8b
    weights: random
    device: cuda
    max_seq_len: 8192
    prefill: {gpus_per_rank: 0.4}
    decode: {gpus_per_rank: 0.6}
