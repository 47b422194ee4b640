"""Runs one rank's steps on its GPU: two CUDA graphs a step, with the next step queued behind them."""

from collections.abc import Callable
from itertools import cycle

from shardline.models.arrays import Floats, Masks
from shardline.models.checkpoint.reader import WeightReader
from shardline.models.nn.cache_groups import cache_groups
from shardline.models.nn.decoder import Decoder
from shardline.models.nn.lora import AdapterMatrices
from shardline.models.nn.tower import Tower
from shardline.workers.backends.cuda.data_parallel import DataParallelExecutor, DataParallelGraphs
from shardline.workers.backends.cuda.drafters import load_draft_model, make_drafter, speculation_sources
from shardline.workers.backends.cuda.executor import Executor
from shardline.workers.backends.cuda.graph.launch import Target
from shardline.workers.backends.cuda.input_encoder import GpuInputEncoder
from shardline.workers.backends.cuda.kernels.sampling.launch import Sampler
from shardline.workers.backends.cuda.kv.copies import SnapshotCopier
from shardline.workers.backends.cuda.kv.host_copier import TIER_STAGING_BYTES
from shardline.workers.backends.cuda.kv.memory import check_gpu_has_kv_dtype
from shardline.workers.backends.cuda.kv.pool import GpuPool
from shardline.workers.backends.cuda.loading import LoadedNetwork
from shardline.workers.backends.cuda.programs import StagePrograms
from shardline.workers.backends.cuda.runtime.driver import Gpu, Stream
from shardline.workers.backends.cuda.self_check.decoder import check_decoder_kernels
from shardline.workers.backends.cuda.speculation.draft_model import BroadcastDrafter
from shardline.workers.backends.cuda.speculation.drafter import GpuDrafter
from shardline.workers.backends.cuda.speculation.verifier import Verifier
from shardline.workers.backends.cuda.step.adapter_slots import AdaptedShape, AdapterSlots
from shardline.workers.backends.cuda.step.buffers import GpuStep, steps_in_flight
from shardline.workers.backends.cuda.step_graphs import ForwardGraphs, HeadGraphs
from shardline.workers.backends.cuda.tower import GpuTower
from shardline.workers.distributed.mpi_group import MpiGroup
from shardline.workers.kv_cache.dtype import check_keys_fit, kv_scales_of
from shardline.workers.kv_cache.sizing import CacheSize
from shardline.workers.scheduler.buckets import Buckets
from shardline.workers.settings import RankPlacement, ReplicaSettings
from shardline.workers.speculation.draft_model import DraftCheckpoint
from shardline.workers.step_plan import StepPlan

OVERHEAD_BYTES = 1280 << 20
"""A process holds this much beyond its own allocations: the context, loaded code, graphs and NCCL's buffers."""
LATER_BYTES = 384 << 20
"""This part of the overhead is still to come when the KV pool is sized."""


