"""Runs a model and then its draft head over one text, on NumPy, with no scheduler."""

from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from queue import SimpleQueue

import numpy as np

from shardline.workers.backends.cpu.attention import PagedAttention
from shardline.workers.backends.cpu.kv_pool import CpuPool
from shardline.workers.backends.cpu.ops import NumpyOps
from shardline.workers.backends.cpu.step_cache import StepCache
from shardline.workers.backends.cpu.weights import load_weights
from shardline.workers.kv_cache.geometry import CacheGeometry
from shardline.workers.loading import open_decoder
from shardline.workers.step_plan import StepPlan
from tests.support.engine.threads import ThreadGroup


def head_logits(settings, token_ids):
    """Returns the logits of the head's first pass and then of a second, [2, tokens - 2, the model's vocabulary].

    The row of position p reads the token at p + 1. The second pass reads the first one's features and the token at
    p + 2, and writes over its cache. A token that the head never guesses has a logit of minus infinity.
    """
    queues, ranks = defaultdict(SimpleQueue), settings.layout.ranks()
    with ThreadPoolExecutor(len(ranks)) as pool:
        groups = [ThreadGroup(queues, mapping, None) for mapping in ranks]
        return list(pool.map(partial(_run_rank, settings, np.asarray(token_ids, np.int32)), groups))[-1]


def _run_rank(settings, token_ids, group):
    decoder, reader, _ = open_decoder(settings, settings.open_checkpoint(), group.mapping, lambda _: None)
    shard, head, count, weights = decoder.shard, decoder.draft_head, len(token_ids) - 2, load_weights(decoder, reader)
    width = CacheGeometry.of(shard.config, settings).table_width(count)
    pool = CpuPool(shard, settings, 8 * width)
    tables = np.arange(pool.layout.num_groups * width, dtype=np.int32).reshape(-1, 1, width)
    slots, starts, lengths = np.array([[0], [0], [count]], np.int32)
    plan = StepPlan(slots, starts, lengths, token_ids[:count], slots, count, (), np.empty((0, 4), np.int32))

    def ops(shard, shift):
        attention = PagedAttention(shard, StepCache(pool.views, tables, plan, {}))
        return NumpyOps(weights, shard, token_ids[shift : shift + count], {}, attention, group)

    mapping = shard.mapping
    received = None if mapping.is_first_stage else group.receive_from_previous_stage((count, shard.received_size))
    if head is None:
        return group.send_to_next_stage(decoder.forward(ops(shard, 0), received))
    _, features = decoder.forward_with_features(ops(shard, 0), received)
    logits = np.full((2, count, shard.config.vocab_size), -np.inf, np.float32)
    columns = slice(None) if reader.draft_token_ids is None else reader.draft_token_ids
    for shift, of_pass in enumerate(logits, 1):
        hidden = head.forward(own := ops(head.shard, shift), features)
        of_pass[:, columns] = group.join_columns(head.logits(own, hidden))[:, : head.config.vocab_size]
        features = head.features(own, hidden)
    return logits
