"""What can be shown of encoders on a GPU without one: their kernels compile, and their plans build."""

import pytest

from shardline.models.hub import open_checkpoint
from shardline.models.nn.encoder import Encoder, encoder_of
from shardline.models.sharding import Layout, ModelShard
from shardline.workers.backends.cuda.autotune import EVERY_SIZE
from shardline.workers.backends.cuda.graph.launch import Target
from shardline.workers.backends.cuda.kernel_table import select_kernels
from shardline.workers.backends.cuda.programs import programs_of
from shardline.workers.backends.cuda.runtime.nvrtc import compile_kernels
from shardline.workers.backends.cuda.tensorrt.api import build_plan
from shardline.workers.settings import ReplicaSettings
from tests.support.checkpoints.encoders import EMBEDDER, write_bare


@pytest.mark.parametrize(
    ("architecture", "head_size", "dtype", "capability", "files"),
    [("MPNetModel", 32, "bfloat16", 90, 2), ("Qwen3Model", 128, "float16", 80, 3)],
)
def test_the_kernels_compile(tmp_path, monkeypatch, architecture, head_size, dtype, capability, files):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    target = Target(
        ModelShard.whole(write_bare(tmp_path, architecture, hidden_size=3 * head_size).config),
        ReplicaSettings(str(tmp_path), "cuda", dtype=dtype),
        capability,
    )
    programs = programs_of(target.settings, encoder_of(target.shard))
    cubins = compile_kernels(select_kernels(programs.bucketed, target, EVERY_SIZE).sources, capability)
    assert [cubin[:4] for cubin in cubins.values()] == [b"\x7fELF"] * files


@pytest.mark.parametrize(("tp", "dtype", "bucket", "num_plans"), [(1, "bfloat16", -1, 3), (2, "float16", 0, 5)])
def test_layers_share_plans_that_build(tp, dtype, bucket, num_plans):
    encoder = Encoder(ModelShard.of(open_checkpoint(EMBEDDER).config, Layout(tp).ranks()[0]))
    forward = programs_of(ReplicaSettings(EMBEDDER, "cuda"), encoder).base.forward
    dense = (each for each in forward.program.subgraphs if each.is_dense)
    plans = [build_plan(each, forward.buckets[bucket], dtype, gpu_name=None) for each in dense]
    assert len(plans) == num_plans and all(0 < len(plan) < 1 << 20 for plan in plans)
