"""The installed Ray has every private name that Shardline uses."""

import ast
import inspect
import pkgutil
from pathlib import Path

import pytest

from shardline.cluster import ray_compat
from shardline.models.errors import ShardlineError

IMPORTED = {
    f"{node.module}:{alias.name}"
    for node in ast.walk(ast.parse(Path(ray_compat.__file__).read_text()))
    if isinstance(node, ast.ImportFrom) and node.module.startswith("ray.")
    for alias in node.names
}
MEMBERS = {
    "ray._raylet:InnerGcsClient": [
        "get_all_node_info",
        *(f"async_internal_kv_{verb}" for verb in ("get", "multi_get", "keys", "put", "del")),
    ],
    "ray._private.node:Node": [
        "get_gcs_client",
        *(f"start_{process}" for process in ("ray_processes", "monitor", "log_monitor", "api_server")),
    ],
    "ray._private.utils": ["get_dashboard_dependency_error"],
    "ray._private.worker:global_worker": ["get_err_file_path"],
    "ray.serve._private.application_state:StatusOverview": ["from_proto"],
    "ray.serve._private.client:ServeControllerClient": ["delete_apps", "get_serve_details", "http_config"],
    "ray.serve._private.controller:ServeController": ["list_serve_statuses"],
    "ray.serve.handle:DeploymentHandle": ["_init", "is_initialized"],
}
PARAMETERS = {
    "ray.serve:delete": "_blocking",
    "ray.serve:get_deployment_handle": "_check_exists",
    "ray.serve:Deployment.options": "_internal",
    "ray.serve.context:_get_global_client": "raise_if_no_controller_running",
    "ray.serve._private.handle_options:InitHandleOptions": "_run_router_in_separate_loop",
}
CONSTANTS = {
    "ray._common.constants:HEAD_NODE_RESOURCE_NAME": ray_compat.HEAD_RESOURCE,
    "ray._private.ray_constants:ENABLE_RAY_CLUSTERS_ENV_VAR": next(iter(ray_compat.LOOPBACK_ONLY)),
    "ray.serve._private.replica:SERVE_BUILD_ASGI_APP_METHOD": "__serve_build_asgi_app__",
}


@pytest.mark.parametrize("name", sorted(IMPORTED))
def test_an_imported_name_exists(name):
    assert pkgutil.resolve_name(name.replace(":", "."))


@pytest.mark.parametrize(("owner", "members"), MEMBERS.items(), ids=MEMBERS)
def test_a_member_exists(owner, members):
    assert set(members) <= set(dir(pkgutil.resolve_name(owner)))


@pytest.mark.parametrize(("function", "parameter"), PARAMETERS.items())
def test_a_parameter_exists(function, parameter):
    assert parameter in inspect.signature(pkgutil.resolve_name(function)).parameters


@pytest.mark.parametrize(("name", "value"), CONSTANTS.items())
def test_a_constant_has_the_value_that_we_repeat(name, value):
    assert pkgutil.resolve_name(name) == value


def test_serves_client_holds_its_controller():
    client = pkgutil.resolve_name("ray.serve._private.client:ServeControllerClient")
    assert "_controller" in client.__init__.__code__.co_names


def test_serve_opens_its_port_through_the_function_that_we_replace():
    assert "= add_port_to_grpc_server(" in inspect.getsource(pkgutil.resolve_name("ray.serve._private.replica"))


def test_a_ray_that_opens_its_port_in_another_way_is_refused(monkeypatch):
    monkeypatch.delattr("ray.serve._private.replica.add_port_to_grpc_server")
    with pytest.raises(ShardlineError, match="every interface"):
        ray_compat.listen_on_node_address()
