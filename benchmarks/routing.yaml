# yaml-language-server: $schema=../topologies/schema.json
# For routing.py: two replicas behind the router, and two that the benchmark takes in turn. They share one 80 GB card.
version: 1
models:
  - &model
    name: routed
    checkpoint: ./llama-3.2-3b
    weights: random
    device: cuda
    max_seq_len: 8192
    kv_cache: {max_tokens: 65536}
    workers: {replicas: 2, gpus_per_rank: 0.25, max_running: 64, max_step_tokens: 1024}
  - <<: *model
    name: first
    workers: &one {gpus_per_rank: 0.25, max_running: 64, max_step_tokens: 1024}
  - <<: *model
    name: second
    workers: *one
