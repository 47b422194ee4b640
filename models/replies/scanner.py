"""Reads text that is still arriving. A parser is a generator over a scanner, and pauses whenever the text runs out."""

import json
from collections.abc import Callable, Generator
from functools import partial
from typing import TypeVar

from shardline.models.replies.parts import Kind, Part

Result = TypeVar("Result")
Reading = Generator[None, None, Result]
Sink = Callable[[str], object]


class Malformed(Exception):
    """What began as a tool call is not one."""


class Scanner:
    def __init__(self) -> None:
        self.parts: list[Part] = []
        self.unread = ""
        self.has_ended = False
        self._unspent: list[str] = []

    def emit(self, kind: Kind, text: str) -> None:
        if text:
            self.parts.append(Part(kind, text))
            self.forget()

    def sink(self, kind: Kind) -> Sink:
        return partial(self.emit, kind)

    def forget(self) -> str:
        """What has been read since the last part was emitted, which a parser that gives up must not lose."""
        unspent, self._unspent = self._unspent, []
        return "".join(unspent)

    def skip_space(self) -> Reading[None]:
        while not self.unread.strip() and not self.has_ended:
            yield
        self._take(len(self.unread) - len(self.unread.lstrip()))

    def sees(self, word: str, *, after_space: bool = True) -> Reading[bool]:
        """Whether `word` comes next. Reads nothing."""
        while True:
            ahead = self.unread.lstrip() if after_space else self.unread
            if len(ahead) >= len(word) or not word.startswith(ahead) or self.has_ended:
                return ahead.startswith(word)
            yield

    def accept(self, word: str, *, after_space: bool = True) -> Reading[bool]:
        if is_next := (yield from self.sees(word, after_space=after_space)):
            self._take(self.unread.index(word) + len(word))
        return is_next

    def expect(self, word: str) -> Reading[None]:
        if not (yield from self.accept(word)):
            raise Malformed

    def until(self, *markers: str, sink: Sink, trim: bool = False) -> Reading[bool]:
        """Pass on the text before the first marker, and say whether one came. `trim` leaves the space before it too."""
        while True:
            text = self.unread
            starts = [start for marker in markers if (start := text.find(marker)) >= 0]
            if not starts and self.has_ended:
                sink(self._take(len(text)))
                return False
            end = min(starts) if starts else _start_of_partial(text, markers)
            sink(self._take(len(text[:end].rstrip()) if trim else end))
            if starts:
                return True
            yield

    def word_until(self, *markers: str) -> Reading[str]:
        pieces: list[str] = []
        if not (yield from self.until(*markers, sink=pieces.append)) or not (word := "".join(pieces).strip()):
            raise Malformed
        return word

    def json_value(self, sink: Sink) -> Reading[None]:
        """Pass on one value as it is written. Only its end is looked for: a tag ends one that is never closed."""
        yield from self.skip_space()
        depth, in_string, is_escaped = 0, False, False
        while True:
            for i, character in enumerate(self.unread):
                if in_string:
                    in_string = is_escaped or character != '"'
                    is_escaped = not is_escaped and character == "\\"
                elif character == "<" or (depth == 0 and character in ",]}"):
                    sink(self._take(i))
                    return
                else:
                    in_string = character == '"'
                    depth += (character in "[{") - (character in "]}")
                if depth == 0 and not in_string and character in '"]}':
                    sink(self._take(i + 1))
                    return
            sink(self._take(len(self.unread)))
            if self.has_ended:
                return
            yield

    def json_string(self) -> Reading[str]:
        if not (yield from self.sees('"')):
            raise Malformed
        pieces: list[str] = []
        yield from self.json_value(pieces.append)
        try:
            string: str = json.loads("".join(pieces), strict=False)
            string.encode()  # An escape can spell half of a surrogate pair, which no response could carry.
        except ValueError:
            raise Malformed from None
        return string

    def _take(self, count: int) -> str:
        taken, self.unread = self.unread[:count], self.unread[count:]
        self._unspent.append(taken)
        return taken


def _start_of_partial(text: str, markers: tuple[str, ...]) -> int:
    for start in range(max(len(text) - max(map(len, markers), default=0), 0), len(text)):
        if any(marker.startswith(text[start:]) for marker in markers):
            return start
    return len(text)
