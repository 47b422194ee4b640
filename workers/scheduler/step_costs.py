"""What speculation adds to a step of decodes, learnt from the time that steps take.

The added time, in plain steps, is taken to be linear in a few features of a step. A Kalman filter follows their
weights, so that one or two steps correct a first estimate that is far off, and later noise moves little.
"""

from collections import deque
from statistics import median

import numpy as np
from numpy.typing import NDArray

from shardline.workers.scheduler.buckets import Buckets

NOISE = 0.15
"""One step's time errs by about this share."""
OUTLIER = 2.0
"""An error counts for at most this many standard deviations, since the host may stall for any length of time."""
DRIFT = 0.002
"""With each measurement the weights regain this share of their first variance."""
DEAREST_ROWS = 0.5
"""A guess for every request is not expected to add more than this, beyond what the buckets say."""
PLAIN_SAMPLES, PLAIN_INTERVAL = 5, 512
"""A plain step's time is the median of so many. They are taken anew after this many other steps, as contexts grow."""
TRUSTED_SAMPLES = 8
EAGER_SAMPLES, SAMPLE_INTERVAL = 32, 8
"""Every speculating step is measured at first, and later one in so many, since the filter takes the host's time too."""


class StepCosts:
    """The costs at one class of batch size, in plain steps."""

    def __init__(self, buckets: Buckets, batch_size: int, pass_cost: float) -> None:
        self._buckets = buckets
        self._weights = np.array([0.05, 0.05, 1.0, 0.0, pass_cost])
        """They are in the order of `_features`."""
        self._first_variance = np.diag(np.square([0.1, 0.2, 0.5, min(0.02 * batch_size, DEAREST_ROWS), 2 * pass_cost]))
        self._variance = self._first_variance.copy()
        self._plain: deque[float] = deque(maxlen=PLAIN_SAMPLES)
        """The latest plain steps' seconds, each over what the buckets say that it costs."""
        self._until_plain = 0
        """The steps until plain ones must be timed. It is negative while they are."""
        self._num_samples = self._num_measured = 0
        """The speculating steps since the weights were last in doubt, and all that have gone into them."""
        self._tables: dict[tuple[int, int, int], list[float]] = {}
        self._row_costs: dict[int, float] = {}

    @property
    def trust(self) -> float:
        """It rises from 0 to 1 with the first measurements."""
        return min(self._num_measured / TRUSTED_SAMPLES, 1)

    def take_plain_turn(self) -> bool:
        """Counts a step of decodes that is being planned, and returns whether it should be a plain one."""
        self._until_plain = self._until_plain - 1 if self._until_plain > -PLAIN_SAMPLES else PLAIN_INTERVAL
        return self._until_plain < 0

    def row_cost(self, num_decodes: int) -> float:
        """Returns what one more guess adds to a step that has some."""
        if num_decodes not in self._row_costs:
            more, fewer = (np.array(self._features(num_decodes, count, 0)) for count in (num_decodes + 1, 1))
            self._row_costs[num_decodes] = float((more - fewer) @ self._weights) / num_decodes
        return self._row_costs[num_decodes]

    def of_reading(self, num_tokens: int, num_decodes: int) -> float:
        """Returns what a catch-up costs. A drafter reads tokens in the share of the model's time that a pass takes."""
        cost, largest = self._buckets.cost, self._buckets.largest
        reading = num_tokens // largest * cost(largest) + cost(num_tokens % largest)
        return float(self._weights[-1]) * reading / cost(num_decodes)

    def by_count(self, num_decodes: int, num_guessing: int, most: int) -> list[float]:
        """Returns what a step costs if some decodes verify and draft 1, 2 and up to `most` guesses."""
        if (key := (num_decodes, num_guessing, most)) not in self._tables:
            features = [self._features(num_decodes, num_guessing * count, count) for count in range(1, most + 1)]
            self._tables[key] = (1 + np.array(features) @ self._weights).tolist()
        return self._tables[key]

    def note_plain(self, num_decodes: int, seconds: float) -> None:
        self._plain.append(seconds / self._buckets.cost(num_decodes))
        if self._until_plain > 0:
            self._until_plain = PLAIN_INTERVAL

    def note(self, num_decodes: int, num_guesses: int, count: int, seconds: float) -> None:
        """Takes note of a step that verified `num_guesses` in all, and drafted `count` for each request."""
        self._num_samples += 1
        if not self._plain or (self._num_samples > EAGER_SAMPLES and self._num_samples % SAMPLE_INTERVAL):
            return
        features: NDArray[np.float64] = np.array(self._features(num_decodes, num_guesses, count))
        expected = 1 + features @ self._weights
        spread = self._variance @ features
        variance = features @ spread + (NOISE * expected) ** 2
        error = seconds / (median(self._plain) * self._buckets.cost(num_decodes)) - expected
        gain, limit = spread / variance, OUTLIER * variance**0.5
        self._weights = np.maximum(self._weights + gain * min(max(error, -limit), limit), 0)
        self._variance += DRIFT * (self._first_variance - self._variance)
        if abs(error) < limit:
            self._variance -= gain[:, None] * spread
        self._tables, self._row_costs, self._num_measured = {}, {}, self._num_measured + 1

    def doubt(self) -> None:
        """Lets the next steps count for more, after a long time without any that speculated."""
        self._variance += (self._first_variance - self._variance) / 4
        self._num_samples = 0

    def _features(self, num_decodes: int, num_guesses: int, count: int) -> tuple[float, ...]:
        """Returns: that it speculates, that it verifies, what the buckets add, the guesses a request, the passes."""
        cost = self._buckets.cost
        padding = cost(num_decodes + num_guesses) / cost(num_decodes) - 1
        return 1.0, float(num_guesses > 0), padding, num_guesses / num_decodes, count
