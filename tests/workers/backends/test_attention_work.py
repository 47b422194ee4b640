"""The work lists of paged attention, which need no GPU."""

from collections import Counter, defaultdict

import numpy as np
import pytest

from shardline.models.layer_configs import Indexer
from shardline.workers.backends.cuda.step.attention_work import PAGE, AttentionShape, AttentionWork
from shardline.workers.backends.cuda.step.speculative_attention_work import SpeculativeAttentionWork
from tests.support.checkpoints.shapes import plan_of

MAX_TOKENS, SLOTS = 160, 16


def random_plan(seed):
    random = np.random.default_rng(seed)
    count = random.integers(1, SLOTS + 1)
    lengths = np.where(random.random(count) < 0.5, 1, random.integers(1, MAX_TOKENS // count + 1, count))
    starts = random.integers(0, random.choice([2, 200, 9000], count))
    return plan_of([*zip(starts, lengths, strict=True)])


@pytest.mark.parametrize(
    ("group", "window", "indexer"), [(4, None, None), (9, 1100, None), (1, 17, None), (8, None, Indexer(1, 64, 96, 4))]
)
def test_items_cover_what_each_head_sees_once_and_fit_the_scratch_memory(group, window, indexer):
    work = AttentionWork(0, AttentionShape(2 * group, 2, 128, window, indexer, False, False), MAX_TOKENS, SLOTS, 26)
    for seed in range(20):
        plan, record, ranges = random_plan(seed), np.full(1, -1, work.fields), defaultdict(list)
        work.write(plan, record)
        decodes, prefills = (
            record[work.field(f"{kind}_items")][0, : record[work.field(f"num_{kind}_items")][0, 0]].tolist()
            for kind in ("decode", "prefill")
        )
        entries = zip(plan.starts.tolist(), plan.ends.tolist(), strict=True)
        tokens = [(slot, position) for slot, entry in enumerate(entries) for position in range(*entry)]
        assert len(decodes) <= work.max_decode_items(plan.bucket)
        for index, (token, slot, begin, end, first_split, num_splits) in enumerate(decodes):
            assert tokens[token][0] == slot and decodes[first_split][0] == token
            assert first_split <= index < first_split + num_splits
            assert num_splits == 1 or index < work.decodes_at_once
            for head in range(group):
                ranges[token, head] += [range(begin, end)]
        partials = [first_split + split for *_, first_split, split, num_splits in prefills if num_splits > 1]
        assert sorted(partials) == list(range(len(partials))) and len(partials) <= 2 * work.prefills_at_once
        for slot, first_token, start, offset, num_rows, begin, end, *_ in prefills:
            assert tokens[first_token] == (slot, start) and begin % PAGE == 0 and begin < end
            for token, head in (divmod(row, group) for row in range(offset, offset + num_rows)):
                after = start + token + 1
                ranges[first_token + token, head] += [range(max(begin, after - (window or after)), min(end, after))]

        assert len(ranges) == len(tokens) * group
        for (token, _), pieces in ranges.items():
            after, pieces = tokens[token][1] + 1, sorted(filter(None, pieces), key=lambda piece: piece.start)
            is_gathered = indexer and token in {item[0] for item in decodes}
            num_seen = min(after, window or (96 + after % 4 if is_gathered else after))
            assert [piece.stop for piece in pieces[:-1]] == [piece.start for piece in pieces[1:]]
            assert (pieces[0].start, pieces[-1].stop) == ((0, num_seen) if is_gathered else (after - num_seen, after))


def listed(work, plan):
    record = np.full(1, -1, work.fields)
    work.write(plan, record)
    return (
        record[work.field(f"{kind}_items")][0, : record[work.field(f"num_{kind}_items")][0, 0]].tolist()
        for kind in ("decode", "prefill")
    )


@pytest.mark.parametrize(
    ("group", "size", "window", "indexer"),
    [(4, 128, None, None), (9, 512, 1100, None), (1, 64, 17, None), (8, 256, None, Indexer(1, 64, 96, 4))],
)
def test_under_speculation_each_token_is_in_one_job_and_guesses_never_go_to_the_prefill(group, size, window, indexer):
    shape = AttentionShape(2 * group, 2, size, window, indexer, False, False)
    work = SpeculativeAttentionWork(0, shape, MAX_TOKENS, SLOTS, 26, max_guesses=7)
    for seed in range(40):
        plan, num_rows = random_plan(seed), Counter()
        (decodes, prefills), slots = listed(work, plan), np.repeat(plan.slots, plan.lengths)
        assert len(decodes) <= work.max_decode_items(plan.bucket)
        for index, (row, slot, length, first_split, num_splits) in enumerate(decodes):
            assert slots[row] == slots[row + length - 1] == slot and 0 < length <= work.item_tokens
            assert decodes[first_split : first_split + num_splits] == [decodes[index]] * num_splits
            assert first_split <= index < first_split + num_splits
            assert num_splits == 1 or index < work.decodes_at_once
            num_rows.update([*range(row, row + length)] * group if index == first_split else [])
        for slot, first_token, _, offset, count, *_, split, _ in prefills:
            assert plan.lengths[slot] > 8
            num_rows.update([] if split else [first_token + row // group for row in range(offset, offset + count)])
        assert num_rows == dict.fromkeys(range(len(slots)), group)


def test_a_requests_guesses_share_one_pass_over_a_long_context_which_fills_the_gpu():
    work = SpeculativeAttentionWork(0, AttentionShape(32, 8, 128, None, None, False, False), 2048, 256, 132, 7)
    decodes, _ = listed(work, plan_of([(100_000, 8)]))
    assert decodes == [[0, 0, 8, 0, len(decodes)]] * len(decodes)
    assert 0.95 <= len(decodes) * work.decode_columns / (3 * work.num_multiprocessors) <= 1
