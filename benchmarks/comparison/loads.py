"""The requests that both servers get. A load's name seeds it, so two loads share no prefix that could be cached."""

import zlib
from dataclasses import dataclass

import numpy as np
import orjson

from shardline.cluster.bench.workload import Workload

MODEL_NAME = "model"
DEFAULT_ROWS = ("1x128/512", "32x128/256", "2048x128/128", "256x1000/1000", "128x2048/128", "4x32000/64", "poisson")
ROWS = {
    "gemma-3-12b": ("1x128/256", "32x128/256", "48x4000/400"),
    "qwen3-30b-a3b": ("1x128/512", "256x1000/256", "64x4000/16"),
    **dict.fromkeys(("qwen3-30b-a3b-fp8", "qwen3-14b-awq"), ("1x128/512", "32x128/256", "256x1000/256")),
    **dict.fromkeys(
        ("qwen3.6-35b-a3b-fp8", "qwen3.8-27b-fp8"), ("1x128/512", "32x128/256", "256x1000/256", "32x8000/256")
    ),
    **dict.fromkeys(("gpt-oss-20b", "gemma-4-26b-a4b"), ("1x128/512", "256x1000/256", "32x8000/256")),
}
WARM_UPS = (Workload(512, 16, 8), Workload(2, 4000, 4), Workload(32, 128, 8, temperature=0.8))
WARM_UP_PROMPT_TOKENS = [blocks * 512 + odd for blocks in (1, 2, 3, 4, 6, 8) for odd in (16, 17)]
"""Each is sent alone, since vLLM compiles its experts' kernels for each range of step sizes, even and odd."""
LOGPROB_PROMPT_TOKENS = (16, 2000, 30_000)
CAPACITY_REQUESTS = 512
CAPACITY_SHARES = (0.5, 0.9)
CHAT_TEMPERATURE = 0.8


@dataclass(frozen=True)
class LogNormal:
    median: int
    sigma: float
    most: int

    def draw(self, random: np.random.Generator, count: int) -> list[int]:
        return random.lognormal(np.log(self.median), self.sigma, count).clip(2, self.most).astype(int).tolist()


CHAT_INPUT, CHAT_OUTPUT = LogNormal(512, 0.8, 4096), LogNormal(128, 0.7, 512)
LEAST_CONTEXT = CHAT_INPUT.most + CHAT_OUTPUT.most


@dataclass(frozen=True)
class Request:
    due: float
    """The seconds after the start of its load at which it is sent."""
    output_tokens: int
    body: bytes


def generator(name: str) -> np.random.Generator:
    return np.random.default_rng(zlib.crc32(name.encode()))


def random_prompt(name: str, length: int, vocab_size: int) -> np.ndarray:
    return generator(name).integers(vocab_size, size=length)


def completion_body(prompt: np.ndarray, output_tokens: int, temperature: float = 0.0, **fields: object) -> bytes:
    body = {"model": MODEL_NAME, "prompt": prompt, "max_tokens": output_tokens, "temperature": temperature}
    return orjson.dumps(body | {"ignore_eos": True} | fields, option=orjson.OPT_SERIALIZE_NUMPY)


def batch(name: str, workload: Workload, vocab_size: int) -> list[Request]:
    """Returns requests of one shape, all due at once."""
    prompts = generator(name).integers(vocab_size, size=(workload.requests, workload.input_tokens))
    return [_streamed(0.0, prompt, workload.output_tokens, workload.temperature) for prompt in prompts]


def chat(name: str, count: int, seconds: float, vocab_size: int) -> list[Request]:
    """Returns sampled requests of log-normal lengths that arrive within `seconds`.

    Given their number, the arrivals of a Poisson process are uniform. Fixing it gives a short run its stated rate.
    """
    random = generator(name)
    due = np.sort(random.uniform(0, seconds, count)).tolist()
    shapes = zip(due, CHAT_INPUT.draw(random, count), CHAT_OUTPUT.draw(random, count), strict=True)
    return [
        _streamed(moment, random.integers(vocab_size, size=input_tokens), output_tokens, CHAT_TEMPERATURE)
        for moment, input_tokens, output_tokens in shapes
    ]


def _streamed(due: float, prompt: np.ndarray, output_tokens: int, temperature: float) -> Request:
    body = completion_body(prompt, output_tokens, temperature, stream=True, stream_options={"include_usage": True})
    return Request(due, output_tokens, body)
