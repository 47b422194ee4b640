"""Which requests draft in a step, and how many guesses: as many as give the most tokens a second, which may be none.

That takes two measurements: how often each request's guesses hold, and what guesses add to a step. Both go stale while
nothing is guessed. Lookup's acceptance can be followed on the host. A network is probed now and then.
"""

from collections import defaultdict
from dataclasses import dataclass, replace
from typing import Protocol

from shardline.workers.scheduler.buckets import Buckets
from shardline.workers.scheduler.drafters import Decode, Drafter
from shardline.workers.scheduler.slots import Slots
from shardline.workers.scheduler.step_costs import StepCosts
from shardline.workers.step_plan import StepPlan

REPLICA_RECENCY = 0.02
"""The weight of the latest round in the replica's acceptance, from which a new request starts."""
START_MARGIN = 1.05
"""Guessing starts only if it promises this speed-up, since its first step drafts and verifies nothing."""
PROBE_SHARE = 0.015
PROBE_ROUNDS = 2
"""The first round of a probe may catch up, which spoils its time."""
TYPICAL_ANSWER = 128
"""An answer is expected to go on for this many tokens, or for as many as it has."""
PLAIN_INTERVAL, PLAIN_STEPS = 512, 4
"""After so many steps without a plain one, a few are made to measure, since contexts grow."""


class GuessPolicy(Protocol):
    def choose(self, decodes: list[Decode], num_decodes: int, most: int, room: int) -> tuple[list[Decode], int]:
        """Returns those of `decodes` that should draft, and how many guesses: up to `most` each, and `room` in all."""

    def note_round(self, slot: int, num_guessed: int, num_accepted: int) -> None: ...

    def note_time(self, plan: StepPlan, seconds: float) -> None: ...

    def forget(self, slot: int) -> None: ...


