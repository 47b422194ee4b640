"""Serves the page's files."""

from collections.abc import Callable
from importlib.resources import files

from fastapi import APIRouter
from starlette.responses import Response

FILES = {
    "/": ("index.html", "text/html"),
    "/page/style.css": ("style.css", "text/css"),
    **{f"/page/{name}.js": (f"{name}.js", "text/javascript") for name in ("main", "dom", "models", "rates", "chat")},
}
HEADERS = {
    # The browser itself then refuses outside assets, inline scripts, and any string that is assigned as markup.
    "Content-Security-Policy": "default-src 'self'; img-src data:; base-uri 'none'; form-action 'none'; "
    "frame-ancestors 'none'; require-trusted-types-for 'script'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


def page_routes() -> APIRouter:
    router = APIRouter(include_in_schema=False)
    for path, (name, media_type) in FILES.items():
        router.add_api_route(path, _sender(files("shardline.cluster.page").joinpath(name).read_bytes(), media_type))
    return router


def _sender(content: bytes, media_type: str) -> Callable[[], Response]:
    return lambda: Response(content, headers=HEADERS, media_type=media_type)
