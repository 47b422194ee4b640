"""Keeps a routed model up to date with its controller's routing table."""

import asyncio
from typing import NoReturn

from ray import serve
from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException

from shardline.cluster.control.plan import application_name
from shardline.cluster.gateway.model import RoutedModel


async def follow_controller(model: RoutedModel) -> NoReturn:
    """While the controller is away, the model goes on with the last table."""
    controller = serve.get_deployment_handle("Controller", application_name(model.name), _check_exists=False)
    version = None
    while True:
        try:
            table = await controller.table.remote(version)
        except (RayError, RayServeException):
            await asyncio.sleep(0.5)
        else:
            version = table.version
            model.update(table)
