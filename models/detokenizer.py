"""Turns an answer into text as its tokens arrive."""

import codecs
from collections.abc import Container, Sequence

from shardline.models.tokenizer import Tokenizer

# An unfinished UTF-8 character has at most three bytes, so it spans at most three tokens.
UNFINISHED_TOKENS = 3


class Detokenizer:
    """Tokens become bytes by table and bytes wait until they make a character, so a token's cost is constant."""

    def __init__(
        self, tokenizer: Tokenizer, preceding_ids: Sequence[int], shown_ids: Container[int] = frozenset()
    ) -> None:
        """`preceding_ids` is the text that the answer continues; empty if the answer is a text of its own.

        Special tokens have no text, unless they are among `shown_ids`.
        """
        self._tokenizer, self._shown_ids = tokenizer, shown_ids
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._utf8.decode(b"".join(map(tokenizer.piece, preceding_ids[-UNFINISHED_TOKENS:])))
        self._has_begun = any(map(tokenizer.piece, reversed(preceding_ids)))

    def push(self, token_id: int) -> str:
        """The characters that this token completes."""
        piece = self._tokenizer.piece(token_id)
        if not piece and token_id in self._shown_ids:
            piece = self._tokenizer.spelling(token_id)
        elif piece and not self._has_begun:
            self._has_begun = True
            piece = self._tokenizer.opening_piece(token_id)
        return self._utf8.decode(piece)

    def flush(self) -> str:
        """A replacement mark if the answer ended inside a character, as in a decode of the whole."""
        return self._utf8.decode(b"", final=True)
