"""Which requests draft in a step, and how many guesses: as many as give the most tokens a second, which may be none.

That takes two measurements: how often each request's guesses hold, and what guesses add to a step. Both go stale while
nothing is guessed. Lookup's acceptance can be followed on the host for nothing. A network is probed now and then.
"""

from abc import ABC, abstractmethod
from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

from shardline.models.arrays import Ints
from shardline.workers.scheduler.buckets import Buckets
from shardline.workers.scheduler.drafters import Decode, Drafter, Lookup
from shardline.workers.scheduler.slots import Slots
from shardline.workers.scheduler.step_costs import StepCosts
from shardline.workers.step_plan import LOOKUP_WINDOW, StepPlan

REQUEST_RECENCY, REPLICA_RECENCY, BURST_RECENCY = 0.1, 0.02, 0.5
"""The weight of the latest round in the acceptance of a request, of all requests, and of a text that repeats itself."""
START_MARGIN = 1.05
"""Guessing starts only if it promises this speed-up, since its first step drafts and verifies nothing."""
REST_STEPS = 8
"""Once no guess pays, the question is left for so many steps, since asking it takes the host's time too."""
TELLING_REPEAT = 4
"""A text is taken to repeat itself if this many of its last tokens came up before. Fewer often do by chance."""
PROBE_SHARE = 0.015
"""Probes may take this share of the time."""
TYPICAL_ANSWER = 128
"""An answer is expected to go on for this many tokens, or for as many as it has."""


