"""The keys of a topology file. They are a published format: a later release may add keys, and must keep these.

A rule between keys is a validator of the later key rather than of the section, because pydantic skips a section's
validators once any of its keys is wrong, and the user should see every mistake at once.
"""

import json
import math
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Literal

from pydantic import (
    BeforeValidator,
    Field,
    JsonValue,
    ValidationInfo,
    field_validator,
)

from shardline.cluster.topology.adapters import AdapterSpec, LoraSpec
from shardline.cluster.topology.defaults import GenerationDefaults, TemplateDefaults
from shardline.cluster.topology.kv_cache import KvCache
from shardline.cluster.topology.pool import Pool
from shardline.cluster.topology.section import Count, Section, Text, WebHost, WebOrigin, as_number
from shardline.cluster.topology.speculation import Speculation
from shardline.cluster.topology.tenant import TenantSpec
from shardline.models.checkpoint.checkpoint import Checkpoint
from shardline.models.checkpoint.vision import DEFAULT_IMAGE_TOKENS, IMAGE_TOKENS_KEY
from shardline.models.config import DType
from shardline.models.hub import open_checkpoint
from shardline.models.replies.dialect import ChatOverrides, ReasoningParser, ToolParser
from shardline.workers.media.rope_runs import MAX_PICTURES
from shardline.workers.requests import AdapterSettings
from shardline.workers.settings import Device, LoraSettings, Quantization, ReplicaSettings

VERSION = 1

Role = Literal["worker", "prefill", "decode"]
POOL_KEYS: dict[Role, str] = {"worker": "workers", "prefill": "prefill", "decode": "decode"}
UnknownParameters = Literal["ignore", "refuse"]


class Transfer(Section):
    """How KV blocks move from prefill replicas to decode replicas."""

    transport: Literal["auto", "ipc", "nccl", "host"] = "auto"
    """ipc joins GPUs of one host, nccl joins GPUs of any hosts, and host goes through main memory."""
    timeout_s: Annotated[float, Field(gt=0)] = 30.0
    """Seconds that one transfer may take."""
    local_prefill_below: Annotated[int, Field(ge=0)] = 0
    """A decode replica prefills a prompt itself if it lacks fewer than this many of its tokens."""
    min_bandwidth_gbps: Annotated[float, Field(gt=0)] | None = None
    """The least gigabits a second that a path must show at start. By default any will do."""


