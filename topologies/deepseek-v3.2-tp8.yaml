# yaml-language-server: $schema=schema.json
# DeepSeek-V3.2 in its published FP8, on eight H200s of one host. Each GPU holds 32 whole experts of every layer. It also
# holds all attention heads, and attends for its own requests only, so the eight caches add up.
# Without `data_parallel_attention` a single prompt is computed sooner, but every GPU keeps a copy of the same cache.
# The model is published with no Jinja template. To serve chat, give one as `chat_template`.
version: 1
models:
  - name: deepseek-v3.2
    checkpoint: deepseek-ai/DeepSeek-V3.2
    device: cuda
    workers: {tp: 8, expert_parallel: true, data_parallel_attention: true}
