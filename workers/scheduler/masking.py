"""Which tokens a step's requests may draw, given their grammars, token filters and `min_tokens`."""

from itertools import groupby

import numpy as np

from shardline.models.arrays import Ints, Masks, runs
from shardline.workers.sampling.masks import TokenFilter, allows, intersect_masks, mask_without
from shardline.workers.scheduler.slots import Sequence, Slots
from shardline.workers.step_plan import StepPlan


class Masker:
    def __init__(self, slots: Slots, vocab_size: int) -> None:
        self._slots, self._vocab_size = slots, vocab_size
        self._open_mask = mask_without((), vocab_size)

    def masked_draws(self, plan: StepPlan) -> Ints:
        """Returns all the draws of each entry whose first may need a mask."""
        positions = (plan.lowest_starts + plan.lengths)[plan.sampled] - plan.num_draws + 1
        is_masked = positions < self._slots.masked_until[plan.slots[plan.sampled]]
        return runs(plan.first_draws[is_masked], plan.num_draws[is_masked])

    def masks(self, plan: StepPlan) -> Masks:
        masks, first = np.tile(self._open_mask, (len(plan.masked), 1)), 0
        for slot, draws in groupby(plan.draw_slots[plan.masked].tolist()):
            count = len(list(draws))
            if sequence := self._slots.sequences.get(slot):
                self._write(slot, sequence, masks[first : first + count])
            first += count
        return masks

    def _write(self, slot: int, sequence: Sequence, masks: Masks) -> None:
        """Writes the mask of a request's next token, and then one after each of its guesses that can hold."""
        request, grammar, token_ids = sequence.request, sequence.grammar, self._slots.token_ids[slot]
        sequence.mask_errors.clear()
        for position, mask in enumerate(masks, first := int(self._slots.num_received[slot])):
            if position > first:
                guess = int(token_ids[position - 1])
                if guess in request.stop_token_ids or not allows(masks[position - first - 1], guess):
                    return
                if grammar:
                    if grammar.is_complete:
                        return
                    grammar = grammar.copy() if grammar is sequence.grammar else grammar
                    grammar.accept(guess)
            if grammar:
                grammar.write_mask(mask)
                sequence.mask_errors[position] = grammar.error
            if request.sampling.restricts_tokens:
                sequence.token_filter = sequence.token_filter or TokenFilter(request.sampling, self._vocab_size)
                sequence.token_filter.restrict(mask, token_ids[request.prompt_length : position])
            if position < request.prompt_length + request.sampling.min_tokens:
                if sequence.all_but_stops is None:
                    sequence.all_but_stops = mask_without(request.stop_token_ids, self._vocab_size)
                intersect_masks(mask, sequence.all_but_stops)
