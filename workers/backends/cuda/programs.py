"""What a rank will run, and at which sizes. It is known without a GPU, so that plans can be built ahead."""

from collections.abc import Sequence
from dataclasses import dataclass

from shardline.models.checkpoint.reader import WeightReader
from shardline.models.families.towers.sizing import AreaRange
from shardline.models.nn.decoder import Decoder
from shardline.models.nn.draft_heads import DraftHead
from shardline.models.nn.encoder import Encoder
from shardline.models.nn.input_encoder import InputEncoder
from shardline.models.nn.network import Network
from shardline.models.nn.tower import Tower
from shardline.models.quantization.formats import Dense
from shardline.models.quantization.policy import Formats, StoredFormats, check_shapes, expected_formats, formats_on_gpu
from shardline.models.sharding import ModelShard, RankMapping
from shardline.workers.backends.cuda.graph.draft_trace import trace_draft_head
from shardline.workers.backends.cuda.graph.encoder_trace import trace_encoder
from shardline.workers.backends.cuda.graph.ir import Program, Value
from shardline.workers.backends.cuda.graph.tower_trace import trace_tower
from shardline.workers.backends.cuda.graph.trace import trace, trace_decoder
from shardline.workers.backends.cuda.runtime.nccl import MessageSizes
from shardline.workers.pooling.capacity import settle_capacity
from shardline.workers.settings import ReplicaSettings

TOKEN_BUCKETS = (1, 4, 8, 16, 32, 64, 128, 192, 256, 320, 384, 448, 512, 640, 768, 1024, 1536, 2048, 3072, 4096)
ENCODER_BUCKETS = (16, 64, 128, 256, 512, 1024, 2048, 3072, 4096)
PICTURE_BUCKETS = (256, 512, 1024, 2048, 3072, 4096)
ROW_BUCKETS = (1, 8, 16, 32, 128, 256, 512, 1024)


@dataclass(frozen=True)
class Bucketed:
    program: Program
    buckets: Sequence[int]
    """The numbers of rows that it is padded to, rising."""
    tensorrt_first: bool = False
    """Whether TensorRT has its dense operations at every size, whoever has those of the rank's other programs."""


@dataclass(frozen=True)
class StagePrograms:
    forward: Bucketed
    head: Bucketed | None = None
    """Only a tower and the last stage of a decoder have one."""


@dataclass(frozen=True)
class DraftHeadPrograms:
    fill: Bucketed
    """It writes the head's cache, for all of a step's rows."""
    guess: Bucketed | None
    """A whole pass, with a row for each drafting entry. A replica that only prefills has none."""


@dataclass(frozen=True)
class RankPrograms:
    formats: Formats
    base: StagePrograms
    adapted: StagePrograms | None = None
    """The same with the adapters, if they change this rank's layers. Only steps that use an adapter run it."""
    encoder: Bucketed | None = None
    draft_head: DraftHeadPrograms | None = None

    @property
    def bucketed(self) -> list[Bucketed]:
        of_stages = (each for stage in (self.base, self.adapted) if stage for each in (stage.forward, stage.head))
        of_draft_head = (self.draft_head.fill, self.draft_head.guess) if self.draft_head else ()
        return [each for each in (*of_stages, self.encoder, *of_draft_head) if each]

    def message_sizes(self, mapping: RankMapping) -> MessageSizes:
        forward, head = self.base.forward, self.base.head

        def extremes(values: Sequence[Value], buckets: Sequence[int]) -> list[int]:
            return sorted({rows * value.width for value in values for rows in (buckets[0], buckets[-1])})

        def sums(each: Bucketed) -> list[int]:
            calls = (call for call in each.program.calls if call.subgraph.operations[0].name == "all_reduce")
            return extremes([call.outputs[0] for call in calls], each.buckets)

        return MessageSizes(
            all_reduce=sums(forward) + (sums(self.encoder) if self.encoder else []),
            all_gather=extremes(head.program.outputs, head.buckets) if head else [],
            received=extremes(forward.program.inputs, forward.buckets),
            sent=[] if mapping.is_last_stage else extremes(forward.program.outputs, forward.buckets),
        )


