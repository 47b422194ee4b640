"""The keys of a pool in a topology file."""

from typing import Annotated

from pydantic import (
    Discriminator,
    Field,
    Tag,
    ValidationInfo,
    field_validator,
)

from shardline.cluster.topology.section import Count, Label, Section
from shardline.models.sharding import Layout

MIN_GPU_SHARE = 1e-4
"""The smallest part of a resource that Ray can reserve."""


class Scaling(Section):
    """Bounds between which a pool grows and shrinks, by its queue and its use of the KV cache."""

    min: Count = 1
    """The replicas that it starts with, and keeps when idle."""
    max: Count
    """The most replicas that it grows to."""
    up_after_s: Annotated[float, Field(ge=1)] = 10.0
    """Seconds of pressure after which it grows."""
    down_after_s: Annotated[float, Field(ge=1)] = 300.0
    """Seconds of slack after which it shrinks by one."""

    @field_validator("max")
    @classmethod
    def _is_not_below_min(cls, most: int, info: ValidationInfo) -> int:
        if most < (least := info.data.get("min", 1)):
            raise ValueError(f"{most} is less than min. Use {least} or more.")
        return most


FORMS = ("as a number", "as a mapping")
"""The names of the forms of `replicas`. Pydantic puts them into the places of its errors."""
Replicas = Annotated[
    Annotated[Count, Tag(FORMS[0])] | Annotated[Scaling, Tag(FORMS[1])],
    Discriminator(lambda value: FORMS[isinstance(value, dict | Scaling)]),
]


class Pool(Section):
    """Identical replicas of a model."""

    replicas: Replicas = 1
    """Copies of the model, or {min, max} to scale between. Each has tp x pp ranks."""
    tp: Count = 1
    """Tensor parallelism: the ranks that each layer is split over. They are placed on one node."""
    pp: Count = 1
    """Pipeline parallelism: the stages that the layers are dealt to. They may be on different nodes."""
    expert_parallel: bool = False
    """For a mixture of experts: deal whole experts to the tp ranks, rather than a slice of each to all."""
    data_parallel_attention: bool = False
    """For latent attention: deal whole requests to the tp ranks, rather than a copy of the cache to each."""
    gpus_per_rank: Annotated[float, Field(ge=MIN_GPU_SHARE, le=1)] = 1.0
    """A rank's share of a GPU. Below 1, ranks share a card."""
    node_labels: dict[Label, Label] = Field(default={})
    """Ray labels that a node must have to hold the pool's ranks. By default any node will do."""
    max_running: Count | None = None
    """Requests that a replica runs at one time. By default it depends on the device."""
    max_step_tokens: Count | None = None
    """Tokens that a replica computes in one step. By default it depends on the device."""

    @property
    def min_replicas(self) -> int:
        return self.replicas.min if isinstance(self.replicas, Scaling) else self.replicas

    @property
    def max_replicas(self) -> int:
        return self.replicas.max if isinstance(self.replicas, Scaling) else self.replicas

    def bounded(self, replicas: int) -> int:
        return min(max(replicas, self.min_replicas), self.max_replicas)

    @property
    def layout(self) -> Layout:
        return Layout(self.tp, self.pp, self.expert_parallel, self.data_parallel_attention)
