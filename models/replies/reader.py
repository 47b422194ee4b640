"""Splits a reply into reasoning, text and tool calls as it arrives."""

from shardline.models.replies.outline import Calls, Outline, Reasoning
from shardline.models.replies.parts import Part
from shardline.models.replies.scanner import Malformed, Reading, Scanner


class Reader:
    """Markers and the whitespace around them are dropped. A call that cannot be read comes out as text."""

    def __init__(self, outline: Outline) -> None:
        self.is_reasoning = False
        self.is_done = False
        """The reply has made the one call that it may make, so the rest is not wanted."""
        self._scanner = Scanner()
        self._reading = self._read(outline)

    def push(self, text: str, *, is_last: bool) -> list[Part]:
        scanner = self._scanner
        scanner.unread += text
        scanner.has_ended = is_last
        next(self._reading, None)
        parts, scanner.parts = scanner.parts, []
        return parts

    def _read(self, outline: Outline) -> Reading[None]:
        if outline.reasoning is not None:
            yield from self._read_reasoning(outline.reasoning)
        if outline.calls is not None:
            yield from self._read_calls(outline.calls)
        if not self.is_done:
            yield from self._scanner.until(sink=self._scanner.sink("text"))

    def _read_reasoning(self, reasoning: Reasoning) -> Reading[None]:
        scanner, tags = self._scanner, reasoning.tags
        self.is_reasoning = (yield from scanner.accept(tags.opener)) or reasoning.has_begun
        if self.is_reasoning:
            yield from scanner.skip_space()
            yield from scanner.until(tags.closer, sink=scanner.sink("reasoning"), trim=True)
            yield from scanner.accept(tags.closer)
            self.is_reasoning = False
            yield from scanner.skip_space()

    def _read_calls(self, calls: Calls) -> Reading[None]:
        scanner, opener = self._scanner, calls.format.opener
        if opener is None:
            if (yield from scanner.sees("{")):
                yield from self._read_call(calls)
            return
        while not self.is_done and (yield from scanner.until(opener, sink=scanner.sink("text"), trim=True)):
            yield from self._read_call(calls)

    def _read_call(self, calls: Calls) -> Reading[None]:
        scanner = self._scanner
        scanner.forget()
        try:
            if calls.format.opener is not None:
                yield from scanner.expect(calls.format.opener)
            yield from calls.format.read(scanner, calls.use)
        except Malformed:
            scanner.emit("text", scanner.forget())
            return
        if calls.use.parallel:
            yield from scanner.skip_space()
        else:
            self.is_done = True