class Opening(NamedTuple):
    """The room for drafting in a step."""

    decodes: list[Decode]
    """Those that may draft."""
    num_decodes: int
    has_prompts: bool
    max_count: int
    max_rows: int
    """The most guesses of all requests together. It is at least one for each."""

    def most(self, num_drafting: int) -> int:
        return min(self.max_count, self.max_rows // max(num_drafting, 1))


class GuessPolicy:
    """This one makes as many guesses as it may."""

    def rests(self, decodes: Ints) -> bool:
        """Returns whether a step of these slots, which have no guesses, should be left plain without a choice."""
        return False

    def choose(self, opening: Opening) -> tuple[list[Decode], int]:
        """Returns the decodes that should draft, and how many guesses each."""
        return opening.decodes, opening.most(len(opening.decodes))

    def note_round(self, slot: int, num_guessed: int, num_accepted: int) -> None:
        """Takes note of an entry with guesses that has retired."""

    def note_time(self, plan: StepPlan, seconds: float) -> None:
        """Takes note of a step that has retired."""

    def forget(self, slot: int) -> None:
        """Takes note that a slot has been vacated."""


@dataclass
class Acceptance:
    """The chance that a first guess holds, and that a later one does if the one before it held."""

    first: float = 0.6
    later: float = 0.7
    num_rounds: float = 2
    """What the chances rest on. At first they are plain means, in which the starting values count as two rounds."""

    def note(self, num_guessed: int, num_accepted: int, recency: float) -> None:
        self.num_rounds += 1
        recency = max(recency, 1 / self.num_rounds)
        self.first += recency * ((num_accepted > 0) - self.first)
        if num_tried := min(num_accepted, num_guessed - 1):
            weight = recency * num_tried / (1 + recency * (num_tried - 1))
            self.later += weight * ((num_accepted - 1) / num_tried - self.later)


class AdaptivePolicy(GuessPolicy, ABC):
    """Times are in plain steps of the same batch."""

    def __init__(self, drafter: Drafter, slots: Slots, buckets: Buckets) -> None:
        self._drafter, self._slots = drafter, slots
        self._typical = Acceptance()
        self._acceptance: dict[int, Acceptance] = defaultdict(self._first_acceptance)
        self._costs = {
            bits: StepCosts(buckets, 2 ** (bits - 1), drafter.pass_cost)
            for bits in range(1, buckets.largest.bit_length() + 1)
        }
        """The costs for each class of batch size, which is the number of its bits."""
        self._resting_batch = self._rest = 0
        """The size of the batch that rests, and the steps that are left of its rest."""

    def rests(self, decodes: Ints) -> bool:
        self._rest -= 1
        return self._rest > 0 and len(decodes) == self._resting_batch

    def choose(self, opening: Opening) -> tuple[list[Decode], int]:
        num_decodes, costs = opening.num_decodes, self._costs_for(opening)
        if not opening.has_prompts and costs.take_plain_turn():
            return [], 0
        if resting := [each for each in opening.decodes if not each.has_drafted]:
            self._watch(resting, num_decodes, costs)
        chosen, count = self._profitable(opening, costs)
        self._resting_batch, self._rest = num_decodes, 0 if chosen else REST_STEPS
        return chosen, count

    def note_round(self, slot: int, num_guessed: int, num_accepted: int) -> None:
        self._acceptance[slot].note(num_guessed, num_accepted, REQUEST_RECENCY)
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

    def forget(self, slot: int) -> None:
        self._acceptance.pop(slot, None)
        self._rest = 0

    @abstractmethod
    def _watch(self, resting: list[Decode], num_decodes: int, costs: StepCosts) -> None:
        """Keeps the acceptance of requests that make no guesses up to date."""

    def _costs_for(self, opening: Opening) -> StepCosts:
        """Steps with prompts are not timed, so they go by a larger class if that is better known than their own."""
        own = opening.num_decodes.bit_length()
        if not opening.has_prompts:
            return self._costs[own]
        return max((each for bits, each in self._costs.items() if bits >= own), key=lambda each: each.trust)

    def _first_acceptance(self) -> Acceptance:
        return Acceptance(self._typical.first, self._typical.later)

    def _chance(self, slot: int) -> float:
        """Returns the chance that the slot's next first guess holds."""
        return self._acceptance[slot].first

    def _profitable(self, opening: Opening, costs: StepCosts) -> tuple[list[Decode], int]:
        """Returns the decodes whose guesses pay, and the count at which they pay best."""
        num_decodes = opening.num_decodes
        least = costs.row_cost(num_decodes) * num_decodes  # A token is worth its request's share of a step.
        chances = {each: chance for each in opening.decodes if (chance := self._chance(each.slot)) > least}
        if not chances:
            return [], 0
        tokens, gain = 1.0, sum(chances.values()) / num_decodes
        later = sum([self._acceptance[each.slot].later for each in chances]) / len(chances)
        best, speedup = 0, 1.0 if any(each.has_drafted for each in chances) else START_MARGIN
        for count, cost in enumerate(costs.by_count(num_decodes, len(chances), opening.most(len(chances))), 1):
            tokens, gain = tokens + gain, gain * later
            if tokens > speedup * cost:
                best, speedup = count, tokens / cost
        if not best:
            return [], 0
        saving = (1 - 1 / speedup) / len(chances)
        return [each for each in chances if each.has_drafted or self._repays(each, saving, num_decodes, costs)], best

    def _repays(self, decode: Decode, saving: float, num_decodes: int, costs: StepCosts) -> bool:
        """Returns whether catching up with a request costs less than `saving` for each of its tokens to come."""
        slots, length = self._slots, decode.lowest_start
        expected = max(TYPICAL_ANSWER, length - slots.prompt_length.item(decode.slot))
        to_come = min(expected, slots.max_length.item(decode.slot) - length)
        return self._catch_up_cost(decode, num_decodes, costs) <= saving * to_come

    def _catch_up_cost(self, decode: Decode, num_decodes: int, costs: StepCosts) -> float:
        return costs.of_reading(self._drafter.num_unread(decode.slot, decode.lowest_start), num_decodes)


class LookupPolicy(AdaptivePolicy):
    """A request starts to guess once its text repeats itself. That comes in bursts, so a recent hit counts for much."""

    def __init__(self, drafter: Drafter, slots: Slots, buckets: Buckets) -> None:
        super().__init__(drafter, slots, buckets)
        self._bursts: dict[int, float] = {}
        self._turn = 0
        """One request's text is looked at in each step."""

    def rests(self, decodes: Ints) -> bool:
        if not super().rests(decodes) or self._repeats(decodes.item(self._turn % len(decodes))):
            return False
        self._turn += 1
        return True

    def note_round(self, slot: int, num_guessed: int, num_accepted: int) -> None:
        super().note_round(slot, num_guessed, num_accepted)
        self._bursts[slot] = (1 - BURST_RECENCY) * self._bursts.get(slot, 0) + BURST_RECENCY * (num_accepted > 0)

    def forget(self, slot: int) -> None:
        super().forget(slot)
        self._bursts.pop(slot, None)

    def _watch(self, resting: list[Decode], num_decodes: int, costs: StepCosts) -> None:
        slot = resting[self._turn % len(resting)].slot
        self._turn += 1
        self.note_round(slot, 1, self._repeats(slot))

    def _repeats(self, slot: int) -> bool:
        length, token_ids = self._slots.num_received.item(slot), self._slots.token_ids
        text = token_ids[slot, max(0, length - LOOKUP_WINDOW) : length].tobytes()
        return text.find(text[-TELLING_REPEAT * token_ids.itemsize :], 0, -token_ids.itemsize) >= 0

    def _first_acceptance(self) -> Acceptance:
        return Acceptance(0.0, self._typical.later, num_rounds=1 / REQUEST_RECENCY)

    def _chance(self, slot: int) -> float:
        return max(self._acceptance[slot].first, self._bursts.get(slot, 0))


class ProbingPolicy(AdaptivePolicy):
    """Requests that rest are made to draft in two steps, whenever the time for that has been saved up.

    It takes two to time drafting, since the first may catch up.
    """

    def __init__(self, drafter: Drafter, slots: Slots, buckets: Buckets) -> None:
        super().__init__(drafter, slots, buckets)
        self._probed: set[int] = set()
        self._credit = 0.0

    def rests(self, decodes: Ints) -> bool:
        if self._probed or not super().rests(decodes):
            return False
        self._credit += PROBE_SHARE
        return True

    def choose(self, opening: Opening) -> tuple[list[Decode], int]:
        if self._costs_for(opening).trust < 1:
            opening = opening._replace(max_count=1)  # A pass may cost as much as a whole step.
        chosen, count = super().choose(opening)
        if not self._probed:
            return chosen, count
        slots = self._probed | {each.slot for each in chosen}
        chosen = [each for each in opening.decodes if each.slot in slots]
        self._probed -= {each.slot for each in chosen if each.has_drafted}
        return chosen, min(max(count, 1), opening.most(len(chosen)))

    def forget(self, slot: int) -> None:
        super().forget(slot)
        self._probed.discard(slot)

    def _watch(self, resting: list[Decode], num_decodes: int, costs: StepCosts) -> None:
        price = 2 * (costs.by_count(num_decodes, len(resting), 1)[0] - 1)
        self._credit += PROBE_SHARE
        if self._credit >= price:
            share = 2 * PROBE_SHARE / len(resting)  # No one answer should pay much more than the mean.
            probed = [each for each in resting if self._repays(each, share, num_decodes, costs)]
            self._credit = -sum(self._catch_up_cost(each, num_decodes, costs) for each in probed)
            self._probed = {each.slot for each in probed}
            for slot in self._probed:
                self._acceptance[slot].num_rounds = Acceptance.num_rounds
            costs.doubt()


def adaptive_policy(drafter: Drafter, slots: Slots, buckets: Buckets) -> GuessPolicy:
    return (LookupPolicy if isinstance(drafter, Lookup) else ProbingPolicy)(drafter, slots, buckets)
