"""What each rank of a replica keeps in memory. Weights and KV per token are exact; the room for KV is an estimate."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from shardline.cluster.planning.gpus import GpuType
from shardline.models.arrays import ELEMENT_BYTES, round_up
from shardline.models.checkpoint.checkpoint import Checkpoint
from shardline.models.config import ModelConfig
from shardline.models.errors import InputError
from shardline.models.families.towers.spec import Vision
from shardline.models.nn.cache_groups import caches_of
from shardline.models.nn.cache_spec import CacheSpec, PagedSpec, StateSpec
from shardline.models.nn.decoder import Decoder
from shardline.models.nn.layers import Linear
from shardline.models.nn.network import Network, count_parameters, network_of, tower_of
from shardline.models.nn.tower import Tower
from shardline.models.quantization.declaration import Declaration
from shardline.models.quantization.formats import NUMPY_DTYPES, Dense
from shardline.models.quantization.policy import (
    Formats,
    StoredFormats,
    expected_formats,
    formats_on_gpu,
    round_draft_logits,
    weight_bytes,
)
from shardline.models.sharding import ModelShard
from shardline.workers.kv_cache.dtype import kv_dtype_of
from shardline.workers.kv_cache.geometry import CacheGeometry
from shardline.workers.kv_cache.layout import STATE_DTYPE
from shardline.workers.kv_cache.sizing import (
    CacheSize,
    bytes_per_input,
    bytes_per_token,
    size_cache,
    token_step,
    tokens_for_context,
)
from shardline.workers.settings import ReplicaSettings

ID_BYTES = 4
RESERVED_BYTES = 2_500_000_000
"""A GPU rank's CUDA context, activations, logits and graphs, at Llama-3.1-8B's shapes."""
TOWER_BUFFERS = 12
"""About how many vectors of its hidden size a tower keeps for each patch, beside its outputs and its MLP's."""


@dataclass(frozen=True)
class RankMemory:
    shard: ModelShard
    element_bytes: int
    kv_element_bytes: int
    settings: ReplicaSettings
    stored_formats: StoredFormats
    """The formats that the config gives its weights."""
    vision: Vision | None

    @cached_property
    def network(self) -> Network:
        network = network_of(self.shard)
        if self.settings.rounds_draft_logits:
            round_draft_logits(network, self.stored_formats)
        return network

    @cached_property
    def formats(self) -> Formats:
        dtype = self.settings.compute_dtype(self.shard.config)
        if self.settings.device == "cpu":
            return dict.fromkeys(self.network.weights(), Dense(dtype))
        return formats_on_gpu(self.network, dtype, self.settings.quantization, self.stored_formats)

    @cached_property
    def weight_bytes(self) -> int:
        of_tower = count_parameters(self._tower) * self.element_bytes if self._tower else 0
        return weight_bytes(self.shard, self.formats) + self.host_bytes * (self.settings.device == "cpu") + of_tower

    @property
    def tower_working_bytes(self) -> int:
        """The size of the cache of a tower's outputs, and an estimate of its activations for the largest picture."""
        if self._tower is None or (media := self.shard.config.media) is None:
            return 0
        tower, num_patches = self._tower.shard.config, media.max_length * self._tower.vision.merge**2
        per_patch = (TOWER_BUFFERS + 2 * media.num_parts) * tower.hidden_size + 2 * tower.intermediate_size
        return (media.cache_size(self.shard.config.hidden_size) + num_patches * per_patch) * self.element_bytes

    @property
    def latent_working_bytes(self) -> int:
        """Latent attention keeps a widened query and result for each head."""
        config = self.shard.config
        if (latent := config.latent) is None:
            return 0
        widths = config.head_size + latent.value_size + 2 * latent.kv_rank + latent.rope_size
        return self.settings.step_tokens * len(self.shard.heads) * widths * ELEMENT_BYTES

    @cached_property
    def adapter_room_bytes(self) -> int:
        """The room that a GPU takes at start for the adapters that it will load while serving, without padding."""
        if (lora := self.settings.lora) is None or not isinstance(self.network, Decoder):
            return 0
        linears = (part for block in self.network.blocks for part in block.parts() if isinstance(part, Linear))
        axes = (axis for linear in linears for source in linear.weight.sources for axis in source.axes)
        return lora.max_loaded * lora.max_rank * sum(map(self.shard.width, axes)) * ELEMENT_BYTES

    @property
    def lookup_bytes(self) -> int:
        """The size of the requests' tokens that a GPU keeps, to look guesses up in."""
        width = self.settings.lookup_width(self.shard.config) if self.shard.mapping.is_last_stage else 0
        return self.settings.num_slots * width * ID_BYTES

    @cached_property
    def _tower(self) -> Tower | None:
        return tower_of(self.vision, self.network)

    @property
    def host_bytes(self) -> int:
        """The size of the tables that a GPU leaves in host memory."""
        return weight_bytes(self.shard, self.formats, on_host=True)

    @cached_property
    def kv_bytes_per_token(self) -> int:
        paged = (spec.planes * heads * spec.head_size for spec, heads in self._caches() if isinstance(spec, PagedSpec))
        return sum(paged) * self.kv_element_bytes

    @cached_property
    def state_bytes(self) -> int:
        """The size of one request's recurrent states."""
        states = (heads * spec.head_size for spec, heads in self._caches() if isinstance(spec, StateSpec))
        return sum(states) * STATE_DTYPE.itemsize

    @property
    def input_bytes(self) -> int:
        """The size of one request's cross-attention cache."""
        return bytes_per_input(self.settings, self.shard)

    def _caches(self) -> Iterator[tuple[CacheSpec, int]]:
        """Yields each of the rank's caches, with the number of its heads that the rank holds."""
        shard = self.shard
        for key, spec in caches_of(shard.config).items() if shard.config.task == "generate" else ():
            if key.layer in shard.cached_layers:
                yield spec, len(shard.own_heads(spec.num_heads))


