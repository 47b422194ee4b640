"""The one module that imports TensorRT. Only api.py and network_ops.py call it.

`tensorrt` is used where it is installed, else TensorRT-RTX. They share the network API.
"""

import logging
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from shardline.models.errors import ShardlineError

IS_RTX = find_spec("tensorrt") is None
trt: Any = import_module("tensorrt_rtx" if IS_RTX else "tensorrt")
LIBRARY = f"{'TensorRT-RTX' if IS_RTX else 'TensorRT'} {trt.__version__}"
TARGETS = {int(each): each for each in trt.ComputeCapability.__members__.values()} if IS_RTX else {}
PORTABLE_CAPABILITIES = tuple(sorted(capability for capability in TARGETS if capability >= 80))
"""The compute capabilities that a plan is for when it is built with no GPU."""

logger = logging.getLogger(__name__)


class Log(trt.ILogger):  # type: ignore[misc]
    """TensorRT's log. It reports a failure as None or False, and says why only here."""

    def __init__(self) -> None:
        trt.ILogger.__init__(self)
        self.errors: list[str] = []

    def log(self, severity: Any, message: str) -> None:
        if int(severity) <= int(trt.ILogger.Severity.ERROR):
            self.errors.append(message)
            logger.error("%s: %s", LIBRARY, message)

    def require(self, result: Any, doing: str) -> Any:
        if result is None or result is False:
            reason = self.errors[0] if self.errors else "no reason given"
            remedy = " (On a data-centre GPU, which it does not list, try the extra cu13-tensorrt.)" if IS_RTX else ""
            raise ShardlineError(f"{LIBRARY} failed to {doing}: {reason}{remedy}")
        return result


LOG = Log()
