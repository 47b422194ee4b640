"""Gets a rank's plans, in the way that its TensorRT library needs.

RTX builds on the CPU, many plans at once. `tensorrt` times its tactics on the GPU, where two builds would spoil each
other's timings, so a GPU builds one plan at a time. The ranks that share a cache folder divide the plans between
their GPUs.
"""

from collections.abc import Callable, Mapping, Sequence

from shardline.models.config import DType
from shardline.workers.backends.cuda.graph.launch import LaunchContext
from shardline.workers.backends.cuda.runtime.disk_cache import CacheEntry
from shardline.workers.backends.cuda.runtime.driver import Gpu
from shardline.workers.backends.cuda.tensorrt.api import build_plan, plan_entry
from shardline.workers.backends.cuda.tensorrt.engines import EngineKey, TensorRtEngines
from shardline.workers.backends.cuda.tensorrt.library import IS_RTX


def load_engines(
    context: LaunchContext,
    wanted: Sequence[EngineKey],
    plans: Mapping[EngineKey, bytes],
    progress: Callable[[str], None],
) -> None:
    """Those that are not among `plans` come from the cache, or are built."""
    if not IS_RTX:
        missing = [key for key in wanted if key not in plans]
        plans = {**plans, **build_in_turn(context.gpu, missing, context.target.dtype, progress)}
    context.shared(TensorRtEngines).load(wanted, plans, progress)


def build_in_turn(
    gpu: Gpu, wanted: Sequence[EngineKey], dtype: DType, progress: Callable[[str], None]
) -> dict[EngineKey, bytes]:
    """Returns the plans. It passes over those that another rank is building, and waits for them at the end."""
    plans: dict[EngineKey, bytes] = {}

    def get(key: EngineKey, wait: bool) -> None:
        entry = plan_entry(*key, dtype, gpu.name)
        with CacheEntry("builders", gpu.uuid).lock(), entry.lock(wait) as is_free:
            if is_free:
                plans[key] = entry.read_or_make(lambda: build_plan(*key, dtype, gpu.name))
                progress(f"building plans ({len(plans)} of {len(wanted)})")

    for wait in (False, True):
        for key in [each for each in wanted if each not in plans]:
            get(key, wait)
    return plans
