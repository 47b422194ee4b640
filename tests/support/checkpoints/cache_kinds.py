"""Configs that have every kind of cache between them. Tests of pools and transfers need no weights."""

import json

from shardline.models.checkpoint.checkpoint import Checkpoint
from tests.support.checkpoints.recent_families import RECENT_FAMILIES

CACHE_KINDS = {"states": "qwen4-moe", "latent": "deepseek-v3.2", "two-shapes": "gemma4-e"}


def write_config(folder, kind, **changes):
    architecture, settings = RECENT_FAMILIES[CACHE_KINDS[kind]]
    (folder / "config.json").write_text(json.dumps({"architectures": [architecture], **settings, **changes}))
    return folder


def config_of(folder, kind):
    return Checkpoint(write_config(folder, kind)).config
