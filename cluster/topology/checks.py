"""Checks a model's settings against its config.json, so that a mistake is refused before any process starts."""

from collections.abc import Iterator

from shardline.cluster.topology.encoders import check_encoder
from shardline.cluster.topology.problems import Problem
from shardline.cluster.topology.spec import POOL_KEYS, ModelSpec
from shardline.models.checkpoint.checkpoint import Checkpoint
from shardline.models.config import ModelConfig
from shardline.models.errors import InputError
from shardline.models.families.eagle3 import is_eagle3
from shardline.models.hub import open_adapter, open_checkpoint
from shardline.models.lora.peft import Adapter
from shardline.models.nn.network import network_of
from shardline.models.quantization.policy import check_shapes, formats_on_gpu
from shardline.models.sharding import Layout, ModelShard, check_layout
from shardline.models.text.chat_template import ChatTemplate, read_template
from shardline.workers.backends.gpu_support import gpu_refusal
from shardline.workers.kv_cache.sizing import tokens_for_context
from shardline.workers.speculation.draft_model import check_draft


def check_model(model: ModelSpec) -> list[Problem]:
    """Returns a model's problems, placed relative to it. It fetches configs from the Hub, but no weights."""
    try:
        checkpoint = model.open_checkpoint()
        config = checkpoint.config
    except InputError as error:
        cause = f"{error} That is with config_overrides laid over its config." if model.config_overrides else str(error)
        return [Problem(("checkpoint",), cause)]
    if config.task != "generate" and (refusals := list(check_encoder(model, checkpoint))):
        return refusals  # The checks below would find fault with the details of what is refused whole.
    settings = model.replica_settings(next(iter(model.pools())), "cpu")
    if refusals := [Problem((key,), cause) for key, cause in settings.encoder_decoder_refusals(config)]:
        return refusals
    if model.speculation:
        try:
            config = model.open_with_speculation().config
        except InputError as error:
            return [Problem(("speculation", "draft" if model.speculation.draft else "method"), str(error))]
    return [
        *_check_layouts(model, config),
        *_check_length(model, config),
        *_check_device(model, config),
        *_check_quantization(model, config),
        *_check_template(model),
        *_check_adapters(model, config),
        *_check_lora(model, config),
        *_check_draft(model, checkpoint),
    ]


def _check_layouts(model: ModelSpec, config: ModelConfig) -> Iterator[Problem]:
    for role, pool in model.pools().items():
        for key, layout in (
            ("tp", Layout(tp=pool.tp)),
            ("pp", Layout(pp=pool.pp)),
            ("expert_parallel", Layout(min(pool.tp, config.num_heads), 1, pool.expert_parallel)),
            ("data_parallel_attention", Layout(data_parallel_attention=pool.data_parallel_attention)),
        ):
            try:
                check_layout(config, layout)
            except InputError as error:
                yield Problem((POOL_KEYS[role], key), str(error))


def _check_length(model: ModelSpec, config: ModelConfig) -> Iterator[Problem]:
    length, cache = model.max_seq_len, model.kv_cache
    if length is None:
        return
    if length > config.max_positions:
        limit = config.max_positions
        yield Problem(("max_seq_len",), f"{length} is more than the model's {limit} positions. Use {limit} or less.")
    # `auto` is taken for a CPU, whose smaller steps need less. A rank on a GPU checks again as it starts.
    pools = [model.replica_settings(role, "cuda" if model.device == "cuda" else "cpu") for role in model.pools()]
    needed = max(tokens_for_context(settings, config, length) for settings in pools)
    if cache.max_tokens is not None and cache.max_tokens < needed:
        cause = f"{cache.max_tokens} cannot hold one sequence of max_seq_len {length}."
        yield Problem(("kv_cache", "max_tokens"), f"{cause} Use {needed} or more, or lower max_seq_len.")


def _check_device(model: ModelSpec, config: ModelConfig) -> Iterator[Problem]:
    if model.device == "auto":
        return
    try:
        settings = model.replica_settings(next(iter(model.pools())), model.device)
        settings.compute_dtype(config)
    except InputError as error:
        yield Problem(("dtype",), str(error))
    if model.device == "cpu" and (transport := model.transfer.transport) in ("ipc", "nccl"):
        yield Problem(("transfer", "transport"), f"{transport} joins GPUs, and the device is cpu. Use auto or host.")


def _check_quantization(model: ModelSpec, config: ModelConfig) -> Iterator[Problem]:
    """Yields what rules FP8 out. `auto` is taken for a GPU, and a rank on a CPU refuses fp8 as it starts."""
    if model.quantization != "fp8":
        return
    try:
        for role, pool in model.pools().items():
            model.replica_settings(role, "cpu" if model.device == "cpu" else "cuda").check_quantization(config)
            if not any(_check_layouts(model, config)):
                check_fp8_layout(config, pool.layout)
    except InputError as error:
        yield Problem(("quantization",), str(error))


def gpu_refusals(model: ModelSpec) -> list[str]:
    """Returns why the model's pools cannot run on GPUs, if they cannot."""
    refusals = (gpu_refusal(model.replica_settings(role, "cuda")) for role in model.pools())
    return list(dict.fromkeys(filter(None, refusals)))


def check_gpu_kernels(model: ModelSpec) -> None:
    if refusals := gpu_refusals(model):
        raise InputError("\n".join(refusals))


def check_fp8_layout(config: ModelConfig, layout: Layout) -> None:
    for mapping in layout.ranks():
        shard = ModelShard.of(config, mapping)
        check_shapes(shard, formats_on_gpu(network_of(shard), "bfloat16", "fp8"))


def _check_adapters(model: ModelSpec, config: ModelConfig) -> Iterator[Problem]:
    if model.adapters and model.weights == "random":
        yield Problem(("adapters",), "Adapters change the checkpoint's weights. Remove them, or `weights: random`.")
    for index, adapter in enumerate(model.adapters):
        if adapter.digest and not model.lora:
            yield Problem(("adapters", index, "digest"), "Only lora checks digests. Add it, or remove digest.")
        try:
            opened = Adapter(open_adapter(adapter.checkpoint, adapter.revision), config)
            if model.lora:
                opened.check_rank(model.lora.max_rank)
        except InputError as error:
            yield Problem(("adapters", index, "checkpoint"), str(error))


def _check_lora(model: ModelSpec, config: ModelConfig) -> Iterator[Problem]:
    if model.lora and config.task != "generate":
        yield Problem(("lora",), "lora is for models that generate text. Remove it.")


def _check_draft(model: ModelSpec, checkpoint: Checkpoint) -> Iterator[Problem]:
    if (asked := model.speculation) is None:
        return
    if asked.draft and not asked.head:
        try:
            draft = open_checkpoint(asked.draft, asked.draft_revision)
            if is_eagle3(draft.read_json("config.json")):
                raise InputError("This is an EAGLE-3 draft, which is no model by itself. Set method to eagle3.")
            check_draft(checkpoint, draft)
        except InputError as error:
            yield Problem(("speculation", "draft"), str(error))
    elif asked.draft_revision and not asked.draft:
        yield Problem(("speculation", "draft_revision"), "There is no draft. Add one, or remove draft_revision.")


def _check_template(model: ModelSpec) -> Iterator[Problem]:
    if (path := model.chat_overrides.template) is not None:
        try:
            ChatTemplate(read_template(path), {})
        except InputError as error:
            yield Problem(("chat_template",), str(error))
