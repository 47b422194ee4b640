# yaml-language-server: $schema=schema.json
# DeepSeek-V3.2 in its published FP8, on eight H200s of one host. Each GPU holds 32 whole experts of every layer and 16
# attention heads. Each also holds the whole latent cache, which all heads share.
# The model is published with no Jinja template. To serve chat, give one as `chat_template`.
version: 1
models:
  - name: deepseek-v3.2
    checkpoint: deepseek-ai/DeepSeek-V3.2
    device: cuda
    workers: {tp: 8, expert_parallel: true}
