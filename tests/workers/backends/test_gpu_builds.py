"""What can be shown of the GPU backend without a GPU: its kernels compile, and its plans build."""

import json
import os
import subprocess
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from shardline.models.checkpoint.checkpoint import Checkpoint
from shardline.models.nn.decoder import Decoder
from shardline.models.sharding import Layout, ModelShard
from shardline.workers.backends.cuda.autotune import EVERY_SIZE
from shardline.workers.backends.cuda.executor import assign_buffers
from shardline.workers.backends.cuda.graph.launch import Target
from shardline.workers.backends.cuda.kernel_table import select_kernels
from shardline.workers.backends.cuda.programs import programs_of
from shardline.workers.backends.cuda.runtime import cublaslt
from shardline.workers.backends.cuda.runtime.disk_cache import CacheEntry
from shardline.workers.backends.cuda.runtime.nvrtc import KERNELS
from shardline.workers.backends.cuda.tensorrt.api import build_plan
from shardline.workers.settings import ReplicaSettings
from tests.support.checkpoints.decoders import decoder_of
from tests.support.checkpoints.families import FAMILIES
from tests.support.checkpoints.row_operations import every_row_operation
from tests.support.checkpoints.shapes import shard_of

ROOT = Path(__file__).parents[3]
ON_GPU = ReplicaSettings("", "cuda")
LLAMA_8B = Checkpoint(ROOT / "benchmarks" / "llama-3.1-8b").config
# Run without `placement`, so that the one folder given is the only place where CUDA's packages are looked for.
COMPILE = """
import site, sys
site.getsitepackages = lambda *_: [sys.argv[1]]
from cuda.bindings import nvrtc
from cuda.pathfinder import find_nvidia_header_directory
from shardline.workers.backends.cuda.runtime.nvrtc import compile_kernels
from tests.support.checkpoints.decoders import sources_for_every_kernel, sources_of_other_files

print(nvrtc.nvrtcVersion()[1], find_nvidia_header_directory("cudart"))
wanted = list(sources_for_every_kernel())
if nvrtc.nvrtcVersion()[1] == 12:
    wanted.append((90, sources_of_other_files({source.file for _, sources in wanted for source in sources})))
for capability, sources in wanted:
    cubins = compile_kernels(sources, capability)
    assert all(cubin.startswith(b"\\x7fELF") and b"_signature" in cubin for cubin in cubins.values())
    print(*(source.file for source in cubins))
"""


