"""The folders of the disk tier, PATH/FINGERPRINT/REPLICA/RANK. A running rank holds FINGERPRINT/REPLICA-RANK.lock."""

import fcntl
import logging
import shutil
import time
from contextlib import ExitStack, suppress
from itertools import count
from pathlib import Path

from shardline.workers.distributed.mpi_group import MpiGroup

logger = logging.getLogger(__name__)
FINGERPRINT_BYTES = 16
ABANDONED_SECONDS = 24 * 3600
"""Another fingerprint's folder is kept this long after its last use, for a rollback or another model's restart."""


def own_folder(path: Path, fingerprint: bytes, group: MpiGroup, owner: ExitStack) -> Path:
    """Returns this rank's folder, in which REPLICA is the first number that is free on every rank's node."""
    model, rank = path / fingerprint.hex(), group.mapping.rank
    path.mkdir(parents=True, exist_ok=True)
    model.mkdir(mode=0o700, exist_ok=True)  # A prompt can be worked out from its KV.
    for number in count():
        with ExitStack() as lock:
            if all(group.gather(_lock(model / f"{number}-{rank}.lock", lock))):
                owner.push(lock.pop_all())
                break
    folder = model / str(number) / str(rank)
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def delete_abandoned(path: Path) -> None:
    """Deletes the folders of fingerprints that no replica holds, and that none has written to for a day."""
    for model in path.glob("[0-9a-f]" * 2 * FINGERPRINT_BYTES):
        # The folder may be another user's, or another rank may be deleting it.
        with suppress(OSError), ExitStack() as held:
            if not (locks := list(model.glob("[0-9]*-[0-9]*.lock"))):
                continue
            last_used = max(each.stat().st_mtime for each in (*locks, *model.glob("*/*")))
            if time.time() - last_used > ABANDONED_SECONDS and all(_lock(each, held) for each in locks):
                logger.info("Deleting %s, whose KV no replica has used for a day.", model)
                for replica in filter(Path.is_dir, model.iterdir()):
                    shutil.rmtree(replica)
                shutil.rmtree(model)  # The locks go last, so that the next start finishes what this one could not.


def _lock(path: Path, owner: ExitStack) -> bool:
    file = owner.enter_context(path.open("w"))
    with suppress(BlockingIOError):
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return True
    return False
