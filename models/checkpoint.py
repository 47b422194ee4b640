"""A model's folder on this machine, and what its JSON files say."""

import json
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from shardline.models.config import ModelConfig
from shardline.models.errors import InputError
from shardline.models.raw_config import RawConfig
from shardline.models.registry import find_family


@dataclass(frozen=True)
class Checkpoint:
    folder: Path

    def read_json(self, name: str) -> dict[str, Any]:
        """The object in a file of the folder; empty if there is no such file."""
        path = self.folder / name
        try:
            document = json.loads(path.read_bytes())
        except FileNotFoundError:
            return {}
        except (OSError, ValueError) as error:
            raise InputError(f"{path} cannot be read as JSON: {error}") from None
        if not isinstance(document, dict):
            raise InputError(f"{path} should hold a JSON object.")
        return document

    @cached_property
    def config(self) -> ModelConfig:
        if not (self.folder / "config.json").is_file():
            raise InputError(f"{self.folder} has no config.json. Give a checkpoint in the Hugging Face layout.")
        document = self.read_json("config.json")
        architectures = document.get("architectures")
        if not isinstance(architectures, list) or not architectures:
            raise InputError(f"{self.folder / 'config.json'} does not list its 'architectures'.")
        architecture, raw = str(architectures[0]), RawConfig(document)
        family = find_family(architecture)
        if "quantization_config" in raw:
            method = raw.section("quantization_config").get("quant_method", "unnamed")
            raise InputError(f"Quantised checkpoints ({method}) are not supported. Use bfloat16, float16 or float32.")
        return family.read_config(architecture, raw)

    @cached_property
    def eos_token_ids(self) -> frozenset[int]:
        """The ids that end an answer, from config.json and generation_config.json together."""
        config = self.read_json("config.json")
        ids: list[object] = []
        for document in (config, RawConfig(config).section("text_config"), self.read_json("generation_config.json")):
            listed = document.get("eos_token_id")
            ids += listed if isinstance(listed, list) else [listed]
        return frozenset(token for token in ids if isinstance(token, int) and 0 <= token < self.config.vocab_size)
