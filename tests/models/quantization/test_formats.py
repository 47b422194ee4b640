"""Each quantised format gives what the plain checkpoint of its values gives."""

import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch

from shardline.cluster.commands.build_bundle import build_bundle
from shardline.cluster.topology.spec import ModelSpec
from shardline.models.checkpoint.checkpoint import Checkpoint
from shardline.models.checkpoint.pieces import Piece
from shardline.models.checkpoint.reader import weight_files
from shardline.models.errors import InputError
from shardline.models.quantization.formats import FP8_PER_ROW, NVFP4, Dense, PartSpec
from shardline.models.quantization.gpu_formats import Gpu4Bit
from shardline.models.quantization.policy import formats_on_gpu
from shardline.models.sharding import Layout
from shardline.workers.settings import AdapterSettings, ReplicaSettings
from tests.support.checkpoints.families import load_adapted, write_adapter, write_family
from tests.support.checkpoints.quantized import FORMATS, write_quantized
from tests.support.checkpoints.saved import edit_json, open_rank
from tests.support.checkpoints.text import write_sentencepiece
from tests.support.engine.in_process import logits_behind, request
from tests.support.engine.threads import threaded_replica
from tests.support.reference import transformers as reference

DOWN = "model.layers.1.mlp.down_proj"
# Only the first layer has experts. Most sides end in a short block of 128, and a tp of 2 cuts groups.
SIZES = {"hidden_size": 192, "intermediate_size": 320, "moe_intermediate_size": 64, "vocab_size": 328}


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    counts = {"num_hidden_layers": 2, "num_experts": 3, "num_experts_per_tok": 2, "head_dim": 16}
    return write_family(tmp_path_factory.mktemp("original"), "qwen3-moe", **SIZES, **counts)


@pytest.fixture(scope="module", params=FORMATS)
def pair(request, original, tmp_path_factory):
    return write_quantized(original, tmp_path_factory.mktemp("pair"), request.param)


def assert_logits_match(model, folder, tp, adapters=()):
    asked = replace(request(range(30, 50), 2), adapter=adapters[0].name if adapters else None)
    settings = ReplicaSettings(
        str(folder), "cpu", layout=Layout(tp), adapters=adapters, cpu_threads=1, max_kv_tokens=512
    )
    with threaded_replica(settings) as driver:
        recorded = driver.record_logits()
        [answer] = driver.ask([asked])
    expected = reference.logits_for(model, asked, answer)
    np.testing.assert_allclose(logits_behind(recorded, asked, answer), expected, atol=1e-3)


def test_logits_are_those_that_transformers_gives_for_the_dequantised_weights(pair):
    model = reference.load_model(pair[1].folder)
    for tp in (1, 2):
        assert_logits_match(model, pair[0].folder, tp)


def test_ranks_whose_slices_cut_groups_read_the_same_values_and_digests(pair):
    digests = open_rank(pair[0].folder)[2]
    for layout, rank in ((Layout(3), 1), (Layout(3), 2), (Layout(2, 2, expert_parallel=True), 1)):
        (decoder, reader, own), (_, plain, _) = (open_rank(each.folder, layout, rank) for each in pair)
        assert own.items() <= digests.items()
        for weight in decoder.weights():
            np.testing.assert_allclose(reader.read(weight, "float32"), plain.read(weight, "float32"), rtol=1e-6)


def test_parts_lie_as_their_format_says(pair):
    decoder, reader, _ = open_rank(pair[0].folder)
    quantized = [each for each in decoder.weights() if len(each.sources) == 1 and reader.quantized_format(each)]
    assert quantized
    for weight in quantized:
        read = reader.read_parts(Piece.whole(decoder.shard, weight))
        parts = {role: PartSpec(part.shape, part.dtype) for role, part in read.items()}
        assert parts == reader.quantized_format(weight).parts(weight.shape(decoder.shard))


def test_a_gpu_keeps_each_layer_of_a_mixed_checkpoint_in_its_own_format(tmp_path):
    original = reference.write_llama(tmp_path / "llama", num_hidden_layers=1, intermediate_size=64, head_dim=8)
    checkpoint, _ = write_quantized(original, tmp_path, "mixed modelopt")
    decoder, reader, _ = open_rank(checkpoint.folder)
    formats = formats_on_gpu(decoder, "bfloat16", None, reader.quantized_format)
    assert set(formats.values()) == {Dense("bfloat16"), FP8_PER_ROW, Gpu4Bit(NVFP4)}
    assert {reader.quantized_format(each) for each in formats if formats[each] == FP8_PER_ROW} == {FP8_PER_ROW}
    assert "stored in FP8 and NVFP4. A decoder on a GPU can keep them so" in checkpoint.notes[0]


