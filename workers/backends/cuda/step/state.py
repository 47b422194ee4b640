"""The device memory that a step's kernels read their work from. Its addresses are fixed, so graphs can hold them."""

from copy import copy
from typing import Self

from shardline.models.arrays import cdiv
from shardline.models.sharding import ModelShard
from shardline.workers.backends.cuda.runtime.driver import Address, Gpu, Stream
from shardline.workers.backends.cuda.step.adapter_slots import AdapterSlots
from shardline.workers.backends.cuda.step.inputs import StepLayout
from shardline.workers.backends.cuda.step.slot_state import SlotState
from shardline.workers.settings import ReplicaSettings


class StepState:
    adapters: AdapterSlots
    """It is set once the weights have their addresses, if adapters may change any."""

    def __init__(self, stream: Stream, shard: ModelShard, settings: ReplicaSettings) -> None:
        gpu, num_slots = stream.gpu, settings.num_slots
        self._place_record(gpu, StepLayout.of(shard, settings, gpu.num_multiprocessors))
        self.slots = SlotState(stream, shard, settings)
        self.sampled_ids = gpu.allocate(num_slots * 4)
        self.mask_words = cdiv(shard.config.vocab_size, 32)
        self.masks = gpu.allocate(num_slots * self.mask_words * 4)

    def with_record(self, gpu: Gpu, layout: StepLayout) -> Self:
        """Returns the same slots beside another record, for work that must leave the step's own as it is."""
        other = copy(self)
        other._place_record(gpu, layout)
        return other

    def _place_record(self, gpu: Gpu, layout: StepLayout) -> None:
        self.layout, self.inputs = layout, gpu.allocate(layout.dtype.itemsize)
        self.at: dict[str, Address] = {field: self.inputs + layout.offset(field) for field in layout.dtype.names or ()}
        """Where each field of the layout lies. The first of the `counts` is that of the tokens, without padding."""
