"""The common flags of `vllm serve`. Each is translated, or has no effect and says why, or names its equivalent."""

import json
import math
import re
from argparse import ArgumentError, ArgumentParser
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from shardline.models.errors import InputError

Keys = dict[str, object]
"""Values by a topology key, with dots between its sections, or by a flag of Shardline's own."""


@dataclass(frozen=True)
class VllmFlag:
    names: str
    """Its spellings, with spaces between them."""
    convert: Callable[[Any], Keys] = lambda _: {}
    """Is given the flag's value, a list of them, or True. It raises ValueError with the fix."""
    values: int | str = 1
    """How many values follow it: 0, 1, or "+" for one or more."""
    note: str = ""
    """Why it has no effect."""


@dataclass
class Translation:
    arguments: list[str]
    """The command line without vLLM's flags, and with those of Shardline's that some of them stand for."""
    settings: list[tuple[str, str, object]] = field(default_factory=list)
    """The flag, the topology key and the value, for each of the others."""
    notes: list[str] = field(default_factory=list)


def _sets(key: str, convert: Callable[[Any], object] = lambda value: value) -> Callable[[Any], Keys]:
    """Returns a conversion to one key. A value of None leaves the key at its default."""
    return lambda value: {} if (converted := convert(value)) is None else {key: converted}


def _renames(**names: object) -> Callable[[str], object]:
    """Returns a conversion of vLLM's words to ours. Any other word is left for the topology to judge."""
    return lambda word: names.get(word, word)


def _refused(names: str, fix: str, values: int | str = 1) -> VllmFlag:
    def refuse(_: object) -> Keys:
        raise ValueError(f"Shardline has no such flag. {fix}")

    return VllmFlag(names, refuse, values)


