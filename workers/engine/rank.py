"""One rank of a decoder's replica: what it loads, and how large its cache is. It knows nothing of Ray."""

from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial

from shardline.models.config import ModelConfig
from shardline.models.errors import InputError
from shardline.models.lora.reader import read_adapter
from shardline.models.nn.decoder import Decoder
from shardline.models.sharding import ModelShard, RankMapping
from shardline.workers.adapters.loader import AdapterJob, AdapterLoader
from shardline.workers.backends.factory import make_runner
from shardline.workers.backends.runner import Runner
from shardline.workers.distributed.mpi_group import MpiGroup
from shardline.workers.distributed.rank_jobs import JobFollower, JobLeader, JobStarters
from shardline.workers.engine.base_rank import Deliver, RunningRank
from shardline.workers.engine.drafter import open_drafter
from shardline.workers.engine.engine import Engine
from shardline.workers.engine.step_executor import StepExecutor, follow
from shardline.workers.kv_cache.data_parallel import DataParallelCacheManager
from shardline.workers.kv_cache.geometry import CacheGeometry
from shardline.workers.kv_cache.hybrid import make_cache_manager
from shardline.workers.kv_cache.sizing import CacheSize, check_cache_size, size_cache
from shardline.workers.kv_offload.factory import open_offload
from shardline.workers.kv_offload.worker import OffloadJob, OffloadWorker
from shardline.workers.kv_transfer.pulling import PullingTransceiver
from shardline.workers.kv_transfer.transceiver import Transceiver
from shardline.workers.loading import open_adapters, open_decoder, open_tower
from shardline.workers.sampling.masks import Grammar
from shardline.workers.scheduler.buckets import Buckets
from shardline.workers.scheduler.chunked_prefill import Chunker, break_even_context
from shardline.workers.scheduler.drafters import Drafter
from shardline.workers.scheduler.encoder_inputs import InputPlanner
from shardline.workers.scheduler.media import MediaPlanner
from shardline.workers.scheduler.scheduler import Scheduler
from shardline.workers.scheduler.slots import Slots
from shardline.workers.scheduler.speculator import Speculator
from shardline.workers.settings import RankPlacement, RankReport, ReplicaSettings


