"""Compiles the files in kernels/ with NVRTC. It needs no GPU and no CUDA toolkit."""

from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Self

from cuda.bindings import nvrtc
from cuda.core import Program, ProgramOptions
from cuda.pathfinder import find_nvidia_header_directory

from shardline.models.config import DType
from shardline.models.errors import ShardlineError
from shardline.models.layer_configs import Activation
from shardline.models.sharding import ModelShard
from shardline.workers.backends.cuda.runtime.disk_cache import CacheEntry
from shardline.workers.settings import ReplicaSettings

KERNELS = Path(__file__).parents[1] / "kernels"
OUTPUT = "cubin"
ACTIVATIONS: tuple[Activation | None, ...] = (None, "silu", "gelu", "gelu_tanh", "relu2", "sigmoid")
"""A kernel knows its activation by the index in this."""


@dataclass(frozen=True)
class KernelSource:
    """One variant of a kernel file."""

    file: str
    """Its path within kernels/."""
    defines: tuple[tuple[str, int], ...]
    appendix: str = ""
    """Generated code that follows the file."""

    @classmethod
    def of(cls, file: str, dtype: DType, **defines: int) -> Self:
        named = {"IS_BF16": dtype == "bfloat16", **defines}
        return cls(file, tuple((name, int(value)) for name, value in named.items()))


def shape_defines(shard: ModelShard, settings: ReplicaSettings) -> dict[str, int]:
    config = shard.config
    return {
        "IS_KV_FP8": settings.kv_dtype == "fp8",
        "HIDDEN": config.hidden_size,
        "NUM_HEADS": len(shard.heads),
        "NUM_KV_HEADS": len(shard.kv_heads),
        "HEAD_SIZE": config.head_size,
        "BLOCK_SIZE": settings.block_size,
        "VOCAB": config.vocab_size,
        "VOCAB_STRIDE": shard.vocabulary_stride,
    }


def compile_kernels(sources: Iterable[KernelSource], capability: int) -> dict[KernelSource, bytes]:
    with ThreadPoolExecutor() as pool:
        cubins = {source: pool.submit(compile_kernel, source, capability) for source in sources}
        return {source: cubin.result() for source, cubin in cubins.items()}


def compile_kernel(source: KernelSource, capability: int) -> bytes:
    code = (KERNELS / source.file).read_text(encoding="utf-8") + source.appendix
    entry = CacheEntry("kernels", code, _headers(KERNELS), source.defines, capability, OUTPUT, nvrtc.nvrtcVersion())
    return entry.read_or_make(lambda: _compile(source, code, capability))


@cache
def _headers(folder: Path) -> list[bytes]:
    return [path.read_bytes() for path in sorted(folder.rglob("*.cuh"))]


def _compile(source: KernelSource, code: str, capability: int) -> bytes:
    if (cuda_headers := find_nvidia_header_directory("cudart")) is None:
        raise ShardlineError("CUDA's headers are not installed. Install Shardline with a GPU extra.")
    options = ProgramOptions(
        name=source.file,
        arch="sm_90a" if capability == 90 else f"sm_{capability}",  # Only this target has wgmma.
        std="c++17",
        define_macro=[(name, str(value)) for name, value in source.defines],
        include_path=[str(KERNELS), cuda_headers],
    )
    return bytes(Program(code, "c++", options).compile(OUTPUT).code)
