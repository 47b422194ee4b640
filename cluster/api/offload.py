"""Keeps work that grows with a request off the event loop, which carries every stream's tokens."""

import asyncio
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from itertools import islice
from typing import TypeVar

import orjson

Result = TypeVar("Result")

INLINE_BYTES = 2048
"""Up to this size the work is about as cheap as the trip to a thread and back."""
SMALL_BYTES = 2**16
LARGE_BYTES = 2**20
SLICE_ITEMS = 64

# Each class of sizes has its own threads, so that work never waits behind much larger work.
_small = ThreadPoolExecutor(max_workers=4, thread_name_prefix="small-work")
_large = ThreadPoolExecutor(max_workers=4, thread_name_prefix="large-work")
_huge = ThreadPoolExecutor(max_workers=1, thread_name_prefix="huge-work")
# A small schema can be slow to compile. With threads of their own, grammars hold up only each other.
_grammars = ThreadPoolExecutor(max_workers=4, thread_name_prefix="grammars")
# Images can be slow to fetch and to decode, whatever the size of their request. They too hold up only each other.
_images = ThreadPoolExecutor(max_workers=4, thread_name_prefix="images")


async def offload(
    num_bytes: int, work: Callable[[], Result], *, has_grammar: bool = False, has_images: bool = False
) -> Result:
    """Returns the result of `work`, which is about as costly as reading or writing `num_bytes` of JSON.

    A thread helps only while the work gives up the GIL, so no single call into C that keeps it may be long.
    """
    if has_images:
        threads = _images
    elif num_bytes > LARGE_BYTES:
        threads = _huge
    elif has_grammar:
        threads = _grammars
    elif num_bytes > INLINE_BYTES:
        threads = _large if num_bytes > SMALL_BYTES else _small
    else:
        return work()
    return await asyncio.get_running_loop().run_in_executor(threads, copy_context().run, work)


def json_array(items: Iterable[object]) -> orjson.Fragment:
    """Returns the items as a JSON array that orjson can embed.

    They are serialised a slice at a time, so other threads get the GIL, and few of them are objects at any one time.
    """
    remaining, pieces = iter(items), [b"["]
    while some := list(islice(remaining, SLICE_ITEMS)):
        pieces += [b"," * (len(pieces) > 1), orjson.dumps(some, option=orjson.OPT_SERIALIZE_NUMPY)[1:-1]]
    return orjson.Fragment(b"".join([*pieces, b"]"]))
