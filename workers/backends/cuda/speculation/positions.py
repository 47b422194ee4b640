"""Tells a kernel where a step's record holds its rows' ids and positions."""

import struct
from collections.abc import Mapping

from shardline.workers.backends.cuda.runtime.driver import Address
from shardline.workers.backends.cuda.step.inputs import StepLayout

MAX_POSITION_LISTS = 8
POSITIONS = struct.Struct(f"<{3 + MAX_POSITION_LISTS}Q{MAX_POSITION_LISTS}i")
"""It mirrors `struct Positions` in positions.cuh."""


def pack_positions(layout: StepLayout, at: Mapping[str, Address]) -> bytes:
    lists = layout.position_lists
    unused = [0] * (MAX_POSITION_LISTS - len(lists))
    tokens = at["tokens"], at.get("own_tokens", 0), at.get("own_places", 0)
    return POSITIONS.pack(*tokens, *(at[name] for name in lists), *unused, *lists.values(), *unused)
