# yaml-language-server: $schema=schema.json
# Four GPUs: two share each prompt, and two generate answers. Short follow-up turns stay on decode.
version: 1
models:
  - name: llama-8b
    checkpoint: meta-llama/Llama-3.1-8B-Instruct
    device: cuda
    prefill: {tp: 2}
    decode: {replicas: 2}
    transfer: {local_prefill_below: 128}
