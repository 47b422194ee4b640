"""How much one request may ask of a gateway."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Limits:
    body_bytes: int = 16 * 2**20
    json_depth: int = 64
    n: int = 128
    choices: int = 2048
    """Prompts times `n`."""
    stop_strings: int = 64
    biased_tokens: int = 1024
    schema_bytes: int = 256 * 2**10
    """Of a schema or grammar, or of the tools' schemas together, if they are to be enforced."""
    silent_seconds: float = 15.0
    """The longest that a stream stays silent, since proxies cut idle connections."""
