# Every key of version 1. Never edit this file: later releases must keep reading it as it is.
version: 1
gateways: 2
models:
  - name: chat
    checkpoint: HuggingFaceTB/SmolLM2-135M-Instruct
    revision: main
    device: auto
    max_seq_len: 4096
    prefill: {replicas: 1, tp: 3}
    decode: {replicas: 2, tp: 1, pp: 2}
    kv_cache: {block_size: 16, max_tokens: 16384}
    transfer: {transport: host, timeout_s: 12.5, local_prefill_below: 64, min_bandwidth_gbps: 0.5}
  - name: sized
    checkpoint: ./checkpoints/small
    weights: random
    device: cuda
    dtype: float16
    max_seq_len: 8192
    gpu_memory_fraction: 0.8
    workers:
      replicas: 2
      tp: 2
      pp: 3
      gpus_per_rank: 0.5
      max_running: 48
      max_step_tokens: 512
    kv_cache:
      block_size: 32
      max_tokens: 65536
      prefix_cache: false