class ReplicaMemory:
    """The memory of a replica's ranks. `gpu` is None on CPUs, where the room for KV depends on the host."""

    def __init__(
        self, config: ModelConfig, settings: ReplicaSettings, gpu: GpuType | None, checkpoint: Checkpoint | None = None
    ) -> None:
        """Without a checkpoint, the weights are taken to be stored in 16 bits."""
        settings.check_quantization(config)
        element_bytes = NUMPY_DTYPES[settings.compute_dtype(config)].itemsize
        self.settings, self.config, self.has_cache = settings, config, config.task == "generate"
        shards = [ModelShard.of(config, mapping) for mapping in settings.layout.ranks()]
        if gpu and not gpu.has_fp8 and settings.kv_dtype == "fp8":
            raise InputError(f"{gpu.name} has no FP8. Use kv_cache.dtype auto, or another --gpu-type.")
        cell_bytes = kv_dtype_of(settings, config).itemsize
        stored = expected_formats(checkpoint.quantization if checkpoint else Declaration())
        vision = checkpoint.vision if checkpoint else None
        self.ranks = [RankMemory(shard, element_bytes, cell_bytes, settings, stored, vision) for shard in shards]
        self.usable_bytes = int(gpu.memory * settings.gpus_per_rank * settings.gpu_memory_fraction) if gpu else None

    @cached_property
    def cache(self) -> CacheSize | None:
        """The cache that the ranks would make. It is None for an encoder, and where it depends on the host's memory."""
        if not self.has_cache or (self.usable_bytes is None and self.settings.max_kv_tokens is None):
            return None
        usable = self.usable_bytes
        free = {} if usable is None else {rank.shard: usable - self.fixed_bytes(rank) for rank in self.ranks}
        return size_cache(self.settings, self.config, free)

    @property
    def kv_tokens(self) -> int | None:
        if not self.has_cache:
            return 0
        return self.cache.num_tokens if self.cache else None

    def fixed_bytes(self, rank: RankMemory) -> int:
        """Returns what a GPU holds beside KV."""
        working_bytes = RESERVED_BYTES + rank.tower_working_bytes + rank.latent_working_bytes + rank.lookup_bytes
        return rank.weight_bytes + rank.adapter_room_bytes + working_bytes

    def kv_bytes(self, rank: RankMemory, num_tokens: int) -> int:
        """Returns the memory that a cache of this many tokens takes on a rank."""
        own_tokens = num_tokens // self.settings.layout.num_owners
        return own_tokens * bytes_per_token(self.settings, rank.shard) if self.has_cache else 0

    def num_running(self, length: int) -> int | None:
        """Returns how many requests of this length run together, or None if the cache's size is not known."""
        if self.cache is None:
            return None
        fitting = CacheGeometry.of(self.config, self.settings).num_running(self.cache.num_blocks, length)
        fitting *= self.settings.layout.num_owners
        return min(fitting, self.cache.max_running) if length <= self.cache.max_seq_len else 0

    def shortfall(self) -> str | None:
        """Returns why the replica does not fit, or None if it does."""
        settings = self.settings
        needed = settings.max_kv_tokens or settings.max_seq_len or settings.block_size
        if settings.max_kv_tokens:
            num_tokens = round_up(needed, token_step(settings))
        else:
            num_tokens = tokens_for_context(settings, self.config, needed)
        most = max(self.fixed_bytes(rank) + self.kv_bytes(rank, num_tokens) + rank.input_bytes for rank in self.ranks)
        if self.usable_bytes is None or most <= self.usable_bytes:
            return None
        rest = f", working memory and {needed:,} tokens of KV" if self.has_cache else " and working memory"
        return (
            f"A rank needs about {most / 1e9:.1f} GB for its weights{rest}, "
            f"and may fill {self.usable_bytes / 1e9:.1f} GB."
        )
