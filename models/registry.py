"""Finds the family of an architecture, importing only the one that is asked for."""

from importlib import import_module

from shardline.models.errors import InputError
from shardline.models.family import Family

MODULES = {"LlamaForCausalLM": "shardline.models.families.llama"}


def find_family(architecture: str) -> Family:
    if architecture not in MODULES:
        raise InputError(f"The architecture {architecture} is not supported. Supported: {', '.join(MODULES)}.")
    family: Family = import_module(MODULES[architecture]).FAMILY
    return family
