"""Gets an image's file from its URL. Data is always taken, and the network only reaches the hosts that are listed."""

import base64
import time
from collections.abc import Collection
from http.client import HTTPException
from typing import Any
from urllib import request
from urllib.error import HTTPError

from shardline.cluster.api.limits import ApiLimits
from shardline.models.errors import InputError

PIECE_BYTES = 2**16


def read_file(url: str, limits: ApiLimits) -> bytes:
    """Raises an InputError whose text goes on from "The image cannot be read:"."""
    if url[:5].lower() != "data:":
        return _fetch(url, limits)
    head, _, text = url.partition(",")
    if not head.lower().endswith(";base64"):
        raise InputError("a data URL must be in base64, as in data:image/png;base64,...")
    _check_size(len(text) // 4 * 3 - text[-2:].count("="), limits)
    try:
        # The URL-safe alphabet would otherwise be dropped in silence. Padding may be absent, and too much is ignored.
        return base64.b64decode(f"{text}==", altchars=b"-_")
    except ValueError as error:
        raise InputError(f"its base64 is damaged ({error})") from None


class _HostGuard(request.BaseHandler):
    """Sees every request before it is sent, the target of a redirect too."""

    def __init__(self, hosts: Collection[str]) -> None:
        self._hosts = hosts

    def default_open(self, asked: request.Request) -> None:
        if asked.type not in ("http", "https") or asked.host.lower() not in self._hosts:
            raise InputError(
                f"this server does not fetch from {asked.type}://{asked.host[:100]}. "
                "Send it as a data URL, or have its host added to the topology's image_hosts"
            )


def _fetch(url: str, limits: ApiLimits) -> bytes:
    if "://" not in url:
        raise InputError("it has neither data nor a URL. Send it as in data:image/png;base64,...")
    # The usual opener would also read local files, and go through the environment's proxies.
    opener, deadline = request.OpenerDirector(), time.monotonic() + limits.image_fetch_s
    handlers: list[Any] = [request.HTTPHandler, request.HTTPSHandler, request.HTTPRedirectHandler]
    for handler in (*handlers, request.HTTPErrorProcessor, request.HTTPDefaultErrorHandler):
        opener.add_handler(handler())
    opener.add_handler(_HostGuard(limits.image_hosts))
    try:
        with opener.open(url, timeout=limits.image_fetch_s) as response:
            _check_size(response.length or 0, limits)
            file = bytearray()
            while piece := response.read1(PIECE_BYTES):
                file += piece
                _check_size(len(file), limits)
                if time.monotonic() > deadline:
                    raise TimeoutError("timed out")
            return bytes(file)
    except HTTPError as error:
        error.close()
        raise InputError(f"its host answered with status {error.code}") from None
    except (OSError, HTTPException, ValueError) as error:
        raise InputError(f"fetching it failed ({error})") from None


def _check_size(num_bytes: int, limits: ApiLimits) -> None:
    if num_bytes > limits.image_bytes:
        raise InputError(f"its file is over the limit of {limits.image_bytes:,} bytes")
