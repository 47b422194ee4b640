"""How vLLM 0.36 is started for a model, and what its log says about the kernels that it ran.

It runs with its own defaults, except where they need a download or would not start.
"""

import re

from comparison.loads import MODEL_NAME
from shardline.models.config import ModelConfig

ENVIRONMENT = {
    # Nothing leaves the host.
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "FLASHINFER_NO_DOWNLOAD": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    # Both compile for minutes at start. Only top-k and top-p use the first. Only matmuls with block scales use the
    # second, and CUTLASS takes its place.
    "VLLM_USE_FLASHINFER_SAMPLER": "0",
    "VLLM_USE_DEEP_GEMM": "0",
}
"""The caller's own environment overrides these."""
MOST_RECURRENT_REQUESTS = 256
LAYER_KERNEL = re.compile(r"\] +(attention|linear|moe) +\| +\d+ \| (.+?) +\|")
OTHER_CHOICES = re.compile(
    r"Using (FlashAttention version \d|.+ GDN prefill kernel|backend \S+ for vit attention|default MoE config"
    r"|configuration from .+ for MoE layer|Transformers modeling backend)"
)
LATE_COMPILATION = re.compile(r" during inference: ([\w.]+)")


def command(launcher: str, checkpoint: str, flags: list[str]) -> list[str]:
    """`launcher` is shell code that runs vllm."""
    return ["sh", "-c", f'{launcher} "$@"', "sh", "serve", checkpoint, "--served-model-name", MODEL_NAME, *flags]


def common_flags(memory_fraction: float, context: int, api_servers: int) -> list[str]:
    flags = f"--gpu-memory-utilization {memory_fraction} --max-model-len {context} --api-server-count {api_servers}"
    return [*flags.split(), "--disable-uvicorn-access-log", "--jit-monitor-verbose"]


def model_flags(config: ModelConfig, is_stored_quantized: bool, is_fp8: bool) -> list[str]:
    flags = []
    if is_fp8:
        flags += ["--quantization", "fp8", "--kv-cache-dtype", "fp8"]
    if config.experts and not is_stored_quantized:  # The default for bfloat16 experts downloads a part of its source.
        flags += ["--moe-backend", "triton"]
    if config.delta_net:  # It refuses to start unless the cache has a block for each, and the default is 1,024.
        flags += ["--max-num-seqs", str(MOST_RECURRENT_REQUESTS)]
    return flags


def kernels(log: str) -> list[str]:
    """Returns the kernels that vLLM chose, each once."""
    of_layers = [f"{kind}: {kernel}" for kind, kernel in LAYER_KERNEL.findall(log)]
    return list(dict.fromkeys([*of_layers, *OTHER_CHOICES.findall(log)]))


def late_compilations(log: str) -> list[str]:
    """Returns a kernel's name for each time that vLLM compiled or loaded one while requests waited."""
    return LATE_COMPILATION.findall(log)
