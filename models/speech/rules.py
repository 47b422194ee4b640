"""Which tokens a transcript may have. A request carries this from the gateway to the engine."""

from dataclasses import dataclass


@dataclass(frozen=True)
class TranscriptRules:
    """With timestamps, a transcript is a list of segments: each has a timestamp, then text, then a later timestamp."""

    suppressed: tuple[int, ...]
    suppressed_first: tuple[int, ...]
    end_of_text: int
    """The ids below it are text."""
    first_timestamp: int
    has_timestamps: bool
    latest_start: int
    """The last id that the first timestamp may have."""

    @property
    def token_ids(self) -> tuple[int, ...]:
        return *self.suppressed, *self.suppressed_first, self.end_of_text, self.first_timestamp, self.latest_start
