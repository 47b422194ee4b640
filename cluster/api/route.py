"""The first half of every POST route: read the body within the limits, validate it, and find its model."""

from collections.abc import Awaitable, Callable, Mapping
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from typing import ClassVar, Generic, TypeVar

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from shardline.cluster.api.batch_memory import BatchMemory, BatchResponse, ModelResponse
from shardline.cluster.api.body import BodyReceiver, RawBody
from shardline.cluster.api.errors import ApiError
from shardline.cluster.api.json_body import read_json
from shardline.cluster.api.limits import ApiLimits
from shardline.cluster.api.offload import offload
from shardline.cluster.api.params.ignored import IgnoredFields, IgnoredLog
from shardline.cluster.api.params.parameters import ModelRequest
from shardline.cluster.api.params.text_model import TextModel, fetch_text_model
from shardline.cluster.api.response_store import ResponseStore
from shardline.cluster.api.tenants import TENANT, TenantModel, granted_priority
from shardline.cluster.request_record import current_record
from shardline.cluster.served_model import ServedModel
from shardline.models.config import ServedTask

Body = TypeVar("Body", bound=ModelRequest, covariant=True)
Reply = TypeVar("Reply", bound=Response, covariant=True)

USES: dict[ServedTask, str] = {
    "generate": "a model that generates text: use /v1/chat/completions or /v1/completions",
    "embed": "an embedding model: use /v1/embeddings",
    "classify": "a reranker: use /v1/rerank",
    "transcribe": "a speech model: use /v1/audio/transcriptions or /v1/audio/translations",
}
IGNORED_HEADER = b"x-shardline-ignored"
CHOICE_WORK_BYTES = 128
"""Preparing a choice takes about as long as tokenizing this many bytes."""


@dataclass(frozen=True)
class ApiState:
    """The state that the routes of one application share."""

    models: Callable[[], Mapping[str, ServedModel]]
    limits: Callable[[], ApiLimits]
    count_ignored: Callable[[str, int], None]
    responses: ResponseStore
    ignored_log: IgnoredLog = field(default_factory=IgnoredLog)
    bodies: BodyReceiver = field(default_factory=BodyReceiver)
    uploads: BodyReceiver = field(default_factory=BodyReceiver)
    batches: BatchMemory = field(default_factory=BatchMemory)


@dataclass(frozen=True)
class ApiCall(Generic[Body]):
    body: Body
    model: ServedModel
    text: TextModel
    limits: ApiLimits

    @property
    def has_images(self) -> bool:
        """Whether it has images that its model reads."""
        return self.text.vision is not None and self.body.has_images

    @property
    def max_countable(self) -> int:
        """The most tokens in a text that is only tokenized, counted or detokenized."""
        return max(self.limits.tokenize_tokens, self.model.max_seq_len)


@dataclass(frozen=True)
class ApiRoute(Generic[Body, Reply]):
    MEDIA_TYPE: ClassVar[str] = "application/json"

    path: str
    schema: type[Body]
    handle: Callable[[ApiCall[Body]], Reply]
    """Makes the response. It may run on a thread, so it leaves the start of any generation to that response."""
    task: ServedTask | None = "generate"
    """The task that a model must be made for. None accepts any model."""

    async def serve(self, state: ApiState, request: Request) -> Response:
        limits, record = state.limits(), current_record()
        ignored = IgnoredFields(is_strict=limits.unknown_parameters == "refuse")
        async with self.receive(state, request, limits) as raw:
            work = self.work_to_read(raw)
            body = await offload(work, lambda: ignored.during(lambda: self.read(request, raw, limits)))
            tenant, base = TENANT.get(), self.find_model(state.models(), body.model)
            record.model = body.model
            record.priority = priority = ignored.during(lambda: granted_priority(tenant, body.priority))
            model = TenantModel(base.name, base, tenant, priority)
            call = ApiCall(body, model, await fetch_text_model(model.checkpoint, model.chat_overrides), limits)
            if call.has_images:
                await state.bodies.end_turn(raw, limits)
            response = await self.prepare(state, call, raw.size + CHOICE_WORK_BYTES * (body.num_choices - 1), ignored)
        if isinstance(response, ModelResponse) and (response.batch_bytes or response.image_bytes):
            response = BatchResponse(response, state.batches, limits)
        if not ignored.names:
            return response
        state.count_ignored(body.model, len(ignored.names))
        state.ignored_log.note(self.path, ignored.names)
        return _WithHeader(response, (IGNORED_HEADER, ignored.header))

    def receive(self, state: ApiState, request: Request, limits: ApiLimits) -> AbstractAsyncContextManager[RawBody]:
        return state.bodies.receive(request, limits)

    def work_to_read(self, raw: RawBody) -> int:
        """Returns how costly `read` is, for `offload`."""
        return raw.json_work()

    def read(self, request: Request, raw: RawBody, limits: ApiLimits) -> Body:
        return read_json(raw.take(), limits, self.schema.read)

    async def prepare(self, state: ApiState, call: ApiCall[Body], work_bytes: int, ignored: IgnoredFields) -> Response:
        """Returns what `handle` makes of the call, on a thread if that is much work."""
        return await offload(
            work_bytes,
            lambda: ignored.during(lambda: self.handle(call)),
            has_grammar=call.body.may_need_grammar,
            has_images=call.has_images,
        )

    def find_model(self, models: Mapping[str, ServedModel], name: str) -> ServedModel:
        model = find_model(models, name)
        if self.task not in (None, task := model.checkpoint.config.served_task):
            message = f"The model '{name}' does not serve {self.path}. It is {USES[task]}."
            raise ApiError(400, message, param="model", code="unsupported_model")
        return model


class _WithHeader(Response):
    """Sends a response with one more header. A model's response writes its headers only once it is called."""

    def __init__(self, response: Response, header: tuple[bytes, bytes]) -> None:
        super().__init__()
        self._response, self._header = response, header

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        def send_with_header(message: Message) -> Awaitable[None]:
            if message["type"] == "http.response.start":
                message["headers"] = [*message["headers"], self._header]
            return send(message)

        await self._response(scope, receive, send_with_header)


def find_model(models: Mapping[str, ServedModel], name: str) -> ServedModel:
    if name not in models:
        served = ", ".join(models) or "none"
        message = f"The model '{name[:200]}' is not served here. Served models: {served}."
        raise ApiError(404, message, param="model", code="model_not_found")
    return models[name]
