"""Puts a rank's weights on its GPU, once, where every engine and kernel reads them."""

import math
import zlib
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate

from shardline.models.config import DType
from shardline.models.network import Network
from shardline.models.ops import Weight
from shardline.models.weights import WeightReader, random_spread
from shardline.workers.cuda.driver import Address, Kernel, Stream

ELEMENT_BYTES = 2
TENSORRT_ALIGNMENT = 256
# Each holds one weight in host memory at a time.
READERS = 4


def load_weights(
    stream: Stream, rows_cubin: bytes, network: Network, reader: WeightReader | None, dtype: DType
) -> dict[Weight, Address]:
    """Without a reader, the weights are random, and made on the device."""
    gpu = stream.gpu
    counts = {weight: math.prod(weight.shape(network.shard)) for weight in network.weights()}
    sizes = [-(-count * ELEMENT_BYTES // TENSORRT_ALIGNMENT) * TENSORRT_ALIGNMENT for count in counts.values()]
    addresses = dict(zip(counts, accumulate(sizes, initial=gpu.allocate(sum(sizes))), strict=False))
    if reader is None:
        fill = Kernel(gpu, rows_cubin, "fill_random", 256)
        for weight, address in addresses.items():
            seed = zlib.crc32(weight.sources[0].name.encode())
            fill(stream, (gpu.num_multiprocessors * 8, 1), address, counts[weight], seed, *random_spread(weight))
        stream.wait()
    else:
        with ThreadPoolExecutor(READERS, initializer=gpu.activate) as pool:
            list(pool.map(lambda weight: gpu.write(addresses[weight], reader.read(weight, dtype)), addresses))
    return addresses
