"""The one client for both servers. It deals a load to several processes, since one could not keep up with a GPU."""

import asyncio
import multiprocessing
import os
import resource
import time
from dataclasses import dataclass

import aiohttp
import numpy as np

from comparison.loads import Request
from comparison.record import Run
from shardline.cluster.bench.over_http import Reads, parse_stream, record_stream
from shardline.cluster.bench.report import Percentiles
from shardline.models.errors import ShardlineError

NUM_PROCESSES = 8
LEAD_SECONDS = 0.1
"""A load starts after this long, so that every process has its part by then."""


@dataclass(frozen=True)
class Part:
    """What one process measured. Times are by the monotonic clock, which all processes share."""

    streams: list[np.ndarray]
    """For each request, the time at which it was sent and then that of each of its chunks."""
    cpu_seconds: float


class Client:
    def __init__(self, silent_seconds: float) -> None:
        _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
        self._silent_seconds = silent_seconds
        # They leave our process group, because a signal that killed one could leave the pool locked.
        self._pool = multiprocessing.get_context("fork").Pool(NUM_PROCESSES, os.setpgrp)

    def run(self, url: str, requests: list[Request]) -> Run:
        start = time.perf_counter() + LEAD_SECONDS
        jobs = [(url, requests[first::NUM_PROCESSES], start, self._silent_seconds) for first in range(NUM_PROCESSES)]
        parts = self._pool.starmap(_run_part, jobs, chunksize=1)
        streams = [stream for part in parts for stream in part.streams]
        seconds = max(stream[-1] for stream in streams) - min(stream[0] for stream in streams)
        gaps = np.concatenate([np.diff(stream[1:]) for stream in streams])
        return Run(
            requests=len(requests),
            output_tokens=sum(request.output_tokens for request in requests),
            seconds=seconds,
            first_token_ms=Percentiles.in_ms(np.array([stream[1] - stream[0] for stream in streams])),
            gap_ms=Percentiles.in_ms(gaps) if len(gaps) else None,
            longest_gap_ms=gaps.max() * 1000 if len(gaps) else None,
            client_load=max(part.cpu_seconds for part in parts) / seconds,
        )


def _run_part(url: str, requests: list[Request], start: float, silent_seconds: float) -> Part:
    cpu_before = time.process_time()
    try:
        answers = asyncio.run(_send(url, requests, start, silent_seconds))
    except aiohttp.ClientError as error:  # Not all of these can be pickled.
        raise ShardlineError(f"A request failed: {error!r}") from None
    cpu_seconds, streams = time.process_time() - cpu_before, []
    for request, (sent, reads) in zip(requests, answers, strict=True):
        arrivals, output_tokens = parse_stream(reads)
        if output_tokens != request.output_tokens:
            raise ShardlineError(f"An answer had {output_tokens} tokens instead of {request.output_tokens}.")
        streams.append(np.array([sent, *arrivals]))
    return Part(streams, cpu_seconds)


async def _send(url: str, requests: list[Request], start: float, silent_seconds: float) -> list[tuple[float, Reads]]:
    # No connection is used twice, since a server may close an idle one just as a request is sent on it.
    connector = aiohttp.TCPConnector(limit=0, force_close=True)
    timeout = aiohttp.ClientTimeout(sock_connect=silent_seconds, sock_read=silent_seconds)
    async with aiohttp.ClientSession(connector=connector, timeout=timeout) as session:

        async def send(request: Request) -> tuple[float, Reads]:
            await asyncio.sleep(start + request.due - time.perf_counter())
            return time.perf_counter(), await record_stream(session, url, request.body)

        return await asyncio.gather(*map(send, requests))
