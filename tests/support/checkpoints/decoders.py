"""Decoders that exist only as shapes, and that between them use every kind of dense operation."""

import json
from dataclasses import replace
from pathlib import Path

from shardline.models.layer_configs import Experts, Latent, NgramTable, Streams, Window
from shardline.models.nn.decoder import Decoder
from shardline.models.nn.lora import Lora
from shardline.models.nn.ops import Projection
from shardline.models.quantization.formats import NVFP4, Int4
from shardline.models.quantization.gpu_formats import Gpu4Bit, GpuFp8Block
from shardline.models.sharding import Layout
from shardline.workers.backends.cuda.graph.ir import Operation, Parameter, Value, cut
from shardline.workers.backends.cuda.graph.launch import Target
from shardline.workers.backends.cuda.kernel_table import lower, select_kernels
from shardline.workers.backends.cuda.kernels.sampling.launch import Sampler
from shardline.workers.backends.cuda.programs import programs_of
from shardline.workers.backends.cuda.speculation.lookup import LookupDrafter
from shardline.workers.backends.cuda.speculation.passes import DraftLogits, DraftPasses
from shardline.workers.backends.cuda.speculation.shift import TokenShift
from shardline.workers.backends.cuda.speculation.verifier import Verifier
from shardline.workers.loading import networks_of
from shardline.workers.settings import ReplicaSettings, SpeculationSettings
from tests.support.checkpoints.shapes import shard_of

BENCHMARKS = Path(__file__).parents[3] / "benchmarks"
BIASES = {"qkv_bias": True, "output_bias": True, "mlp_bias": True}
VARIANTS = {
    "llama": {},
    "biases": BIASES,
    "gemma": {"architecture": "Gemma3ForCausalLM", "activation": "gelu_tanh", "embedding_scale": 8.0},
    "gpt2": {"architecture": "GPT2LMHeadModel", "activation": "gelu", "norm": "layer", "rope": None, **BIASES},
    "experts": {"architecture": "MixtralForCausalLM", "experts": Experts(8, 2, 64, (0, 1, 2))},
    "adapters": {},
    "gemma-adapters": {"architecture": "Gemma3ForCausalLM", "activation": "gelu_tanh", **BIASES},
}
GEMMA4 = {"architecture": "Gemma4ForCausalLM", "activation": "gelu_tanh", "scales_layers": True, "logit_cap": 3.0}
ROW_VARIANTS = {
    "per-layer inputs": GEMMA4 | {"per_layer_embedding_size": 16},
    "experts beside an MLP": GEMMA4 | {"experts": Experts(8, 2, 64, (0, 1, 2), beside_mlp=True)},
    "streams": {
        "architecture": "Qwen4MoeForCausalLM",
        "streams": Streams(3, 16),
        "experts": Experts(8, 2, 64, (0, 1, 2), shared_size=96, gates_shared=True),
        "ngram_tables": (NgramTable(1, (3, 5, 7), (11, 13, 17, 19), 64, 2, 16, 4, 2),),
    },
}
"""These have long chains of row-wise operations."""


def decoder_of(variant, tp=1, **changes):
    """A variant with adapters has two of them on every projection."""
    shard = shard_of(tp, **(VARIANTS | ROW_VARIANTS)[variant] | changes)
    names = [source.name for weight in Decoder(shard).weights() for source in weight.sources]
    return Decoder(shard, Lora([dict.fromkeys(names, 4), dict.fromkeys(names, 9)]) if "adapters" in variant else None)