def buckets_up_to(largest: int, usual: tuple[int, ...]) -> list[int]:
    beyond = range(2 * usual[-1], largest, usual[-1])
    return [*(size for size in (*usual, *beyond) if size < largest), largest]


def stored_formats(settings: ReplicaSettings, reader: WeightReader | None) -> StoredFormats:
    """Random weights take the formats that the config declares."""
    if reader:
        return reader.quantized_format
    return expected_formats(settings.open_checkpoint().quantization) if settings.random_weights else lambda _: None


def programs_of(settings: ReplicaSettings, network: Network, reader: WeightReader | None = None) -> RankPrograms:
    if isinstance(network, Tower):
        return _tower_programs(settings, network)
    shard, stored_format = network.shard, stored_formats(settings, reader)
    formats = formats_on_gpu(network, settings.compute_dtype(shard.config), settings.quantization, stored_format)
    check_shapes(shard, formats)
    if isinstance(network, Encoder):
        step_tokens = settle_capacity(settings, settings.open_checkpoint()).step_tokens
        forward = trace(shard, formats, lambda ops, _: network.forward(ops))
        return RankPrograms(formats, StagePrograms(Bucketed(forward, buckets_up_to(step_tokens, ENCODER_BUCKETS))))

    token_buckets = buckets_up_to(settings.step_tokens, TOKEN_BUCKETS)
    row_buckets = buckets_up_to(settings.max_head_rows, ROW_BUCKETS)

    def traced(decoder: Decoder) -> StagePrograms:
        forward, head = trace_decoder(decoder, formats)
        return StagePrograms(Bucketed(forward, token_buckets), Bucketed(head, row_buckets) if head else None)

    assert isinstance(network, Decoder)
    base = Decoder(shard)
    base.head, base.draft_head = network.head, network.draft_head
    adapted = traced(network) if network.lora_ranks() else None
    encoder = _encoder_program(network.encoder, shard, formats) if network.encoder else None
    draft_head = _draft_head_programs(settings, network.draft_head, formats) if network.draft_head else None
    return RankPrograms(formats, traced(base), adapted, encoder, draft_head)


def _draft_head_programs(settings: ReplicaSettings, head: DraftHead, formats: Formats) -> DraftHeadPrograms:
    (fill, whole), guesses = trace_draft_head(head, formats), settings.speculation and settings.speculation.max_tokens
    return DraftHeadPrograms(
        Bucketed(fill, buckets_up_to(settings.step_tokens, TOKEN_BUCKETS)),
        Bucketed(whole, buckets_up_to(settings.max_drafting, TOKEN_BUCKETS)) if guesses else None,
    )


def _encoder_program(encoder: InputEncoder, shard: ModelShard, formats: Formats) -> Bucketed:
    """Speech always has the same length."""
    longest = encoder.config.max_length
    sizes = [longest] if encoder.config.reads_speech else buckets_up_to(longest, ENCODER_BUCKETS)
    return Bucketed(trace_encoder(encoder, shard, formats), sizes, tensorrt_first=True)


def _tower_programs(settings: ReplicaSettings, tower: Tower) -> RankPrograms:
    """A tower is never quantised. One whose pictures all have about the same size needs a single bucket."""
    vision, formats = tower.vision, dict.fromkeys(tower.weights(), Dense(settings.compute_dtype(tower.shard.config)))
    sizes = (
        buckets_up_to(vision.max_tokens, PICTURE_BUCKETS)
        if isinstance(vision.sizing, AreaRange)
        else [vision.max_tokens]
    )
    body, head = trace_tower(tower, formats)
    patches = [size * vision.merge**2 for size in sizes]
    return RankPrograms(formats, StagePrograms(Bucketed(body, patches), Bucketed(head, sizes)))
