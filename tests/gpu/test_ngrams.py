"""An n-gram table's look-up and convolution against NumPy, and where the table lies."""

import ctypes
from dataclasses import replace

import numpy as np
import pytest

from shardline.models.checkpoint.reader import WeightReader
from shardline.models.nn.decoder import Decoder
from shardline.models.quantization.policy import formats_on_gpu
from shardline.models.sharding import ModelShard
from shardline.workers.backends.cuda.graph.launch import LaunchContext
from shardline.workers.backends.cuda.programs import programs_of
from shardline.workers.backends.cuda.runtime import driver
from shardline.workers.backends.cuda.self_check import step
from shardline.workers.backends.cuda.self_check.ngrams import CHECKS
from shardline.workers.backends.cuda.weights import load_weights
from shardline.workers.settings import ReplicaSettings
from tests.support.checkpoints.decoders import ROW_VARIANTS
from tests.support.checkpoints.recent_families import write_recent_family
from tests.support.checkpoints.shapes import shard_of

[TABLE] = ROW_VARIANTS["streams"]["ngram_tables"]


@pytest.mark.parametrize(
    ("changes", "tp", "options", "max_guesses"),
    [
        ({}, 1, {}, 0),
        ({}, 1, {}, 15),
        ({"head_size": 160, "head_rows": (7,) * 16, "num_rows": 128}, 2, {"quantization": "fp8"}, 1),
        ({"multipliers": (3, 5, 2**43 + 1, 9), "head_rows": (7,) * 6, "conv_size": 2}, 1, {"dtype": "float16"}, 3),
    ],
)
def test_runs_of_any_length_read_and_leave_the_right_states(stream, changes, tp, options, max_guesses):
    """Runs are shorter than a state, as long, and longer. The last rank of two has the later columns."""
    of_model = {"ngram_tables": (replace(TABLE, **changes),), "max_guesses": max_guesses}
    shard = shard_of(tp, rank=tp - 1, **ROW_VARIANTS["streams"] | of_model)
    settings = ReplicaSettings("", "cuda", max_running=5, max_step_tokens=step.BUCKET, max_seq_len=256, **options)
    trial, checked = step.StepTrial(LaunchContext(stream, shard, settings)), []
    for subgraph in programs_of(settings, Decoder(shard)).base.forward.program.subgraphs:
        if check := CHECKS.get((operation := subgraph.operations[0]).name):
            check(trial, operation)
            checked.append(operation.name)
    assert checked == ["embed_ngrams", "dilated_conv"]


@pytest.mark.parametrize(("quantization", "tolerance"), [(None, 0.004), ("fp8", 0.07)])
def test_a_checkpoints_table_is_loaded_into_host_memory(stream, tmp_path, monkeypatch, quantization, tolerance):
    monkeypatch.setattr(driver, "LEAST_REGISTERED_BYTES", 1)  # It is pinned as a real one would be.
    settings = ReplicaSettings(str(write_recent_family(tmp_path, "qwen4-moe")), "cuda", quantization=quantization)
    decoder = Decoder(ModelShard.whole(settings.open_checkpoint().config))
    table, reader = decoder.blocks[0].ngrams.table, WeightReader(settings.open_checkpoint(), decoder)
    format = formats_on_gpu(decoder, "bfloat16", quantization)[table]
    [at] = load_weights(LaunchContext(stream, decoder.shard, settings), {table: format}, reader).values()
    parts = {
        role: np.frombuffer(ctypes.string_at(at[role], spec.num_bytes), spec.dtype).reshape(spec.shape)
        for role, spec in format.parts(table.shape(decoder.shard)).items()
    }
    found = format.dequantize(parts).astype(np.float32)
    np.testing.assert_allclose(found, reader.read(table, "float32"), rtol=tolerance, atol=1e-4)
