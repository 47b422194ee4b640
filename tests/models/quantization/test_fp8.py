"""FP8 checkpoints, against what torch makes of the same bytes."""

import shutil
from hashlib import blake2b

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file as load_arrays

from shardline.models.checkpoint.checkpoint import Checkpoint
from shardline.models.checkpoint.copying import copy_checkpoint
from shardline.models.checkpoint.pieces import Piece
from shardline.models.checkpoint.reader import WeightReader
from shardline.models.checkpoint.safetensors_file import read_header
from shardline.models.checkpoint.weight_files import INDEX_FILE
from shardline.models.errors import InputError
from shardline.models.nn.network import network_of
from shardline.models.quantization.formats import FP8_PER_ROW, PartSpec
from shardline.models.sharding import Layout, ModelShard
from tests.support.checkpoints.encoders import write_encoder
from tests.support.checkpoints.fp8 import FORMATS, load, quantise, save, widened_by_torch
from tests.support.checkpoints.recent_families import write_recent_family

SIZES = {"vocab_size": 96, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
SPECIAL_IDS = {"bos_token_id": 0, "eos_token_id": 0, "pad_token_id": 0}
GATED = {"intermediate_size": 48, "num_key_value_heads": 2}
# Plain, fused, transposed, and with experts and a router.
FAMILIES = {"llama": GATED, "phi3": GATED, "gpt2": {"n_positions": 16}, "mixtral": GATED | {"num_local_experts": 2}}
QUERY = "model.layers.0.self_attn.q_proj.weight"


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    folders = {family: tmp_path_factory.mktemp(family) for family in FAMILIES}
    for family, sizes in FAMILIES.items():
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **SIZES, **SPECIAL_IDS, **sizes))
        model.save_pretrained(folders[family])
    return folders


def reader_of(checkpoint, mapping=None):
    network = network_of(ModelShard.of(checkpoint.config, mapping or Layout().ranks()[0]))
    return WeightReader(checkpoint, network), network.weights()


def assert_same_on_every_rank(checkpoint, expected):
    for mapping in Layout(tp=3, pp=2).ranks():
        (reader, weights), (reference, _) = reader_of(checkpoint, mapping), reader_of(expected, mapping)
        for weight in weights:
            for dtype in ("float32", "bfloat16"):
                assert reader.read(weight, dtype).tobytes() == reference.read(weight, dtype).tobytes()


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("family", FAMILIES)
def test_every_rank_widens_its_slices_as_torch_does(originals, tmp_path, family, format):
    checkpoint = quantise(originals[family], tmp_path / "fp8", format)
    assert checkpoint.notes[0].startswith("The weights are stored in FP8.")
    assert_same_on_every_rank(checkpoint, widened_by_torch(checkpoint, tmp_path / "wide"))


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("family", ["llama", "phi3"])
def test_a_gpu_gets_the_stored_bytes_with_a_scale_for_each_row(originals, tmp_path, family, format):
    checkpoint = quantise(originals[family], tmp_path / "fp8", format)
    for mapping in Layout(tp=3).ranks():
        reader, weights = reader_of(checkpoint, mapping)
        held = list(filter(reader.quantized_format, weights))
        assert held
        for weight in held:
            expected = reader.read(weight, "float32")
            parts = reader.read_parts(Piece.whole(ModelShard.of(checkpoint.config, mapping), weight))
            assert {role: PartSpec(part.shape, part.dtype) for role, part in parts.items()} == FP8_PER_ROW.parts(
                expected.shape
            )
            assert (parts["data"].astype(np.float32) * parts["scale"] == expected).all()


@pytest.mark.parametrize("family", FAMILIES)
def test_quantising_rounds_the_layers_matrices_as_torch_does_and_keeps_the_rest(originals, tmp_path, family):
    copy_checkpoint(Checkpoint(originals[family]), tmp_path / "fp8", True, print)
    checkpoint, written = Checkpoint(tmp_path / "fp8"), load(tmp_path / "fp8")
    ignored = checkpoint.read_json("config.json")["quantization_config"]["ignore"]
    for name, tensor in load(originals[family]).items():
        if tensor.ndim == 2 and (".0." in name or ".1." in name) and not name.endswith("moe.gate.weight"):
            scale = tensor.abs().amax(1, keepdim=True) / 448
            torch.testing.assert_close(written[f"{name}_scale"], scale)
            assert torch.equal(written[name].float(), (tensor / scale).to(torch.float8_e4m3fn).float())
            assert name.removesuffix(".weight") not in ignored
        else:
            assert torch.equal(written[name], tensor)
            assert tensor.ndim == 1 or name.removesuffix(".weight") in ignored
    assert "lm_head" in ignored
    assert_same_on_every_rank(checkpoint, widened_by_torch(checkpoint, tmp_path / "wide"))


