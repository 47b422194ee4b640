"""Carries pictures through a chat template.

A picture is a mark in its message's text, which no client can guess. So it survives all that rewrites a conversation,
and a text that merely spells the template's own token for a picture is never taken for one.
"""

import re
import secrets

from shardline.models.text.template_probe import Message, TemplateProbe


class PictureMarks:
    def __init__(self) -> None:
        self._secret = secrets.token_hex(16)
        self._pattern = rf"{self._secret}(\d+):"

    def mark(self, index: int) -> str:
        return f"{self._secret}{index}:"

    def with_parts(self, probe: TemplateProbe, message: Message) -> Message:
        """Returns a user's message with a part for each picture, as its template expects. The mark follows the part."""
        if message["role"] != "user" or self._secret not in message["content"] or not probe.takes_pictures:
            return message
        parts: list[dict[str, str]] = []
        for place, piece in enumerate(re.split(self._pattern, message["content"])):
            if place % 2:
                parts += {"type": "image"}, {"type": "text", "text": self.mark(int(piece))}
            elif piece:
                parts.append({"type": "text", "text": piece})
        return message | {"content": parts}

    def split(self, prompt: str, written: str) -> tuple[str, list[tuple[int, str]]]:
        """Returns the text ahead of the first picture, and each picture's index with the text that follows it.

        What the template has `written` for a picture is left out.
        """
        first, *rest = re.split(rf"(?:{re.escape(written)}(\s*))?{self._pattern}", prompt)
        found = zip(rest[::3], rest[1::3], rest[2::3], strict=True)
        return first, [(int(index), (space or "") + after) for space, index, after in found]
