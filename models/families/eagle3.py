"""EAGLE-3 drafts, as SafeAILab, SpecForge, ModelOpt and the speculators library save them: one Llama layer."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from shardline.models.config import DraftHeadConfig, ModelConfig
from shardline.models.errors import InputError
from shardline.models.families.names import WeightNames
from shardline.models.families.raw_config import RawConfig
from shardline.models.families.registry import find_family
from shardline.models.layer_configs import Window

PREFIX = "draft."
"""It goes ahead of the names of a draft's tensors, to tell them from the model's."""
TOKEN_OFFSETS = f"{PREFIX}d2t"
"""The tensor that holds, for each of the draft's logits, its token's id less its own index."""
UNUSED = (f"{PREFIX}t2d", f"{PREFIX}verifier_*", "*.rotary_emb.inv_freq")
ARCHITECTURES = {"llama": "LlamaForCausalLM", "qwen3": "Qwen3ForCausalLM"}
"""The family that a draft's layer is of, by its model_type."""
TAPS_KEY = "eagle_aux_hidden_state_layer_ids"


def usual_name(stored: str) -> str:
    return PREFIX + stored.removeprefix("model.").replace("midlayer.", "layers.0.")


def names_of(model: ModelConfig) -> WeightNames:
    return replace(
        find_family(model.architecture).names,
        embedding=f"{PREFIX}embed_tokens",
        final_norm=f"{PREFIX}norm",
        head=f"{PREFIX}lm_head",
        layer=f"{PREFIX}layers.0",
    )


def is_eagle3(document: Mapping[str, Any]) -> bool:
    """Returns whether this is the config of such a draft. The first ones give Llama as their architecture."""
    if kind := document.get("speculators_model_type"):
        return bool(kind == "eagle3")
    return "draft_vocab_size" in document or "eagle3" in str(document.get("architectures")).lower()


def read_eagle3(config: ModelConfig, document: Mapping[str, Any]) -> DraftHeadConfig:
    """Returns the head that a draft's config.json describes, if it fits the model of `config`."""
    if not is_eagle3(document):
        raise InputError(
            "The draft's config.json is not that of an EAGLE-3 draft. Give one that was trained for this model, or use "
            "the method draft for a smaller model."
        )
    if config.task != "generate" or config.encoder or config.streams:
        raise InputError(f"An EAGLE-3 draft cannot read the hidden states of {config.architecture}. Remove it.")
    try:
        return _read(config, RawConfig(document))
    except InputError as error:
        raise InputError(f"The draft's {error}") from None


def _read(config: ModelConfig, outer: RawConfig) -> DraftHeadConfig:
    of_layer, nested = outer.section("transformer_layer_config"), outer.section("eagle_config")
    raw, options = RawConfig(of_layer) if of_layer else outer, outer.with_defaults(**nested)
    raw.require("model_type", *ARCHITECTURES)
    options.forbid("parallel_drafting")
    architecture = ARCHITECTURES[raw.get("model_type", str, "llama")]
    # Drafts copy keys from their model's config that do not hold for them, such as its layers and its context.
    own = find_family(architecture).read_config(architecture, raw)
    model = replace(
        own,
        num_layers=config.num_layers + 1,
        max_positions=config.max_positions,
        stored_dtype=config.stored_dtype,  # These two decide the type that it computes in.
        overflows_float16=config.overflows_float16,
        window=_read_window(config, raw),
    )
    taps = _read_taps(config, options) if options.get("use_aux_hidden_state", bool, True) else ()
    read_size = outer.positive("target_hidden_size", int, own.hidden_size) if taps else own.hidden_size
    for name, size, expected in (
        ("hidden size", read_size, config.hidden_size),
        ("vocabulary", own.vocab_size, config.vocab_size),
    ):
        if size != expected:
            raise InputError(
                f"config.json is for a model with a {name} of {size}, and this one has {expected}. "
                "Use a draft that was trained for this model."
            )
    if (vocab_size := outer.positive("draft_vocab_size", int, own.vocab_size)) > own.vocab_size:
        raise InputError(f"config.json: draft_vocab_size {vocab_size} is more than the model's {own.vocab_size}.")
    together, apart = (options.get(key, bool, False) for key in ("norm_before_fc", "fc_norm"))
    if together and apart:
        raise InputError("config.json: norm_before_fc and fc_norm are not supported together.")
    return DraftHeadConfig(
        "eagle3",
        model,
        vocab_size,
        taps,
        norms_taps="together" if together else "apart" if apart else None,
        norms_residual=outer.get("norm_before_residual", bool, bool(of_layer)),
        norms_output=outer.get("norm_output", bool, False),
    )


def _read_window(config: ModelConfig, raw: RawConfig) -> Window | None:
    slides = raw.listed("layer_types", str)[:1] == ["sliding_attention"] or raw.get("use_sliding_window", bool, False)
    size = raw.optional("sliding_window", int) if slides else None
    return Window(size, (config.num_layers,)) if size else None


def _read_taps(config: ModelConfig, raw: RawConfig) -> tuple[int, ...]:
    """Most configs list the layers whose inputs are read, and some those whose outputs.

    The usual first tap is the input of layer 2, so a list that starts with 1 is of outputs, except from speculators.
    """
    count, listed = config.num_layers, raw.listed(TAPS_KEY, int)
    are_outputs = listed[:1] == [1] and "transformer_layer_config" not in raw
    taps = [layer + are_outputs for layer in listed] or [2, count // 2, count - 3]
    if not all(0 <= tap <= count for tap in taps):
        raise InputError(
            f"config.json has it read the inputs of layers {taps}, and the model has {count} layers. "
            "Use a draft that was trained for this model."
        )
    return tuple(sorted(taps))
