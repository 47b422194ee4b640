"""How a state deals with guesses, which may be taken back after the step that computes them.

A state takes in only the tokens that are certain. Its entry's guesses wait beside it, with the position up to which
it holds. Where the slot's next entry starts tells how many of them were accepted.
"""

from shardline.models.arrays import Floats
from shardline.workers.backends.cpu.step_cache import StepEntry


def exchange_guesses(entry: StepEntry, inputs: Floats, waiting: Floats, held_until: Floats) -> Floats:
    """Returns the inputs of the guesses that were accepted before this entry, and lets its own wait in their place.

    `inputs` has a row for each of the entry's tokens. The other two are views of the state, and are empty if the model
    does not speculate. `held_until` has the position in each of its elements, and float32 holds that exactly.
    """
    if not held_until.size:
        return inputs[:0]
    accepted = waiting[: entry.start - int(held_until.flat[0]) if entry.start else 0].copy()
    waiting[: entry.num_guesses] = inputs[len(inputs) - entry.num_guesses :]
    held_until[:] = entry.end - entry.num_guesses
    return accepted
