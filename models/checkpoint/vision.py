"""Decides whether a checkpoint takes pictures. One that cannot is still served, for text."""

import json
from collections.abc import Callable, Collection

from shardline.models.checkpoint.task import ReadJson
from shardline.models.config import ModelConfig
from shardline.models.errors import InputError
from shardline.models.families.raw_config import RawConfig
from shardline.models.families.registry import find_family
from shardline.models.families.towers.reading import VisionSources
from shardline.models.families.towers.spec import Vision

IMAGE_TOKENS_KEY = "shardline_image_tokens"
"""The topology's `max_image_tokens` is laid over config.json under this key. 0 leaves the tower out."""
WITHOUT_TOWER = json.dumps({IMAGE_TOKENS_KEY: 0})
DEFAULT_IMAGE_TOKENS = 4096
PROCESSOR_CONFIGS = ("preprocessor_config.json", "processor_config.json")
PROCESSOR_TEMPLATE = "chat_template.json"
PROCESSOR_FILES = (*PROCESSOR_CONFIGS, PROCESSOR_TEMPLATE)


def read_vision(decoder: ModelConfig, read_json: ReadJson, tensors: Callable[[], Collection[str]]) -> Vision | str:
    """Returns how the model takes pictures, or else why it takes none. The reason is empty if it never could.

    `tensors` lists what is stored, which is nothing while the weights are unknown.
    """
    raw, family = RawConfig(read_json("config.json")), find_family(decoder.architecture)
    if "vision_config" not in raw or decoder.task != "generate":
        return ""
    if family.read_vision is None:
        return f"The tower of {decoder.architecture} is not supported."
    if not (max_tokens := raw.count(IMAGE_TOKENS_KEY, DEFAULT_IMAGE_TOKENS)):
        return "Its topology sets images to false."
    try:
        alone, nesting = map(read_json, PROCESSOR_CONFIGS)
        if not (processor := RawConfig(nesting).section("image_processor") or alone):
            return f"Its checkpoint has no {PROCESSOR_CONFIGS[0]}."
        vision = family.read_vision(VisionSources(decoder, raw, RawConfig(processor), max_tokens))
    except InputError as error:
        return str(error)
    if (stored := tensors()) and (first := f"{vision.names.embedding}.weight") not in map(family.usual_name, stored):
        return f"Its checkpoint has no tower: {first} is missing."
    return vision if vision.placeholder_id < decoder.vocab_size else "Its image token is not in its vocabulary."
