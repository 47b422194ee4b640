"""The records of a request that is prefilled on one replica and decoded on another."""

from dataclasses import dataclass

from shardline.workers.requests import Ints, KvSource


@dataclass(frozen=True, eq=False)
class Held:
    """On prefill: a finished prompt's blocks. They are kept until the request is cancelled."""

    request_id: int
    blocks: Ints


@dataclass(frozen=True, eq=False)
class Pull:
    """On decode: the blocks reserved for what the prefix cache did not have."""

    slot: int
    source: KvSource
    span: slice
    """Where `blocks` stand in the request's block table."""
    blocks: Ints
