"""Drafters for the model of a device. They know the model, err by chance, and check what they are given to read."""

import numpy as np

from shardline.workers.scheduler.drafters import DraftModel, Head, Lookup
from shardline.workers.step_plan import IN_FLIGHT
from tests.support.engine.device_model import BLOCK, VOCAB, next_token


class ModelOfDrafter:
    """`host` is the scheduler's side. `read` checks a step, in which each entry has come to hold some `token_ids`."""

    def __init__(self, chance, accuracy):
        self.chance, self.accuracy = chance, accuracy

    def admit(self, slot):
        pass

    def guess(self, tokens, count):
        for _ in range(count):
            is_right = self.chance.random() < self.accuracy
            tokens += bytes([next_token(tokens) if is_right else self.chance.randrange(VOCAB)])
        return list(tokens[len(tokens) - count :])

    def num_found(self, draft):
        return None


class ModelOfHead(ModelOfDrafter):
    def __init__(self, chance, accuracy):
        super().__init__(chance, accuracy)
        self.host, self.next_ids = Head(), {}

    def admit(self, slot):
        self.next_ids.pop(slot, None)

    def read(self, device, plan, token_ids):
        for entry, (slot, next_id) in enumerate(zip(plan.slots.tolist(), plan.draft.next_token_ids, strict=True)):
            assert (next_id == IN_FLIGHT) == (entry in plan.sampled)
            assert self.next_ids.get(slot, IN_FLIGHT) in (IN_FLIGHT, plan.token_ids[plan.first_rows[entry]])
            self.next_ids[slot] = next_id
        for entry in plan.draft.entries:
            for position in range(plan.ends[entry], plan.ends[entry] + plan.draft.count):
                device.cells[device.cell(0, plan.slots[entry], position)] = "a head's guess"


class ModelOfLookup(ModelOfDrafter):
    """It keeps a token in each cell. A draft model differs only in where its cells lie, and in its windows."""

    def __init__(self, chance, accuracy):
        super().__init__(chance, accuracy)
        self.host, self.windows, self.cells, self.num_caught_up = Lookup(step_tokens=8), [1 << 30], {}, 0

    def cell(self, group, slot, position):
        return slot, position

    def num_found(self, draft):
        return np.array([self.chance.choice([0, draft.count, draft.count]) for _ in draft.entries], np.int32)

    def read(self, device, plan, token_ids):
        if not plan.draft:
            return
        if catch_up := plan.draft.catch_up:
            assert len(catch_up.token_ids) <= 8
            self.num_caught_up += len(unread := catch_up.token_ids.tolist())
            for slot, start, length in zip(catch_up.slots, catch_up.starts, catch_up.lengths, strict=True):
                [entry] = np.flatnonzero(plan.slots == slot)
                assert start + length <= plan.starts[entry]
                own, unread = bytes(unread[:length]), unread[length:]
                # A picture's tokens are read as they are in the prompt.
                assert all(a == b or b >= VOCAB for a, b in zip(own, token_ids[entry][start:], strict=False))
                self._append(slot, start, token_ids[entry][: start + length])
        for entry in plan.draft.entries:
            self._append(plan.slots[entry], plan.starts[entry], token_ids[entry], plan.draft.count - 1)

    def _append(self, slot, start, token_ids, num_guesses=0):
        for group, window in enumerate(self.windows):
            for position in range(max(0, start + 1 - window), len(token_ids) + num_guesses):
                cell, content = self.cell(group, slot, position), (group, token_ids[: position + 1])
                assert position >= start or self.cells[cell] == content
                self.cells[cell] = content if position < len(token_ids) else "a guess"


class ModelOfDraft(ModelOfLookup):
    def __init__(self, chance, accuracy, cache, max_seq_len):
        super().__init__(chance, accuracy)
        self.host, self.windows, self.tables = DraftModel(cache, max_seq_len, 8), cache.geometry.windows, {}

    def cell(self, group, slot, position):
        return self.tables[group, slot, position // BLOCK], position % BLOCK

    def num_found(self, draft):
        return None

    def read(self, device, plan, token_ids):
        if plan.draft:
            self.tables |= {(group, slot, index): block for group, slot, index, block in plan.draft.new_blocks.tolist()}
        super().read(device, plan, token_ids)
