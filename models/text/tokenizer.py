"""Turns text into token ids and back, with a checkpoint's tokenizer."""

import re
from collections.abc import Iterable, Sequence

from shardline.models.checkpoint.checkpoint import Checkpoint
from shardline.models.text.byte_level import BYTE_OF
from shardline.models.text.framing import Frame
from shardline.models.text.tokenizer_files import has_tokenizer, read_tokenizer

BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")


class Tokenizer:
    """A checkpoint's tokenizer, which threads may share. `special_tokens` is keyed by role, such as `bos_token`."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._backend, self.special_tokens = read_tokenizer(checkpoint)
        added = self._backend.get_added_tokens_decoder()
        self._special_ids = frozenset(token_id for token_id, token in added.items() if token.special)
        self._bos_id = self.special_id("bos_token")
        self._decoder = self._backend.decoder
        self._is_byte_level = self._decoder is not None and self._decoder.decode(["Ã©"]) == "é"
        self._has_byte_tokens = self._decoder is not None and self._decoder.decode(["<0x41>"]) == "A"
        self._pieces: dict[int, bytes] = {}

    def special_id(self, role: str) -> int | None:
        return self._backend.token_to_id(self.special_tokens[role]) if role in self.special_tokens else None

    def special_ids(self, tokens: Iterable[str]) -> frozenset[int]:
        """Returns the ids of those `tokens` that are special."""
        return self._special_ids.intersection(map(self._backend.token_to_id, tokens))

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        """Returns a text's ids. A chat template writes its own special tokens, so none are added to its text."""
        # Unlike `encode`, the batch call lets other threads run meanwhile.
        [encoding] = self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        token_ids: list[int] = encoding.ids
        if token_ids[:2] == [self._bos_id] * 2 and encoding.special_tokens_mask[0]:
            del token_ids[0]  # The text began with BOS already.
        return token_ids

    def frame(self, num_texts: int) -> Frame:
        """Returns what the tokenizer puts around one text, or around a pair."""
        sample = self._backend.encode("a", "a" if num_texts == 2 else None)
        gaps: list[list[int]] = [[] for _ in range(num_texts + 1)]
        num_begun, second_segment = 0, None
        for token_id, text, segment in zip(sample.ids, sample.sequence_ids, sample.type_ids, strict=True):
            if segment and second_segment is None:
                second_segment = sum(map(len, gaps))
            if text is None:
                gaps[num_begun].append(token_id)
            else:
                num_begun = text + 1
        return Frame(tuple(map(tuple, gaps)), second_segment)

    def decode(self, token_ids: Sequence[int]) -> str:
        """Returns the text of these ids, with special tokens written out."""
        text: str = self._backend.decode_batch([token_ids], skip_special_tokens=False)[0]
        return text

    def to_json(self) -> str:
        """Returns tokenizer.json as it would read with the checkpoint's other files taken in."""
        document: str = self._backend.to_str()
        return document

    def piece(self, token_id: int) -> bytes:
        """Returns the UTF-8 that a token adds to a text, perhaps part of a character. Special tokens add nothing."""
        piece = self._pieces.get(token_id)
        if piece is None:
            piece = self._pieces[token_id] = self._spell(token_id, after=["a"])
        return piece

    def spelling(self, token_id: int) -> bytes:
        """Returns a token's piece, or a special token written out."""
        if token_id in self._special_ids:
            return str(self._backend.id_to_token(token_id)).encode()
        return self.piece(token_id)

    def opening_piece(self, token_id: int) -> bytes:
        """Returns the piece of a text's first token, where SentencePiece drops the space that marks a word."""
        return self._spell(token_id, after=[])

    def _spell(self, token_id: int, after: list[str]) -> bytes:
        token: str | None = self._backend.id_to_token(token_id)
        # A model's vocabulary is often padded past its tokenizer's.
        if token is None or token_id in self._special_ids:
            return b""
        if self._is_byte_level and all(character in BYTE_OF for character in token):
            return bytes(BYTE_OF[character] for character in token)
        if self._has_byte_tokens and (match := BYTE_TOKEN.fullmatch(token)):
            return bytes.fromhex(match[1])
        join = " ".join if self._decoder is None else self._decoder.decode
        return join([*after, token]).removeprefix("".join(after)).encode()


def load_tokenizer(checkpoint: Checkpoint) -> Tokenizer | None:
    """Returns the tokenizer, or None for a checkpoint without one, which can still be given token ids."""
    return Tokenizer(checkpoint) if has_tokenizer(checkpoint) else None
