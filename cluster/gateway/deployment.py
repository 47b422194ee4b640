"""The Serve deployment that answers HTTP for every model."""

import asyncio
import time
from collections.abc import Mapping
from typing import Any

import uvicorn
from fastapi import FastAPI
from ray.experimental.internal_kv import internal_kv_get_gcs_client
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from shardline.cluster.adapted import with_adapters
from shardline.cluster.api.app import create_app, warm
from shardline.cluster.api.limits import Limits
from shardline.cluster.gateway.census import describe_model
from shardline.cluster.gateway.following import follow_controller
from shardline.cluster.gateway.model import RoutedModel
from shardline.cluster.generation import ServedModel
from shardline.cluster.launch.endpoint import Endpoint
from shardline.cluster.launch.serve_port import listen_on_node_address
from shardline.cluster.metrics.ledger import Ledger
from shardline.cluster.topology.spec import Topology
from shardline.models.hub import open_checkpoint

FIRST_TABLE_SECONDS = 10.0
BACKLOG = 4096
KEEP_ALIVE_SECONDS = 90
"""Longer than clients keep an idle connection, so that it is never closed under a request."""


class Gateway:
    """Implements Fleet."""

    _listening: "tuple[uvicorn.Server, asyncio.Task[None]] | None" = None

    def __init__(self, topology: Topology, api_key: str | None, endpoint: Endpoint | None) -> None:
        """With an endpoint the gateway listens there itself. Without, requests come through Serve's proxies."""
        listen_on_node_address()
        self._models = {
            spec.name: RoutedModel(spec, open_checkpoint(spec.checkpoint, spec.revision), topology.waiting_per_gateway)
            for spec in topology.models
        }
        self._served: dict[str, ServedModel] = {}
        for model in self._models.values():
            warm(model)
            self._served |= with_adapters(model, model.adapters)
        self._app = create_app(self, api_key, Limits(**dict(topology.limits)))
        if endpoint is None:
            self._app.add_middleware(_without_request_id)
        self._tasks: list[asyncio.Future[None]] = [
            asyncio.ensure_future(follow_controller(model)) for model in self._models.values()
        ]
        self._ledger = Ledger(internal_kv_get_gcs_client(), self._models)
        self._tasks.append(asyncio.ensure_future(self._ledger.keep_writing()))
        self._endpoint = endpoint

    async def __serve_build_asgi_app__(self) -> FastAPI:
        """Serve's last step in starting a gateway. One that joins a running server must not take clients before it
        knows the replicas, nor wait for ever on a model whose controller is away."""
        deadline = time.monotonic() + FIRST_TABLE_SECONDS
        while not all(model.replicas for model in self._models.values()) and time.monotonic() < deadline:
            await asyncio.sleep(0.02)
        if self._endpoint:
            server = _http_server(self._app)
            task = asyncio.create_task(server.serve([self._endpoint.shared_socket()]))
            self._tasks.append(task)
            self._listening = server, task
        return self._app

    async def __del__(self) -> None:
        """Serve awaits this before it ends a gateway: no new connections, and the requests under way are finished.
        Those that came through its proxies, it has already waited for."""
        if self._listening:
            server, task = self._listening
            server.should_exit = True
            await task

    async def check_health(self) -> None:
        """Serve calls this, and replaces a gateway that has lost one of its tasks."""
        for task in self._tasks:
            if task.done():
                task.result()

    def models(self) -> Mapping[str, ServedModel]:
        return self._served

    def is_healthy(self, name: str) -> bool:
        return any(model.is_healthy for model in self._models.values() if name in (model.name, *model.adapters))

    async def describe(self) -> dict[str, Any]:
        return {"models": await asyncio.gather(*map(describe_model, self._models.values()))}

    async def metrics(self) -> bytes:
        return await self._ledger.scrape()


def _without_request_id(app: ASGIApp) -> ASGIApp:
    """Serve adds the same header to each response that it carries."""

    async def call(scope: Scope, receive: Receive, send: Send) -> None:
        async def send_without(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [header for header in message["headers"] if header[0] != b"x-request-id"]
            await send(message)

        await app(scope, receive, send_without)

    return call


def _http_server(app: FastAPI) -> uvicorn.Server:
    # Serve runs the app's lifespan.
    config = uvicorn.Config(
        app,
        lifespan="off",
        log_config=None,
        access_log=False,
        backlog=BACKLOG,
        timeout_keep_alive=KEEP_ALIVE_SECONDS,
    )
    return uvicorn.Server(config)
