"""Makes the drafter that a replica's settings ask for."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace

from shardline.models.checkpoint.checkpoint import Checkpoint
from shardline.models.checkpoint.vision import WITHOUT_TOWER
from shardline.models.errors import InputError
from shardline.models.hub import open_checkpoint
from shardline.models.nn.cache_groups import cache_groups
from shardline.models.sharding import Layout, RankMapping
from shardline.workers.backends.factory import make_runner
from shardline.workers.distributed.mpi_group import MpiGroup
from shardline.workers.kv_cache.geometry import CacheGeometry
from shardline.workers.kv_cache.manager import KVCacheManager
from shardline.workers.kv_cache.sizing import size_cache
from shardline.workers.loading import open_decoder
from shardline.workers.scheduler.drafters import Drafter, DraftModel, Lookup
from shardline.workers.settings import RankPlacement, ReplicaSettings

DRAFT_STEP_TOKENS = 512
DRAFT_KV_SHARE = 0.1
"""The draft's KV cache gets this share of the memory that the weights of both models leave."""


def open_drafter(
    settings: ReplicaSettings,
    checkpoint: Checkpoint,
    placement: RankPlacement,
    progress: Callable[[str], None],
    owner: ExitStack,
) -> Drafter | None:
    """Returns rank 0's drafter, if it has one. Its own weights must be loaded. `owner` closes what this opens."""
    if (asked := settings.speculation) is None or not settings.loads_weights:
        return None
    if asked.draft is None:
        return Lookup()
    draft = replace(open_checkpoint(asked.draft, asked.draft_revision), config_overrides=WITHOUT_TOWER)
    check_draft(checkpoint, draft)
    context = min(settings.max_seq_len or checkpoint.config.max_positions, draft.config.max_positions)
    num_slots = settings.speculation_rows // 2
    own = replace(
        settings,
        checkpoint=asked.draft,
        revision=asked.draft_revision,
        layout=Layout(),
        transfers_kv=False,
        host_cache_bytes=0,
        disk_cache_path=None,
        quantization="none",
        kv_dtype=None,
        config_overrides=WITHOUT_TOWER,
        adapters=(),
        lora=None,
        speculation=None,
        max_seq_len=context,
        max_kv_tokens=num_slots * (context + settings.block_size),
        max_running=num_slots,
        max_penalized=0,  # Such requests get no guesses.
        max_step_tokens=min(settings.step_tokens, DRAFT_STEP_TOKENS),
    )

    def tell(line: str) -> None:
        progress(f"draft model: {line}")

    mapping, alone = RankMapping(own.layout, 0), replace(placement, rendezvous=None)
    decoder, reader, _ = open_decoder(own, draft, mapping, tell)
    runner = make_runner(own, decoder, reader, MpiGroup(mapping, alone), alone, tell)
    owner.callback(runner.close)
    size = size_cache(own, draft.config, {decoder.shard: int(runner.free_bytes() * DRAFT_KV_SHARE)})
    if not size.num_blocks:
        raise InputError("The weights leave no memory for the draft model's KV cache. Use a smaller draft, or none.")
    buckets = runner.open_cache(size.num_blocks, size.max_seq_len)
    cache = KVCacheManager(CacheGeometry.of(draft.config, own), size.num_blocks, num_slots, prefix_cache=False)
    return DraftModel(cache, size.max_seq_len, buckets.largest)


def check_draft(checkpoint: Checkpoint, draft: Checkpoint) -> None:
    """Refuses a draft that cannot help. With another tokenizer answers would be right, but no guess would hold."""
    if draft.config.task != "generate":
        raise InputError(f"The draft is a {draft.config.architecture}, which generates no text. Use a decoder.")
    if draft.config.encoder:
        raise InputError(f"The draft is a {draft.config.architecture}, which needs an encoder's input. Use a decoder.")
    if cache_groups(draft.config).states:
        raise InputError(f"The draft is a {draft.config.architecture}, with recurrent layers. Use one that has none.")
    ours, theirs = (each.read_json("tokenizer.json").get("model", {}).get("vocab") for each in (checkpoint, draft))
    if ours and theirs and ours != theirs:
        raise InputError("The draft's tokenizer has another vocabulary than the model's. Use a draft of its family.")