class ModelSpec(Section):
    """A served model. It has `workers`, or `prefill` and `decode`, or neither, which means one worker."""

    name: Text
    """What clients send as `model`."""
    checkpoint: Text
    """A Hugging Face Hub id, or a folder or a bundle, relative to this file."""
    revision: Text | None = None
    """A branch, tag or commit of a Hub model."""
    aliases: tuple[Text, ...] = ()
    """Other names that clients may send, such as those that a program has built in."""
    task: Literal["auto", "generate", "embed", "rerank", "transcribe"] = "auto"
    """What a decoder is served for. auto goes by the checkpoint's files."""
    images: bool = True
    """Whether a model that can take images does. Without them its tower is not loaded."""
    max_image_tokens: Annotated[int, Field(ge=1, le=16_384)] = DEFAULT_IMAGE_TOKENS
    """An image that would take more tokens is scaled down, as far as the model allows."""
    config_overrides: dict[str, JsonValue] = Field(default={})
    """Keys to lay over the checkpoint's config.json. null removes one."""
    weights: Literal["checkpoint", "random"] = "checkpoint"
    """Random weights are made from config.json alone, for benchmarks and sizing."""
    device: Literal["auto", "cuda", "cpu"] = "auto"
    """auto takes GPUs where there are any."""
    dtype: DType | None = None
    """GPUs compute in bfloat16 or float16, by default as the checkpoint is stored. CPUs compute in float32."""
    quantization: Quantization | None = None
    """fp8 computes a decoder's layers in FP8 on GPUs, and none in dtype. By default, as they are stored."""
    max_seq_len: Annotated[int, Field(ge=2)] | None = None
    """The most tokens in a prompt and its answer together. By default the model's limit, or what the cache holds."""
    gpu_memory_fraction: Annotated[float, Field(gt=0, le=1)] = ReplicaSettings.gpu_memory_fraction
    """How much of its share of a GPU a rank may fill."""
    tensorrt_only: bool = False
    """Use TensorRT for every dense operation that it can express, even where other kernels are faster."""
    symmetric_memory: bool = False
    """Try NCCL's symmetric memory at start, and use it for small all-reduces if it is correct and faster."""
    chat_template: Text | None = None
    """A Jinja file, relative to this file, to use in place of the checkpoint's chat template."""
    tool_parser: ToolParser = "auto"
    """How the model writes tool calls. auto tells it from the chat template."""
    reasoning_parser: ReasoningParser = "auto"
    """The tags around the model's reasoning. auto tells them from the chat template; none leaves it in the answer."""
    chat_template_kwargs: TemplateDefaults = Field(default={})
    """Variables for the chat template, unless a request sets them."""
    generation_defaults: GenerationDefaults = GenerationDefaults()
    adapters: tuple[AdapterSpec, ...] = ()
    lora: LoraSpec | None = None
    """By default all the adapters are loaded at start, and a change to them is a new version."""
    speculation: Speculation | None = None
    """Off by default."""
    kv_cache: KvCache = KvCache()
    workers: Pool | None = None
    """Replicas that do both prefill and decode."""
    prefill: Pool | None = None
    """Replicas that compute prompts, and hand their KV blocks to a decode replica."""
    decode: Pool | None = Field(None, validate_default=True)
    """Replicas that generate answers."""
    transfer: Transfer = Transfer()

    @field_validator("decode")
    @classmethod
    def _pools_go_together(cls, decode: Pool | None, info: ValidationInfo) -> Pool | None:
        if info.data.get("workers") and (decode or info.data.get("prefill")):
            raise ValueError("A model has workers, or prefill and decode, but not both. Remove one or the other.")
        if "prefill" in info.data and (info.data["prefill"] is None) != (decode is None):
            missing = "prefill" if decode else "decode"
            raise ValueError(f"prefill and decode go together. Add a {missing} pool, or use workers for both jobs.")
        return decode

    @field_validator("transfer")
    @classmethod
    def _has_pools_to_join(cls, transfer: Transfer, info: ValidationInfo) -> Transfer:
        if transfer != Transfer() and all(key in info.data and not info.data[key] for key in ("prefill", "decode")):
            raise ValueError("Nothing is transferred without prefill and decode pools. Add them, or remove transfer.")
        return transfer

    @property
    def chat_overrides(self) -> ChatOverrides:
        template = None if self.chat_template is None else Path(self.chat_template)
        variables = json.dumps(self.chat_template_kwargs)
        sampling = self.generation_defaults.model_dump_json(exclude_none=True)
        return ChatOverrides(template, self.tool_parser, self.reasoning_parser, variables, sampling)

    @property
    def _config_overrides_json(self) -> str:
        """The overrides as a Checkpoint takes them. The task and the images are among them, to reach every rank."""
        overrides = self.config_overrides | ({} if self.task == "auto" else {"shardline_task": self.task})
        if (image_tokens := self.max_image_tokens if self.images else 0) != DEFAULT_IMAGE_TOKENS:
            overrides[IMAGE_TOKENS_KEY] = image_tokens
        return json.dumps(overrides, sort_keys=True) if overrides else ""

    def open_checkpoint(self) -> Checkpoint:
        return replace(open_checkpoint(self.checkpoint, self.revision), config_overrides=self._config_overrides_json)

    def open_with_speculation(self) -> Checkpoint:
        """Returns the checkpoint with what speculation adds to every pool's cache: a draft head, and room in states."""
        return self.replica_settings(next(iter(self.pools())), "cpu").open_checkpoint()

    @property
    def adapter_names(self) -> tuple[str, ...]:
        return tuple(adapter.name for adapter in self.adapters)

    @property
    def served_adapters(self) -> dict[str, str | AdapterSettings]:
        """What a request tells a replica of each adapter: its name, or where to load it from."""
        return {adapter.name: adapter.settings if self.lora else adapter.name for adapter in self.adapters}

    @property
    def at_start(self) -> "ModelSpec":
        """The model without the adapters that are loaded while it serves, on which no version or replica depends."""
        return self.model_copy(update={"adapters": ()}) if self.lora else self

    @property
    def served_names(self) -> tuple[str, ...]:
        return (self.name, *self.aliases, *self.adapter_names)

    def pools(self) -> dict[Role, Pool]:
        if self.prefill and self.decode:
            return {"prefill": self.prefill, "decode": self.decode}
        return {"worker": self.workers or Pool()}

    def replica_settings(self, role: Role, device: Device) -> ReplicaSettings:
        pool, disk = self.pools()[role], self.kv_cache.disk
        settings = ReplicaSettings(
            checkpoint=self.checkpoint,
            device=device,
            revision=self.revision,
            config_overrides=self._config_overrides_json,
            random_weights=self.weights == "random",
            transfers_kv=role != "worker",
            dtype=self.dtype,
            quantization=self.quantization,
            kv_dtype="fp8" if self.kv_cache.dtype == "fp8" else None,
            layout=pool.layout,
            gpus_per_rank=pool.gpus_per_rank,
            gpu_memory_fraction=self.gpu_memory_fraction,
            tensorrt_only=self.tensorrt_only,
            symmetric_memory=self.symmetric_memory,
            max_seq_len=self.max_seq_len,
            block_size=self.kv_cache.block_size,
            max_kv_tokens=self.kv_cache.max_tokens,
            prefix_cache=self.kv_cache.prefix_cache,
            host_cache_bytes=math.ceil(self.kv_cache.host_gb * 1e9),
            disk_cache_path=disk.path if disk else None,
            disk_cache_bytes=math.ceil(disk.gb * 1e9) if disk else 0,
            max_running=pool.max_running,
            max_step_tokens=pool.max_step_tokens,
            adapters=tuple(adapter.settings for adapter in self.at_start.adapters),
            lora=LoraSettings(**dict(self.lora)) if self.lora else None,
            speculation=self.speculation.settings(only_prefills=role == "prefill") if self.speculation else None,
            decode_guesses=self.speculation.max_guesses if self.speculation and role == "prefill" else 0,
        )
        if self.generation_defaults.has_penalties:  # Nearly every request then needs a penalty row.
            return replace(settings, max_penalized=settings.running_limit)
        return settings