def test_a_bundle_keeps_the_format_and_takes_an_adapter(original, tmp_path):
    quantized, plain = write_quantized(original, tmp_path, "gptq with act-order")
    shutil.copy(write_sentencepiece(tmp_path / "text").folder / "tokenizer.json", quantized.folder)
    said = []
    build_bundle(
        ModelSpec(name="a", checkpoint=str(quantized.folder), device="cpu"), tmp_path / "bundle", True, said.append
    )
    assert "The weights are INT4 already, and are copied as they are." in said
    assert open_rank(tmp_path / "bundle")[2] == open_rank(quantized.folder)[2]
    adapter = write_adapter(tmp_path / "adapter", plain.folder, target_modules=["q_proj", "o_proj"])
    adapters = (AdapterSettings("tuned", str(adapter)),)
    assert_logits_match(load_adapted(plain.folder, adapter), tmp_path / "bundle", 2, adapters)


def test_a_node_downloads_the_files_of_all_of_a_weights_tensors(pair, tmp_path):
    for path in pair[0].folder.glob("*.json"):
        (tmp_path / path.name).write_bytes(path.read_bytes())
    assert weight_files(Checkpoint(tmp_path), {"lm_head.weight"}) == ["scales.safetensors", "weights.safetensors"]


def test_a_quantised_head_counts_beside_a_tied_embedding(original, tmp_path):
    quantized, plain = write_quantized(original, tmp_path, "awq")
    edit_json(quantized.folder / "config.json", lambda config: config.update(tie_word_embeddings=True))
    assert_logits_match(reference.load_model(plain.folder), quantized.folder, 1)


def changed(name, change):
    return lambda tensors: tensors.update({f"{DOWN}.{name}": change(tensors.get(f"{DOWN}.{name}")).contiguous()})


def without(name):
    return lambda tensors: tensors.pop(f"{DOWN}.{name}")


@pytest.mark.parametrize(
    ("format", "name"),
    [
        ("block fp8", "weight_scale_inv"),
        ("awq", "qzeros"),
        ("gptq with act-order", "g_idx"),
        ("nvfp4", "weight_global_scale"),
    ],
)
def test_digests_show_a_change_in_any_of_a_weights_tensors(original, tmp_path, monkeypatch, format, name):
    monkeypatch.setattr("shardline.models.checkpoint.reader.DIGEST_BYTES", 100)  # AWQ's zero points are then sampled.
    one, _ = write_quantized(original, tmp_path / "one", format)
    other, _ = write_quantized(original, tmp_path / "other", format, changed(name, lambda each: each + 1))
    assert dict(open_rank(one.folder)[2].items() ^ open_rank(other.folder)[2].items()).keys() == {f"{DOWN}.weight"}


@pytest.mark.parametrize(
    ("format", "change", "message"),
    [
        ("block fp8", without("weight_scale_inv"), "weight_scale_inv is missing"),
        ("block fp8", changed("weight_scale_inv", torch.t), r"weight_scale_inv has shape \(3, 2\), not \(2, 3\)"),
        ("awq", without("scales"), "scales is missing"),
        ("awq", changed("qzeros", lambda each: each[1:]), r"qzeros has shape \(9, 24\), not \(10, 24\)"),
        ("awq", changed("weight", lambda _: torch.zeros(192, 320)), "weight is left over, as .* is in INT4"),
        ("awq", changed("g_idx", lambda _: torch.zeros(320)), "g_idx is left over"),
        ("gptq with act-order", without("g_idx"), "g_idx is missing"),
        ("gptq with act-order", changed("g_idx", lambda each: each + 1), "g_idx does not match"),
        ("gptq_v2 by channel", changed("g_idx", lambda each: each + 1), "g_idx does not match"),
        ("int4 with zero points", without("weight_zero_point"), "weight_zero_point is missing"),
        ("mxfp4", changed("weight_scale", torch.Tensor.float), "weight_scale is stored as F32"),
        ("modelopt nvfp4", without("weight_scale_2"), "weight_scale_2 is missing"),
    ],
)
def test_a_tensor_that_does_not_fit_is_named(original, tmp_path, format, change, message):
    checkpoint, _ = write_quantized(original, tmp_path, format, change)
    with pytest.raises(InputError, match=f"{DOWN}.{message}"):
        decoder, reader, _ = open_rank(checkpoint.folder)
        for weight in decoder.weights():
            reader.read(weight, "float32")
