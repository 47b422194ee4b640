"""Ends a text at a stop string, and lets no part of one out beforehand."""

from collections.abc import Sequence


class StopStrings:
    def __init__(self, stops: Sequence[str]) -> None:
        """No stop may be empty."""
        self._stops = stops
        self._initials = {stop[0] for stop in stops}
        self._held = ""
        self.matched: str | None = None

    def push(self, text: str) -> str:
        """The text that is now known to come before any stop. Not to be called once one has matched."""
        text = self._held + text
        if self._initials.isdisjoint(text):
            return text
        found = [(start, stop) for stop in self._stops if (start := text.find(stop)) >= 0]
        if found:
            start, self.matched = min(found)
            self._held = ""
        else:
            start = self._start_of_partial_stop(text)
            self._held = text[start:]
        return text[:start]

    def flush(self) -> str:
        """What was held back, for a text that ended before it could become a stop."""
        held, self._held = self._held, ""
        return held

    def _start_of_partial_stop(self, text: str) -> int:
        for start, character in enumerate(text):
            if character in self._initials and any(stop.startswith(text[start:]) for stop in self._stops):
                return start
        return len(text)
