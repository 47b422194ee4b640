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
PLAIN_SAMPLES = 5
EAGER_SAMPLES, SAMPLE_INTERVAL = 32, 8
"""Every speculating step is measured at first, and later one in so many, since the filter takes the host's time too."""


class StepCosts:
    """The costs at one class of batch size."""

    def __init__(self, buckets: Buckets, pass_cost: float) -> None:
        self._buckets = buckets
        # In the order of `_features`.
        self._weights = np.array([0.05, 0.05, 1.0, 0.0, pass_cost])
        self._first_variance = np.diag(np.square([0.1, 0.2, 0.5, 0.02, 2 * pass_cost]))
        self._variance = self._first_variance.copy()
        self._plain: deque[float] = deque(maxlen=PLAIN_SAMPLES)
        """The latest plain steps' seconds, each over what the buckets say that it costs."""
        self._num_samples = 0
        self._tables: dict[tuple[int, int, int], list[float]] = {}

    @property
    def pass_cost(self) -> float:
        return self._weights.item(-1)

    def by_count(self, num_decodes: int, num_guessing: int, most: int) -> list[float]:
        """Returns what a step costs, in plain steps, if some decodes verify and draft 1, 2 and up to `most` guesses."""
        if (key := (num_decodes, num_guessing, most)) not in self._tables:
            features = [self._features(num_decodes, num_guessing * count, count) for count in range(1, most + 1)]
            self._tables[key] = (1 + np.array(features) @ self._weights).tolist()
        return self._tables[key]

    def note_plain(self, num_decodes: int, seconds: float) -> None:
        self._plain.append(seconds / self._buckets.cost(num_decodes))

    def note(self, num_decodes: int, num_guesses: int, count: int, seconds: float) -> None:
        """Takes note of a step that verified `num_guesses` in all, and drafted `count` for each request."""
        self._num_samples += 1
        if not self._plain or (self._num_samples > EAGER_SAMPLES and self._num_samples % SAMPLE_INTERVAL):
            return
        features: NDArray[np.float64] = np.array(self._features(num_decodes, num_guesses, count))
        expected = 1 + features @ self._weights
        spread = self._variance @ features
        variance = features @ spread + (NOISE * expected) ** 2
        measured, limit = seconds / (median(self._plain) * self._buckets.cost(num_decodes)), OUTLIER * variance**0.5
        gain = spread / variance
        self._weights = np.maximum(self._weights + gain * min(max(measured - expected, -limit), limit), 0)
        self._variance += DRIFT * (self._first_variance - self._variance) - gain[:, None] * spread
        self._tables.clear()

    def doubt(self) -> None:
        """Lets the next steps count for more, after a long time without any that speculated."""
        self._variance += (self._first_variance - self._variance) / 4
        self._num_samples = 0

    def _features(self, num_decodes: int, num_guesses: int, count: int) -> tuple[float, ...]:
        """Returns: that it speculates, that it verifies, what the buckets add, the guesses a request, the passes."""
        cost = self._buckets.cost
        padding = cost(num_decodes + num_guesses) / cost(num_decodes) - 1
        return 1.0, float(num_guesses > 0), padding, num_guesses / num_decodes, count