def _json(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError as error:
        raise ValueError(f"This is not JSON: {error}. Put it in single quotes.") from None


def _length(text: str) -> int | None:
    """Reads a length as vLLM does: 32k is 32,000 and 32K is 32,768."""
    if text in ("auto", "-1"):
        return None
    if not (match := re.fullmatch(r"(\d{1,12}(?:\.\d+)?)([kKmM]?)", text)):
        raise ValueError(f"'{text}' is not a length. Use a number, as in 8192 or 32K.")
    return int(float(match[1]) * {"": 1, "k": 10**3, "K": 2**10, "m": 10**6, "M": 2**20}[match[2]])


def _gigabytes(gibibytes: str) -> float:
    if not re.fullmatch(r"\d{1,9}(\.\d+)?", gibibytes):
        raise ValueError(f"'{gibibytes}' is not a size. Use a number of GiB.")
    return math.floor(float(gibibytes) * 2**30) / 1e9


def _adapter(text: str) -> Keys:
    if text.startswith("{"):
        module = _json(text)
        return {"name": module.get("name"), "checkpoint": module.get("path")}
    name, _, path = text.partition("=")
    if not path:
        raise ValueError(f"'{text}' names no path. Write NAME=PATH.")
    return {"name": name, "checkpoint": path}


def _speculation(text: str) -> Keys:
    """vLLM also has a name for the MTP head of each family, and takes `ngram` in place of a model."""
    names = {"method": "method", "model": "draft", "revision": "draft_revision", "num_speculative_tokens": "max_tokens"}
    if not isinstance(config := _json(text), dict):
        raise ValueError('This is not an object. Write it as in {"method": "mtp"}.')
    if unknown := sorted(config.keys() - {*names, "prompt_lookup_min", "prompt_lookup_max"}):
        raise ValueError(f"Shardline has no equivalent of {unknown[0]}. Leave it out.")
    keys = {ours: config[theirs] for theirs, ours in names.items() if config.get(theirs) is not None}
    if keys.get("draft") in ("ngram", "[ngram]"):
        del keys["draft"]
    if method := str(keys.get("method", "")):
        rename = _renames(ngram="lookup", ngram_gpu="lookup", draft_model="draft")
        keys["method"] = "mtp" if method.endswith("_mtp") else rename(method)
    return keys


def _generation_config(source: str) -> Keys:
    if source != "auto":
        raise ValueError("The checkpoint's own is always read. Use --override-generation-config to change a default.")
    return {}


TOOL_PARSERS = _renames(openai="harmony", glm45="glm", glm47="glm", qwen3_xml="qwen3_coder")
REASONING_PARSERS = _renames(
    openai_gptoss="harmony", **dict.fromkeys(("deepseek_r1", "deepseek_v3", "qwen3", "glm45", "kimi_k2"), "think")
)
FLAGS = (
    VllmFlag("--model", _sets("TARGET")),
    VllmFlag("--served-model-name", lambda names: {"--name": names[0], "aliases": names[1:]}, "+"),
    VllmFlag("--tensor-parallel-size -tp", _sets("--tp")),
    VllmFlag("--pipeline-parallel-size -pp", _sets("--pp")),
    VllmFlag("--data-parallel-size -dp", _sets("--replicas")),
    VllmFlag("--max-model-len", _sets("--max-seq-len", _length)),
    VllmFlag("--kv-cache-dtype", _sets("--kv-dtype", _renames(fp8_e4m3="fp8"))),
    VllmFlag("-q", _sets("--quantization")),
    VllmFlag("--revision", _sets("revision")),
    VllmFlag("--task", _sets("task", _renames(embedding="embed", score="rerank", transcription="transcribe"))),
    VllmFlag("--dtype", _sets("dtype", _renames(auto=None, half="float16", float="float32"))),
    VllmFlag("--load-format", _sets("weights", _renames(auto=None, safetensors=None, dummy="random"))),
    VllmFlag("--hf-overrides", _sets("config_overrides", _json)),
    VllmFlag("--gpu-memory-utilization", _sets("gpu_memory_fraction")),
    VllmFlag("--max-num-seqs", _sets("workers.max_running")),
    VllmFlag("--max-num-batched-tokens", _sets("workers.max_step_tokens", _length)),
    VllmFlag("--enable-expert-parallel -ep", _sets("workers.expert_parallel"), 0),
    VllmFlag("--block-size", _sets("kv_cache.block_size")),
    VllmFlag("--no-enable-prefix-caching", lambda _: {"kv_cache.prefix_cache": False}, 0),
    VllmFlag("--kv-offloading-size", _sets("kv_cache.host_gb", _gigabytes)),
    VllmFlag("--chat-template", _sets("chat_template")),
    VllmFlag("--default-chat-template-kwargs", _sets("chat_template_kwargs", _json)),
    VllmFlag("--generation-config", _generation_config),
    VllmFlag("--override-generation-config", _sets("generation_defaults", _json)),
    VllmFlag("--tool-call-parser", _sets("tool_parser", TOOL_PARSERS)),
    VllmFlag("--reasoning-parser", _sets("reasoning_parser", REASONING_PARSERS)),
    VllmFlag("--lora-modules", _sets("adapters", lambda modules: list(map(_adapter, modules))), "+"),
    VllmFlag("--speculative-config -sc", _sets("speculation", _speculation)),
    VllmFlag("--allowed-origins", _sets("cors_origins", _json)),
    VllmFlag("--language-model-only", lambda _: {"images": False}, 0),
    VllmFlag("--allowed-media-domains", _sets("image_hosts"), "+"),
    VllmFlag("--api-server-count -asc", _sets("gateways")),
    *(
        VllmFlag(f"--enable-{feature}", values=0)  # These are always on.
        for feature in ("prefix-caching", "chunked-prefill", "auto-tool-choice", "lora", "prompt-tokens-details")
    ),
    VllmFlag("--enable-request-id-headers --enable-log-requests --async-scheduling", values=0),
    VllmFlag("--disable-custom-all-reduce --disable-uvicorn-access-log", values=0),
    VllmFlag("--trust-remote-code", values=0, note="No code from a checkpoint is ever run."),
    VllmFlag("--enforce-eager", values=0, note="Steps on a GPU always run as CUDA graphs."),
    VllmFlag("--disable-log-requests", values=0, note="Each request is logged, without its text."),
    VllmFlag("--disable-log-stats", values=0, note="Statistics are at /metrics, and in no log."),
    VllmFlag("--uvicorn-log-level", note="See --request-log."),
    VllmFlag("--scheduling-policy", note="Requests go by their priority, and then by their arrival."),
    VllmFlag("--distributed-executor-backend", note="Ranks always run on Ray. --address joins a cluster."),
    VllmFlag("--guided-decoding-backend", note="llguidance enforces every grammar."),
    VllmFlag("--max-loras", note="All the adapters are loaded, unless a topology file sets lora.max_loaded."),
    VllmFlag("--max-lora-rank", note="An adapter may have any rank, unless a topology file sets lora."),
    VllmFlag("--swap-space", note="--kv-offloading-size keeps KV in host memory."),
    VllmFlag("--seed", note="Give each request its own seed."),
    _refused("--config", "Give a topology file as TARGET."),
    _refused("--download-dir", "Set HF_HUB_CACHE."),
    _refused("--hf-token", "Set HF_TOKEN."),
    _refused("--otlp-traces-endpoint", "Set OTEL_EXPORTER_OTLP_TRACES_ENDPOINT, and OTEL_EXPORTER_OTLP_PROTOCOL=grpc."),
    _refused("--kv-transfer-config", "Give the model prefill and decode pools in a topology file."),
    _refused("--rope-scaling", "Use --hf-overrides '{\"rope_scaling\": {...}}'."),
    _refused("--tokenizer", "Put its tokenizer.json in a folder with the checkpoint's files."),
    _refused("--runner --convert", "A model's task follows from its checkpoint, or from --task embed or score."),
    _refused("--cpu-offload-gb", "Weights stay on the GPUs. Use --tp, --pp or --quantization fp8 to fit them."),
    _refused("--limit-mm-per-prompt", "Set limits.images in a topology file, or use --language-model-only."),
    _refused("--allowed-local-media-path", "No local file is ever read. Send images as data URLs."),
    _refused("--mm-processor-kwargs", "Set max_image_tokens in a topology file."),
    _refused("--ssl-ca-certs --ssl-cert-reqs", "Have a proxy in front of the server check clients' certificates."),
    _refused("--root-path", "Have the proxy in front of the server take the prefix off."),
)


def translate(arguments: list[str]) -> Translation:
    """Takes vLLM's flags out of a command line. As there, a flag may have underscores for its hyphens."""
    by_name = {name: flag for flag in FLAGS for name in flag.names.split()}
    parser = ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    for name, flag in by_name.items():
        spellings = dict.fromkeys([name, name[:2] + name[2:].replace("-", "_")])
        if flag.values == 0:
            parser.add_argument(*spellings, dest=name, action="store_const", const=True)
        else:
            parser.add_argument(*spellings, dest=name, nargs="+" if flag.values == "+" else None)
    try:
        found, rest = parser.parse_known_args(arguments)
    except ArgumentError as error:
        raise InputError(f"{(error.argument_name or '').partition('/')[0]}: {error.message}.") from None
    translation = Translation(rest)
    for name, value in vars(found).items():
        if value is not None:
            _add(translation, name, by_name[name], value)
    return translation


def _add(translation: Translation, name: str, flag: VllmFlag, value: object) -> None:
    try:
        keys = flag.convert(value)
    except ValueError as error:
        raise InputError(f"{name}: {error}") from None
    if flag.note:
        translation.notes.append(f"{name} has no effect. {flag.note}")
    for key, converted in keys.items():
        if key == "TARGET":
            translation.arguments.insert(0, str(converted))
        elif key.startswith("--"):
            translation.arguments.insert(0, f"{key}={converted}")
        else:
            translation.settings.append((name, key, converted))
