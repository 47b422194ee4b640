"""Chooses the drafter of a rank of the last stage."""

from shardline.models.checkpoint.reader import WeightReader
from shardline.workers.backends.cuda.graph.launch import Target
from shardline.workers.backends.cuda.loading import LoadedNetwork
from shardline.workers.backends.cuda.runtime.nvrtc import KernelSource
from shardline.workers.backends.cuda.speculation.draft_head import HeadDrafter
from shardline.workers.backends.cuda.speculation.draft_model import BroadcastDrafter
from shardline.workers.backends.cuda.speculation.drafter import GpuDrafter
from shardline.workers.backends.cuda.speculation.lookup import LookupDrafter
from shardline.workers.backends.cuda.speculation.verifier import Verifier


def make_drafter(loaded: LoadedNetwork, reader: WeightReader | None) -> GpuDrafter:
    """With a draft model, it only receives guesses. The rank that then loads that model replaces it."""
    if programs := loaded.programs.draft_head:
        return HeadDrafter(loaded.kernels, programs, reader.draft_token_ids if reader else None)
    return LookupDrafter(loaded.context) if loaded.context.step.slots.histories else BroadcastDrafter(loaded.context)


def speculation_sources(target: Target) -> list[KernelSource]:
    if (speculation := target.settings.speculation) is None:
        return []
    of_lookup = [LookupDrafter.source(target)] if speculation.method == "lookup" else []
    return [Verifier.source(target), *of_lookup, *(HeadDrafter.sources(target) if speculation.head else ())]
