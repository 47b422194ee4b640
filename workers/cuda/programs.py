"""What a rank will run, and at which sizes. It is known without a GPU, so that plans can be built ahead."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product

from shardline.models.decoder import Decoder
from shardline.models.encoder import Encoder
from shardline.models.hub import open_checkpoint
from shardline.models.network import Network
from shardline.workers.cuda.few_tokens import fuse
from shardline.workers.cuda.trace import Piece, Program, trace, trace_forward, trace_head
from shardline.workers.encoding.capacity import settle_capacity
from shardline.workers.settings import ReplicaSettings

TOKEN_BUCKETS = (1, 4, 8, 16, 32, 64, 128, 256, 512, 768, 1024, 1536, 2048, 3072, 4096)
ENCODER_BUCKETS = (16, 64, 128, 256, 512, 1024, 2048, 3072, 4096)
ROW_BUCKETS = (1, 8, 64, 256, 512, 1024)


@dataclass(frozen=True)
class Bucketed:
    program: Program
    buckets: Sequence[int]
    """The numbers of rows that it is padded to, rising. None at all if this rank never runs it."""


def buckets_up_to(largest: int, usual: tuple[int, ...]) -> list[int]:
    beyond = range(2 * usual[-1], largest, usual[-1])
    return [*(size for size in (*usual, *beyond) if size < largest), largest]


def programs_of(settings: ReplicaSettings, network: Network) -> list[Bucketed]:
    """The forward pass, then a decoder's head."""
    if isinstance(network, Encoder):
        step_tokens = settle_capacity(settings, open_checkpoint(settings.checkpoint, settings.revision)).step_tokens
        forward = trace(network.shard, lambda ops, _: network.forward(ops), has_input=False)
        return [Bucketed(forward, buckets_up_to(step_tokens, ENCODER_BUCKETS))]
    assert isinstance(network, Decoder)
    row_buckets = buckets_up_to(settings.max_head_rows, ROW_BUCKETS) if network.shard.mapping.is_last_stage else []
    return [
        Bucketed(trace_forward(network), buckets_up_to(settings.step_tokens, TOKEN_BUCKETS)),
        Bucketed(trace_head(network), row_buckets),
    ]


def share_out(
    settings: ReplicaSettings, programs: Sequence[Bucketed]
) -> tuple[list[tuple[Piece, int]], list[tuple[Piece, int]]]:
    """Every piece at each of its sizes: those for TensorRT, and those for our own kernels."""
    wanted = dict.fromkeys(key for each in programs for key in product(each.program.pieces, each.buckets))
    ours = [] if settings.tensorrt_only else [key for key in wanted if fuse(*key)]
    return [key for key in wanted if key not in ours], ours


def tensorrt_engines_of(settings: ReplicaSettings, network: Network) -> list[tuple[Piece, int]]:
    return share_out(settings, programs_of(settings, network))[0]
