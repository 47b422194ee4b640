"""The few CUDA driver objects that the backend needs. Device memory is passed around as plain addresses."""

import copy
import ctypes
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import cache
from typing import Any

import numpy as np
from cuda.bindings import driver as cu
from numpy.typing import DTypeLike, NDArray

from shardline.models.errors import ShardlineError
from shardline.workers.backends.cuda.runtime.huge_pages import touched_huge_pages
from shardline.workers.backends.cuda.runtime.signature import Argument, KernelSignature

Address = int
Blocks = tuple[int, int]
"""A number of thread blocks along x and along y."""
LEAST_REGISTERED_BYTES = 1 << 30
"""From this size on, pinned memory is our own huge pages."""
# This is keyed by device, then by address. A process may hold several models on a device, each with its own Gpu.
_ALLOCATION_SIZES: defaultdict[int, dict[Address, int]] = defaultdict(dict)


class CudaError(ShardlineError):
    pass


def check(result: tuple[Any, ...]) -> Any:
    """Returns what a driver call gave beside its status, and raises if that is an error."""
    status, *values = result
    if status != cu.CUresult.CUDA_SUCCESS:
        raise CudaError(f"The CUDA driver reported {status.name}.")
    return values[0] if len(values) == 1 else values


class Gpu:
    """One device. It owns whatever is made through it, until `close`."""

    def __init__(self, ordinal: int) -> None:
        check(cu.cuInit(0))
        self._device = device = check(cu.cuDeviceGet(ordinal))
        self._context = check(cu.cuDevicePrimaryCtxRetain(device))
        self.activate()
        self.name: str = check(cu.cuDeviceGetName(256, device)).split(b"\0")[0].decode()
        self.capability = self._attribute("COMPUTE_CAPABILITY_MAJOR") * 10 + self._attribute("COMPUTE_CAPABILITY_MINOR")
        self.num_multiprocessors = self._attribute("MULTIPROCESSOR_COUNT")
        self.total_bytes: int = check(cu.cuDeviceTotalMem(device))
        self._sizes = _ALLOCATION_SIZES[ordinal]
        self._owned = ExitStack()

    @property
    def uuid(self) -> str:
        return bytes(check(cu.cuDeviceGetUuid(self._device)).bytes).hex()

    @property
    def allocated_bytes(self) -> int:
        """The bytes that this whole process holds on the device."""
        return sum(self._sizes.copy().values())

    def activate(self) -> None:
        """Every thread that uses the device calls this first."""
        check(cu.cuCtxSetCurrent(self._context))

    def own(self, handle: Any, destroy: Callable[[Any], object]) -> Any:
        self._owned.callback(destroy, handle)
        return handle

    def scope(self) -> "Gpu":
        """Returns the same device, as the owner of things that are closed earlier than the rest."""
        self.activate()
        scope = copy.copy(self)
        scope._owned = ExitStack()
        return scope

    def export(self, allocation: Address) -> bytes:
        """Returns a handle by which another process of this host can `map` an allocation."""
        self.activate()
        return bytes(check(cu.cuIpcGetMemHandle(allocation)).reserved)

    def map(self, exported: bytes) -> Address:
        self.activate()
        handle = cu.CUipcMemHandle()
        handle.reserved = exported
        mapped = check(cu.cuIpcOpenMemHandle(handle, cu.CUipcMem_flags.CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS))
        return int(self.own(mapped, cu.cuIpcCloseMemHandle))

    def free_bytes(self) -> int:
        return int(check(cu.cuMemGetInfo())[0])

    def allocate(self, num_bytes: int) -> Address:
        """Returns device memory that is zeroed, and aligned to 256 bytes."""
        size = max(num_bytes, 1)
        status, address = cu.cuMemAlloc(size)
        if status == cu.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
            raise CudaError(
                f"{self.name} has {self.free_bytes() / 1e9:.1f} GB free, and this rank needs {size / 1e9:.1f} GB more. "
                "Raise tp or pp, or stop what else is using the GPU."
            )
        self.own(check((status, address)), cu.cuMemFree)
        self._sizes[self.own(int(address), self._sizes.pop)] = size
        check(cu.cuMemsetD8(address, 0, size))
        check(cu.cuStreamSynchronize(0))
        return int(address)

    def pinned_memory(self, num_bytes: int) -> NDArray[np.uint8]:
        """Returns host memory that the device can reach at the same address. It may hold anything."""
        if num_bytes < LEAST_REGISTERED_BYTES or not self._attribute("CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM"):
            address = self.own(check(cu.cuMemAllocHost(num_bytes)), cu.cuMemFreeHost)
            return np.frombuffer(memoryview((ctypes.c_byte * num_bytes).from_address(address)), np.uint8)
        try:
            memory = touched_huge_pages(num_bytes)
        except OSError:
            raise CudaError("The host is out of memory.") from None
        check(cu.cuMemHostRegister(memory.ctypes.data, memory.nbytes, 0))
        self.own(memory, lambda registered: cu.cuMemHostUnregister(registered.ctypes.data))
        return memory[:num_bytes]

    def pinned(self, count: int, dtype: DTypeLike) -> NDArray[Any]:
        """Returns an array of zeros in pinned memory."""
        memory = self.pinned_memory(count * np.dtype(dtype).itemsize)
        memory.fill(0)
        return memory.view(dtype)

    def write(self, address: Address, array: NDArray[Any]) -> None:
        """Copies to the device and waits for it, so it is not for use while serving."""
        array = np.ascontiguousarray(array)
        check(cu.cuMemcpyHtoD(address, array.ctypes.data, array.nbytes))
        check(cu.cuStreamSynchronize(0))

    def upload(self, array: NDArray[Any]) -> Address:
        address = self.allocate(array.nbytes)
        self.write(address, array)
        return address

    def read(self, address: Address, shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
        """Waits for the whole device and copies from it, so it is not for use while serving."""
        array = np.empty(shape, dtype)
        check(cu.cuCtxSynchronize())
        check(cu.cuMemcpyDtoH(array.ctypes.data, address, array.nbytes))
        return array

    def read_rows(self, address: Address, rows: Iterable[int], width: int, dtype: DTypeLike) -> NDArray[Any]:
        row_bytes = width * np.dtype(dtype).itemsize
        return np.stack([self.read(address + int(row) * row_bytes, (width,), dtype) for row in rows])

    def close(self) -> None:
        self.activate()
        self._owned.close()

    def _attribute(self, name: str) -> int:
        attribute = getattr(cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(check(cu.cuDeviceGetAttribute(attribute, self._device)))


class Event:
    def __init__(self, gpu: Gpu, is_timed: bool = False) -> None:
        flags = cu.CUevent_flags
        chosen = flags.CU_EVENT_DEFAULT if is_timed else flags.CU_EVENT_DISABLE_TIMING | flags.CU_EVENT_BLOCKING_SYNC
        self.handle = gpu.own(check(cu.cuEventCreate(chosen)), cu.cuEventDestroy)

    def is_done(self) -> bool:
        result = cu.cuEventQuery(self.handle)
        if result[0] == cu.CUresult.CUDA_ERROR_NOT_READY:
            return False
        check(result)
        return True

    def wait(self) -> None:
        check(cu.cuEventSynchronize(self.handle))


class Stream:
    def __init__(self, gpu: Gpu) -> None:
        self.gpu = gpu
        self.handle = int(
            gpu.own(check(cu.cuStreamCreate(cu.CUstream_flags.CU_STREAM_NON_BLOCKING)), cu.cuStreamDestroy)
        )

    def copy(self, to: Address, source: Address, num_bytes: int) -> None:
        """Copies between device and host in any direction. Only pinned host memory lets the call return at once."""
        check(cu.cuMemcpyAsync(to, source, num_bytes, self.handle))

    def zero(self, address: Address, num_bytes: int) -> None:
        check(cu.cuMemsetD8Async(address, 0, num_bytes, self.handle))

    def record(self, event: Event) -> None:
        check(cu.cuEventRecord(event.handle, self.handle))

    def wait_for(self, event: Event) -> None:
        """Has what follows on the stream wait for the event. The host does not wait."""
        check(cu.cuStreamWaitEvent(self.handle, event.handle, 0))

    def wait(self) -> None:
        check(cu.cuStreamSynchronize(self.handle))

    def capture(self, enqueue: Callable[[], None]) -> Callable[[], None]:
        """Record what `enqueue` puts on the stream as a graph, and return a function that replays it."""
        check(cu.cuStreamBeginCapture(self.handle, cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL))
        try:
            enqueue()
        finally:
            ended = cu.cuStreamEndCapture(self.handle)
        graph = check(ended)
        executable = self.gpu.own(check(cu.cuGraphInstantiate(graph, 0)), cu.cuGraphExecDestroy)
        check(cu.cuGraphDestroy(graph))
        check(cu.cuGraphUpload(executable, self.handle))

        def replay() -> None:
            check(cu.cuGraphLaunch(executable, self.handle))

        return replay

    def warm_and_capture(self, enqueue: Callable[[], None]) -> Callable[[], None]:
        """Runs the work once before capturing it, so that whatever loads or connects on first use has done so."""
        enqueue()
        return self.capture(enqueue)

    def write_repeated(self, address: Address, rows: NDArray[Any], num_rows: int) -> None:
        """Fills a matrix with `rows` over and over, after the work that is on the stream."""
        self.wait()
        self.gpu.write(address, first := rows[:num_rows])
        filled, size = first.nbytes, num_rows * rows[0].nbytes
        while filled < size:
            self.copy(address + filled, address, min(filled, size - filled))
            filled *= 2

    def time(self, enqueue: Callable[[], None]) -> float:
        """Returns the seconds that the device takes for what `enqueue` puts on the stream."""
        start, end = Event(self.gpu, is_timed=True), Event(self.gpu, is_timed=True)
        self.record(start)
        enqueue()
        self.record(end)
        end.wait()
        return float(check(cu.cuEventElapsedTime(start.handle, end.handle))) / 1000


class Kernel:
    def __init__(self, gpu: Gpu, cubin: bytes, name: str, pdl: bool = False) -> None:
        """With `pdl`, it starts before the previous kernel has ended, where the GPU can. common.cuh has the rules."""
        module = gpu.own(check(cu.cuModuleLoadData(cubin)), cu.cuModuleUnload)
        self._function = check(cu.cuModuleGetFunction(module, name.encode()))
        address, size = check(cu.cuModuleGetGlobal(module, f"{name}_signature".encode()))
        check(cu.cuMemcpyDtoH((exported := np.empty(size, np.uint8)).ctypes.data, address, size))
        self._signature = KernelSignature(name, exported.tobytes())
        self._pdl = pdl and gpu.capability >= 90
        limit = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        check(cu.cuFuncSetAttribute(self._function, limit, self._signature.shared_bytes))
        self.resident_clusters = cache(self._count_resident_clusters)

    def __call__(
        self, stream: Stream, grid: Blocks, *arguments: Argument, cluster: Blocks | None = None, threads: int = 0
    ) -> None:
        """Launches the kernel, by default with the threads that it states. A wrong argument is a TypeError."""
        values = np.frombuffer(self._signature.pack(arguments), np.uint8)
        pointers = np.array(self._signature.offsets, np.uint64) + np.uint64(values.ctypes.data)
        config = self._configure(grid, cluster, self._pdl, threads)
        config.hStream = stream.handle
        check(cu.cuLaunchKernelEx(config, self._function, pointers.ctypes.data, 0))

    def _count_resident_clusters(self, size: int) -> int:
        """Returns how many clusters run at one time. None can span two GPCs, so multiprocessors may be left over."""
        return int(check(cu.cuOccupancyMaxActiveClusters(self._function, self._configure((size, 1), (size, 1), False))))

    def _configure(self, grid: Blocks, cluster: Blocks | None, pdl: bool, threads: int = 0) -> Any:
        config, attributes = cu.CUlaunchConfig(), []
        config.gridDimX, config.gridDimY, config.gridDimZ = *grid, 1
        config.blockDimX, config.blockDimY, config.blockDimZ = threads or self._signature.threads, 1, 1
        config.sharedMemBytes = self._signature.shared_bytes
        if pdl:
            attributes.append(overlap := cu.CUlaunchAttribute())
            overlap.id = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
            overlap.value.programmaticStreamSerializationAllowed = 1
        if cluster:
            attributes.append(grouping := cu.CUlaunchAttribute())
            grouping.id = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
            grouping.value.clusterDim.x, grouping.value.clusterDim.y, grouping.value.clusterDim.z = *cluster, 1
        if attributes:
            config.attrs, config.numAttrs = attributes, len(attributes)
        return config
