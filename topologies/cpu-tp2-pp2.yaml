# yaml-language-server: $schema=schema.json
# Tensor and pipeline parallelism with no GPU: four ranks on one machine.
version: 1
models:
  - name: chat
    checkpoint: HuggingFaceTB/SmolLM2-135M-Instruct
    device: cpu
    max_seq_len: 2048
    workers: {tp: 2, pp: 2}
    kv_cache: {max_tokens: 8192}
