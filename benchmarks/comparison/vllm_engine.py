"""vLLM's offline API with dummy weights. Whatever the job does not set is left at vLLM's default."""

import json
import os
import time
from pathlib import Path

import numpy as np

from comparison.side import Batch, Job

ENVIRONMENT = {
    # Nothing leaves the host.
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    # Both are compiled at start. Greedy decoding does not use the first, nor weights without block scales the second.
    "VLLM_USE_FLASHINFER_SAMPLER": "0",
    "VLLM_USE_DEEP_GEMM": "0",
    "VLLM_LOGGING_LEVEL": "WARNING",
}


class VllmEngine:
    weight_bytes = None

    def __init__(self, job: Job) -> None:
        for name, value in ENVIRONMENT.items():
            os.environ.setdefault(name, value)
        import vllm  # Reads some of those as it is imported.

        asked = {
            "quantization": "fp8" if job.is_fp8 else None,
            "kv_cache_dtype": "fp8" if job.is_fp8 else None,
            "gpu_memory_utilization": job.memory_fraction,
            "max_num_seqs": job.max_running,
            "kv_cache_memory_bytes": job.kv_bytes,
        }
        self._vllm = vllm
        self._llm = vllm.LLM(
            job.model,
            load_format="dummy",
            skip_tokenizer_init=True,
            max_model_len=job.max_seq_len,
            **{name: value for name, value in asked.items() if value is not None},
        )
        self._vocab_size = json.loads(Path(job.model, "config.json").read_text())["vocab_size"]
        cache = self._llm.llm_engine.vllm_config.cache_config
        self.detail, self.memory_fraction = f"vLLM {vllm.__version__}", cache.gpu_memory_utilization
        self.kv_tokens = cache.num_gpu_blocks * cache.block_size

    def run(self, batch: Batch) -> float:
        token_ids = np.random.default_rng().integers(self._vocab_size, size=(batch.requests, batch.input_tokens))
        prompts = [{"prompt_token_ids": prompt} for prompt in token_ids.tolist()]
        sampling = self._vllm.SamplingParams(
            temperature=0, max_tokens=batch.output_tokens, ignore_eos=True, detokenize=False
        )
        began = time.perf_counter()
        answers = self._llm.generate(prompts, sampling, use_tqdm=False)
        seconds = time.perf_counter() - began
        if [len(answer.outputs[0].token_ids) for answer in answers] != [batch.output_tokens] * batch.requests:
            raise RuntimeError(f"vLLM did not answer every request of {batch} at full length.")
        return seconds

    def close(self) -> None:
        del self._llm
