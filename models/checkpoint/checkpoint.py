"""A model's folder on this machine, and what its JSON files say."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from shardline.models.bundle.reading import Bundle
from shardline.models.checkpoint.safetensors_file import refuse_broken_link
from shardline.models.checkpoint.task import TASK_KEY, with_task
from shardline.models.checkpoint.vision import IMAGE_TOKENS_KEY, read_vision
from shardline.models.checkpoint.weight_files import INDEX_FILE, SINGLE_FILE, WeightFiles, has_both_tables
from shardline.models.config import ModelConfig
from shardline.models.errors import InputError
from shardline.models.families.eagle3 import read_eagle3
from shardline.models.families.mtp import read_mtp
from shardline.models.families.raw_config import RawConfig
from shardline.models.families.registry import check_model_type, find_family, find_plugin, package_of
from shardline.models.families.towers.spec import Vision
from shardline.models.quantization.declaration import MODELOPT_FILE, Declaration, read_declaration

ADAPTER_CONFIG_FILE = "adapter_config.json"
ADDED_TOKENS_FILE = "added_tokens.json"
VOCABULARY_FILES = ("tokenizer.json", "tiktoken.model")
METADATA_FILES = [
    "config.json",
    "generation_config.json",
    *VOCABULARY_FILES,
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "additional_chat_templates/tool_use.jinja",
    "modules.json",
    "sentence_bert_config.json",
    "config_sentence_transformers.json",
    "*_Pooling/config.json",
    "*_LogitScore/config.json",
    MODELOPT_FILE,
    ADAPTER_CONFIG_FILE,
    INDEX_FILE,
]
"""Shell patterns for the files of a checkpoint that hold no weights, apart from ADDED_TOKENS_FILE."""


def vocabulary_file(folder: Path) -> Path | None:
    """Returns the first of VOCABULARY_FILES that the folder has."""
    return next((folder / name for name in VOCABULARY_FILES if (folder / name).exists()), None)


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    bundle: Bundle | None = field(default=None, compare=False)
    """The bundle that the folder is in, if it was opened as one."""
    list_remote_tensors: Callable[[], list[str]] | None = field(default=None, compare=False)
    """Asks the Hub for the names of the tensors in the single weight file. Only a Hub snapshot has it."""
    metadata_digest: str = ""
    """Tells two contents of one folder apart, in caches that have a checkpoint as their key."""
    config_overrides: str = ""
    """A JSON object that is laid over config.json. It is kept as text, so that the checkpoint can be a key."""
    draft_head: "Checkpoint | Literal['mtp'] | None" = None
    """The head that the model speculates with, which is the checkpoint of an EAGLE-3 draft or the model's own."""
    max_guesses: int = 0
    """The most tokens that speculation guesses at a time. Only a model with recurrent states has them in its config."""

    def read_json(self, name: str) -> dict[str, Any]:
        """Returns the object in a file of the folder, or an empty one if there is no such file."""
        document = self._parse(name, {})
        if not isinstance(document, dict):
            raise InputError(f"{self.folder / name} should hold a JSON object.")
        if name != "config.json" or not self.config_overrides:
            return document
        overrides = json.loads(self.config_overrides)
        if self.bundle and overrides.keys() - {TASK_KEY, IMAGE_TOKENS_KEY}:
            raise InputError(
                f"{self.folder} is in a bundle, whose config is fixed. Remove config_overrides, or serve its source."
            )
        return _overlaid(document, overrides)

    def _parse(self, name: str, default: object) -> Any:
        path = self.folder / name
        try:
            return json.loads(path.read_bytes())
        except FileNotFoundError:
            return default
        except (OSError, ValueError) as error:
            raise InputError(f"{path} cannot be read as JSON: {error}") from None

    @cached_property
    def config(self) -> ModelConfig:
        """The model's shape. A head that is stored beside the embedding is its own weight, whatever the flag says.

        Telling whether the two are equal would take a download and a full read in every process that opens the model.
        A rank compares its own slices as it loads.
        """
        config = self.vision.joined_to(self._declared_config) if self.vision else self._declared_config
        if config.tied_embeddings and has_both_tables(find_family(config.architecture), self._tensor_names()):
            config = replace(config, tied_embeddings=False)
        if config.has_states:
            config = replace(config, max_guesses=self.max_guesses)
        if self.draft_head == "mtp":
            raw = RawConfig(self.read_json("config.json"))
            return replace(config, draft_head=read_mtp(config, raw, self._tensor_names()))
        if self.draft_head:
            return replace(config, draft_head=read_eagle3(config, self.draft_head.read_json("config.json")))
        return config

    @property
    def vision(self) -> Vision | None:
        return None if isinstance(self._vision, str) else self._vision

    @property
    def why_no_vision(self) -> str:
        """Why a model whose config has a tower takes no pictures, as a sentence. For any other it is empty."""
        return self._vision if isinstance(self._vision, str) else ""

    @cached_property
    def _vision(self) -> Vision | str:
        return read_vision(self._declared_config, self.read_json, self._tensor_names)

    def _tensor_names(self) -> list[str]:
        files = self.weight_files()
        names = [*files.index, *files.places]
        if self.list_remote_tensors and not any((self.folder / name).exists() for name in files.names):
            return self.list_remote_tensors() or names
        return names

    def weight_files(self) -> WeightFiles:
        """Returns the weight files as they are now, since a download may have added some."""
        index, config = self.read_index(), self._declared_config
        return WeightFiles(
            self.folder, index, find_family(config.architecture), self.quantization, config.tied_embeddings
        )

    def read_index(self) -> dict[str, str]:
        """Returns the file that the index gives for each tensor. It is empty if the single file is used."""
        index = self.read_json(INDEX_FILE).get("weight_map", {}) if self._uses_index else {}
        if not isinstance(index, dict) or not all(isinstance(name, str) and "/" not in name for name in index.values()):
            raise InputError(f"{self.folder / INDEX_FILE}: 'weight_map' should map tensors to files in its folder.")
        return index

    @property
    def _uses_index(self) -> bool:
        return (self.folder / INDEX_FILE).exists() and not (self.folder / SINGLE_FILE).is_file()

    @cached_property
    def _declared_config(self) -> ModelConfig:
        config = self._family_config
        return with_task(
            config, RawConfig(self.read_json("config.json")), self._parse("modules.json", []), self.read_json
        )

    @cached_property
    def _family_config(self) -> ModelConfig:
        self._check_files()
        if not (self.folder / "config.json").is_file():
            raise InputError(f"{self.folder} has no config.json. Give a checkpoint in the Hugging Face layout.")
        document = self.read_json("config.json")
        architectures = document.get("architectures")
        if not isinstance(architectures, list) or not architectures:
            raise InputError(f"{self.folder / 'config.json'} does not list its 'architectures'.")
        architecture = str(architectures[0])
        family = find_family(architecture)
        _ = self.quantization  # This refuses a quantisation that cannot be read.
        config = family.read_config(architecture, RawConfig(document))
        if not self.bundle:  # A bundle that an earlier release built must still open, so it gets a note instead.
            self._check_same_model(config)
        return config

    def _check_files(self) -> None:
        for name in (*METADATA_FILES, ADDED_TOKENS_FILE):
            refuse_broken_link(self.folder / name)
        if (self.folder / ADAPTER_CONFIG_FILE).exists():
            raise InputError(
                f"{self.folder} has an {ADAPTER_CONFIG_FILE}, so transformers would apply that adapter. Give the base "
                "model as the checkpoint, and list the adapter under 'adapters'. If it is merged into these weights "
                f"already, serve a folder without {ADAPTER_CONFIG_FILE}."
            )

    def _check_same_model(self, config: ModelConfig) -> None:
        """Refuses a folder of which transformers would make another model than `config`."""
        raw = RawConfig(document := self.read_json("config.json"))
        check_model_type(config, str(document.get("model_type") or ""), raw)
        used = INDEX_FILE if self._uses_index else SINGLE_FILE
        if (named := raw.get("transformers_weights", str, used)) != used:
            raise InputError(
                f"config.json: transformers_weights '{named}' is not supported. "
                f"Make those weights the folder's {SINGLE_FILE} or its index, and remove the key."
            )
        if config.task == "generate" and not raw.get("is_causal", bool, True):
            raise InputError("config.json: is_causal false is not supported for a decoder.")

    @cached_property
    def quantization(self) -> Declaration:
        return read_declaration(RawConfig(self.read_json("config.json")), self.read_json(MODELOPT_FILE))

    @property
    def notes(self) -> list[str]:
        """The lines that the user should see at start."""
        architecture = self.config.architecture
        plugin = find_plugin(architecture)
        notes = [f"{architecture} comes from the plug-in {package_of(plugin)}."] if plugin else []
        if (rope := self.config.rope) and rope.kind == "longrope":
            notes.append(
                "LongRoPE takes its long factors for every request, unless max_seq_len is "
                f"{rope.original_max_positions} or less. transformers takes the short ones up to that length."
            )
        if self.why_no_vision:
            notes.append(f"The model is served for text alone. {self.why_no_vision}")
        if self.bundle:
            try:
                self._check_same_model(self._family_config)
            except InputError as error:
                notes.append(f"This bundle is served as before, but a new one would be refused. {error}")
        return notes + self.quantization.notes

    @cached_property
    def eos_token_ids(self) -> frozenset[int]:
        """The ids that end an answer, from config.json and generation_config.json together."""
        config = self.read_json("config.json")
        ids: list[object] = []
        for document in (config, RawConfig(config).section("text_config"), self.read_json("generation_config.json")):
            listed = document.get("eos_token_id")
            ids += listed if isinstance(listed, list) else [listed]
        return frozenset(token for token in ids if isinstance(token, int) and 0 <= token < self.config.vocab_size)


def _overlaid(document: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    """Returns the config with these keys in place of its own. Nested configs are merged, and null removes a key."""
    result = dict(document)
    for key, value in overrides.items():
        if value is None:
            result.pop(key, None)
        elif key.endswith("_config") and isinstance(value, dict) and isinstance(own := result.get(key), dict):
            result[key] = _overlaid(own, value)
        else:
            result[key] = value
    return result
