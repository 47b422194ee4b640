"""Gets one rank's share of a network ready on its GPU: kernels, weights and engines, which are checked on the way."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from shardline.models.bundle.reading import open_bundle
from shardline.models.checkpoint.reader import WeightReader
from shardline.models.nn.network import Network
from shardline.models.quantization.policy import check_for_tensorrt, describe_formats, weight_bytes
from shardline.workers.backends.cuda.autotune import known_sizes, tune
from shardline.workers.backends.cuda.bundled_plans import find_plans
from shardline.workers.backends.cuda.executor import LoadedKernels
from shardline.workers.backends.cuda.graph.launch import LaunchContext
from shardline.workers.backends.cuda.kernel_table import KernelSelection, select_kernels
from shardline.workers.backends.cuda.programs import programs_of
from shardline.workers.backends.cuda.runtime.driver import Stream
from shardline.workers.backends.cuda.runtime.nccl import Collectives, configure_nccl
from shardline.workers.backends.cuda.runtime.nvrtc import KernelSource
from shardline.workers.backends.cuda.self_check.subgraphs import check_subgraphs
from shardline.workers.backends.cuda.tensorrt.building import load_engines
from shardline.workers.backends.cuda.tensorrt.engines import EngineKey
from shardline.workers.backends.cuda.tensorrt.library import IS_RTX, LIBRARY
from shardline.workers.backends.cuda.weights import load_weights
from shardline.workers.distributed.mpi_group import MpiGroup
from shardline.workers.settings import RankPlacement, ReplicaSettings


class LoadedNetwork:
    """Making one is collective. Kernels are compiled while the weights load."""

    def __init__(
        self,
        stream: Stream,
        settings: ReplicaSettings,
        network: Network,
        reader: WeightReader | None,
        group: MpiGroup,
        placement: RankPlacement,
        progress: Callable[[str], None],
        untraced: Sequence[KernelSource] = (),
    ) -> None:
        """`untraced` has the kernels that are in no program, such as the sampler. They are compiled beside the rest."""
        self.context = context = LaunchContext(stream, network.shard, settings)
        gpu, target, self._progress = stream.gpu, context.target, progress
        self.programs = programs = programs_of(settings, network, reader)
        self.weight_bytes = weight_bytes(network.shard, programs.formats)
        self._notes = [f"{gpu.name} with {LIBRARY}, {target.dtype}"]
        self._notes[0] += describe_formats(programs.formats, reader.is_quantized if reader else lambda _: False)
        if settings.tensorrt_only:
            check_for_tensorrt(network, programs.formats, gpu.name, gpu.capability)
        configure_nccl(settings, placement)
        if group.mapping.layout.size > 1:
            with group.under_deadline("NCCL's start"):
                context.collectives = Collectives(stream, group, target.dtype)
            context.collectives.warm(programs.message_sizes(group.mapping))
        if settings.symmetric_memory and group.mapping.layout.tp > 1:
            self._notes.append(context.collectives.try_symmetric_memory())

        selection = self._select(group)
        with ThreadPoolExecutor(2, initializer=gpu.activate) as background:
            building = [
                background.submit(self._load_engines, selection),
                background.submit(context.compile, [*selection.sources, *untraced]),
            ]
            if not IS_RTX:
                building[0].result()  # `tensorrt` builds on the GPU, and needs its memory.
            progress("loading weights")
            weights = load_weights(context, programs.formats, reader)
            for each in building:
                each.result()

        self.detail = "; ".join([self._notes[0], selection.summary(), *self._notes[1:]])
        self.kernels = LoadedKernels(context, selection, weights, gpu.allocate(selection.scratch_bytes))
        progress("checking kernels")
        check_subgraphs(self.kernels, programs.bucketed)

    def _select(self, group: MpiGroup) -> KernelSelection:
        """Rank 0 decides for its replica at which sizes TensorRT goes first."""
        context, programs, target = self.context, self.programs, self.context.target
        sizes = group.gather(known_sizes(target.settings, target.shard, programs, context.gpu.name))[0]
        if sizes is None:
            select_kernels(programs.bucketed, target, frozenset())  # It refuses at once what no kernel can run.
            tuned = tune(context, programs, self._progress) if group.mapping.rank == 0 else frozenset[int]()
            sizes = group.gather(tuned)[0]
        return select_kernels(programs.bucketed, target, sizes)

    def _load_engines(self, selection: KernelSelection) -> None:
        gpu, target, wanted = self.context.gpu, self.context.target, selection.engines
        plans: dict[EngineKey, bytes] = {}
        if wanted and (bundle := open_bundle(Path(target.settings.checkpoint))):
            plans, note = find_plans(bundle, wanted, target.dtype, gpu.name, gpu.capability)
            self._progress(note)
            self._notes.append(note)
        load_engines(self.context, wanted, plans, self._progress)
