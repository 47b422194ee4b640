import shutil

import pytest

from shardline.workers.backends.devices import count_gpus


@pytest.fixture(scope="session", autouse=True)
def num_gpus():
    return count_gpus() or pytest.skip("needs an NVIDIA GPU")


@pytest.fixture
def stream():
    from shardline.workers.backends.cuda.runtime.driver import Gpu, Stream

    gpu = Gpu(0)
    yield Stream(gpu)
    gpu.close()


@pytest.fixture
def hopper(stream):
    if stream.gpu.capability != 90:
        pytest.skip("needs Hopper")


@pytest.fixture(params=["this GPU", "as Ampere"])
def each_generation(request, stream, monkeypatch):
    """The second runs the kernels that Ampere gets. The driver translates their PTX for the GPU at hand."""
    from shardline.workers.backends.cuda.runtime import nvrtc

    if request.param == "as Ampere":
        monkeypatch.setattr(stream.gpu, "capability", 80)
        monkeypatch.setattr(nvrtc, "OUTPUT", "ptx")


@pytest.fixture
def plant(tmp_path, monkeypatch):
    """Gives a function that plants a fault in a copy of the kernels."""
    from shardline.workers.backends.cuda.runtime import nvrtc

    def edit(file, right, wrong):
        monkeypatch.setattr(nvrtc, "KERNELS", shutil.copytree(nvrtc.KERNELS, tmp_path / "kernels"))
        source = (nvrtc.KERNELS / file).read_text()
        assert right in source
        (nvrtc.KERNELS / file).write_text(source.replace(right, wrong))

    return edit
