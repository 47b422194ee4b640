"""What a controller must hand on to its successor, kept as versioned JSON in the key-value store of Ray's head.

The stored form has the names of fields, and of no class or module. A field may be added if it has a default. Any other
change to the fields of these classes, or of those that they hold, needs a new format version. So does a change
to how the digests of weights are taken, since the fingerprints are made of them.
"""

import uuid
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Literal

from pydantic import TypeAdapter, ValidationError

from shardline.cluster.control.plan import ReplicaPlan, exchanged_guesses, model_version, plan_pools, plan_replicas
from shardline.cluster.control.stored_files import files_digest, tokenizer_digest
from shardline.cluster.ray_compat import KvStore
from shardline.cluster.topology.spec import ModelSpec, Role
from shardline.workers.settings import Device

RECORDS, OWNERS = b"shardline-records", b"shardline-owners"
ANSWER_SECONDS = 5.0

RolloutState = Literal["starting", "rolling_out", "complete", "rolling_back", "rolled_back"]


@dataclass(frozen=True)
class DesiredState:
    """A model as somebody has asked for it."""

    spec: ModelSpec
    device: Device
    id: str = field(default_factory=lambda: uuid.uuid4().hex, compare=False)
    """This tells a second try of what was rolled back from a controller's restart."""
    files: str | None = None
    """A digest of what the model's folders held when it was asked for."""
    tokenizer: str | None = None
    """A digest of the tokenizer among those files, which gateways must find as it was."""
    max_guesses: int = 0
    """The room for guesses in the states that its pools exchange. Only its config tells whether it has states."""

    @classmethod
    def as_stored(cls, spec: ModelSpec, device: Device) -> "DesiredState":
        """Return the state that asks for the model with the files that its folders hold now."""
        files, tokenizer = files_digest(spec, device), tokenizer_digest(Path(spec.checkpoint))
        return cls(spec, device, files=files, tokenizer=tokenizer, max_guesses=exchanged_guesses(spec))

    @property
    def version(self) -> str:
        return model_version(self.spec, self.device, self.files, self.max_guesses)

    @property
    def pools(self) -> dict[Role, ReplicaPlan]:
        return plan_pools(self.spec, self.device, self.version)

    @property
    def replicas(self) -> tuple[ReplicaPlan, ...]:
        return plan_replicas(self.spec, self.device, self.version)


@dataclass(frozen=True)
class Rollout:
    """The progress towards the last desired state."""

    asked: DesiredState
    state: RolloutState = "starting"
    proven: DesiredState | None = None
    """The last desired state that was reached, which a rollback returns to."""
    error: str | None = None
    """Why `asked` was given up."""

    @property
    def target(self) -> DesiredState:
        return self.proven if self.proven and self.error else self.asked

    @property
    def is_over(self) -> bool:
        return self.state in ("complete", "rolled_back")

    def towards(self, desired: DesiredState) -> "Rollout":
        return Rollout(desired, "rolling_out" if self.proven else "starting", self.proven)

    def failed(self, error: str) -> "Rollout":
        """Return the rollout as it rolls back. A first start or a rollback has nothing to go back to, so it goes on."""
        return replace(self, state="rolling_back", error=error) if self.state == "rolling_out" else self

    def finished(self) -> "Rollout":
        return replace(self, state="rolled_back") if self.error else Rollout(self.asked, "complete", self.asked)


@dataclass(frozen=True)
class Member:
    plan: ReplicaPlan
    has_served: bool = False
    is_up: bool = False
    is_draining: bool = False
    waits_for_room: bool = False


@dataclass(frozen=True)
class ControllerRecord:
    rollout: Rollout
    members: tuple[Member, ...] = ()
    specs: Mapping[str, ModelSpec] = field(default_factory=dict)
    """The spec of each version that has replicas, is aimed at, or would be rolled back to."""
    sizes: Mapping[Role, int] = field(default_factory=dict)
    fingerprints: Mapping[str, str] = field(default_factory=dict)
    """The weights that the first replica of each version loaded. Every later one must load the same."""

    @property
    def needs_room(self) -> bool:
        """Whether a start or a rollout needs room. Those come before the growth of any pool."""
        if self.rollout.state == "starting":
            return not self.members or any(member.waits_for_room for member in self.members)
        return not self.rollout.is_over

    @classmethod
    def first(cls, desired: DesiredState) -> "ControllerRecord":
        return cls(Rollout(desired), specs={desired.version: desired.spec})


@dataclass(frozen=True)
class _Stored:
    format_version: Literal[1]
    record: ControllerRecord


@cache
def _codec() -> TypeAdapter[_Stored]:
    return TypeAdapter(_Stored)


def _decode(stored: bytes) -> ControllerRecord | None:
    """Return the record, or None if it is in another format, such as the pickle that version 0.1.0 wrote."""
    try:
        return _codec().validate_json(stored).record
    except ValidationError:
        return None


class StateStore:
    """The records, by the name of each model's application. Methods raise RayError while the head is silent."""

    def __init__(self, store: KvStore) -> None:
        self._store = store

    async def read(self, application: str) -> ControllerRecord | None:
        """Return the application's record, or None if it has none that this version can read."""
        found = await self._store.get(RECORDS, application, ANSWER_SECONDS)
        return _decode(found) if found else None

    async def read_all(self) -> list[ControllerRecord]:
        stored = await self._store.get_all(RECORDS, ANSWER_SECONDS)
        return [record for found in stored.values() if (record := _decode(found))]

    async def unreadable(self) -> set[str]:
        """Return the applications whose records another version of Shardline wrote, in another format."""
        stored = await self._store.get_all(RECORDS, ANSWER_SECONDS)
        return {application for application, found in stored.items() if _decode(found) is None}

    async def write(self, application: str, record: ControllerRecord) -> None:
        await self._store.put(RECORDS, application, _codec().dump_json(_Stored(1, record)), ANSWER_SECONDS)

    async def erase(self, application: str) -> None:
        await self._store.delete(RECORDS, application, ANSWER_SECONDS)

    async def claim(self, application: str, incarnation: str) -> None:
        """Put this controller in charge. Serve may start one before the last has ended, and the latest claim wins."""
        await self._store.put(OWNERS, application, incarnation.encode(), ANSWER_SECONDS)

    async def is_owner(self, application: str, incarnation: str) -> bool:
        return await self._store.get(OWNERS, application, ANSWER_SECONDS) == incarnation.encode()
