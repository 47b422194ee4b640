"""A model of a device for the scheduler's tests. It checks every cell of the cache that a step reads or writes."""

import zlib

import numpy as np

from shardline.workers.kv_cache.offload import StoreJob
from shardline.workers.step_plan import IN_FLIGHT, StepResult

VOCAB, BLOCK = 12, 4


def next_token(tokens):
    return zlib.crc32(bytes(tokens)) % VOCAB


class Text:
    """What a model takes beside tokens, which here is nothing. media_model.py has the other kinds."""

    def planner(self, slots, step_tokens):
        return None

    def items(self, chance, length):
        return ()

    def embed(self, token_ids, items):
        """Returns the tokens that a request should compute."""
        return token_ids

    def embed_step(self, plan, token_ids):
        """Returns the tokens that a step computes, from what the device has been told."""
        return token_ids


TEXT = Text()


class Device:
    """A cell holds its group and all tokens up to its own, so reading another request's or group's cell is noticed.

    A piece of a state holds its place and all tokens so far.
    """

    def __init__(self, cache, media=TEXT):
        self.windows, self.cache, self.media = cache.geometry.windows, cache, media
        states = enumerate(cache.geometry.state_blocks, len(self.windows))
        self.pieces = [(group, index) for group, count in states for index in range(count)]
        self.cells, self.tables, self.last, self.penalty_rows = {}, {}, {}, {}

    def is_held(self, block):
        """Blocks have the replica's numbers here."""
        local, owner = divmod(block, len(self.cache.parts))
        return self.cache.parts[owner].pool._ref_counts[local] > 0

    def cell(self, group, slot, position):
        block = self.tables[group, slot, position // BLOCK]
        assert self.is_held(block), "A step uses a freed block."
        return block, position % BLOCK

    def run(self, plan):
        changes = {
            (group, slot, index): self.cache.owner_of(slot).to_replica(block)
            for group, slot, index, block in plan.new_blocks.tolist()
        }
        assert len(changes) == len(plan.new_blocks)
        self.tables |= changes
        for admission in plan.admissions:
            assert (admission.penalty_row is not None) == admission.sampling.adjusts_logits
            self.penalty_rows[admission.slot] = admission.penalty_row
            self.cells["penalties", admission.penalty_row] = admission.slot
        for source, target in [] if plan.block_copies is None else plan.block_copies.tolist():
            assert self.is_held(source) and self.is_held(target), "A copy uses a freed block."
            self.cells |= {(target, offset): self.cells.get((source, offset)) for offset in range(BLOCK)}
        given = zip(plan.slots.repeat(plan.lengths).tolist(), plan.token_ids.tolist(), strict=True)
        embedded = self.media.embed_step(plan, [self.last[slot] if each == IN_FLIGHT else each for slot, each in given])
        sampled = []
        for entry, (slot, start, row) in enumerate(
            zip(plan.slots.tolist(), plan.starts.tolist(), plan.first_rows, strict=True)
        ):
            new = embedded[row : row + plan.lengths[entry]]
            tokens = (self.cells[self.cell(0, slot, start - 1)][1] if start else b"") + bytes(new)
            for group, window in enumerate(self.windows):
                for position in range(max(0, start + 1 - window), start):
                    assert self.cells[self.cell(group, slot, position)] == (group, tokens[: position + 1])
                for position in range(start, len(tokens)):
                    self.cells[self.cell(group, slot, position)] = group, tokens[: position + 1]
            for group, index in self.pieces:
                cell = self.cell(group, slot, index * BLOCK)
                assert not start or self.cells[cell] == (group, index, tokens[:start])
                self.cells[cell] = group, index, tokens
            if entry in plan.sampled:
                assert self.penalty_rows[slot] is None or self.cells["penalties", self.penalty_rows[slot]] == slot
                self.last[slot] = next_token(tokens)
                sampled.append(self.last[slot])
        return StepResult(np.array(sampled, np.int32))

    def finish_offload(self, job, store, chance):
        """Does a job for a tier of 40 blocks that loses some. Returns whether all of a load arrived."""
        assert all(self.is_held(each.block) for each in job.blocks), "A tier uses a freed block."
        if isinstance(job, StoreJob):
            for key, block in job.blocks:
                store[key] = [self.cells.get((block, offset)) for offset in range(BLOCK)]
            for key in list(store)[:-40]:
                del store[key]
            return True
        if chance.random() < 0.2:
            store.pop(chance.choice(job.blocks).key, None)
        for key, block in job.blocks:
            self.cells |= {(block, offset): cell for offset, cell in enumerate(store.get(key, [None] * BLOCK))}
        return all(key in store for key, _ in job.blocks)

    def receive(self, pull, tokens):
        for group, index in self.pieces:
            self.cells[pull.tables[group, index], 0] = group, index, bytes(tokens[:-1])
        for (group, index), block in np.ndenumerate(pull.tables[: len(self.windows)]):
            for position in range(index * BLOCK, min((index + 1) * BLOCK, len(tokens) - 1)):
                if block >= 0:
                    self.cells[block, position % BLOCK] = group, bytes(tokens[: position + 1])
