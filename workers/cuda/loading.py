"""Gets one rank's share of a network ready on its GPU: kernels, weights and engines, which are checked on the way."""

from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from shardline.models.bundle.reading import open_bundle
from shardline.models.network import Network
from shardline.models.weights import WeightReader
from shardline.workers.cuda.bundled_plans import find_plans
from shardline.workers.cuda.compiler import compile_kernels
from shardline.workers.cuda.driver import Stream
from shardline.workers.cuda.engines import check_engines, load_tensorrt_engines
from shardline.workers.cuda.executor import Executor
from shardline.workers.cuda.few_tokens import FewTokensEngine, fuse
from shardline.workers.cuda.programs import Bucketed, share_out
from shardline.workers.cuda.tensorrt_api import LIBRARY
from shardline.workers.cuda.trace import Piece
from shardline.workers.cuda.weights import load_weights
from shardline.workers.settings import ReplicaSettings


class LoadedNetwork:
    """TensorRT's engines are built while the kernels compile and the weights load."""

    def __init__(
        self,
        stream: Stream,
        settings: ReplicaSettings,
        network: Network,
        reader: WeightReader | None,
        programs: Sequence[Bucketed],
        kernel_files: Iterable[str],
        defines: dict[str, int],
        progress: Callable[[str], None],
    ) -> None:
        """`kernel_files` are those that the caller wants to find in `cubins`."""
        gpu, dtype = stream.gpu, settings.compute_dtype(network.shard.config)
        self._stream, self.detail = stream, f"{LIBRARY} on {gpu.name}, {dtype}"
        for_tensorrt, ours = share_out(settings, programs)
        bundled: dict[tuple[Piece, int], bytes] = {}
        if bundle := open_bundle(Path(settings.checkpoint)):
            bundled, note = find_plans(bundle, for_tensorrt, dtype, gpu.name, gpu.capability)
            progress(note)
            self.detail += f"; {note}"
        progress("loading weights")
        with ThreadPoolExecutor(1, initializer=gpu.activate) as background:
            building = background.submit(load_tensorrt_engines, gpu, for_tensorrt, dtype, progress, bundled)
            names = {"rows", *kernel_files, *(["few_tokens"] if ours else [])}
            self.cubins = compile_kernels(names, defines, gpu.capability)
            self._weights = load_weights(stream, self.cubins["rows"], network, reader, dtype)
            self._engines = building.result()
        for piece, size in ours:
            launches = fuse(piece, size)
            assert launches is not None
            self._engines[piece, size] = FewTokensEngine(stream, self.cubins["few_tokens"], piece, launches)
        calls = [call for each in programs if each.buckets for call in each.program.calls]
        check_engines(stream, calls, self._engines, self._weights, dtype)

    def executor(self, bucketed: Bucketed) -> Executor:
        return Executor(self._stream, bucketed.program, bucketed.buckets[-1], self._engines, self._weights)
