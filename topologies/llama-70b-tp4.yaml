# yaml-language-server: $schema=schema.json
# Llama 3.1 70B on four 80 GB GPUs of one host. The model is gated: accept its terms, then run `hf auth login`.
version: 1
models:
  - name: llama-70b
    checkpoint: meta-llama/Llama-3.1-70B-Instruct
    device: cuda
    workers: {tp: 4}
