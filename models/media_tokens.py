"""What a decoder knows of the tokens whose input comes from a tower, and not from its embedding."""

from dataclasses import dataclass
from typing import Literal

SeesAhead = Literal["nowhere", "in_windows", "everywhere"]
"""The layers in which the tokens of an item attend to all of it, the later ones too."""
USUAL_CACHE_ROWS = 16_384


@dataclass(frozen=True)
class MediaTokens:
    max_length: int
    """The most tokens that one item has."""
    deepstack_layers: int = 0
    """The tower gives a further row for each of the decoder's first layers, to be added to that layer's output."""
    sees_ahead: SeesAhead = "nowhere"

    @property
    def num_parts(self) -> int:
        return 1 + self.deepstack_layers

    @property
    def cache_rows(self) -> int:
        """The number of tokens for which a rank keeps the tower's outputs."""
        return max(USUAL_CACHE_ROWS, 2 * self.max_length)

    @property
    def least_step_tokens(self) -> int:
        """An item whose tokens see ahead is computed in one step, which must have room for it beside the decodes."""
        return 0 if self.sees_ahead == "nowhere" else 2 * self.max_length

    def cache_size(self, hidden_size: int) -> int:
        """Returns the numbers in the cache of tower outputs."""
        return self.cache_rows * self.num_parts * hidden_size

    def tower_budget(self, step_tokens: int) -> int:
        """Returns for how many tokens a step may run the tower, which holds up its decodes. One item may exceed it."""
        return step_tokens // 2
