"""Gets the drafter of a rank of the last stage ready, and checks its kernels."""

from shardline.models.checkpoint.reader import WeightReader
from shardline.models.config import DraftHeadConfig
from shardline.models.sharding import Axis, ModelShard, Split
from shardline.workers.backends.cuda.graph.launch import LaunchContext, Target
from shardline.workers.backends.cuda.loading import LoadedNetwork
from shardline.workers.backends.cuda.runtime.nvrtc import KernelSource
from shardline.workers.backends.cuda.self_check.decoder import check_operations, distinct_operations
from shardline.workers.backends.cuda.self_check.drafting import check_passes, check_shift
from shardline.workers.backends.cuda.self_check.step import step_trial
from shardline.workers.backends.cuda.speculation.draft_head import HeadDrafter
from shardline.workers.backends.cuda.speculation.draft_model import BroadcastDrafter, ModelDrafter
from shardline.workers.backends.cuda.speculation.drafter import GpuDrafter
from shardline.workers.backends.cuda.speculation.lookup import LookupDrafter
from shardline.workers.backends.cuda.speculation.passes import DraftLogits, DraftPasses
from shardline.workers.backends.cuda.speculation.shift import TokenShift
from shardline.workers.backends.cuda.speculation.verifier import Verifier
from shardline.workers.speculation.draft_model import DraftCheckpoint


def speculation_sources(target: Target) -> list[KernelSource]:
    """Returns the kernels of speculation that are in no program. A draft model brings its own."""
    if (speculation := target.settings.speculation) is None:
        return []
    if head := target.shard.config.draft_head:
        passes = DraftPasses.source(target, _logits_of(head, target.shard), is_head=True)
        return [Verifier.source(target), TokenShift.source(target), passes]
    return [Verifier.source(target), *([LookupDrafter.source(target)] if speculation.method == "lookup" else [])]


def make_drafter(loaded: LoadedNetwork, reader: WeightReader | None) -> GpuDrafter:
    """With a draft model, it only receives guesses. The rank that then loads that model replaces it."""
    context, shard, programs = loaded.context, loaded.context.target.shard, loaded.programs.draft_head
    if programs is None or (head := shard.config.draft_head) is None:
        return LookupDrafter(context) if context.step.slots.histories else BroadcastDrafter(context)
    logits = _logits_of(head, shard)._replace(token_ids=reader.draft_token_ids if reader else None)
    check_shift(context)
    if programs.guess:
        check_passes(context, logits, is_head=True)
    return HeadDrafter(loaded.kernels, programs, logits)


def load_draft_model(model: LaunchContext, draft: DraftCheckpoint) -> tuple[ModelDrafter, int]:
    """Returns the drafter, and the bytes of its weights."""
    shard, files = draft.decoder.shard, (draft.settings, draft.decoder, draft.reader)
    logits = DraftLogits(draft.vocab_size, shard.vocabulary_stride)
    sources = [DraftPasses.source(model.target, logits, is_head=False)]
    loaded = LoadedNetwork(model.stream, *files, draft.group, draft.placement, draft.progress, sources)
    with step_trial(loaded.context, shard) as trial:
        check_operations(trial, distinct_operations(loaded.programs).values())
    check_passes(model, logits, is_head=False)
    return ModelDrafter(model, loaded.kernels, loaded.programs, logits), loaded.weight_bytes


def _logits_of(head: DraftHeadConfig, shard: ModelShard) -> DraftLogits:
    return DraftLogits(head.vocab_size, shard.width(Axis(head.vocab_size, Split.VOCABULARY)))
