"""Builds Kimi's tokenizer, which is published as a tiktoken file and a Python module instead of a tokenizer.json.

The module is never run. All that it adds is the rule for splitting text and the reserved tokens, which are stated here.
"""

from base64 import b64decode
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, pre_tokenizers

from shardline.models.text.byte_level import CHARACTER_OF

NUM_RESERVED_TOKENS = 256
_CAPITAL, _SMALL = (rf"[{letters}\p{{Lm}}\p{{Lo}}\p{{M}}&&[^\p{{Han}}]]" for letters in (r"\p{Lu}\p{Lt}", r"\p{Ll}"))
_LEAD, _CONTRACTION = r"[^\r\n\p{L}\p{N}]?", "(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
PIECES = (
    r"[\p{Han}]+",
    f"{_LEAD}{_CAPITAL}*{_SMALL}+{_CONTRACTION}",
    f"{_LEAD}{_CAPITAL}+{_SMALL}*{_CONTRACTION}",
    r"\p{N}{1,3}",
    r" ?[^\s\p{L}\p{N}]+[\r\n]*",
    r"\s*[\r\n]+",
    r"\s+(?!\S)",
    r"\s+",
)
"""Text is cut into the first of these that matches, and no token spans two pieces."""


def names_kimi_tokenizer(settings: Mapping[str, Any]) -> bool:
    return "tokenization_kimi." in str(settings.get("auto_map"))


def read_kimi_tokenizer(path: Path, settings: Mapping[str, Any]) -> Tokenizer:
    """Each line has a token in base64, and its id. Any two tokens merge if they make one, lowest id first."""
    lines = (line.split() for line in path.read_bytes().splitlines() if line)
    ids = {
        b64decode(token, validate=True).decode("latin-1").translate(CHARACTER_OF): int(rank) for token, rank in lines
    }
    if sorted(ids.values()) != list(range(len(ids))) or not ids.keys() >= set(CHARACTER_OF.values()):
        raise ValueError("it lacks some of its tokens")
    halves = ((token[:cut], token[cut:]) for token in sorted(ids, key=ids.__getitem__) for cut in range(1, len(token)))
    merges = [(left, right) for left, right in halves if left in ids and right in ids]
    backend = Tokenizer(models.BPE(ids, merges, ignore_merges=True))
    split = pre_tokenizers.Split(Regex("|".join(PIECES)), "isolated")
    backend.pre_tokenizer = pre_tokenizers.Sequence([split, pre_tokenizers.ByteLevel(False, use_regex=False)])
    backend.decoder = decoders.ByteLevel()

    named = settings.get("added_tokens_decoder", {})
    for token_id in range(len(ids), len(ids) + NUM_RESERVED_TOKENS):
        token = named.get(str(token_id), {"content": f"<|reserved_token_{token_id}|>", "special": True})
        backend.add_tokens([AddedToken(token["content"], special=token.get("special", False), normalized=False)])
    return backend
