"""The state of each Serve application, cheaply enough to ask every second."""

import ray
from ray.serve._private.application_state import StatusOverview
from ray.serve.context import _get_global_client
from ray.serve.generated.serve_pb2 import StatusOverview as Encoded  # type: ignore[attr-defined]


def application_statuses() -> dict[str, str]:
    """By name, such as RUNNING or DELETING. Blocks.

    `serve.status` says the same, but rebuilds every deployment's config to do so, which took a fifth of a core in a
    gateway of six models.
    """
    if (client := _get_global_client(raise_if_no_controller_running=False)) is None:
        return {}
    encoded = ray.get(client._controller.list_serve_statuses.remote())
    overviews = (StatusOverview.from_proto(Encoded.FromString(each)) for each in encoded)
    return {overview.name: overview.app_status.status.value for overview in overviews}
