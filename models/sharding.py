"""Which part of a model each rank owns."""

from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

from shardline.models.arrays import Counts, cdiv
from shardline.models.config import ModelConfig
from shardline.models.errors import InputError

# Matrix units want rows that are a multiple of this many elements.
ALIGNMENT, FP8_ALIGNMENT, FOUR_BIT_ALIGNMENT = 8, 16, 32


@dataclass(frozen=True)
class Owner:
    """The ranks that keep a request's KV. They are one of each stage with data-parallel attention, and otherwise all.

    A replica's slots and blocks are dealt to its `count` owners in turn. An owner numbers its own blocks from 0.
    """

    index: int = 0
    count: int = 1

    def owns(self, numbers: Counts) -> Any:
        """Returns whether each of the replica's slots, or each of its blocks, is this owner's."""
        return numbers % self.count == self.index

    def to_local(self, blocks: Counts) -> Counts:
        return blocks // self.count

    def to_replica(self, blocks: Counts) -> Counts:
        """Is the inverse of `to_local`. A negative number stays negative."""
        return blocks * self.count + self.index


@dataclass(frozen=True)
class Layout:
    """How one replica is spread over ranks. Ranks are numbered stage by stage."""

    tp: int = 1
    pp: int = 1
    expert_parallel: bool = False
    """The ranks of a stage hold whole experts, rather than a slice of each."""
    data_parallel_attention: bool = False
    """Each rank of a stage attends with all heads for its own requests, and caches only those."""

    @property
    def num_owners(self) -> int:
        return self.tp if self.data_parallel_attention else 1

    def owners(self) -> list["Owner"]:
        return [Owner(index, self.num_owners) for index in range(self.num_owners)]

    @property
    def size(self) -> int:
        return self.tp * self.pp

    def ranks(self) -> list["RankMapping"]:
        return [RankMapping(self, rank) for rank in range(self.size)]


@dataclass(frozen=True)
class RankMapping:
    """One rank's place in a layout."""

    layout: Layout
    rank: int

    @property
    def tp_rank(self) -> int:
        return self.rank % self.layout.tp

    @property
    def pp_rank(self) -> int:
        return self.rank // self.layout.tp

    @property
    def owner(self) -> Owner:
        return Owner(self.rank % self.layout.num_owners, self.layout.num_owners)

    @property
    def is_first_stage(self) -> bool:
        return self.pp_rank == 0

    @property
    def is_last_stage(self) -> bool:
        return self.pp_rank == self.layout.pp - 1


class Split(Enum):
    """How an axis is dealt to ranks."""

    NONE = auto()
    HEADS = auto()
    INTERMEDIATE = auto()
    EXPERT_INTERMEDIATE = auto()
    VOCABULARY = auto()
    LAYERS = auto()
    """It has an equal part for each layer, and a pipeline stage holds those of its own."""


@dataclass(frozen=True)
class Axis:
    """A dimension of a weight, with the rule by which it is split."""

    size: int
    split: Split = Split.NONE
    num_heads: int = 1
    num_kv_heads: int = 1
    """Heads go to the ranks that hold the KV head that they read."""
    padding: int = 0
    """So many zeros follow a rank's part in its memory."""

    @classmethod
    def heads(cls, num_heads: int, head_size: int, num_kv_heads: int | None = None) -> "Axis":
        return cls(num_heads * head_size, Split.HEADS, num_heads, num_kv_heads or num_heads)


