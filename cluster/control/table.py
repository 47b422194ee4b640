"""The routing table: what a model's controller tells the gateways and the command."""

from dataclasses import dataclass
from typing import Any, Literal

from ray.actor import ActorHandle

from shardline.cluster.control.plan import ReplicaPlan
from shardline.cluster.precheck.report import PairReport
from shardline.models.errors import ShardlineError
from shardline.workers.settings import RankReport
from shardline.workers.shard import Whereabouts

State = Literal["starting", "ready", "restarting", "failed"]
"""A replica is `restarting` after it has served, and `failed` from a start that did not succeed until one does."""


@dataclass(frozen=True)
class ReplicaEntry:
    plan: ReplicaPlan
    state: State = "starting"
    progress: str = "starting"
    ranks: tuple[Whereabouts, ...] = ()
    report: RankReport | None = None
    """From the last start that succeeded."""
    leader: "ActorHandle[Any] | None" = None
    """Rank 0, while the replica is ready."""
    restarts: int = 0
    error: ShardlineError | None = None
    """Why the replica last went down. Kept after it has recovered."""


@dataclass(frozen=True)
class RoutingTable:
    version: str
    """Differs between any two tables, also of different controllers."""
    replicas: tuple[ReplicaEntry, ...]
    pairs: tuple[PairReport, ...] = ()
    """The last precheck of each pair of ready replicas. KV moves only between those that passed."""
    controller: str = ""
    """Names one life of the controller, which counts restarts from 0."""

    @property
    def has_all_pairs(self) -> bool:
        roles = [entry.plan.role for entry in self.replicas]
        return len(self.pairs) == roles.count("prefill") * roles.count("decode")

    @property
    def max_seq_len(self) -> int | None:
        """What every replica can hold, so that any of them can resume any request."""
        return min((entry.report.max_seq_len for entry in self.replicas if entry.report), default=None)
