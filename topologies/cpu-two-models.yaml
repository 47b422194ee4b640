# yaml-language-server: $schema=schema.json
# Two models behind one endpoint, with no GPU. A request's "model" picks between them.
version: 1
models:
  - &smol
    name: chat
    checkpoint: HuggingFaceTB/SmolLM2-135M-Instruct
    device: cpu
    max_seq_len: 1024
    workers: {replicas: 2}
    kv_cache: {max_tokens: 8192}
  - <<: *smol
    name: chat-long
    max_seq_len: 8192
    workers: {tp: 2}
