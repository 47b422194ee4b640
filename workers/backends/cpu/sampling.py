"""Sampling in NumPy. The GPU's kernel makes the same draws from the same logits."""

import numpy as np
from numpy.typing import NDArray

from shardline.models.arrays import Floats, Ints, Masks
from shardline.workers.requests import SamplingParams
from shardline.workers.sampling.penalties import BIAS_SHIFT, IN_PROMPT, MAX_COUNT, PenaltyState
from shardline.workers.sampling.transcripts import prefer_timestamps
from shardline.workers.step_plan import NON_FINITE, LogprobsResult

GOLDEN = np.uint64(0x9E3779B97F4A7C15)


def sample(
    logits: Floats, sampling: SamplingParams, penalties: PenaltyState | None, position: int, mask: Masks | None = None
) -> int:
    """Returns the token at `position`, drawn from the logits of the one before."""
    if not np.isfinite(logits).all():
        return NON_FINITE
    scores = logits.astype(np.float64)
    if penalties is not None:
        _adjust(scores, sampling, penalties)
    if mask is not None:
        scores[np.unpackbits(mask.view(np.uint8), count=len(scores), bitorder="little") == 0] = -np.inf
    if sampling.transcript:
        prefer_timestamps(scores, sampling.transcript.first_timestamp)
    if sampling.is_greedy:
        return int(scores.argmax())
    scores = (scores - scores.max()) / sampling.temperature
    kept = _filter(scores, sampling)
    # An exponential race: token i wins with probability proportional to exp(scores[i]). Unlike walking the
    # cumulative sum, a rounding difference in the logits almost never changes the winner.
    return int(kept[(scores[kept] - np.log(_exponentials(sampling.seed, position, kept))).argmax()])


def score(logits: Floats, token_ids: Ints, num_top: int) -> LogprobsResult:
    """Returns the logprobs of these tokens and of the likeliest. Of equally likely tokens, the lowest id is first."""
    logprobs = np.empty(len(logits), np.float32)
    top_ids = np.zeros((len(logits), num_top), np.int32)
    top_logprobs = np.zeros((len(logits), num_top), np.float32)
    for index, row in enumerate(logits):
        row = row - row.max()
        row -= np.log(np.exp(row).sum())
        logprobs[index] = row[token_ids[index]]
        if num_top and np.isfinite(row).all():
            best = np.flatnonzero(row >= np.partition(row, -num_top)[-num_top])
            top_ids[index] = best[np.argsort(-row[best], kind="stable")[:num_top]]
            top_logprobs[index] = row[top_ids[index]]
    return LogprobsResult(logprobs, top_ids, top_logprobs)


def _adjust(scores: NDArray[np.float64], sampling: SamplingParams, penalties: PenaltyState) -> None:
    noted = np.flatnonzero(penalties)
    own = scores[noted] + (penalties[noted] >> BIAS_SHIFT).astype(np.uint16).view(np.float16)
    generated, was_seen = penalties[noted] & MAX_COUNT, penalties[noted] & (IN_PROMPT | MAX_COUNT) > 0
    own = np.where(was_seen, own * np.where(own > 0, 1 / sampling.repetition_penalty, sampling.repetition_penalty), own)
    scores[noted] = own - sampling.frequency_penalty * generated - sampling.presence_penalty * (generated > 0)


def _filter(scores: NDArray[np.float64], sampling: SamplingParams) -> NDArray[np.intp]:
    """Returns the ids that top_k, top_p and min_p leave. Each is a floor on the score, so ties stay together."""
    floor = -np.inf
    if 0 < sampling.top_k < len(scores):
        floor = np.partition(scores, -sampling.top_k)[-sampling.top_k]
    if sampling.top_p < 1:
        ranked = np.sort(scores[scores >= floor])[::-1]
        mass = np.cumsum(np.exp(ranked))
        floor = ranked[np.searchsorted(mass, sampling.top_p * mass[-1])]
    if sampling.min_p > 0:
        floor = max(floor, np.log(sampling.min_p))
    return np.flatnonzero(scores >= floor)


def _exponentials(seed: int, position: int, token_ids: NDArray[np.intp]) -> NDArray[np.float64]:
    """One draw from Exp(1) for each id: a pure function of seed, position and id."""
    key = _mix(_mix(np.array([seed], np.uint64)) + np.array([position], np.uint64) * GOLDEN)
    bits = _mix(key + token_ids.astype(np.uint64) * GOLDEN) >> np.uint64(32)
    return -np.log1p(-(bits + 0.5) / 2**32)


def _mix(z: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """SplitMix64's output function."""
    z = z + GOLDEN
    z = (z ^ (z >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return z ^ (z >> np.uint64(31))