@dataclass(frozen=True)
class ModelShard:
    """One rank's share of a model, as ranges of global ids."""

    config: ModelConfig
    mapping: RankMapping
    layers: range
    heads: range
    kv_heads: range
    intermediate: range
    experts: range
    expert_intermediate: range
    vocabulary: range
    vocabulary_stride: int
    """Every rank pads its vocabulary to this width, so that the gathered logits line up with token ids."""

    @classmethod
    def of(cls, config: ModelConfig, mapping: RankMapping) -> "ModelShard":
        check_layout(config, mapping.layout)
        return cls._of_layers(config, mapping, _deal(config.num_layers, mapping.layout.pp, mapping.pp_rank))

    @classmethod
    def _of_layers(cls, config: ModelConfig, mapping: RankMapping, layers: range) -> "ModelShard":
        heads, kv_heads = _deal_heads(config.num_heads, config.num_kv_heads, mapping)
        experts, expert_intermediate = _deal_experts(config, mapping)
        return cls(
            config,
            mapping,
            layers=layers,
            heads=heads,
            kv_heads=kv_heads,
            intermediate=_deal_aligned(config.intermediate_size, mapping.layout.tp, mapping.tp_rank),
            experts=experts,
            expert_intermediate=expert_intermediate,
            vocabulary=_deal_vocabulary(config.vocab_size, mapping),
            vocabulary_stride=_vocabulary_stride(config.vocab_size, mapping),
        )

    @classmethod
    def whole(cls, config: ModelConfig) -> "ModelShard":
        return cls.of(config, RankMapping(Layout(), 0))

    @property
    def of_draft_head(self) -> "ModelShard | None":
        """The rank's share of the draft head, as a model of one layer. Only the last stage has one."""
        if (head := self.config.draft_head) is None or not self.mapping.is_last_stage:
            return None
        return self._of_layers(head.model, self.mapping, range(self.config.num_layers, head.model.num_layers))

    @property
    def cached_layers(self) -> range:
        """The layers whose caches this rank holds, which are its own and then its draft head's."""
        return range(self.layers.start, self.config.num_cached_layers) if self.mapping.is_last_stage else self.layers

    @property
    def received_size(self) -> int:
        """The width of what the stage before sends: the hidden states, and then the taps that have been passed."""
        return self._passing_size(self.layers.start)

    @property
    def sent_size(self) -> int:
        return self._passing_size(self.layers.stop)

    def _passing_size(self, layer: int) -> int:
        taps = self.config.draft_head.taps if self.config.draft_head else ()
        return self.config.stream_size * (1 + sum(tap < layer for tap in taps))

    def own_heads(self, num_heads: int) -> range:
        """Returns which heads of a cache this rank holds. With more ranks than heads, some hold the same one."""
        return _deal_heads(num_heads, num_heads, self.mapping)[1]

    def span(self, axis: Axis) -> range:
        """The indices along `axis` that this rank holds."""
        match axis.split:
            case Split.NONE:
                return range(axis.size)
            case Split.HEADS:
                heads, kv_heads = _deal_heads(axis.num_heads, axis.num_kv_heads, self.mapping)
                return _scale(kv_heads if axis.num_heads == axis.num_kv_heads else heads, axis.size // axis.num_heads)
            case Split.INTERMEDIATE:
                return _deal_aligned(axis.size, self.mapping.layout.tp, self.mapping.tp_rank)
            case Split.EXPERT_INTERMEDIATE:
                return self.expert_intermediate
            case Split.VOCABULARY:
                return _deal_vocabulary(axis.size, self.mapping)
            case Split.LAYERS:
                return _scale(self.layers, axis.size // self.config.num_layers)

    def splits(self, axis: Axis) -> bool:
        """Returns whether the ranks of a stage each hold a part of `axis`."""
        layout = self.mapping.layout
        is_whole = axis.split is Split.HEADS and layout.data_parallel_attention
        return layout.tp > 1 and not is_whole and axis.split not in (Split.NONE, Split.LAYERS)

    def width(self, axis: Axis) -> int:
        """The size of `axis` in this rank's memory, padding included."""
        if axis.split is Split.VOCABULARY:
            return _vocabulary_stride(axis.size, self.mapping)
        return len(self.span(axis)) + axis.padding


def check_layout(config: ModelConfig, layout: Layout) -> None:
    """Refuse a layout that would leave a rank with nothing to compute."""
    for count, units in (
        (config.num_heads, "attention heads"),
        (config.delta_net and config.delta_net.num_key_heads, "linear key heads"),
        (config.mamba and config.mamba.num_groups, "groups of Mamba heads"),
        (config.draft_head and config.draft_head.model.num_heads, "attention heads in its draft"),
    ):
        if count and layout.tp > count:
            raise InputError(
                f"tp={layout.tp} is more than the model's {count} {units}. "
                f"Use tp={count} or less, and pp to spread it further."
            )
    if layout.pp > config.num_layers:
        raise InputError(
            f"pp={layout.pp} is more than the model's {config.num_layers} layers. Use pp={config.num_layers} or less."
        )
    if config.shared_kv_layers:
        first = min(map(config.kv_layer, range(config.num_layers)[-config.shared_kv_layers :]))
        if first not in _deal(config.num_layers, layout.pp, layout.pp - 1):
            raise InputError(
                f"The model's last layers read the keys and values of layer {first}, which pp={layout.pp} puts on "
                "another stage. Use a smaller pp, and tp to spread it further."
            )
    if layout.expert_parallel and config.experts is None:
        raise InputError(f"expert_parallel needs a mixture of experts, which {config.architecture} is not. Remove it.")
    if layout.expert_parallel and config.experts and layout.tp > config.experts.count:
        count = config.experts.count
        raise InputError(f"tp={layout.tp} is more than the model's {count} experts. Remove expert_parallel.")
    if layout.data_parallel_attention and (not config.latent or config.has_states):
        raise InputError(
            "data_parallel_attention needs a model that keeps only a latent cache, as DeepSeek-V3 does, and "
            f"{config.architecture} keeps caches that tp splits by head. Remove it."
        )
    if layout.data_parallel_attention and config.draft_head and not config.draft_head.model.latent:
        raise InputError(
            "data_parallel_attention needs latent caches, and an EAGLE-3 draft keeps keys and values that tp splits by "
            "head. Remove it, or speculate by another method."
        )


def _deal(count: int, parts: int, index: int) -> range:
    """Part `index` of `count` things dealt into contiguous runs; the first parts take the remainder."""
    size, extra = divmod(count, parts)
    start = index * size + min(index, extra)
    return range(start, start + size + (index < extra))


def _scale(span: range, factor: int) -> range:
    return range(span.start * factor, span.stop * factor)


def _deal_aligned(count: int, parts: int, index: int) -> range:
    """Deals in the largest unit that suits. That of 4-bit weights would make small shares too uneven."""
    fewest = {FOUR_BIT_ALIGNMENT: 4 * FOUR_BIT_ALIGNMENT, FP8_ALIGNMENT: FP8_ALIGNMENT, ALIGNMENT: ALIGNMENT}
    unit = next((each for each, share in fewest.items() if count % each == 0 and count >= parts * share), 1)
    return _scale(_deal(count // unit, parts, index), unit)


def _vocabulary_stride(size: int, mapping: RankMapping) -> int:
    return cdiv(size, mapping.layout.tp * ALIGNMENT) * ALIGNMENT


def _deal_vocabulary(size: int, mapping: RankMapping) -> range:
    stride = _vocabulary_stride(size, mapping)
    return range(size)[mapping.tp_rank * stride : (mapping.tp_rank + 1) * stride]


def _deal_experts(config: ModelConfig, mapping: RankMapping) -> tuple[range, range]:
    """The experts of a rank, and its part of each."""
    if (experts := config.experts) is None:
        return range(0), range(0)
    if mapping.layout.expert_parallel:
        return _deal(experts.count, mapping.layout.tp, mapping.tp_rank), range(experts.intermediate_size)
    return range(experts.count), _deal_aligned(experts.intermediate_size, mapping.layout.tp, mapping.tp_rank)


def _deal_heads(num_heads: int, num_kv_heads: int, mapping: RankMapping) -> tuple[range, range]:
    """Returns a rank's query heads and KV heads. A query head always lives with the KV head that it reads."""
    if mapping.layout.data_parallel_attention:
        return range(num_heads), range(num_kv_heads)
    group, tp, tp_rank = num_heads // num_kv_heads, mapping.layout.tp, mapping.tp_rank
    if tp <= num_kv_heads:
        kv_heads = _deal(num_kv_heads, tp, tp_rank)
        return _scale(kv_heads, group), kv_heads
    # More ranks than KV heads: deal the ranks to the KV heads, then each group's query heads to its ranks.
    kv_head = next(head for head in range(num_kv_heads) if tp_rank in _deal(tp, num_kv_heads, head))
    sharers = _deal(tp, num_kv_heads, kv_head)
    own = _deal(group, len(sharers), sharers.index(tp_rank))
    return range(kv_head * group + own.start, kv_head * group + own.stop), range(kv_head, kv_head + 1)