class Limits(Section):
    """How much clients may ask of the gateways."""

    header_bytes: Count = 32 * 2**10
    """The size of a request's URL and headers together."""
    body_bytes: Count = 16 * 2**20
    """The size of a request's body."""
    receiving_bytes: Count = 64 * 2**20
    """The size of all bodies that a gateway has not yet tokenized. Beyond it, the largest is refused."""
    receive_s: Annotated[float, Field(gt=0)] = 120.0
    """How long a request's body may take to arrive."""
    idle_s: Annotated[float, Field(gt=0)] = 90.0
    """How long a connection may take to send its next request's headers, or may read nothing of a response."""
    idle_connections: Count = 8192
    """A gateway's connections that have yet to send a whole request. Beyond it, the oldest is closed."""
    json_items: Count = 2**18
    """Strings, arrays and objects in a body."""
    json_depth: Annotated[int, Field(ge=1, le=256)] = 64
    """Levels of nesting in a body."""
    n: Annotated[int, Field(ge=1, le=2048)] = 128
    """Choices for one prompt."""
    answer_tokens: Count = 2**24
    """Tokens in all the choices of an answer, with those that are echoed."""
    answer_logprobs: Count = 2**21
    """Log-probabilities in an answer: choices times tokens times one more than the alternatives."""
    tokenize_tokens: Count = 2**18
    """Tokens in a text that is only tokenized, counted or detokenized, unless the model's context is longer."""
    batch_bytes: Count = 384 * 2**20
    """A gateway's estimated memory for echoes, and for each prompt and choice but the first of a request."""
    images: Annotated[int, Field(ge=1, le=MAX_PICTURES)] = 100
    """Images in a request."""
    image_bytes: Count = 16 * 2**20
    """The size of an image's file. Those of a request together may have `body_bytes`."""
    image_pixels: Annotated[int, Field(ge=1, le=2**27)] = 2**26
    """Pixels in an image, before it is scaled."""
    request_pixels: Count = 2**29
    """Pixels in the images of a request together."""
    image_fetch_s: Annotated[float, Field(gt=0)] = 10.0
    """How long fetching an image from one of `image_hosts` may take."""
    held_image_bytes: Count = 4 * 2**30
    """A gateway's memory for the scaled images of the requests under way. Once it is full, more get a 429."""
    audio_bytes: Count = 256 * 2**20
    """The size of a body with a recording, in place of `body_bytes`."""
    audio_s: Annotated[float, Field(gt=0)] = 3 * 3600.0
    """The length of a recording."""
    held_audio_bytes: Count = 4 * 2**30
    """A gateway's memory for the recordings under way, as files and decoded. Once it is full, more get a 429."""
    stop_strings: Count = 64
    """Stop strings in a request, and likewise its stop token ids."""
    stop_characters: Count = 2**14
    """The length of a request's stop strings together."""
    schema_bytes: Count = 256 * 2**10
    """The size of an enforced schema or grammar, or of the enforced tools' schemas together."""
    stored_bytes: Annotated[int, Field(ge=0)] = 256 * 2**20
    """The size of all stored responses, which the head of the cluster keeps in memory. With 0 none is stored."""
    stored_responses: Count = 8192
    """The number of stored responses."""
    stored_s: Annotated[float, Field(gt=0)] = 86400.0
    """How long a response stays stored."""
    waiting_requests: Count = 4096
    """Requests of one model that have no token yet, each counted once. The gateways have even shares."""
    request_timeout_s: Annotated[float, Field(gt=0)] | None = None
    """How long an answer may take, waiting included. By default, as long as its client waits."""
    drain_s: Annotated[float, Field(ge=1)] = 25.0
    """How long a gateway that is told to stop may go on with the requests that it has."""


