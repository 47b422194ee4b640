"""When a model has started, for whoever waits for it and gives up at the first failure."""

from shardline.cluster.control.table import RoutingTable
from shardline.models.errors import ShardlineError


def has_started(model: str, table: RoutingTable) -> bool:
    """Raises if a replica has failed, or a path between prefill and decode has failed its precheck."""
    for entry in table.replicas:
        if entry.error:
            raise entry.error
    if failed := [str(report) for report in table.pairs if report.verdict != "PASS"]:
        raise ShardlineError("\n".join([f"The precheck of {model} failed, so it is not served.", *failed]))
    return table.rollout is not None and table.rollout.is_over
