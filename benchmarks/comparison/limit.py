"""Calculates the most that an H100 could do on a row: the time to read each token's KV, plus that of the matmuls."""

import numpy as np

from shardline.cluster.bench.workload import Workload
from shardline.models.checkpoint.checkpoint import Checkpoint
from shardline.models.config import ModelConfig

BYTES_PER_SECOND = 3.0e12
FLOPS = {2: 798e12, 1: 1530e12}
"""The best that one large product reaches on the card, by the bytes in an element."""


def limit_tokens_per_second(checkpoint: Checkpoint, row: Workload, is_fp8: bool) -> float | None:
    """Returns output tokens a second, if all prompts were computed in one step and all answers side by side.

    It is None for packed weights and for layers of other kinds, which this sum would get wrong.
    """
    config = checkpoint.config
    if checkpoint.quantization.stored or config.delta_net or config.mamba or config.latent or config.full_heads:
        return None
    element_bytes = 1 if is_fp8 else 2
    prefill = _layers_seconds(config, row.requests * row.input_tokens, element_bytes)
    decode = _layers_seconds(config, row.requests, element_bytes)
    head = _matmul_seconds(config.vocab_size * config.hidden_size, row.requests, 2)

    # This is the number of keys that the token at each position sees, summed over the layers.
    seen = np.arange(1.0, row.input_tokens + row.output_tokens)
    keys = seen * config.num_layers
    if window := config.window:
        keys -= np.maximum(seen - window.size, 0) * len(window.layers)
    attention = 4 * keys[: row.input_tokens].sum() * config.num_heads * config.head_size / FLOPS[2]
    kv_bytes = 2 * keys[row.input_tokens :].sum() * config.num_kv_heads * config.head_size * element_bytes

    seconds = prefill + (row.output_tokens - 1) * decode + row.output_tokens * head
    seconds += row.requests * (attention + kv_bytes / BYTES_PER_SECOND)
    return row.requests * row.output_tokens / seconds


def _layers_seconds(config: ModelConfig, tokens: int, element_bytes: int) -> float:
    experts = config.experts
    num_mixtures = len(experts.layers) if experts else 0
    attention = 2 * (config.num_heads + config.num_kv_heads) * config.head_size * config.num_layers
    mlps = 3 * config.intermediate_size * (config.num_layers - num_mixtures)
    seconds = _matmul_seconds((attention + mlps) * config.hidden_size, tokens, element_bytes)
    if experts:  # Routing is taken to be even, and only the experts that some token chooses are read.
        chosen = experts.per_token / experts.count
        used = 1 - (1 - chosen) ** tokens
        parameters = 3 * experts.intermediate_size * config.hidden_size * experts.count * num_mixtures
        seconds += _matmul_seconds(used * parameters, tokens * chosen / used, element_bytes)
    return seconds


def _matmul_seconds(parameters: float, rows: float, element_bytes: int) -> float:
    return parameters * max(element_bytes / BYTES_PER_SECOND, 2 * rows / FLOPS[element_bytes])
