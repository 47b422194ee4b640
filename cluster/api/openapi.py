"""The OpenAPI description. Routes that read their own bodies are unknown to FastAPI, and are added here."""

from collections.abc import Sequence
from typing import Any

from fastapi import FastAPI
from fastapi.openapi.utils import get_openapi
from pydantic.json_schema import models_json_schema
from starlette.responses import Response

from shardline.cluster.api.params.parameters import ModelRequest
from shardline.cluster.api.route import ApiRoute


def describe_api(app: FastAPI, routes: Sequence[ApiRoute[ModelRequest, Response]]) -> dict[str, Any]:
    document = get_openapi(title=app.title, version="1", routes=app.routes)
    references, schemas = models_json_schema(
        [(route.schema, "validation") for route in routes], ref_template="#/components/schemas/{model}"
    )
    document.setdefault("components", {}).setdefault("schemas", {}).update(schemas["$defs"])
    for route in routes:
        body = {"required": True, "content": {route.MEDIA_TYPE: {"schema": references[route.schema, "validation"]}}}
        document["paths"][route.path] = {"post": {"requestBody": body, "responses": {"200": {"description": "OK"}}}}
    return document
