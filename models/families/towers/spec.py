"""What a family states about its pictures: the tower, the connector that follows it, and their place in a prompt."""

import math
from dataclasses import dataclass, replace

from shardline.models.config import ModelConfig
from shardline.models.families.names import WeightNames
from shardline.models.families.towers.sizing import Fit, Size, Sizing, Square, Tiles
from shardline.models.media_tokens import MediaTokens, SeesAhead


@dataclass(frozen=True)
class PatchFormat:
    """How a square of pixels becomes a row of numbers. Each channel's byte is multiplied by `gain`, plus `shift`."""

    size: int
    gain: tuple[float, ...]
    shift: tuple[float, ...]
    frames: int = 0
    """A tower that also reads video takes each channel this many times. Any other has no such axis."""
    channels_last: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        """The axes of a row, as the tower's first weight stores them."""
        if self.channels_last:
            return (3 * self.size**2,)
        return (3, self.frames, self.size, self.size) if self.frames else (3, self.size, self.size)


@dataclass(frozen=True)
class PositionTable:
    """Learned positions of patches: a square grid that is stretched over the picture, or a table for each axis."""

    side: int
    by_axis: bool = False


@dataclass(frozen=True)
class AxialRope:
    """Half of a head's pairs turn with the patch's row, and the others with its column."""

    theta: float
    in_halves: bool = False
    """Whether each axis has half of the head to itself, the column first. Otherwise pairs span the two halves."""


@dataclass(frozen=True, kw_only=True)
class Merger:
    """A connector that projects a token's patches, which lie side by side. Its names are whole paths."""

    output: str
    hidden: str | None = None
    """With this it is an MLP, which has biases."""
    norm: str | None = None


@dataclass(frozen=True, kw_only=True)
class Averager:
    """A connector that projects the RMS norm of the mean of a token's patches. Its names are those of tensors."""

    output: str
    is_transposed: bool = False
    norm_scale: str | None = None
    """It is stored less 1."""
    gain: float = 1.0
    centre: str | None = None
    spread: str | None = None
    """After the gain, the centre is subtracted from the mean, and the rest is multiplied by the spread."""


@dataclass(frozen=True)
class Markup:
    """The text around a picture's tokens."""

    written: str
    """What a chat template writes for a picture."""
    before: str
    after: str
    before_tile: str = ""
    """The tile's row and column, counted from 1, go in the braces."""

    def around(self, fit: Fit) -> list[str]:
        """Returns the text ahead of each piece, and then the text after the last."""
        tiles = [
            "\n" * (not left and top > 0) + self.before_tile.format(top // fit.tile + 1, left // fit.tile + 1)
            for left, top in fit.corners
        ]
        return [*tiles, "\n\n" * bool(tiles) + self.before, self.after]


@dataclass(frozen=True, kw_only=True)
class Vision:
    tower: ModelConfig
    """The shape of the tower's layers."""
    names: WeightNames
    """`embedding` projects the patches, and `positions` is a tensor. `final_norm` may be empty, and `head` is."""
    patches: PatchFormat
    merge: int
    """A square of patches with this side becomes one token."""
    connector: Merger | Averager
    sizing: Sizing
    resampling: int
    """Pillow's number for the filter that scales pictures."""
    markup: Markup
    placeholder_id: int
    """The token that stands in a prompt where the tower's rows go."""
    has_embedding_bias: bool = True
    positions: PositionTable | None = None
    rope: AxialRope | None = None
    window: int = 0
    """The layers that are not among `full_layers` attend within squares of this many tokens a side."""
    full_layers: tuple[int, ...] = ()
    deepstack: tuple[tuple[int, Merger], ...] = ()
    """Layers of the tower, each with a connector of its own. The nth is added to what the decoder's nth layer gives."""
    clips: bool = False
    """Whether the layers' projections clamp their inputs and outputs to stored bounds."""
    rope_axes: tuple[int, ...] = ()
    """The decoder's `Rope.axes`."""
    sees_ahead: SeesAhead = "nowhere"

    @property
    def token_side(self) -> int:
        return self.patches.size * self.merge

    @property
    def max_tokens(self) -> int:
        """The most tokens that a piece of a picture has."""
        if isinstance(self.sizing, Square | Tiles):
            return (math.isqrt(self.sizing.max_area) // self.token_side) ** 2
        return self.sizing.max_area // self.token_side**2

    def num_tokens(self, piece: Size) -> int:
        return (piece.width // self.token_side) * (piece.height // self.token_side)

    def joined_to(self, decoder: ModelConfig) -> ModelConfig:
        """Returns the decoder's config with what it must know of pictures."""
        media = MediaTokens(self.max_tokens, len(self.deepstack), self.sees_ahead)
        return replace(decoder, media=media, rope=decoder.rope and replace(decoder.rope, axes=self.rope_axes))
