"""Every failure as a status and an error body in OpenAI's shape."""

from collections.abc import Mapping
from typing import Any

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse

from shardline.cluster.generation import Overloaded, Unavailable
from shardline.models.errors import InputError, ShardlineError


class ApiError(ShardlineError):
    def __init__(
        self,
        status: int,
        message: str,
        *,
        param: str | None = None,
        code: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(message)
        self.status, self.param, self.code, self.headers = status, param, code, headers

    @classmethod
    def of(cls, error: Exception) -> "ApiError":
        match error:
            case ApiError():
                return error
            case InputError():
                return cls(400, str(error))
            case ClientDisconnect():
                return cls(400, "The connection closed before the whole body had arrived.")
            case Overloaded():
                return cls(429, str(error), code="overloaded", headers={"Retry-After": "1"})
            case Unavailable():
                return cls(503, str(error), code="model_unavailable")
            case ShardlineError():
                return cls(500, str(error))
        return cls(500, "The server failed unexpectedly. Its log has the cause.")

    def body(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        kind = {401: "authentication_error", 429: "rate_limit_error"}.get(self.status, kind)
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}

    def response(self) -> JSONResponse:
        return JSONResponse(self.body(), self.status, self.headers)


async def respond_to_error(request: Request, error: Exception) -> JSONResponse:
    if isinstance(error, HTTPException):
        message = f"{error.detail}: {request.method} {request.scope['path']}"
        error = ApiError(error.status_code, message, headers=error.headers)
    return ApiError.of(error).response()
