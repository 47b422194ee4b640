"""The replicas that a model asks for, and the names that they go by in a Ray cluster."""

import hashlib
import re
from dataclasses import dataclass

from shardline.cluster.topology.spec import ModelSpec, Role
from shardline.workers.settings import Device, ReplicaSettings

NAMESPACE = "shardline"
GATEWAY_APPLICATION = "shardline-gateway"
MODEL_APPLICATION_PREFIX = "shardline-model-"


@dataclass(frozen=True)
class ReplicaPlan:
    model: str
    role: Role
    index: int
    settings: ReplicaSettings
    node_labels: tuple[tuple[str, str], ...] = ()

    @property
    def name(self) -> str:
        """Among the replicas of its model."""
        return f"{self.role}-{self.index}"

    @property
    def stamp(self) -> str:
        """Names the placement group and its shards, so that only shards with these very settings are adopted."""
        return f"{application_name(self.model)}/{self.name}/{_digest(repr((self.settings, self.node_labels)))}"


def plan_replicas(model: ModelSpec, device: Device) -> tuple[ReplicaPlan, ...]:
    return tuple(
        ReplicaPlan(model.name, role, index, model.replica_settings(role, device), (*sorted(pool.node_labels.items()),))
        for role, pool in model.pools().items()
        for index in range(pool.replicas)
    )


def application_name(model: str) -> str:
    """Serve puts this in file names, so other names are tidied, and a digest keeps them apart.

    Serve configs hold these names, and the Helm chart repeats the rule.
    """
    if re.fullmatch(r"[A-Za-z0-9._-]{1,40}", model):
        return MODEL_APPLICATION_PREFIX + model
    readable = re.sub(r"[^A-Za-z0-9]+", "-", model)[-40:].strip("-")
    return f"{MODEL_APPLICATION_PREFIX}{readable}-{_digest(model)}"


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:8]
