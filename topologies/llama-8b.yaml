# yaml-language-server: $schema=schema.json
# Llama 3.1 8B on one GPU. The model is gated: accept its terms on the Hub, then run `hf auth login`.
version: 1
models:
  - name: llama-8b
    checkpoint: meta-llama/Llama-3.1-8B-Instruct
    device: cuda