def sources_for_every_kernel():
    """Yields compute capabilities, each with kernel sources. Between them they take every branch of a preprocessor."""
    windowed, in_fp8 = {"window": Window(64, (0,))}, {"kv_dtype": "fp8", "quantization": "fp8"}
    for decoder, capability, sizes, options, folders in [
        (decoder_of("llama", num_heads=32, num_kv_heads=8, head_size=128), 90, (1, 128), {}, ""),
        (decoder_of("gpt2", 2, num_heads=9, num_kv_heads=3), 80, (32, 64), {"dtype": "float16"}, ""),
        (decoder_of("gemma-adapters", head_size=256, **windowed), 89, (16, 64), {"quantization": "fp8"}, ""),
        (decoder_of("experts", head_size=128, **windowed), 90, (1, 8, 64), in_fp8, ("attention", "moe")),
        (decoder_of("experts", head_size=96), 89, (64,), {"kv_dtype": "fp8", "dtype": "float16"}, ("attention", "moe")),
        (decoder_of("llama", head_size=128), 90, (4,), {"speculation": SpeculationSettings()}, "attention/decode"),
        (decoder_of("streams"), 90, (1,), {}, "ngrams"),
        (decoder_of("llama"), 90, (32,), {"quantization": "fp8"}, "gemm"),
        (decoder_of("llama", hidden_size=1024, intermediate_size=1024), 90, (1,), {}, "gemm/gemv"),
    ]:
        target = Target(decoder.shard, settings := ReplicaSettings("", "cuda", **options), capability)
        forward = programs_of(settings, decoder).bucketed[-2]
        sources = select_kernels([replace(forward, buckets=sizes)], target, frozenset()).sources
        sources |= {
            *Sampler.sources(target),
            target.source("attention/mark.cu"),
            target.source("memory/memory.cu"),
            target.shaped_source("memory/kv_copy.cu"),
        }
        yield capability, [source for source in sources if source.file.startswith(folders)]
    ordered = Gpu4Bit(Int4(128, "bfloat16", has_zeros=True, has_order=True))
    for capability, format, size in [(90, ordered, 16), (90, GpuFp8Block(128, 128), 128), (80, Gpu4Bit(NVFP4), 128)]:
        target = Target(shard_of(), ReplicaSettings("", "cuda"), capability)
        launches = packed_matmul(target, format, (256, 256), size)
        sources = {target.source("gemm/packing.cu"), *(source for each in launches for source in each.sources())}
        yield capability, [source for source in sources if source.file.startswith("gemm")]


def sources_of_other_files(covered):
    """Returns one source for Hopper of each kernel file that is not `covered`."""
    target = Target(shard_of(), ReplicaSettings("", "cuda"), 90)
    speculating = replace(target, settings=replace(target.settings, speculation=SpeculationSettings()))
    sources = [
        Verifier.source(speculating),
        LookupDrafter.source(speculating),
        TokenShift.source(speculating),
        DraftPasses.source(speculating, DraftLogits(509, 512), is_head=True),
        target.source("own_rows/copy.cu"),
        target.shaped_source("sampling/timestamps.cu"),
        target.shaped_source("encoder_decoder/biased_attention.cu", NUM_BUCKETS=32, FARTHEST=128),
    ]
    latent = Decoder(shard_of(architecture="DeepseekV3ForCausalLM", num_kv_heads=8, latent=Latent(64, 64, 16, 32)))
    networks = [(target.settings, latent)]
    for name, task in [
        ("qwen4-35b-a3b-fp8", ""),
        ("qwen3-vl-8b", ""),
        ("whisper-large-v3-turbo", ""),
        ("llama-3.2-3b", "embed"),
    ]:
        overrides = json.dumps({"shardline_task": task} if task else {})
        settings = ReplicaSettings(str(BENCHMARKS / name), "cuda", config_overrides=overrides, max_seq_len=256)
        networks += [(settings, each) for each in networks_of(settings.open_checkpoint(), Layout().ranks()[0])]
    for settings, network in networks:
        programs = [replace(each, buckets=each.buckets[-1:]) for each in programs_of(settings, network).bucketed]
        launches = select_kernels(programs, Target(network.shard, settings, 90), ()).launches
        sources += [source for launch in launches for source in launch.sources()]
    return list({source.file: source for source in sources if source.file not in covered}.values())


def packed_matmul(target, format, shape, num_tokens):
    """Returns the launches that multiply by one weight."""
    arguments = Value(0, shape[1]), Projection(Parameter(1, shape, format)), None
    operation = Operation("linear", arguments, Value(2, shape[0]))
    return lower(cut([operation], [operation.result]).subgraph, target, num_tokens).launches
