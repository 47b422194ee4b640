"""What /v1/responses reads from stored responses and writes to them, and the routes that show and delete one."""

import asyncio
import json
import logging
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import orjson
from fastapi import APIRouter
from starlette.responses import Response

from shardline.cluster.api.errors import ApiError
from shardline.cluster.api.limits import ApiLimits
from shardline.cluster.api.offload import json_array, offload
from shardline.cluster.api.openai.responses_format import ResponsesFormat
from shardline.cluster.api.openai.responses_items import AnyItem, ItemReference, StoredOutput, add_item
from shardline.cluster.api.output.answer import Answer
from shardline.cluster.api.output.reply import Reply
from shardline.cluster.api.params.images import RESULT_PATHS
from shardline.cluster.api.params.turns import Turns
from shardline.cluster.api.response_store import Record, ResponseStore
from shardline.cluster.api.tenants import TENANT
from shardline.cluster.served_model import REQUEST_ID, Unavailable

RESPONSE_ID = re.compile(r"resp_([0-9a-f]{24})")
ITEM_ID = re.compile(r"[a-z]+_([0-9a-f]{24})([0-9a-f]{1,8})")
"""An item's id holds the token of its response and its index there."""
MAX_RECALLED = 1024
WHY_MISSING = "It has expired, or was not stored, or belongs to another API key. Send the whole conversation instead."

logger = logging.getLogger("ray.serve")


@dataclass(frozen=True)
class Recalled:
    """The stored records that a request refers to, not yet parsed."""

    previous: tuple[bytes, bytes] | None = None
    """The input and the output of the response that it continues."""
    outputs: Mapping[str, bytes] = field(default_factory=dict)
    """The outputs that hold the items that it names, by their responses' tokens."""
    size: int = 0

    @property
    def has_images(self) -> bool:
        """Whether the previous input has an image among its parts. No string can spell this, as quotes are escaped."""
        return self.previous is not None and any(
            b'"type":"%b"' % kind.encode() in self.previous[0] for kind in RESULT_PATHS
        )

    def messages(self, items: Sequence[AnyItem]) -> list[dict[str, Any]]:
        """Returns the whole conversation: the previous response's, and then the request's own items."""
        turns = Turns()
        outputs = {token: _read_output(raw) for token, raw in self.outputs.items()}
        if self.previous:
            turns.messages = orjson.loads(self.previous[0])
            items = [*_read_output(self.previous[1]), *items]
        for item in items:
            if isinstance(item, ItemReference):
                token, index = _split(item.id)
                if index >= len(outputs[token]):
                    raise _missing_item(item.id)
                add_item(turns, outputs[token][index])
            else:
                add_item(turns, item)
        return turns.messages


def referenced_items(items: Sequence[AnyItem]) -> dict[str, str]:
    """Returns the token of each response that the items refer to, with the id of one such item."""
    references = [item.id for item in items if isinstance(item, ItemReference)]
    tokens = {_split(item_id)[0]: item_id for item_id in references}
    # Repeated references would make a small body a huge conversation.
    if len(set(map(_split, references))) < len(references) or len(tokens) > MAX_RECALLED:
        message = f"'input' may refer to each item once, and to the items of at most {MAX_RECALLED:,} responses."
        raise ApiError(400, message, param="input", code="invalid_value")
    return tokens


async def recall(store: ResponseStore, previous_id: str | None, items: Mapping[str, str], limit: int) -> Recalled:
    """Fetches the previous response and the result of `referenced_items`, which may have `limit` bytes together."""
    size = 0

    async def fetch(token: str | None, record: Record, missing: ApiError) -> bytes:
        nonlocal size
        if token is None or (value := await store.get(_key(token), record)) is None:
            raise missing
        if (size := size + len(value)) > limit:
            message = "The body and the stored responses that it names are together over the limit on a body's size."
            raise ApiError(413, message, code="request_too_large")
        return value

    previous = None
    if previous_id is not None:
        message = f"The previous response '{previous_id[:100]}' was not found. {WHY_MISSING}"
        missing = ApiError(400, message, param="previous_response_id", code="previous_response_not_found")
        token = _token(previous_id)
        previous = await fetch(token, "input", missing), await fetch(token, "output", missing)
    outputs = {token: await fetch(token, "output", _missing_item(item_id)) for token, item_id in items.items()}
    return Recalled(previous, outputs, size)


