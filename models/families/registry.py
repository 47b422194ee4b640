"""Finds the family of an architecture, importing only the one that is asked for.

A plug-in is an entry point that is named after its architecture, in a group that is named after the version of the
plug-in API. So a conflict or a wrong version is known before the import, and affects only that architecture.
"""

import re
from functools import cache
from importlib.metadata import EntryPoint, entry_points

from shardline.models.config import ModelConfig
from shardline.models.errors import InputError, ShardlineError
from shardline.models.families.family import Family
from shardline.models.families.raw_config import RawConfig

API_VERSION = 2
"""The version of the plug-in API. Raise it when models/plugin.py gains something. Earlier versions keep working."""
GROUP = "shardline.families"

Claims = frozenset[tuple[str, str]]
"""Architectures, each with the name and version of a package that offers it."""

MODULES = {
    "BertForMaskedLM": "bert",
    "BertForSequenceClassification": "bert",
    "BertModel": "bert",
    "DeepseekV3ForCausalLM": "deepseek_v3",
    "DeepseekV32ForCausalLM": "deepseek_v32",
    "Gemma3ForCausalLM": "gemma3",
    "Gemma3ForConditionalGeneration": "gemma3",
    "Gemma4ForCausalLM": "gemma4",
    "Gemma4ForConditionalGeneration": "gemma4",
    "Glm4MoeLiteForCausalLM": "glm4_moe_lite",
    "GPT2LMHeadModel": "gpt2",
    "GptOssForCausalLM": "gpt_oss",
    "Idefics3ForConditionalGeneration": "idefics3",
    "Kimi_K25ForConditionalGeneration": "deepseek_v3",
    "KimiK25ForConditionalGeneration": "deepseek_v3",
    "LlamaForCausalLM": "llama",
    "MistralForCausalLM": "mistral",
    "MixtralForCausalLM": "mixtral",
    "MistralModel": "mistral",
    "ModernBertForMaskedLM": "modernbert",
    "ModernBertForSequenceClassification": "modernbert",
    "ModernBertModel": "modernbert",
    "MPNetForMaskedLM": "mpnet",
    "MPNetForSequenceClassification": "mpnet",
    "MPNetModel": "mpnet",
    "NemotronHForCausalLM": "nemotron_h",
    "Phi3ForCausalLM": "phi3",
    "Qwen2ForCausalLM": "qwen2",
    "Qwen2_5_VLForConditionalGeneration": "qwen2_5_vl",
    "Qwen3ForCausalLM": "qwen3",
    "Qwen3Model": "qwen3",
    "Qwen3MoeForCausalLM": "qwen3_moe",
    "Qwen3NextForCausalLM": "qwen3_next",
    "Qwen3VLForConditionalGeneration": "qwen3_vl",
    "Qwen3_5ForCausalLM": "qwen3_5",
    "Qwen3_5ForConditionalGeneration": "qwen3_5",
    "Qwen3_5MoeForCausalLM": "qwen3_5_moe",
    "Qwen3_5MoeForConditionalGeneration": "qwen3_5_moe",
    "Qwen4ExpForCausalLM": "qwen4_moe",
    "Qwen4ExpForConditionalGeneration": "qwen4_moe",
    "Qwen4ForCausalLM": "qwen4",
    "Qwen4ForConditionalGeneration": "qwen4",
    "Qwen4MoeForCausalLM": "qwen4_moe",
    "Qwen4MoeForConditionalGeneration": "qwen4_moe",
    "RobertaForMaskedLM": "xlm_roberta",
    "RobertaForSequenceClassification": "xlm_roberta",
    "RobertaModel": "xlm_roberta",
    "SmolVLMForConditionalGeneration": "idefics3",
    "T5ForConditionalGeneration": "t5",
    "WhisperForConditionalGeneration": "whisper",
    "XLMRobertaForMaskedLM": "xlm_roberta",
    "XLMRobertaForSequenceClassification": "xlm_roberta",
    "XLMRobertaModel": "xlm_roberta",
}
MODULE_OF_MODEL_TYPE = {
    "camembert": "xlm_roberta",
    "kimi_k2": "deepseek_v3",
    "kimi_k25": "deepseek_v3",
    "ministral": "mistral",
    "qwen4_exp": "qwen4_moe",
    "roberta": "xlm_roberta",
    "smolvlm": "idefics3",
    "xlm-roberta": "xlm_roberta",
}
"""Every other `model_type` of a built-in family is the name of its module, with or without `_text`."""
MISSING_LAYERS = {
    "DeepseekV4": "compressed sparse attention, and no hash routing",
    "GlmMoeDsa": "indexer that several layers share",
    "Inkling2Loop": "looped layers",
    "Qwen3ASR": "audio tower",
}
"""What some well-known architectures need, by how their names start. No plug-in could add it."""


