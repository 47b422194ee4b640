"""Tells whether two replicas run the same model, from a few bytes of each tensor, or from small files whole."""

from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass
from hashlib import file_digest, sha256
from pathlib import Path

from shardline.models.config import ModelConfig


@dataclass(frozen=True)
class Fingerprint:
    terms: Mapping[str, object]
    """The values to compare, each under a name that can stand in a message."""

    @classmethod
    def of(cls, config: ModelConfig, settings: Mapping[str, object], digests: Mapping[str, str]) -> "Fingerprint":
        shape = {f"the config's {name}": value for name, value in asdict(config).items()}
        return cls({**settings, **shape, **{f"the digest of {name}": digest for name, digest in digests.items()}})


def first_disagreement(fingerprints: Iterable[tuple[str, Fingerprint]]) -> str | None:
    """Describes the first term that differs, if any. Only shared terms count, as a stage reads its own tensors."""
    first_seen: dict[str, tuple[str, object]] = {}
    for owner, fingerprint in fingerprints:
        for name, value in fingerprint.terms.items():
            other, expected = first_seen.setdefault(name, (owner, value))
            if value != expected:
                return f"{name} is {expected} on {other}, and {value} on {owner}"
    return None


def whole_files_digest(folder: Path, names: Iterable[str]) -> str:
    digest = sha256()
    for name in names:
        with (folder / name).open("rb") as file:
            digest.update(file_digest(file, "sha256").digest())
    return digest.hexdigest()