class StoredReply(Reply):
    """A reply that is stored before its client hears the end, since the next request may go to another gateway."""

    def __init__(
        self,
        answer: Answer,
        wire: ResponsesFormat,
        is_streamed: bool,
        limits: ApiLimits,
        *,
        store: ResponseStore,
        messages: Sequence[dict[str, Any]],
    ) -> None:
        super().__init__(answer, wire, is_streamed, limits)
        self._store, self._format = store, wire
        self._input = orjson.dumps(json_array(map(_with_arguments_as_text, messages)))
        self._input_bytes = len(self._input)

    def start(self) -> None:
        """Also stores the input, so that the gateway does not hold it for as long as the answer takes."""
        super().start()
        self._storing_input = asyncio.create_task(self._put({"input": self._input}, 0))
        self._input = b""

    async def finish(self) -> None:
        def records() -> dict[Record, bytes]:
            document = self._format.document()
            return {"output": orjson.dumps(document["output"]), "response": orjson.dumps(document)}

        if await self._storing_input:
            await self._put(await offload(self._format.num_bytes, records), self._input_bytes)

    async def _put(self, records: Mapping[Record, bytes], earlier_bytes: int) -> bool:
        """Returns whether the records were stored. An answer is still worth sending if they were not."""
        try:
            await self._store.put(_key(self._format.token), records, earlier_bytes)
        except Unavailable as error:
            logger.warning(f"The response to request {REQUEST_ID.get()} was not stored. {error}")
            return False
        return True


def stored_response_routes(store: ResponseStore) -> APIRouter:
    router = APIRouter()

    async def find(response_id: str) -> tuple[str, bytes]:
        if (token := _token(response_id)) and (document := await store.get(_key(token), "response")):
            return _key(token), document
        raise ApiError(404, f"The response '{response_id[:100]}' was not found. {WHY_MISSING}", code="not_found")

    @router.get("/v1/responses/{response_id}")
    async def show_response(response_id: str, stream: str = "false") -> Response:
        if stream != "false":
            message = "A stored response cannot be streamed. Leave 'stream' out."
            raise ApiError(400, message, param="stream", code="unsupported_parameter")
        return Response((await find(response_id))[1], media_type="application/json")

    @router.delete("/v1/responses/{response_id}")
    async def delete_response(response_id: str) -> dict[str, object]:
        await store.delete((await find(response_id))[0])
        return {"id": response_id, "object": "response", "deleted": True}

    return router


def _key(token: str) -> str:
    return f"{TENANT.get().owner}/{token}"


def _token(response_id: str) -> str | None:
    return match[1] if (match := RESPONSE_ID.fullmatch(response_id)) else None


def _split(item_id: str) -> tuple[str, int]:
    if match := ITEM_ID.fullmatch(item_id):
        return match[1], int(match[2], 16)
    raise _missing_item(item_id)


def _missing_item(item_id: str) -> ApiError:
    return ApiError(404, f"The item '{item_id[:100]}' was not found. {WHY_MISSING}", param="input", code="not_found")


def _read_output(raw: bytes) -> list[AnyItem]:
    return StoredOutput.model_validate({"items": orjson.loads(raw)}).items


def _with_arguments_as_text(message: dict[str, Any]) -> dict[str, Any]:
    """Returns the message with its calls' arguments as strings, since orjson cannot write or read long integers."""

    def as_text(function: dict[str, Any]) -> dict[str, Any]:
        arguments = function["arguments"]
        return function if isinstance(arguments, str) else function | {"arguments": json.dumps(arguments)}

    calls = [call | {"function": as_text(call["function"])} for call in message.get("tool_calls", ())]
    return message | {"tool_calls": calls} if calls else message
