"""Traces the two programs of a draft head. Each takes features, and embeds the ids of the step that it runs on."""

from dataclasses import replace

from shardline.models.nn.draft_heads import DraftHead
from shardline.models.quantization.policy import Formats
from shardline.workers.backends.cuda.graph.ir import Operation, Program, Value
from shardline.workers.backends.cuda.graph.trace import Recorder, needed_for

CACHING_OPERATIONS = ("attention", "latent_attention", "select_tokens", "select_blocks")


def trace_draft_head(head: DraftHead, formats: Formats) -> tuple[Program, Program]:
    """Returns the program that only fills the head's cache, and a whole pass, which gives features and then logits."""
    recorder, features = Recorder(head.shard, formats), Value(0, head.shard.config.stream_size)
    hidden = head.forward(recorder, features)
    whole = recorder.program([features], [head.features(recorder, hidden), head.logits(recorder, hidden)])
    cached = [each.result for each in recorder.operations if each.name in CACHING_OPERATIONS]
    writes = [
        replace(each, name="write_cache", arguments=(each.name, *each.arguments)) if each.result in cached else each
        for each in needed_for(cached, recorder.operations)
    ]
    return recorder.program([features], [], writes), whole


def caching_operation(write: Operation) -> Operation:
    """Returns the operation that a `write_cache` is the first part of. The rest is left out, so its result is unset."""
    name, *arguments = write.arguments
    return Operation(name, tuple(arguments), write.result)
