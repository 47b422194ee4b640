"""The replicas that a model asks for, and the names that they go by in a Ray cluster."""

import hashlib
import json
import re
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

from pydantic import TypeAdapter

from shardline.cluster.topology.spec import ModelSpec, Role, Transfer
from shardline.models.errors import ShardlineError
from shardline.workers.settings import Device, ReplicaSettings

NAMESPACE = "shardline"
GATEWAY_APPLICATION = "shardline-gateway"
READINESS_APPLICATION = "shardline-readiness"
MODEL_APPLICATION_PREFIX = "shardline-model-"

SAME_VERSION: dict[str, Any] = {
    **dict.fromkeys(("workers", "prefill", "decode", "transfer", "speculation"), True),
    **dict.fromkeys(("device", "gpu_memory_fraction", "tensorrt_only", "symmetric_memory"), True),
    **dict.fromkeys(("aliases", "chat_template", "tool_parser", "reasoning_parser"), True),
    **dict.fromkeys(("chat_template_kwargs", "generation_defaults"), True),
    "kv_cache": {"max_tokens", "prefix_cache", "host_gb", "disk"},
}
"""Keys of a model that may differ between two replicas, and a request still move from one to the other."""

Labels = tuple[tuple[str, str], ...]

SHOW_ALL_GPUS = {"RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1"}
"""Ray would hide the node's other GPUs from each rank, and peer access needs them."""
SHOWS_ALL_GPUS: Labels = (("shardline-shows-all-gpus", "true"),)
"""The label of a node that was started with that variable."""


@dataclass(frozen=True)
class ReplicaPlan:
    model: str
    role: Role
    index: int
    settings: ReplicaSettings
    version: str
    node_labels: Labels = ()
    transfer: Transfer | None = None
    """The settings of a prefill replica's links. Links are made once, so a change replaces the prefill replicas."""

    @property
    def kind(self) -> "ReplicaPlan":
        """The plan without its index, which is equal for the replicas of one pool."""
        return replace(self, index=0)

    @property
    def name(self) -> str:
        """The name that tells the replica from the others of its model."""
        return f"{self.role}-{self.index}"

    @property
    def stamp(self) -> str:
        """The name of the placement group and its shards.

        It ensures that only shards with these settings are adopted.
        """
        left_out = {"settings": {"decode_guesses"}}
        keys = _plan_codec().dump_python(self.kind, mode="json", exclude=left_out, exclude_defaults=True)
        return f"{application_name(self.model)}/{self.name}/{_digest_keys(keys)}"

    def pairs_with(self, other: "ReplicaPlan") -> bool:
        return {self.role, other.role} == {"prefill", "decode"} and self.version == other.version


def model_version(model: ModelSpec, device: Device, files: str | None = None, max_guesses: int = 0) -> str:
    """Return the version, within which requests and KV blocks stay. The last two arguments are a DesiredState's."""
    keys = model.at_start.model_dump(mode="json", exclude=SAME_VERSION, exclude_defaults=True)
    if model.speculation and model.speculation.head:  # Its weights are in the fingerprint, and its KV in each block.
        keys["draft_head"] = model.speculation.model_dump(include={"method", "draft", "draft_revision"})
    if files:
        keys["files"] = files
    if max_guesses:
        keys["max_guesses"] = max_guesses
    # The section is there, though empty, if only its excluded keys were set.
    return _digest_keys({"kv_cache": {}, **keys, "device": device})


def exchanged_guesses(model: ModelSpec) -> int:
    """Return the room for guesses in the recurrent states that the model's pools exchange, or 0 if there are none."""
    if model.speculation and model.prefill:
        with suppress(ShardlineError, OSError):  # The ranks report what is wrong.
            return model.open_with_speculation().config.max_guesses
    return 0


def plan_pools(model: ModelSpec, device: Device, version: str | None = None) -> dict[Role, ReplicaPlan]:
    """Return the first replica of each pool. By default their version follows from the model's keys alone."""
    transfer = model.transfer.model_copy(update={"local_prefill_below": 0})  # Only gateways read that.
    return {
        role: ReplicaPlan(
            model.name,
            role,
            0,
            model.replica_settings(role, device),
            version or model_version(model, device),
            tuple(sorted(pool.node_labels.items())),
            transfer if role == "prefill" else None,
        )
        for role, pool in model.pools().items()
    }


def plan_replicas(model: ModelSpec, device: Device, version: str | None = None) -> tuple[ReplicaPlan, ...]:
    """Return the replicas that the model starts with."""
    return tuple(
        replace(kind, index=index)
        for role, kind in plan_pools(model, device, version).items()
        for index in range(model.pools()[role].min_replicas)
    )


def application_name(model: str) -> str:
    """Return the name of a model's Serve application.

    Serve puts it in file names, so unusual names are tidied, and a digest keeps them apart. Serve configs hold these
    names, and the Helm chart repeats the rule.
    """
    if re.fullmatch(r"[A-Za-z0-9._-]{1,40}", model):
        return MODEL_APPLICATION_PREFIX + model
    readable = re.sub(r"[^A-Za-z0-9]+", "-", model)[-40:].strip("-")
    return f"{MODEL_APPLICATION_PREFIX}{readable}-{_digest(model)}"


@cache
def _plan_codec() -> TypeAdapter[ReplicaPlan]:
    return TypeAdapter(ReplicaPlan)


def _digest_keys(keys: dict[str, Any]) -> str:
    """Return a digest of canonical JSON. Callers leave defaults out, so that a new field changes no stored name."""
    return _digest(json.dumps(keys, sort_keys=True))


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:8]
