"""A model of a device for the scheduler's tests. It checks every cell of the cache that a step reads or writes."""

import zlib

import numpy as np

from shardline.workers.kv_cache.offload import StoreJob
from shardline.workers.step_plan import IN_FLIGHT, LogprobsResult, StepResult

VOCAB, BLOCK = 12, 4


def next_token(tokens, allowed=range(VOCAB)):
    wanted = zlib.crc32(bytes(tokens)) % VOCAB
    return wanted if wanted in allowed else min(allowed)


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

    A piece of a state holds its place and all tokens so far, but for the guesses of its slot's last entry.
    """

    def __init__(self, cache, media=TEXT, drafter=None):
        self.windows, self.cache, self.media, self.drafter = cache.geometry.windows, cache, media, drafter
        states = enumerate(cache.geometry.state_blocks, len(self.windows))
        self.pieces = [(group, index) for group, count in states for index in range(count)]
        self.cells, self.tables, self.admissions = {}, {}, {}
        self.lengths, self.next_tokens, self.beside_states = {}, {}, {}

    def is_held(self, block):
        """Blocks have the replica's numbers here."""
        local, owner = divmod(block, len(self.cache.parts))
        return self.cache.parts[owner].pool._ref_counts[local] > 0

    def cell(self, group, slot, position):
        block = self.tables[group, slot, position // BLOCK]
        assert self.is_held(block), "A step uses a freed block."
        return block, position % BLOCK

    def run(self, plan, masks=()):
        self._apply_changes(plan)
        keeps_lengths, plan = plan.speculates, self._resolve(plan)
        mask_of = dict(zip(plan.masked, masks, strict=True))
        embedded = self.media.embed_step(plan, plan.token_ids.tolist())
        drawn, accepted, held = [], [], []
        for entry, (slot, start, row) in enumerate(zip(plan.slots.tolist(), plan.starts, plan.first_rows, strict=True)):
            num_guesses = 0 if plan.num_guesses is None else int(plan.num_guesses[entry])
            tokens = self._compute(slot, int(start), embedded[row : row + plan.lengths[entry]], num_guesses)
            if entry in plan.sampled:
                ends = range(len(tokens) - num_guesses, len(tokens) + 1)
                draws = [self._draw(slot, tokens[:end], mask_of.get(each)) for each, end in enumerate(ends, len(drawn))]
                stops, count = self.admissions[slot].stop_token_ids, 0
                while count < num_guesses and tokens[ends[count]] == draws[count] not in stops:
                    count += 1
                drawn, accepted, self.next_tokens[slot] = drawn + draws, [*accepted, count], [draws[count]]
                self.lengths[slot] = ends[count] if keeps_lengths else None
                tokens = tokens[: ends[count]] + bytes([draws[count]])
            held.append(tokens)
        drawn, scores = np.array(drawn, np.int32), None
        if plan.logprobs:  # A token's logprob is its id.
            tops = np.empty((len(plan.logprobs.logit_rows), 0))
            scores = LogprobsResult(drawn[plan.logprobs.logit_rows], tops, tops)
        return StepResult(drawn, scores, np.array(accepted, np.int32), *self._draft(plan, held))

    def _resolve(self, plan):
        starts, token_ids = plan.starts.copy(), []
        for entry, given in enumerate(np.split(plan.token_ids, plan.first_rows[1:])):
            slot = plan.slots[entry]
            if plan.lowest_starts[entry] < plan.starts[entry]:
                starts[entry] = self.lengths[slot]
                assert plan.lowest_starts[entry] <= starts[entry] <= plan.starts[entry] and set(given) == {IN_FLIGHT}
            token_ids += [self.next_tokens[slot][at] if each == IN_FLIGHT else each for at, each in enumerate(given)]
        return plan.made_exact(starts, np.array(token_ids, np.int32))

    def _compute(self, slot, start, new, num_guesses):
        tokens = (self.cells[self.cell(0, slot, start - 1)][1] if start else b"") + bytes(new)
        for group, window in enumerate(self.windows):
            for position in range(max(0, start + 1 - window), start):
                assert self.cells[self.cell(group, slot, position)] == (group, tokens[: position + 1])
            for position in range(start, len(tokens)):
                self.cells[self.cell(group, slot, position)] = group, tokens[: position + 1]
        certain = len(tokens) - num_guesses
        for group, index in self.pieces:
            cell = self.cell(group, slot, index * BLOCK)
            if start:
                *place, state = self.cells[cell]
                assert place == [group, index] and len(state) <= start
                assert (state + self.beside_states[slot])[:start] == tokens[:start]
            self.cells[cell] = group, index, tokens[:certain]
        self.beside_states[slot] = tokens[certain:]
        return tokens

    def _draw(self, slot, tokens, mask):
        penalty_row = self.admissions[slot].penalty_row
        assert penalty_row is None or self.cells["penalties", penalty_row] == slot
        return next_token(tokens, [each for each in range(VOCAB) if mask is None or mask[0] >> each & 1])

    def _draft(self, plan, token_ids):
        if self.drafter:
            self.drafter.read(self, plan, token_ids)
        if not plan.draft:
            return None, None
        guesses = [self.drafter.guess(token_ids[entry], plan.draft.count) for entry in plan.draft.entries]
        for slot, own in zip(plan.slots[plan.draft.entries], guesses, strict=True):
            self.next_tokens[slot] += own
        return np.array(guesses, np.int32), self.drafter.num_found(plan.draft)

    def _apply_changes(self, plan):
        changes = {
            (group, slot, index): self.cache.owner_of(slot).to_replica(block)
            for group, slot, index, block in plan.new_blocks.tolist()
        }
        assert len(changes) == len(plan.new_blocks)
        self.tables |= changes
        for admission in plan.admissions:
            assert (admission.penalty_row is not None) == admission.sampling.adjusts_logits
            self.admissions[admission.slot], self.beside_states[admission.slot] = admission, b""
            if self.drafter:
                self.drafter.admit(admission.slot)
            self.cells["penalties", admission.penalty_row] = admission.slot
        for source, target in [] if plan.block_copies is None else plan.block_copies.tolist():
            assert self.is_held(source) and self.is_held(target), "A copy uses a freed block."
            self.cells |= {(target, offset): self.cells.get((source, offset)) for offset in range(BLOCK)}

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
