# yaml-language-server: $schema=schema.json
# Llama 3.1 405B on two hosts with eight 80 GB GPUs each. A stage stays on one host, so the all-reduces never cross
# the network. Start Ray on both hosts, and give its address to `shardline serve` with --address.
# The model is gated: accept its terms, then run `hf auth login` on both hosts.
version: 1
gateways: 2
models:
  - name: llama-405b
    checkpoint: meta-llama/Llama-3.1-405B-Instruct
    device: cuda
    workers: {tp: 8, pp: 2}