@cache
def find_family(architecture: str) -> Family:
    if plugin := find_plugin(architecture):
        return _load(plugin, f"the plug-in {package_of(plugin)}")
    if architecture not in MODULES:
        for start, missing in MISSING_LAYERS.items():
            if architecture.startswith(start):
                raise InputError(f"The architecture {architecture} is not supported: Shardline has no {missing}.")
        supported = ", ".join(sorted({*MODULES, *(each.name for each in _plugins())}, key=str.lower))
        raise InputError(
            f"The architecture {architecture} is not supported. Supported: {supported}. "
            "A plug-in can add another, and must be installed on every node."
        )
    built_in = EntryPoint(architecture, f"shardline.models.families.{MODULES[architecture]}:FAMILY", GROUP)
    return _load(built_in, "Shardline")


def check_model_type(config: ModelConfig, model_type: str, raw: RawConfig) -> None:
    """Raises if transformers, which goes by `model_type`, would compute another model than the architecture's."""
    architecture, name = config.architecture, model_type.removesuffix("_text")
    module = MODULE_OF_MODEL_TYPE.get(name, name)
    if not model_type or find_plugin(architecture) or MODULES[architecture] == module:
        return
    # Merged models often mix up two families that come to the same for their config, such as Llama and Mistral.
    other = next((find_family(each) for each in MODULES if MODULES[each] == module), None)
    if not other or other.names != find_family(architecture).names or other.read_config(architecture, raw) != config:
        raise InputError(
            f"config.json: model_type '{model_type}' does not go with the architecture {architecture}. "
            "Correct the one that is wrong."
        )


def find_plugin(architecture: str) -> EntryPoint | None:
    """Returns an architecture's plug-in, if any, for the newest version of the API that this release knows."""
    claims = sorted((each for each in _plugins() if each.name == architecture), key=_declared_version)
    if not claims:
        return None
    if len(packages := sorted(set(map(package_of, claims)))) > 1:
        raise ShardlineError(f"The plug-ins {' and '.join(packages)} each claim {architecture}. Keep only one.")
    if usable := [each for each in claims if _declared_version(each) <= API_VERSION]:
        return usable[-1]
    raise ShardlineError(
        f"The plug-in {packages[0]} offers {architecture} for version {_declared_version(claims[0])} of the plug-in "
        f"API, and this release has version {API_VERSION}. Upgrade Shardline, or uninstall the plug-in."
    )


def installed_claims() -> Claims:
    """Returns what is installed now. With a cached answer, a controller would refuse new ranks after an upgrade."""
    return frozenset((each.name, package_of(each)) for each in _read_plugins())


def check_same_plugin(architecture: str, launchers: Claims) -> None:
    """Raises unless this node has the launcher's plug-in, without which it could compute with a built-in family."""

    def described(packages: list[str]) -> str:
        return f"the plug-in {' and '.join(packages)}" if packages else "no plug-in"

    ours = described([package_of(plugin)] if (plugin := find_plugin(architecture)) else [])
    theirs = described(sorted(package for claimed, package in launchers if claimed == architecture))
    if ours != theirs:
        raise InputError(
            f"This node has {ours} for {architecture}, and the one that started the rank has {theirs}. "
            "Install a plug-in on every node, at the same version."
        )


def package_of(plugin: EntryPoint) -> str:
    return f"{plugin.dist.name} {plugin.dist.version}" if plugin.dist else plugin.module


@cache
def _plugins() -> list[EntryPoint]:
    return _read_plugins()


def _read_plugins() -> list[EntryPoint]:
    installed = entry_points()
    return [each for group in installed.groups if group.startswith(GROUP) for each in installed.select(group=group)]


def _declared_version(plugin: EntryPoint) -> int:
    if declared := re.fullmatch(r"\.v([1-9]\d*)", plugin.group.removeprefix(GROUP)):
        return int(declared[1])
    raise ShardlineError(
        f"The plug-in {package_of(plugin)} declares no version of the plug-in API for {plugin.name}. "
        f"Its entry point belongs in the group {GROUP}.v{API_VERSION}, not {plugin.group}."
    )


def _load(entry: EntryPoint, owner: str) -> Family:
    subject = f"The family of {entry.name}, {entry.value} from {owner},"
    try:
        family = entry.load()
    except Exception as error:
        raise ShardlineError(f"{subject} failed to import: {type(error).__name__}: {error}") from error
    if not isinstance(family, Family):
        raise ShardlineError(f"{subject} is a {type(family).__name__}. The entry point must name a Family.")
    return family