class CudaRunner:
    def __init__(
        self,
        settings: ReplicaSettings,
        decoder: Decoder,
        reader: WeightReader | None,
        group: MpiGroup,
        placement: RankPlacement,
        progress: Callable[[str], None],
    ) -> None:
        self._settings, self._shard, self._progress = settings, decoder.shard, progress
        self._placement = placement
        self._tower: GpuTower | None = None
        check_keys_fit(settings, decoder, reader)
        self._gpu = Gpu(placement.gpu)
        check_gpu_has_kv_dtype(self._gpu, settings)
        target = Target(decoder.shard, settings, self._gpu.capability)
        untraced = [*Sampler.sources(target), *speculation_sources(target)] if group.mapping.is_last_stage else []
        loaded = LoadedNetwork(Stream(self._gpu), settings, decoder, reader, group, placement, progress, untraced)
        self._context, self.detail, self.weight_bytes = loaded.context, loaded.detail, loaded.weight_bytes
        check_decoder_kernels(loaded.context, loaded.programs)
        self._context.kv_scales = kv_scales_of(settings, decoder, reader)
        self.steps_in_flight = steps_in_flight(settings)
        self._address_of = {weight: loaded.kernels.weights[weight]["data"] for weight in decoder.lora_ranks()}
        if loaded.programs.adapted:
            shapes = {
                self._address_of[weight]: AdaptedShape.of(self._shard, weight, ranks)
                for weight, ranks in decoder.lora_ranks().items()
            }
            self._context.step.adapters = AdapterSlots(self._context.stream, settings, shapes, self.steps_in_flight)
            self.weight_bytes += self._context.step.adapters.num_bytes

        def graphs_of(programs: StagePrograms) -> tuple[ForwardGraphs, HeadGraphs | None]:
            forward: ForwardGraphs
            if group.mapping.layout.num_owners > 1:
                forward = DataParallelGraphs(DataParallelExecutor(loaded.kernels, programs.forward))
            else:
                forward = ForwardGraphs(Executor(loaded.kernels, programs.forward))
            return forward, HeadGraphs(loaded.kernels, programs.head, forward) if programs.head else None

        self._base = graphs_of(loaded.programs.base)
        self._adapted = graphs_of(loaded.programs.adapted) if loaded.programs.adapted else None
        encoder = loaded.programs.encoder
        self._encoder = GpuInputEncoder(Executor(loaded.kernels, encoder), self.steps_in_flight) if encoder else None
        self._verifier: Verifier | None = None
        self._drafter: GpuDrafter | None = None
        if settings.speculation and group.mapping.is_last_stage:
            self._verifier, self._drafter = Verifier(self._context), make_drafter(loaded, reader)
        self._steps = cycle([GpuStep(self._context.stream, self._context.step) for _ in range(self.steps_in_flight)])

    def load_adapter(self, number: int, matrices: AdapterMatrices) -> None:
        if self._adapted:
            by_address = {self._address_of[weight]: bands for weight, bands in matrices.items()}
            self._context.step.adapters.load(number, by_address)

    def load_tower(self, tower: Tower, reader: WeightReader | None) -> None:
        self._tower = GpuTower(self._context, tower, reader, self._placement, self.steps_in_flight, self._progress)
        self.weight_bytes += self._tower.weight_bytes
        self.detail += f"; the tower's {self._tower.summary}"

    def load_draft(self, draft: DraftCheckpoint) -> CacheSize:
        drafter, weight_bytes = load_draft_model(self._context, draft)
        size = draft.size_cache(self.free_bytes())
        drafter.open_cache(size.num_blocks)
        self._drafter = BroadcastDrafter(self._context, drafter) if self._settings.layout.tp > 1 else drafter
        self.weight_bytes += weight_bytes
        return size

    def free_bytes(self) -> int:
        gpu, settings = self._gpu, self._settings
        share = gpu.total_bytes * settings.gpus_per_rank * settings.gpu_memory_fraction
        free = int(min(share - gpu.allocated_bytes - OVERHEAD_BYTES, gpu.free_bytes() - LATER_BYTES))
        return free - TIER_STAGING_BYTES * settings.offloads_kv

    def open_cross_cache(self, num_inputs: int) -> None:
        assert self._encoder is not None
        self._encoder.open_cache(num_inputs)

    def open_cache(self, num_blocks: int, max_seq_len: int) -> Buckets:
        self._progress("capturing graphs")
        self._context.pool = self.pool = GpuPool(self._gpu, self._shard, self._settings, num_blocks)
        if cache_groups(self._shard.config).states:
            stream = self._context.stream
            self._copy_blocks = SnapshotCopier(self.pool, self.pool.copy_kernel, stream, self.steps_in_flight)
        for graphs in filter(None, (*self._base, *(self._adapted or ()), self._verifier, self._drafter)):
            graphs.capture()
        forward, _ = self._base
        return Buckets({bucket: forward.time(bucket) for bucket in forward.executor.buckets})

    def time_all_reduce(self) -> float:
        return self._context.collectives.time_all_reduce()

    def forward(self, plan: StepPlan) -> None:
        self._gpu.activate()
        self._step = next(self._steps)
        self._step.send_inputs(plan)
        if plan.block_copies is not None:
            self._copy_blocks(plan.block_copies)
        if self._tower:
            self._tower.run(plan.media)
        if self._encoder and plan.media:
            self._encoder.run(plan.media)
        if self._verifier and plan.speculates:
            self._verifier.resolve()
        self._forward, self._head = self._graphs_for(plan)
        self._forward.run(plan)

    def sample(self, plan: StepPlan, masks: Masks | None) -> GpuStep:
        if self._head and len(plan.head_rows):
            if masks is not None:
                self._step.send_masks(masks)
            self._head.run(plan, self._step)
        if self._verifier and plan.speculates:
            self._verifier.accept()
            if self._drafter and plan.draft:
                self._drafter.run(plan, self._forward.executor)
            self._step.fetch_rounds(plan)
        self._step.end()
        return self._step

    def logits(self, num_rows: int) -> Floats:
        assert self._head is not None
        return self._head.read_logits(num_rows)

    def close(self) -> None:
        self._gpu.close()

    def _graphs_for(self, plan: StepPlan) -> tuple[ForwardGraphs, HeadGraphs | None]:
        """A step pays for the adapters only if one of its requests uses one."""
        return self._adapted if self._adapted and self._context.step.adapters.tiles.send(plan) else self._base