class GatewayConfig(Section):
    """The keys of a topology that concern the gateways."""

    version: Annotated[Literal[1], BeforeValidator(as_number)]
    """The version of this file format."""
    gateways: Count = 1
    """Processes that answer HTTP requests."""
    unknown_parameters: UnknownParameters = "ignore"
    """What becomes of a request with fields that would have no effect. ignore names them in a response header."""
    limits: Limits = Limits()
    request_log: Text | None = None
    """A file, relative to this one, that gets a line of JSON for each request. By default, the gateways' own logs."""
    cors_origins: tuple[WebOrigin, ...] = ()
    """The sites whose pages a browser lets call the server, such as http://localhost:3000, or * for all."""
    image_hosts: tuple[WebHost, ...] = ()
    """The hosts from which the gateways fetch images by URL, each with its port if URLs give one. By default none."""
    tenants: tuple[TenantSpec, ...] = ()
    """With any, every request needs the key of one, or a key of the whole server."""

    @field_validator("tenants")
    @classmethod
    def _names_differ(cls, tenants: tuple[TenantSpec, ...]) -> tuple[TenantSpec, ...]:
        for name, count in Counter(tenant.name for tenant in tenants).items():
            if count > 1:
                raise ValueError(f"Two tenants are named '{name}'. Rename one, or give one tenant both keys.")
        return tenants

    @property
    def waiting_per_gateway(self) -> int:
        return math.ceil(self.limits.waiting_requests / self.gateways)


class Topology(GatewayConfig):
    """The models that Shardline serves behind one endpoint."""

    models: Annotated[tuple[ModelSpec, ...], Field(min_length=1)]

    @property
    def gateway_config(self) -> GatewayConfig:
        return GatewayConfig(**{key: getattr(self, key) for key in GatewayConfig.model_fields})
