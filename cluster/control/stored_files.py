"""Digests of what a model's folders hold now, so that new files under an old path make a new version."""

from contextlib import suppress
from dataclasses import replace
from hashlib import sha256
from pathlib import Path

from shardline.cluster.topology.spec import ModelSpec
from shardline.models.checkpoint.checkpoint import ADDED_TOKENS_FILE, METADATA_FILES, Checkpoint, vocabulary_file
from shardline.models.checkpoint.draft_files import draft_files
from shardline.models.checkpoint.fingerprint import whole_files_digest
from shardline.models.checkpoint.vision import PROCESSOR_FILES
from shardline.models.errors import InputError, ShardlineError
from shardline.models.hub import open_checkpoint
from shardline.models.nn.network import network_of
from shardline.models.sharding import Layout, ModelShard
from shardline.workers.loading import open_decoder, open_tower, open_weights
from shardline.workers.settings import Device


def open_current(spec: ModelSpec) -> Checkpoint:
    """Return the checkpoint with a digest of its metadata, so that no tokenizer cached for older files is used."""
    checkpoint = spec.open_checkpoint()
    digest = sha256()
    for pattern in (*METADATA_FILES, ADDED_TOKENS_FILE, *PROCESSOR_FILES):
        for path in sorted(checkpoint.folder.glob(pattern)):
            digest.update(_read(path))
    return replace(checkpoint, metadata_digest=digest.hexdigest())


def tokenizer_digest(folder: Path) -> str | None:
    """Return a digest of the folder's tokenizer, or None if there is no such folder or it has none."""
    path = vocabulary_file(folder)
    return sha256(_read(path)).hexdigest()[:16] if path and path.is_file() else None


def files_digest(spec: ModelSpec, device: Device) -> str | None:
    """Return a digest of the model's folders, an EAGLE-3 draft's among them, or None if it has none."""
    digest, asked = _folders_digest(spec, device), spec.speculation
    if asked and asked.head and asked.draft and Path(asked.draft).is_dir():
        with suppress(ShardlineError, OSError):  # The ranks report what is wrong.
            return sha256(repr((digest, [_draft_digest(open_checkpoint(asked.draft))])).encode()).hexdigest()[:16]
    return digest


def _draft_digest(draft: Checkpoint) -> str:
    """Return a digest of an EAGLE-3 draft's config and weight files, which are small enough to read whole."""
    return whole_files_digest(draft.folder, ("config.json", *draft_files(draft)))


def _folders_digest(spec: ModelSpec, device: Device) -> str | None:
    """Return a digest of the checkpoint's and the adapters' folders on this machine.

    It is None if all come from the Hub, where a commit fixes the files, or if they cannot be read. The ranks then
    report what is wrong with them.
    """
    spec, is_folder = spec.at_start, Path(spec.checkpoint).is_dir()
    if not is_folder and not any(Path(adapter.checkpoint).is_dir() for adapter in spec.adapters):
        return None
    settings = replace(spec.replica_settings(next(iter(spec.pools())), device), loads_weights=False)
    if settings.speculation and settings.speculation.head != "mtp":  # Only that head lies in the checkpoint's folder.
        settings = replace(settings, speculation=None)
    if not is_folder:  # Or the digest would depend on which of the Hub's weights this machine has downloaded.
        settings = replace(settings, random_weights=True)
    [whole] = Layout().ranks()
    try:
        checkpoint = settings.with_speculation(open_current(spec))
        if checkpoint.config.task == "generate":
            decoder, _, digests = open_decoder(settings, checkpoint, whole, lambda _: None)
            digests |= open_tower(settings, checkpoint, decoder)[-1]
        else:
            _, digests = open_weights(settings, network_of(ModelShard.of(checkpoint.config, whole)), lambda _: None)
    except (ShardlineError, OSError):
        return None
    return sha256(repr((checkpoint.metadata_digest, sorted(digests.items()))).encode()).hexdigest()[:16]


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from None
