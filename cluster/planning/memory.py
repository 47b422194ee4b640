"""What each rank of a replica keeps in memory. Weights and KV per token are exact; the room for KV is an estimate."""

from dataclasses import dataclass
from functools import cached_property

from shardline.cluster.planning.gpus import GpuType
from shardline.models.config import ModelConfig
from shardline.models.decoder import Decoder
from shardline.models.sharding import Shard
from shardline.models.weights import NUMPY_DTYPES
from shardline.workers.settings import ReplicaSettings

RESERVED_BYTES = 2_500_000_000
"""A GPU rank's CUDA context, activations, logits and graphs, at Llama-3.1-8B's shapes."""


@dataclass(frozen=True)
class RankMemory:
    shard: Shard
    element_bytes: int

    @cached_property
    def weight_bytes(self) -> int:
        return Decoder(self.shard).num_parameters * self.element_bytes

    @property
    def kv_bytes_per_token(self) -> int:
        return self.shard.kv_elements_per_token * self.element_bytes


class ReplicaMemory:
    """`gpu` is None on CPUs, where the room for KV depends on the host."""

    def __init__(self, config: ModelConfig, settings: ReplicaSettings, gpu: GpuType | None) -> None:
        element_bytes = NUMPY_DTYPES[settings.compute_dtype(config)].itemsize
        self.settings = settings
        self.ranks = [RankMemory(Shard.of(config, mapping), element_bytes) for mapping in settings.layout.ranks()]
        self.usable_bytes = int(gpu.memory * settings.gpus_per_rank * settings.gpu_memory_fraction) if gpu else None

    @cached_property
    def kv_tokens(self) -> int | None:
        """What the fullest rank has room for, up to twice what the running requests could use."""
        settings, room = self.settings, self._room()
        if room is None and settings.max_kv_tokens is None:
            return None
        context = settings.max_seq_len or self.ranks[0].shard.config.max_positions
        wanted = settings.max_kv_tokens or 2 * settings.num_slots * (context + settings.block_size)
        return min(wanted, wanted if room is None else room) // settings.block_size * settings.block_size

    def shortfall(self) -> str | None:
        """Why the replica does not fit, if it does not."""
        settings, room = self.settings, self._room()
        needed = settings.max_kv_tokens or settings.max_seq_len or settings.block_size
        if room is None or self.usable_bytes is None or room >= needed:
            return None
        most = max(rank.weight_bytes + needed * rank.kv_bytes_per_token for rank in self.ranks) + RESERVED_BYTES
        return (
            f"A rank needs about {most / 1e9:.1f} GB for its weights, working memory and {needed:,} tokens of KV, "
            f"and may fill {self.usable_bytes / 1e9:.1f} GB."
        )

    def _room(self) -> int | None:
        """Tokens, in whole blocks."""
        if self.usable_bytes is None:
            return None
        free, block_size = self.usable_bytes - RESERVED_BYTES, self.settings.block_size
        tokens = min((free - rank.weight_bytes) // rank.kv_bytes_per_token for rank in self.ranks)
        return max(tokens, 0) // block_size * block_size
