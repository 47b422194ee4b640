"""The ASGI application that a gateway serves."""

import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from importlib.metadata import version
from typing import Any, Protocol

from fastapi import APIRouter, FastAPI
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.responses import PlainTextResponse, Response

from shardline.cluster.api.anthropic.messages import COUNT_TOKENS, MESSAGES
from shardline.cluster.api.audio.routes import TRANSCRIPTIONS, TRANSLATIONS
from shardline.cluster.api.errors import ApiError, respond_to_error
from shardline.cluster.api.limits import ApiLimits
from shardline.cluster.api.middleware import CrossOrigin, HeaderLimit, RequestRecorder
from shardline.cluster.api.openai.chat import CHAT
from shardline.cluster.api.openai.completions import COMPLETIONS
from shardline.cluster.api.openai.embeddings import EMBEDDINGS
from shardline.cluster.api.openai.responses import RESPONSES
from shardline.cluster.api.openai.responses_state import stored_response_routes
from shardline.cluster.api.openapi import describe_api
from shardline.cluster.api.params.parameters import ModelRequest
from shardline.cluster.api.response_store import ResponseStore
from shardline.cluster.api.route import ApiRoute, ApiState, find_model
from shardline.cluster.api.tenants import Authentication
from shardline.cluster.api.vllm.scoring import RERANK, SCORE
from shardline.cluster.api.vllm.tokenize import DETOKENIZE, TOKENIZE
from shardline.cluster.keyring import Keyring
from shardline.cluster.page import routes as page
from shardline.cluster.request_record import RequestRecord
from shardline.cluster.served_model import ServedModel, Unavailable
from shardline.models.config import ServedTask
from shardline.models.errors import ShardlineError

OPEN_PATHS = frozenset({"/health", "/live", "/metrics", *page.FILES})
POLLED_PATHS = OPEN_PATHS | {"/cluster"}
"""Probes and the page ask for these all the time, so only a wrong key is reported."""
ROUTES: tuple[ApiRoute[ModelRequest, Response], ...] = (
    CHAT,
    COMPLETIONS,
    RESPONSES,
    MESSAGES,
    COUNT_TOKENS,
    EMBEDDINGS,
    RERANK,
    replace(RERANK, path="/rerank"),
    replace(RERANK, path="/v2/rerank"),
    SCORE,
    replace(SCORE, path="/score"),
    TOKENIZE,
    DETOKENIZE,
)
"""These take JSON."""
ALL_ROUTES = (*ROUTES, TRANSCRIPTIONS, TRANSLATIONS)


class ApiBackend(Protocol):
    """The gateway's view of the models behind it. Its methods are called on the event loop."""

    def models(self) -> Mapping[str, ServedModel]:
        """Returns the models by served name. They may change from call to call."""

    def is_healthy(self, name: str) -> bool: ...

    def count_ignored(self, name: str, num_fields: int) -> None:
        """Counts the fields that were passed over in a request for the model of this name."""

    def report(self, record: RequestRecord) -> None:
        """Logs, counts and traces a request that has ended."""

    async def describe(self) -> dict[str, Any]:
        """Returns the body of /cluster."""

    async def metrics(self) -> bytes:
        """Returns the body of /metrics."""


def create_app(
    backend: ApiBackend, keyring: Keyring, limits: Callable[[], ApiLimits], responses: ResponseStore
) -> FastAPI:
    """Returns the application. A request keeps the limits that it began with."""

    def report(record: RequestRecord) -> None:
        if record.route not in POLLED_PATHS or record.status == 401:
            backend.report(record)

    state = ApiState(backend.models, limits, backend.count_ignored, responses)
    app = FastAPI(title="Shardline", openapi_url=None)
    for route in ALL_ROUTES:
        app.add_route(route.path, partial(route.serve, state), methods=["POST"])
    app.include_router(_status_routes(backend))
    app.include_router(stored_response_routes(responses))
    app.include_router(page.page_routes())
    app.add_api_route("/openapi.json", lambda: describe_api(app, ALL_ROUTES), include_in_schema=False)
    for kind in (ShardlineError, HTTPException, ClientDisconnect):
        app.add_exception_handler(kind, respond_to_error)
    app.add_middleware(Authentication, keyring=keyring, open_paths=OPEN_PATHS)
    app.add_middleware(HeaderLimit, limits=limits)
    app.add_middleware(RequestRecorder, routes=POLLED_PATHS | {each.path for each in ALL_ROUTES}, report=report)
    app.add_middleware(CrossOrigin, limits=limits)  # The last is outermost, so a page can read every refusal too.
    return app


def _task_of(model: ServedModel) -> ServedTask | None:
    """Returns the model's task, or None while its checkpoint is not open."""
    try:
        return model.checkpoint.config.served_task
    except Unavailable:
        return None


def _status_routes(backend: ApiBackend) -> APIRouter:
    router = APIRouter()
    started, release = int(time.time()), version("shardline")

    def card(name: str, model: ServedModel) -> dict[str, Any]:
        return {
            "id": name,
            "object": "model",
            "created": started,
            "owned_by": "shardline",
            "max_model_len": model.max_seq_len,
            "task": _task_of(model),
        }

    @router.get("/v1/models")
    async def list_models() -> dict[str, Any]:
        return {"object": "list", "data": [card(*each) for each in backend.models().items()]}

    @router.get("/v1/models/{name:path}")
    async def show_model(name: str) -> dict[str, Any]:
        return card(name, find_model(backend.models(), name))

    @router.get("/cluster")
    async def describe_cluster() -> dict[str, Any]:
        return await backend.describe()

    @router.get("/metrics", response_class=PlainTextResponse)
    async def metrics() -> Response:
        return Response(await backend.metrics(), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    @router.get("/version")
    async def show_version() -> dict[str, str]:
        return {"version": release}

    @router.get("/live")
    async def live() -> dict[str, str]:
        return {"status": "ok"}

    @router.get("/health")
    async def health(model: str | None = None) -> dict[str, str]:
        """Reports whether the models can serve. It needs no key, so it names no model that the caller did not."""
        served = backend.models()
        if model is not None and model not in served:
            raise ApiError(404, f"The model '{model}' is not served here.", param="model", code="model_not_found")
        names = list(served) if model is None else [model]
        if not names:
            raise Unavailable("No model is served yet.")
        if down := sum(not backend.is_healthy(name) for name in names):
            raise Unavailable(f"{down} of {len(names)} models asked about cannot serve. /cluster shows why.")
        return {"status": "ok"}

    return router