@pytest.mark.parametrize("cuda", [12, 13])
def test_every_kernel_compiles_with_the_pip_packages_alone(cuda, tmp_path):
    """To save time, only the older compiler gets the kernels of the rarer layers. The GPU's tests run the newer."""
    installed = sysconfig.get_path("purelib")
    packages = str(Path(sys.prefix) / "cuda12") if cuda == 12 else installed
    env = {"XDG_CACHE_HOME": str(tmp_path), "PYTHONPATH": os.pathsep.join([packages, str(ROOT / ".src"), installed])}
    done = subprocess.run(
        [sys.executable, "-S", "-c", COMPILE, packages], env=env, cwd=ROOT, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    first, *compiled = done.stdout.splitlines()
    assert first.startswith(f"{cuda} {packages}")
    if cuda == 12:
        assert set(" ".join(compiled).split()) == {str(path.relative_to(KERNELS)) for path in KERNELS.glob("*/*.cu")}


def build_all(wanted):
    with ThreadPoolExecutor(2) as pool:
        return list(pool.map(lambda each: len(build_plan(*each, gpu_name=None)), wanted))


def dense_subgraphs(decoder, settings=ON_GPU):
    programs = programs_of(settings, decoder).bucketed
    return {subgraph for each in programs for subgraph in each.program.subgraphs if subgraph.is_dense}


def test_every_plan_of_the_default_model_builds(smol):
    programs = programs_of(ON_GPU, decoder := Decoder(ModelShard.whole(smol.config)))
    selection = select_kernels(programs.bucketed, Target(decoder.shard, ON_GPU, 90), EVERY_SIZE)
    assert min(build_all([(*key, "bfloat16") for key in selection.engines])) > 0


def test_plans_build_for_every_rank_and_hold_no_weights():
    shards = [ModelShard.of(LLAMA_8B, rank) for layout in (Layout(), Layout(3, 2)) for rank in layout.ranks()]
    subgraphs = set().union(*map(dense_subgraphs, [*map(Decoder, shards), decoder_of("biases")]))
    assert max(build_all([(each, 128, "float16") for each in subgraphs])) < 1 << 20


@pytest.mark.parametrize(("tp", "dtype"), [(1, "bfloat16"), (2, "float16")])
def test_fp8_plans_build(tp, dtype):
    subgraphs = dense_subgraphs(decoder_of("biases", tp), replace(ON_GPU, quantization="fp8"))
    assert min(build_all([(each, 64, dtype) for each in subgraphs])) > 0


def test_the_plans_of_every_row_wise_operation_build():
    assert min(build_all([(every_row_operation(48, "bfloat16"), 4, "bfloat16")])) > 0


def test_the_gpu_extra_brings_cublas():
    assert cublaslt.library().cublasLtGetVersion() >= 120_000


@pytest.fixture(scope="module")
def configs(tmp_path_factory):
    folders = {name: tmp_path_factory.mktemp(name) for name in FAMILIES}
    for name, (architecture, settings) in FAMILIES.items():
        (folders[name] / "config.json").write_text(json.dumps({"architectures": [architecture], **settings}))
    return {name: Checkpoint(folder).config for name, folder in folders.items()}


@pytest.mark.parametrize(("tp", "dtype", "bucket"), [(1, "bfloat16", 4096), (2, "float16", 1)])
def test_the_plans_of_every_family_and_of_adapters_build(configs, tp, dtype, bucket):
    families = (Decoder(ModelShard.of(each, Layout(tp).ranks()[0])) for each in configs.values())
    subgraphs = set().union(*map(dense_subgraphs, [decoder_of("adapters", tp), *families]))
    assert min(build_all([(each, bucket, dtype) for each in subgraphs])) > 0


def test_layers_share_their_adapters_launches_and_the_base_models_steps_have_none():
    programs = programs_of(ON_GPU, decoder_of("adapters"))
    calls = [call for call in programs.adapted.forward.program.calls if call.subgraph.operations[0].name == "lora"]
    assert (len(calls), len({call.subgraph for call in calls})) == (15, 4)
    assert programs.base == programs_of(ON_GPU, decoder_of("llama")).base


@pytest.mark.parametrize("tp", [1, 2])
def test_more_layers_need_no_more_engines(tp):
    assert dense_subgraphs(decoder_of("llama", tp)) == dense_subgraphs(decoder_of("llama", tp, num_layers=32))


@pytest.mark.parametrize("rank", range(4))
def test_a_buffer_is_never_reused_while_its_value_is_needed(rank):
    program = programs_of(ON_GPU, Decoder(shard_of(2, 2, rank, num_layers=8))).base.forward.program
    addresses = iter(range(100))
    buffers = assign_buffers(program, lambda width: next(addresses))
    holds = {buffers[value]: value for value in program.inputs}
    for call in program.calls:
        holds |= {buffers[value]: value for value in call.outputs}
        assert all(holds[buffers[value]] == value for value in call.inputs)
    assert all(holds[buffers[value]] == value for value in program.outputs)
    assert len(holds) < 8


def test_the_last_layers_mlp_runs_on_the_sampled_rows_alone():
    decoder = Decoder(ModelShard.whole(LLAMA_8B))
    forward, head = (each.program for each in programs_of(ON_GPU, decoder).bucketed)
    assert forward.calls[-1].subgraph.operations[0].name == "attention"
    assert forward.outputs == head.inputs
    assert {*decoder.blocks[-1].mlp.weights(), decoder.head} < set(head.weights.values())


def test_a_damaged_cache_file_is_made_again(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    entry, content = CacheEntry("plans", "key", 1), np.random.default_rng(0).bytes(100)
    assert entry.read_or_make(lambda: content) == entry.read_or_make(lambda: b"made twice") == content
    assert CacheEntry("plans", "key", 2).read() is None
    entry.path.write_bytes(entry.path.read_bytes()[:-1])
    assert entry.read_or_make(lambda: b"again") == entry.read() == b"again"
