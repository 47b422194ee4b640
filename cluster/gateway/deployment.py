"""The Serve deployment that answers HTTP for every model."""

import asyncio
import gc
import time
from collections.abc import Collection, Mapping
from typing import Any

import uvicorn
from fastapi import FastAPI
from ray.exceptions import RayError
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from shardline.cluster.api.app import create_app
from shardline.cluster.api.http_server import copies_to_accept_on, http_server
from shardline.cluster.api.limits import ApiLimits
from shardline.cluster.api.response_store import ResponseStore
from shardline.cluster.control.state_store import StateStore
from shardline.cluster.endpoint import Endpoint
from shardline.cluster.gateway.catalog import Catalog
from shardline.cluster.gateway.cluster_status import describe_model
from shardline.cluster.gateway.traffic import Traffic
from shardline.cluster.keyring import KeyDigests, Keyring
from shardline.cluster.metrics.ledger import Ledger
from shardline.cluster.metrics.request_log import RequestLog
from shardline.cluster.metrics.series import NO_MODEL
from shardline.cluster.metrics.tracing import RequestTracer, otlp_protocol
from shardline.cluster.ray_compat import KvStore, listen_on_node_address
from shardline.cluster.request_record import RequestRecord
from shardline.cluster.served_model import ServedModel
from shardline.cluster.tls import RenewedContext
from shardline.cluster.topology.spec import GatewayConfig

FIRST_TABLE_SECONDS = 10.0
FULL_COLLECTION_THRESHOLD = 100
"""A full garbage collection walks every request in flight while all streams wait. With Python's threshold of 10, a
burst of 2,000 requests sets off six of them, which find nothing to free.
"""


class Gateway:
    """One process that answers HTTP for every model. It implements `ApiBackend`."""

    _listening: "tuple[uvicorn.Server, asyncio.Task[None]] | None" = None
    _tracer: RequestTracer | None = None

    def __init__(
        self,
        gateway_config: GatewayConfig,
        key_digests: KeyDigests,
        endpoint: Endpoint | None,
        only: Collection[str] | None = None,
    ) -> None:
        """With an endpoint the gateway listens there itself. Without, requests come through Serve's proxies."""
        listen_on_node_address()
        store = KvStore()
        self._limits, self._endpoint = ApiLimits.of(gateway_config), endpoint
        self._catalog = Catalog(StateStore(store), gateway_config.waiting_per_gateway, only)
        responses = ResponseStore(store, RayError, lambda: self._limits)
        self._keyring = Keyring(gateway_config, key_digests)
        self._app = create_app(self, self._keyring, lambda: self._limits, responses)
        if endpoint is None:
            self._app.add_middleware(_without_request_id)
        self._modelless = Traffic(max_waiting=0)
        """The counts of the requests that reach no model."""
        self._ledger = Ledger(store, self._traffic_by_model)
        self._request_log = RequestLog(gateway_config.request_log)
        if protocol := otlp_protocol():
            self._tracer = RequestTracer(protocol)
        self._tasks: list[asyncio.Future[None]] = [
            asyncio.ensure_future(self._ledger.keep_writing()),
            asyncio.ensure_future(responses.keep_sweeping()),
            asyncio.ensure_future(self._keyring.keep_reading()),
        ]

    async def __serve_build_asgi_app__(self) -> FastAPI:
        """Returns the application, as Serve's last step in starting a gateway.

        A gateway that joins a running server must not take clients before it knows the replicas, nor wait for ever on a
        model whose controller is away.
        """
        await self._catalog.look()
        self._tasks.append(asyncio.ensure_future(self._catalog.keep_looking()))
        deadline = time.monotonic() + FIRST_TABLE_SECONDS
        while any(
            model.is_opening or (not model.table.replicas and time.monotonic() < deadline)
            for model in self._catalog.models
        ):
            await asyncio.sleep(0.02)
        gc.freeze()  # Or a full collection would walk all that was imported, and hold up every stream.
        gc.set_threshold(*gc.get_threshold()[:2], FULL_COLLECTION_THRESHOLD)
        if self._endpoint:
            tls = None
            if self._endpoint.certificate:
                renewed = RenewedContext(self._endpoint.certificate)
                self._tasks.append(asyncio.ensure_future(renewed.keep_renewing()))
                tls = renewed.listening
            server = http_server(self._app, lambda: self._limits, tls)
            task = asyncio.create_task(server.serve(copies_to_accept_on(self._endpoint.shared_socket())))
            self._tasks.append(task)
            self._listening = server, task
        return self._app

    async def reconfigure(self, keys: dict[str, Any]) -> None:
        """Applies a changed `GatewayConfig` from Serve, and the `key_digests` beside its keys if there are any.

        Requests under way keep the limits that they began with.
        """
        gateway_config = GatewayConfig.model_validate({key: keys[key] for key in keys if key != "key_digests"})
        self._keyring.update(gateway_config, keys.get("key_digests", self._keyring.given))
        self._limits = ApiLimits.of(gateway_config)
        self._request_log.close()
        self._request_log = RequestLog(gateway_config.request_log)
        self._catalog.limit_waiting(gateway_config.waiting_per_gateway)

    async def __del__(self) -> None:
        """Stops taking connections, and finishes the requests under way.

        Serve awaits this before it ends a gateway. It has already waited for requests that came through its proxies.
        """
        if self._listening:
            server, task = self._listening
            server.should_exit = True
            await task
        if self._tracer:
            await asyncio.to_thread(self._tracer.close)

    async def check_health(self) -> None:
        """Raises if one of the gateway's tasks has failed, so that Serve replaces the gateway."""
        self._catalog.check()
        for task in self._tasks:
            if task.done():
                task.result()

    def models(self) -> Mapping[str, ServedModel]:
        return self._catalog.served()

    def is_healthy(self, name: str) -> bool:
        return any(model.is_healthy(name) for model in self._catalog.models)

    def count_ignored(self, name: str, num_fields: int) -> None:
        self._traffic_of(name).tally.count_ignored(num_fields)

    def report(self, record: RequestRecord) -> None:
        self._traffic_of(record.model).tally.count_request(record)
        self._request_log.write(record, self._tracer.trace(record) if self._tracer else None)

    async def describe(self) -> dict[str, Any]:
        return {"models": await asyncio.gather(*map(describe_model, self._catalog.models))}

    async def metrics(self) -> bytes:
        return await self._ledger.scrape()

    def _traffic_of(self, name: str | None) -> Traffic:
        """Returns the traffic of the model that is served under this name, which may be an alias or an adapter's."""
        return next((model.traffic for model in self._catalog.models if name in model.served()), self._modelless)

    def _traffic_by_model(self) -> dict[str, Traffic]:
        return {NO_MODEL: self._modelless} | {model.name: model.traffic for model in self._catalog.models}


def _without_request_id(app: ASGIApp) -> ASGIApp:
    """Returns the app without its `x-request-id`, since Serve adds the same header to each response that it carries."""

    async def call(scope: Scope, receive: Receive, send: Send) -> None:
        async def send_without(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [header for header in message["headers"] if header[0] != b"x-request-id"]
            await send(message)

        await app(scope, receive, send_without)

    return call