class FixedPolicy:
    """Every request guesses as much as it may."""

    def choose(self, decodes: list[Decode], num_decodes: int, most: int, room: int) -> tuple[list[Decode], int]:
        return decodes, min(most, room // len(decodes))

    def note_round(self, slot: int, num_guessed: int, num_accepted: int) -> None:
        pass

    def note_time(self, plan: StepPlan, seconds: float) -> None:
        pass

    def forget(self, slot: int) -> None:
        pass


@dataclass
class Acceptance:
    """The chances that guesses hold. They are kept apart because a text that has begun to repeat itself goes on."""

    first: float = 0.6
    later: float = 0.7
    """The chance of a guess if the one before it held."""

    def note(self, num_guessed: int, num_accepted: int, weight: float) -> None:
        self.first += weight * ((num_accepted > 0) - self.first)
        if num_accepted and (num_tried := min(num_accepted, num_guessed - 1)):
            share = weight * num_tried / (1 + weight * (num_tried - 1))
            self.later += share * ((num_accepted - 1) / num_tried - self.later)


class AdaptivePolicy:
    def __init__(self, drafter: Drafter, slots: Slots, buckets: Buckets) -> None:
        self._drafter, self._slots, self._buckets = drafter, slots, buckets
        self._typical = Acceptance()
        self._acceptance: dict[int, Acceptance] = defaultdict(lambda: replace(self._typical))
        self._costs: dict[int, StepCosts] = defaultdict(lambda: StepCosts(buckets, drafter.pass_cost))
        """The costs for each class of batch size, which is the number of its bits."""
        self._until_plain: dict[int, int] = defaultdict(int)
        """For each class, the steps until plain ones are measured. It is negative while they are."""
        self._probes: dict[int, int] = {}
        """The rounds that are left of each slot's probe."""
        self._credit, self._turn = 0.0, 0

    def choose(self, decodes: list[Decode], num_decodes: int, most: int, room: int) -> tuple[list[Decode], int]:
        size = num_decodes.bit_length()
        self._until_plain[size] -= 1
        if self._until_plain[size] < 0:
            if self._until_plain[size] == -PLAIN_STEPS:
                self._until_plain[size] = PLAIN_INTERVAL
            return [], 0
        costs = self._costs[size]
        if resting := [each for each in decodes if not each.has_drafted]:
            self._watch(resting, num_decodes, costs)
        chosen, count = self._profitable(decodes, num_decodes, most, room, costs)
        if self._probes:
            chosen = [each for each in decodes if each.slot in self._probes or each in chosen]
            count = min(max(count, 1), room // max(len(chosen), 1))
            self._count_probes(decodes)
        return chosen, count

    def note_round(self, slot: int, num_guessed: int, num_accepted: int) -> None:
        self._acceptance[slot].note(num_guessed, num_accepted, self._drafter.recency)
        self._typical.note(num_guessed, num_accepted, REPLICA_RECENCY)

    def note_time(self, plan: StepPlan, seconds: float) -> None:
        num_decodes, draft = len(plan.slots), plan.draft
        num_guesses = 0 if plan.num_guesses is None else sum(plan.num_guesses.tolist())
        if len(plan.token_ids) > num_decodes + num_guesses or plan.admissions or (draft and draft.catch_up):
            return
        costs, count = self._costs[num_decodes.bit_length()], draft.count if draft else 0
        if num_guesses or count or plan.slack is not None:
            costs.note(num_decodes, num_guesses, count, seconds)
        else:
            costs.note_plain(num_decodes, seconds)
            if self._until_plain[num_decodes.bit_length()] > 0:
                self._until_plain[num_decodes.bit_length()] = PLAIN_INTERVAL

    def forget(self, slot: int) -> None:
        self._acceptance.pop(slot, None)
        self._probes.pop(slot, None)

    def _profitable(
        self, decodes: list[Decode], num_decodes: int, most: int, room: int, costs: StepCosts
    ) -> tuple[list[Decode], int]:
        """Returns the decodes whose guesses pay, and the count at which they pay best."""
        if len(decodes) > 1:  # A request's first guess must be worth its row.
            cost_of_one, cost_of_all = (costs.by_count(num_decodes, each, 1)[0] for each in (1, len(decodes)))
            least = (cost_of_all - cost_of_one) * num_decodes / (len(decodes) - 1)
            decodes = [each for each in decodes if self._acceptance[each.slot].first > least]
        if not decodes:
            return [], 0
        chances = [self._acceptance[each.slot] for each in decodes]
        gain = sum([each.first for each in chances]) / num_decodes
        later = sum([each.later for each in chances]) / len(chances)
        tokens, best, speedup = 1.0, 0, 1.0 if any(each.has_drafted for each in decodes) else START_MARGIN
        for count, cost in enumerate(costs.by_count(num_decodes, len(decodes), min(most, room // len(decodes))), 1):
            tokens, gain = tokens + gain, gain * later
            if tokens > speedup * cost:
                best, speedup = count, tokens / cost
        if not best:
            return [], 0
        saving = (1 - 1 / speedup) / len(decodes)
        return [each for each in decodes if each.has_drafted or self._repays(each, saving, num_decodes, costs)], best

    def _watch(self, resting: list[Decode], num_decodes: int, costs: StepCosts) -> None:
        """Keeps the acceptance of requests that make no guesses up to date, one of them in each step."""
        self._turn += 1
        slots, slot = self._slots, resting[self._turn % len(resting)].slot
        has_held = self._drafter.would_have_guessed(slots.token_ids[slot, : slots.num_received.item(slot)])
        if has_held is not None:
            return self.note_round(slot, 1, has_held)
        self._credit += PROBE_SHARE
        price = PROBE_ROUNDS * (costs.by_count(num_decodes, len(resting), 1)[0] - 1)
        if self._credit < price or self._probes:
            return None
        probed = [each for each in resting if self._repays(each, PROBE_SHARE, num_decodes, costs)]
        self._credit -= price + sum(self._catch_up_cost(each, num_decodes, costs) for each in probed)
        self._probes = {each.slot: PROBE_ROUNDS for each in probed}
        return costs.doubt()

    def _count_probes(self, decodes: list[Decode]) -> None:
        for each in decodes:
            if each.slot in self._probes and each.has_drafted:
                self._probes[each.slot] -= 1
                if self._probes[each.slot] == 1:
                    del self._probes[each.slot]

    def _repays(self, decode: Decode, saving: float, num_decodes: int, costs: StepCosts) -> bool:
        """Returns whether catching up with a request costs less than `saving` of a step for each token to come."""
        slots, length = self._slots, decode.lowest_start
        expected = max(TYPICAL_ANSWER, length - slots.prompt_length.item(decode.slot))
        to_come = min(expected, slots.max_length.item(decode.slot) - length)
        return self._catch_up_cost(decode, num_decodes, costs) <= saving * to_come

    def _catch_up_cost(self, decode: Decode, num_decodes: int, costs: StepCosts) -> float:
        """Returns it in plain steps. The drafter reads tokens in the share of the model's time that a pass takes."""
        buckets = self._buckets
        num_steps, rest = divmod(self._drafter.num_unread(decode.slot, decode.lowest_start), buckets.largest)
        reading = num_steps * buckets.cost(buckets.largest) + buckets.cost(rest)
        return costs.pass_cost * reading / buckets.cost(num_decodes)
