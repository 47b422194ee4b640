"""A checkpoint's vocabulary as llguidance sees it. The gateway checks grammars against it, and engines follow them."""

from functools import lru_cache

from llguidance import LLTokenizer

from shardline.models.checkpoint import Checkpoint
from shardline.models.errors import InputError
from shardline.models.tokenizer import load_tokenizer


@lru_cache(maxsize=16)
def grammar_tokenizer(checkpoint: Checkpoint, stop_token_ids: frozenset[int]) -> LLTokenizer:
    """Its masks have a bit for each logit, and end a complete grammar with any stop token. Slow the first time."""
    tokenizer = load_tokenizer(checkpoint)
    if tokenizer is None:
        raise InputError(f"A grammar needs a tokenizer, and {checkpoint.folder} has no tokenizer.json.")
    if not stop_token_ids:
        raise InputError("A grammar needs a token that ends the answer. Set 'eos_token_id' in config.json.")
    try:
        return LLTokenizer(tokenizer.to_json(), n_vocab=checkpoint.config.vocab_size, eos_token=sorted(stop_token_ids))
    except ValueError as error:
        raise InputError(f"Grammars cannot be used with the tokenizer in {checkpoint.folder}: {error}") from None
