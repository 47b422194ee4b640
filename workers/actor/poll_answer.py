"""The answer to a poll as it travels: bytes, numbers and tuples.

Every step sends one. Pickling a class or an array would take longer than all else in its delivery.
"""

from typing import Any

import numpy as np

from shardline.workers.actor.output_router import PollResult
from shardline.workers.requests import EngineStats, Output

PollAnswer = tuple[Any, ...]


def pack_answer(result: PollResult, load: EngineStats) -> PollAnswer:
    output = result.output
    request_ids = output.request_ids.astype(np.int64, copy=False).tobytes()
    token_ids = output.token_ids.astype(np.int32, copy=False).tobytes()
    reports = output.finishes, output.extras, output.timings
    return result.cursor, request_ids, token_ids, reports, result.prefixes, tuple(vars(load).values())


def unpack_answer(answer: PollAnswer) -> tuple[PollResult, EngineStats]:
    cursor, request_ids, token_ids, reports, prefixes, load = answer
    output = Output(np.frombuffer(request_ids, np.int64), np.frombuffer(token_ids, np.int32), *reports)
    return PollResult(cursor, output, prefixes), EngineStats(*load)
