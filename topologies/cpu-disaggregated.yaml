# yaml-language-server: $schema=schema.json
# Prefill and decode apart, with different layouts and no GPU.
version: 1
models:
  - name: chat
    checkpoint: HuggingFaceTB/SmolLM2-135M-Instruct
    device: cpu
    max_seq_len: 2048
    prefill: {tp: 2}
    decode: {replicas: 2}
    kv_cache: {max_tokens: 8192}
