"""Launches the kernels of a step. Each launch is sized for a bucket, and reads its real work from the device."""

import math

from shardline.models.ops import Attention
from shardline.models.rope import frequencies
from shardline.models.sharding import Shard
from shardline.workers.cuda.driver import Address, Kernel, Stream
from shardline.workers.cuda.slot_state import SlotState
from shardline.workers.cuda.step_inputs import LARGEST_DECODE_ONLY_BUCKET, PREFILL_ROWS, StepLayout
from shardline.workers.settings import ReplicaSettings

DECODE_BLOCKS_PER_MULTIPROCESSOR = 4
DECODE_HEADS_PER_BLOCK = 8
PREFILL_TILE = 64
# Beyond a bucket's full tiles, for the part-filled last tile of each run.
SPARE_PREFILL_BLOCKS = 8
KERNEL_FILES = ("rows", "rope", "decode_attention", "prefill_attention", "sampling", "logprobs")


class StepKernels:
    def __init__(self, stream: Stream, cubins: dict[str, bytes], shard: Shard, settings: ReplicaSettings) -> None:
        num_slots = settings.num_slots
        table_width = -(-(settings.max_seq_len or shard.config.max_positions) // settings.block_size)
        gpu, head_size = stream.gpu, shard.config.head_size
        self._stream, self._shard = stream, shard
        group = len(shard.heads) // len(shard.kv_heads)
        self._decode_columns = len(shard.kv_heads) * -(-group // DECODE_HEADS_PER_BLOCK)
        target_splits = max(1, gpu.num_multiprocessors * DECODE_BLOCKS_PER_MULTIPROCESSOR // self._decode_columns)
        self.layout = StepLayout(settings.step_tokens, num_slots, settings.max_head_rows, group, target_splits)
        self.state = SlotState(stream, cubins["rows"], shard, num_slots, table_width)
        self.inputs = gpu.allocate(self.layout.dtype.itemsize)
        self.sampled_ids = gpu.allocate(num_slots * 4)
        self.mask_words = -(-shard.config.vocab_size // 32)
        self.masks = gpu.allocate(num_slots * self.mask_words * 4)
        self._at = {field: self.inputs + self.layout.offset(field) for field in self.layout.dtype.names or ()}
        window = shard.config.window
        ropes = dict.fromkeys([shard.config.rope, *([window.rope] if window and window.rope else [])])
        self._frequencies = {rope: gpu.upload(frequencies(rope, head_size)) for rope in ropes}
        # Only a context longer than one span is split, so there are fewer than twice the target of split items.
        self._partials = gpu.allocate(2 * target_splits * len(shard.heads) * (head_size + 4) * 4)
        self._arrivals = gpu.allocate(2 * target_splits * self._decode_columns * 4)
        tile_bytes = (PREFILL_ROWS + 2 * PREFILL_TILE) * head_size * 2
        self._embed = Kernel(gpu, cubins["rows"], "embed", 256)
        self._gather = Kernel(gpu, cubins["rows"], "gather_head_rows", 256)
        self._rope = Kernel(gpu, cubins["rope"], "rotate_and_cache", 384, overlaps=True)
        self._decode = Kernel(gpu, cubins["decode_attention"], "decode_attention", 128, overlaps=True)
        self._prefill = Kernel(gpu, cubins["prefill_attention"], "prefill_attention", 128, tile_bytes)
        self._sample = Kernel(gpu, cubins["sampling"], "sample", 1024)
        self._logprobs = Kernel(gpu, cubins["logprobs"], "report_logprobs", 1024)

    def embed(self, bucket: int, hidden: Address, table: Address) -> None:
        own, at = self._shard.vocabulary, self._at
        arguments = (hidden, table, own.start, len(own), at["counts"], at["tokens"], self.state.last_sampled)
        self._embed(self._stream, (bucket, 1), *arguments)

    def attention(self, bucket: int, output: Address, qkv: Address, cache: Address, how: Attention) -> None:
        """`cache` is one layer's. The queries in `qkv` are rotated in place."""
        at, table = self._at, (self.state.block_table, self.state.table_width)
        self._rope(
            self._stream, (bucket, 1), qkv, cache, self._frequencies[how.rope], at["counts"], at["tokens"], *table
        )
        shared = (output, qkv, cache, how.scale * math.log2(math.e), at["counts"])
        grid = (self._decode_columns, self.layout.max_decode_items(bucket))
        self._decode(self._stream, grid, *shared, at["decode_items"], *table, self._partials, self._arrivals)
        if bucket > LARGEST_DECODE_ONLY_BUCKET:
            grid = (len(self._shard.kv_heads), self.layout.prefill_tiles(bucket) + SPARE_PREFILL_BLOCKS)
            self._prefill(self._stream, grid, *shared, at["prefill_items"], *table)

    def gather_head_rows(self, num_rows: int, gathered: Address, hidden: Address) -> None:
        self._gather(self._stream, (num_rows, 1), gathered, hidden, self._at["counts"], self._at["head_rows"])

    def sample(self, num_rows: int, logits: Address) -> None:
        """`logits` is [tensor-parallel rank, num_rows, vocabulary stride]."""
        state, at = self.state, self._at
        arguments = (logits, at["counts"], at["sampled_rows"], state.samplings, state.token_notes, self.masks)
        self._sample(self._stream, (num_rows, 1), self.sampled_ids, state.last_sampled, *arguments)

    def report_logprobs(self, reports: Address, count: int, num_top: int, num_rows: int, logits: Address) -> None:
        self._logprobs(self._stream, (count, 1), reports, num_top, logits, num_rows, self.sampled_ids)