class Rank(RunningRank[Engine]):
    def __init__(
        self, settings: ReplicaSettings, mapping: RankMapping, placement: RankPlacement, progress: Callable[[str], None]
    ) -> None:
        self._group = MpiGroup(mapping, placement)
        checkpoint = settings.open_checkpoint()
        config = checkpoint.config
        settings.check_quantization(config)
        for _, refusal in settings.encoder_decoder_refusals(config):
            raise InputError(refusal)
        if checkpoint.read_json("generation_config.json").get("repetition_penalty") not in (None, 1):
            settings = replace(settings, max_penalized=settings.running_limit)  # Every request has that penalty.
        if config.media and settings.step_tokens < config.media.least_step_tokens:
            settings = replace(settings, max_step_tokens=config.media.least_step_tokens)
        adapters = open_adapters(settings, config)
        decoder, reader, digests = open_decoder(settings, checkpoint, mapping, progress, adapters)
        tower, tower_reader, tower_digests = (
            open_tower(settings, checkpoint, decoder) if settings.loads_weights else (None, None, {})
        )
        self.digests = digests = digests | tower_digests
        with ExitStack() as runners:
            self.runner = make_runner(settings, decoder, reader, self._group, placement, progress)
            runners.callback(self.runner.close)
            if tower:
                self.runner.load_tower(tower, tower_reader)
            for number, adapter in enumerate(adapters.values() if settings.loads_weights else (), 1):
                self.runner.load_adapter(number, read_adapter(decoder, adapter, settings.compute_dtype(config)))
            drafter = open_drafter(settings, checkpoint, self.runner, self._group, placement, progress)
            all_reduce_seconds = self.runner.time_all_reduce() if mapping.layout.size > 1 else None
            shards = [ModelShard.of(config, each) for each in mapping.layout.ranks()]
            free_bytes = dict(zip(shards, self._group.gather(self.runner.free_bytes()), strict=True))
            size = size_cache(settings, config, free_bytes)
            check_cache_size(settings, config, size)
            if config.encoder:
                self.runner.open_cross_cache(size.max_running)
            buckets = self.runner.open_cache(size.num_blocks, size.max_seq_len)
            self.transceiver = Transceiver(self.runner.pool, digests)
            offload = open_offload(settings, self.transceiver, self._group, placement.nodes, runners)
            self._job_starters = _job_starters(settings, decoder, self.runner, offload, runners)
            opened = runners.pop_all()
        geometry = CacheGeometry.of(config, settings)
        tier_blocks = sum(max(each.capacity for each in own) for own in offload.stores) if offload else 0
        report = RankReport(
            backend="tensorrt" if settings.device == "cuda" else "numpy",
            detail=self.runner.detail,
            weight_bytes=self.runner.weight_bytes,
            num_blocks=size.num_tokens // settings.block_size,
            max_seq_len=size.max_seq_len,
            all_reduce_seconds=all_reduce_seconds,
            num_tier_blocks=tier_blocks // geometry.num_groups,
            num_state_blocks=geometry.state_tokens // settings.block_size,
        )
        engine = None
        if mapping.rank == 0:
            scheduler = _make_scheduler(settings, size, buckets, config, drafter)
            if offload:
                for part, stores in zip(scheduler.slots.cache.parts, offload.stores, strict=True):
                    part.add_tiers(stores)
            engine = Engine(
                scheduler,
                StepExecutor(self.runner, self._group, buckets),
                partial(Grammar, checkpoint),
                partial(JobLeader, self._group, self._job_starters),
                settings.lora.max_loaded if settings.lora else 0,
            )
            self.transceiver = PullingTransceiver(self.runner.pool, digests, engine)
        super().__init__(mapping, report, engine, opened)

    def _loop(self, deliver: Deliver) -> None:
        if isinstance(self.transceiver, PullingTransceiver):
            self._leader.run(deliver, self.transceiver.pull)
        else:
            follow(self.runner, self._group, self.transceiver, JobFollower(self._group, self._job_starters))

    def _disconnect(self) -> None:
        self.transceiver.disconnect()


def _job_starters(
    settings: ReplicaSettings, decoder: Decoder, runner: Runner, offload: OffloadWorker | None, owner: ExitStack
) -> JobStarters:
    starters: JobStarters = {OffloadJob: offload.start} if offload else {}
    if settings.lora:
        loader = AdapterLoader(decoder, runner, settings.compute_dtype(decoder.shard.config), settings.lora.max_rank)
        return {**starters, AdapterJob: owner.enter_context(closing(loader)).start}
    return starters


def _make_scheduler(
    settings: ReplicaSettings, size: CacheSize, buckets: Buckets, config: ModelConfig, drafter: Drafter | None
) -> Scheduler:
    sizes = CacheGeometry.of(config, settings), size.num_blocks, size.max_running
    parts = [make_cache_manager(*sizes, settings.prefix_cache) for _ in settings.layout.owners()]
    cache = DataParallelCacheManager(parts) if len(parts) > 1 else parts[0]
    slots = Slots(cache, size.max_seq_len, settings.penalty_rows, [adapter.name for adapter in settings.adapters])
    speculator = None
    if drafter and (asked := settings.speculation):
        speculator = Speculator(drafter, slots, buckets, asked, settings.speculation_rows)
    chunker = Chunker(buckets, break_even_context(config))
    planner = InputPlanner if config.encoder else MediaPlanner if config.media else None
    media = planner(slots, config, buckets.largest) if planner else None
    return Scheduler(slots, chunker, config.vocab_size, settings.layout.pp, speculator, media)
