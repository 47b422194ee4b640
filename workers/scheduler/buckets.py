"""The token counts that a backend can run, and which of them a step should use."""

from bisect import bisect_left, bisect_right
from collections.abc import Mapping

EFFICIENT = 1.15
"""A size is efficient if a token of it costs at most this many times what it does in the best."""
LEAST_PACE = 64
"""A step has room for at least this many prompt tokens, so that decodes that nearly fill a size do not starve the
prompts.
"""
UNPADDED_STEP_OVERHEAD = 16
"""What reading the weights costs a backend that is not timed, in tokens."""
UNTIMED_TOKEN_SECONDS = 2**-20
"""A token takes no less there. The value is a power of two, so that sums of costs compare exactly."""


class Buckets:
    def __init__(self, seconds: Mapping[int, float]) -> None:
        """`seconds` is what a step of each size costs. A size that a larger one beats is never used."""
        self.sizes: list[int] = []
        self._costs: list[float] = []
        for size in sorted(seconds, reverse=True):
            if not self._costs or seconds[size] <= self._costs[0]:
                self.sizes.insert(0, size)
                self._costs.insert(0, seconds[size])
        best = min(seconds[size] / size for size in self.sizes)
        self._efficient = [size for size in self.sizes if seconds[size] / size <= EFFICIENT * best]

    @classmethod
    def every_size(cls, largest: int) -> "Buckets":
        """Returns the buckets of a backend that needs no padding."""
        return cls({size: (UNPADDED_STEP_OVERHEAD + size) * UNTIMED_TOKEN_SECONDS for size in range(1, largest + 1)})

    @property
    def largest(self) -> int:
        return self.sizes[-1]

    @property
    def smallest_efficient(self) -> int:
        return self._efficient[0]

    def pad(self, num_tokens: int) -> int:
        return self.sizes[bisect_left(self.sizes, num_tokens)]

    def fit(self, num_decodes: int, num_prefill_tokens: int) -> int:
        """Returns how many prefill tokens to run: all, or enough to fill the bucket below if that wastes less."""
        wanted = min(num_decodes + num_prefill_tokens, self.largest)
        below = bisect_right(self.sizes, wanted) - 1
        if below >= 0 and self.sizes[below] > num_decodes:
            # What is cut rides along with the next step's decodes, or costs a step of its own if there are none.
            later = self.cost(num_decodes + wanted - self.sizes[below]) - self.cost(num_decodes)
            if self._costs[below] + later < self.cost(wanted):
                return self.sizes[below] - num_decodes
        return wanted - num_decodes

    def paced(self, num_decodes: int, pace: int) -> int:
        """Returns the efficient size whose room for prefill tokens is nearest to `pace`."""
        roomy = [*self._efficient[bisect_left(self._efficient, num_decodes + LEAST_PACE) :], self.largest]
        above = bisect_left(roomy, wanted := num_decodes + pace)
        return min(roomy[max(above - 1, 0) : above + 1], key=lambda size: abs(size - wanted))

    def cost(self, num_tokens: int) -> float:
        return self._costs[bisect_left(self.sizes, num_tokens)] if num_tokens else 0.0