def test_quantising_keeps_ngram_tables_and_the_bias_by_position(tmp_path):
    for folder, table in (
        (write_recent_family(tmp_path / "qwen", "qwen4-exp"), ".ngram_embedding."),
        (write_encoder(tmp_path / "mpnet", "MPNetModel").folder, ".relative_attention_bias."),
    ):
        copy_checkpoint(Checkpoint(folder), folder / "fp8", True, print)
        dtypes = {name: tensor.dtype for name, tensor in load(folder / "fp8").items()}
        assert {dtype for name, dtype in dtypes.items() if table in name} == {torch.float32}
        assert torch.float8_e4m3fn in dtypes.values()


def test_quantising_refuses_stacked_experts_which_are_most_of_a_model(tmp_path):
    with pytest.raises(InputError, match=r"mlp.experts.\w+ holds all of a layer's experts"):
        copy_checkpoint(Checkpoint(write_recent_family(tmp_path, "gpt-oss")), tmp_path / "fp8", True, print)


def test_quantising_rewrites_the_index_and_refuses_what_is_not_finite(originals, tmp_path):
    config, tensors = Checkpoint(originals["llama"]).read_json("config.json"), load(originals["llama"])
    tensors[QUERY][0] = 0
    copy_checkpoint(save(tmp_path / "zero", config, tensors), tmp_path / "fp8", True, print)
    index = Checkpoint(tmp_path / "fp8").read_json(INDEX_FILE)["weight_map"]
    assert index.keys() == (written := load(tmp_path / "fp8")).keys()
    assert not written[QUERY][0].float().any() and written[f"{QUERY}_scale"].all()
    tensors[QUERY][0, 0] = np.inf
    with pytest.raises(InputError, match=f"{QUERY} holds NaN or infinity"):
        copy_checkpoint(save(tmp_path / "infinite", config, tensors), tmp_path / "never", True, print)


def test_checkpoints_that_differ_only_in_a_scale_have_different_digests(originals, tmp_path):
    one = quantise(originals["llama"], tmp_path / "one")
    other = quantise(
        originals["llama"], tmp_path / "other", change=lambda tensors: tensors[f"{QUERY}_scale"][5].mul_(2)
    )
    assert dict(reader_of(one)[0].digests().items() ^ reader_of(other)[0].digests().items()).keys() == {QUERY}


def test_the_digest_of_a_matrix_is_of_four_rows_and_every_scale(originals, tmp_path, monkeypatch):
    monkeypatch.setattr("shardline.models.checkpoint.reader.DIGEST_BYTES", 8)
    digests, stored = reader_of(quantise(originals["llama"], tmp_path))[0].digests(), load(tmp_path)
    data, scales = (stored[name].view(torch.uint8).numpy() for name in (QUERY, f"{QUERY}_scale"))
    covered = b"('F8_E4M3', (32, 32))" + data[[0, 10, 21, 31]].tobytes() + scales.tobytes()
    assert digests[QUERY] == blake2b(covered, digest_size=8).hexdigest()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda tensors: tensors.pop(f"{QUERY}_scale"), "q_proj.weight_scale is missing"),
        (lambda tensors: tensors[f"{QUERY}_scale"].resize_(2, 2), r"weight_scale has shape \(2, 2\), not one number"),
        (
            lambda tensors: tensors.update({QUERY: tensors[QUERY].float()}),
            "weight_scale is left over, as .* no quantised format",
        ),
        (lambda tensors: tensors.update({f"{QUERY}_scale": tensors[f"{QUERY}_scale"].byte()}), "stored as U8"),
        (lambda tensors: tensors.update({f"{QUERY}_zero_point": tensors[QUERY].clone()}), "zero_point is left over"),
    ],
)
def test_a_scale_that_does_not_fit_is_named(originals, tmp_path, change, message):
    with pytest.raises(InputError, match=message):
        reader_of(quantise(originals["llama"], tmp_path, change=change))


def test_fp8_tensors_are_refused_unless_the_config_declares_them(originals, tmp_path):
    quantise(originals["llama"], tmp_path)
    shutil.copy(originals["llama"] / "config.json", tmp_path)
    with pytest.raises(InputError, match="weight_scale, but no quantization_config says how"):
        reader_of(Checkpoint(tmp_path))


def test_slices_are_cut_and_converted_across_bands(tiny, monkeypatch):
    monkeypatch.setattr("shardline.models.checkpoint.safetensors_file.BAND_BYTES", 1500)
    path = tiny.folder / "model.safetensors"
    [stored] = [each for each in read_header(path) if each.name == QUERY]
    stored.read_into(result := np.zeros((29, 7), np.float16), slice(2, 31), slice(4, 11))
    np.testing.assert_equal(result, load_arrays(path)[QUERY][2:31, 4:11].astype(np.float16))


def test_tensors_are_read_as_the_library_reads_them(tiny):
    path = tiny.folder / "model.safetensors"
    np.testing.assert_equal({stored.name: stored.read() for stored in read_header(path)}, load_arrays(path))
