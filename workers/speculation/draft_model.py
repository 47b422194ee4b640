"""Opens a draft model: a smaller decoder with a cache of its own, which the last stage's first rank holds whole.

It reads each request from its tokens, so the model's prefix hits and received KV need no counterpart in it. One rank
spares it the all-reduces that would take longer than its layers, and lets it serve at any tp.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

from shardline.models.checkpoint.checkpoint import Checkpoint
from shardline.models.checkpoint.reader import WeightReader
from shardline.models.checkpoint.vision import WITHOUT_TOWER
from shardline.models.config import ModelConfig
from shardline.models.errors import InputError
from shardline.models.nn.cache_groups import cache_groups
from shardline.models.nn.decoder import Decoder
from shardline.models.sharding import Layout, RankMapping
from shardline.workers.distributed.mpi_group import MpiGroup
from shardline.workers.kv_cache.sizing import CacheSize, size_cache
from shardline.workers.loading import open_decoder
from shardline.workers.settings import RankPlacement, ReplicaSettings

DRAFT_STEP_TOKENS = 512
DRAFT_KV_SHARE = 0.1
"""The draft's KV cache gets this share of the memory that the weights of both models leave."""


@dataclass(frozen=True)
class DraftCheckpoint:
    """All that a runner needs to load a draft model, as it would a replica of one rank."""

    settings: ReplicaSettings
    decoder: Decoder
    reader: WeightReader | None
    group: MpiGroup
    placement: RankPlacement
    progress: Callable[[str], None]
    vocab_size: int
    """The ids that both models have. Either may have padded its vocabulary."""

    @classmethod
    def open(
        cls, settings: ReplicaSettings, model: ModelConfig, placement: RankPlacement, progress: Callable[[str], None]
    ) -> Self:
        """Takes the `settings` of the draft itself."""

        def tell(line: str) -> None:
            progress(f"draft model: {line}")

        mapping, alone = RankMapping(settings.layout, 0), replace(placement, rendezvous=None)
        decoder, reader, _ = open_decoder(settings, settings.open_checkpoint(), mapping, tell)
        vocab_size = min(model.vocab_size, decoder.shard.config.vocab_size)
        return cls(settings, decoder, reader, MpiGroup(mapping, alone), alone, tell, vocab_size)

    def size_cache(self, free_bytes: int) -> CacheSize:
        shard = self.decoder.shard
        size = size_cache(self.settings, shard.config, {shard: int(free_bytes * DRAFT_KV_SHARE)})
        if not size.num_blocks:
            raise InputError(
                "The weights leave no memory for the draft model's KV cache. Use a smaller draft, or none."
            )
        return size


def draft_settings(settings: ReplicaSettings, model: Checkpoint) -> ReplicaSettings:
    """Returns the settings of a replica's draft model, and refuses one that cannot help. It has the model's slots."""
    asked = settings.speculation
    assert asked is not None and asked.draft is not None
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
        speculation=replace(asked, max_tokens=1),  # A pass has two rows for a request, as if one were a guess.
        max_penalized=0,  # Its guesses are drawn with the model's own penalties.
        max_step_tokens=min(settings.step_tokens, DRAFT_STEP_TOKENS),
    )
    check_draft(model, draft := own.open_checkpoint())
    context = min(settings.max_seq_len or model.config.max_positions, draft.config.max_positions)
    return replace(own, max_seq_len=context, max_kv_tokens=settings.max_drafting * (context + settings.block_size))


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
