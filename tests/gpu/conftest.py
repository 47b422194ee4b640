import pytest

from shardline.workers.devices import count_gpus


@pytest.fixture(scope="session", autouse=True)
def num_gpus():
    return count_gpus() or pytest.skip("needs an NVIDIA GPU")


@pytest.fixture
def stream():
    from shardline.workers.cuda.driver import Gpu, Stream

    gpu = Gpu(0)
    yield Stream(gpu)
    gpu.close()
