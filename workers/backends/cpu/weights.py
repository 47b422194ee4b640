"""Puts a rank's weights in host memory, in float32, and gives the rank its share of the cores."""

import os
import zlib

import numpy as np
import psutil
from threadpoolctl import threadpool_info, threadpool_limits

from shardline.models.arrays import Floats
from shardline.models.checkpoint.reader import WeightReader
from shardline.models.errors import InputError
from shardline.models.nn.network import Network, count_parameters
from shardline.models.nn.weights import Weight
from shardline.models.quantization.random_weights import random_spread
from shardline.models.sharding import ModelShard
from shardline.workers.settings import ReplicaSettings

FLOAT32_BYTES = 4


def take_cores(settings: ReplicaSettings, ranks_here: int) -> str:
    """Limits BLAS to this rank's share of the cores, and returns the backend's description.

    Unless the settings give a count, a lower limit stays, such as that of OMP_NUM_THREADS. BLAS's threads spin while
    they wait for each other, so with more of them than there are free cores a step takes many times as long.
    """
    limits = (pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas")
    threads = settings.cpu_threads or min([max(1, len(os.sched_getaffinity(0)) // ranks_here), *limits])
    threadpool_limits(threads, "blas")
    return f"NumPy {np.__version__} on {threads} CPU thread{'s' * (threads > 1)}, float32"


def load_weights(network: Network, reader: WeightReader | None) -> dict[Weight, Floats]:
    """Returns each weight transposed. Without a reader, the weights are random."""
    count = count_parameters(network)
    if count * FLOAT32_BYTES > (available := psutil.virtual_memory().available):
        raise InputError(
            f"In float32 this rank's weights take {count * FLOAT32_BYTES / 1e9:.1f} GB, and the host has "
            f"{available / 1e9:.1f} GB free. Use a GPU or a smaller model."
        )
    # One allocation, which NumPy puts in huge pages; most weights alone are too small for that.
    rest, weights = np.empty(count, np.float32), {}
    for weight in network.weights():
        values = (reader.read(weight, "float32") if reader else _random(weight, network.shard)).T
        weights[weight], rest = rest[: values.size].reshape(values.shape), rest[values.size :]
        weights[weight][:] = values
    return weights


def _random(weight: Weight, shard: ModelShard) -> Floats:
    mean, deviation = map(np.float32, random_spread(weight, shard.config))
    generator = np.random.default_rng(zlib.crc32(weight.sources[0].name.encode()))
    return generator.standard_normal(weight.shape(shard), np.float32) * deviation + mean
