"""The row of the kernel table that runs a mixer or an indexer only as far as writing its cache."""

from collections.abc import Mapping

from shardline.workers.backends.cuda.graph.draft_trace import caching_operation
from shardline.workers.backends.cuda.graph.ir import Operation
from shardline.workers.backends.cuda.graph.launch import KernelChoice, Launch, Target
from shardline.workers.backends.cuda.kernels.attention.launch import PagedCacheWrite
from shardline.workers.backends.cuda.kernels.indexer.launch import IndexerCacheWrite
from shardline.workers.backends.cuda.kernels.latent.launch import LatentCacheWrite

ROWS: Mapping[str, KernelChoice] = {
    "attention": PagedCacheWrite,
    "latent_attention": LatentCacheWrite,
    "select_tokens": IndexerCacheWrite,
    "select_blocks": IndexerCacheWrite,
}


class CacheWrite:
    name = "cache write"

    @staticmethod
    def refusal(operation: Operation, target: Target, num_tokens: int) -> str | None:
        whole = caching_operation(operation)
        return ROWS[whole.name].refusal(whole, target, num_tokens)

    @staticmethod
    def lower(operation: Operation, target: Target, num_tokens: int) -> list[Launch]:
        whole = caching_operation(operation)
        return ROWS[whole.name].lower(whole, target, num_tokens)
