"""How the files of draft heads are found and read, and what is said of those that do not fit."""

import json
import os
import re
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from shardline.models.checkpoint.checkpoint import Checkpoint
from shardline.models.checkpoint.copying import copy_checkpoint
from shardline.models.checkpoint.torch_file import read_torch_header
from shardline.models.errors import InputError
from shardline.models.families.eagle3 import read_eagle3
from shardline.models.nn.cache_groups import cache_groups
from shardline.models.nn.cache_spec import CacheKey
from shardline.models.quantization.formats import FP8_PER_ROW, Dense
from shardline.models.quantization.policy import formats_on_gpu
from shardline.models.sharding import Layout
from shardline.workers.loading import open_decoder
from shardline.workers.settings import ReplicaSettings, SpeculationSettings
from tests.support.checkpoints.draft_heads import add_mtp, write_eagle3
from tests.support.checkpoints.quantized import write_quantized
from tests.support.checkpoints.recent_families import write_recent_family
from tests.support.engine.heads import head_logits
from tests.support.shared_data import shared_data

TEXT = range(3, 20)
MTP = SpeculationSettings(head="mtp")


def with_draft(checkpoint, draft):
    speculation = SpeculationSettings(head="eagle3", draft=str(draft))
    return ReplicaSettings(str(checkpoint.folder), "cpu", speculation=speculation)


def opened(settings, rank=-1):
    return open_decoder(settings, settings.open_checkpoint(), settings.layout.ranks()[rank], lambda _: None)[0]


def rewrite(draft, **changes):
    """A change of None removes the tensor."""
    tensors = load_file(draft / "model.safetensors") | changes
    save_file({name: each for name, each in tensors.items() if each is not None}, draft / "model.safetensors")


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    return add_mtp(write_recent_family(tmp_path_factory.mktemp("qwen"), "qwen3-next"))


def test_a_file_of_pytorch_is_read_as_pytorch_reads_it(tmp_path):
    whole = torch.randn(6, 8, generator=torch.manual_seed(0))
    tensors = torch.nn.Linear(3, 1).state_dict()
    tensors |= {"view": whole[2:5], "half": whole.half(), "bfloat": whole.bfloat16(), "ids": torch.arange(5)}
    tensors["parameter"] = torch.nn.Parameter(whole, requires_grad=False)
    torch.save(tensors, tmp_path / "saved.bin")
    stored = {each.name: each.read() for each in read_torch_header(tmp_path / "saved.bin")}
    assert stored.keys() == tensors.keys()
    for name, tensor in tensors.items():
        assert stored[name].itemsize == tensor.element_size()
        np.testing.assert_array_equal(stored[name].astype(np.float64), tensor.double())


def test_a_file_of_pytorch_runs_no_code_and_is_refused_unless_it_is_plain(tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    causes = {r"it names \w+\.mkdir": MakesFolder(), "one run": torch.ones(2, 3).T, "a is not a tensor": {}}
    for cause, value in causes.items():
        torch.save({"a": value}, tmp_path / "saved.bin")
        with pytest.raises(InputError, match=cause):
            read_torch_header(tmp_path / "saved.bin")
    assert not (tmp_path / "made").exists()


def test_a_damaged_file_of_pytorch_is_refused(tmp_path):
    torch.save({"a": torch.ones(64)}, path := tmp_path / "saved.bin")
    sound = path.read_bytes()
    header = sound.index(b"saved/data/0") - 30
    zeroed = sound[:header] + bytes(30) + sound[header + 30 :]
    for damaged in (b"version https://git-lfs.github.com/spec/v1", sound[:-100], zeroed):
        path.write_bytes(damaged)
        with pytest.raises(InputError, match="Download it again"):
            read_torch_header(path)


@pytest.mark.parametrize(
    ("forms", "wanted"), [(["torch"], "pytorch_model.bin"), (["torch", "specforge"], "model.safetensors")]
)
def test_the_last_stage_downloads_a_draft_in_one_format(tiny, tmp_path, monkeypatch, forms, wanted):
    for form in forms:
        source = write_eagle3(tmp_path / "source", tiny.folder, form=form)
    (snapshot := tmp_path / "c0ffee").mkdir()

    def download(repo_id, revision, allow_patterns):
        for path in (path for pattern in allow_patterns for path in source.glob(pattern)):
            shutil.copy(path, snapshot)
        return snapshot

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    settings = replace(with_draft(tiny, "team/draft"), layout=Layout(pp=2))
    opened(settings, rank=0)
    precheck = replace(settings, device="cuda", loads_weights=False)
    digests = open_decoder(precheck, precheck.open_checkpoint(), precheck.layout.ranks()[1], lambda _: None)[-1]
    assert {"model.norm.weight", "the draft's Hub commit"} <= digests.keys()
    assert {path.name for path in snapshot.iterdir()} == {"config.json"}
    opened(settings)
    assert {path.name for path in snapshot.iterdir()} == {"config.json", wanted}


def test_a_precheck_refuses_a_folder_that_lacks_the_weights_of_its_draft(tiny, tmp_path):
    settings = replace(with_draft(tiny, write_eagle3(tmp_path, tiny.folder)), loads_weights=False)
    (path := tmp_path / "model.safetensors").unlink()
    with pytest.raises(InputError, match="lacks its weights"):
        opened(settings)
    path.symlink_to(tmp_path / "blob")
    with pytest.raises(InputError, match="cp -rL"):
        opened(settings)


def test_a_quantised_draft_is_read_in_its_format(tiny, tmp_path):
    draft = write_eagle3(tmp_path / "draft", tiny.folder, draft_vocab_size=512)
    quantized, plain = (with_draft(tiny, each.folder) for each in write_quantized(draft, tmp_path, "fbgemm_fp8"))
    np.testing.assert_allclose(head_logits(quantized, TEXT), head_logits(plain, TEXT), atol=1e-4)
    decoder, reader, _ = open_decoder(quantized, quantized.open_checkpoint(), *Layout().ranks(), lambda _: None)
    formats = formats_on_gpu(decoder, "bfloat16", None, reader.quantized_format)
    assert formats[decoder.draft_head.attention.qkv.weight] == FP8_PER_ROW
    assert formats[decoder.head] == Dense("bfloat16")


def test_a_draft_shares_the_embedding_unless_it_has_another(tiny, tmp_path):
    settings = with_draft(tiny, write_eagle3(tmp_path, tiny.folder))
    embedding = load_file(tiny.folder / "model.safetensors")["model.embed_tokens.weight"]
    for stored, is_shared in ((None, True), (embedding, True), (embedding + 1, False)):
        rewrite(tmp_path, **{"embed_tokens.weight": stored})
        decoder = opened(settings)
        assert (decoder.draft_head.embedding == decoder.embedding) == is_shared


@pytest.mark.parametrize(
    ("options", "tensors", "words"),
    [
        ({"target_hidden_size": 64}, {}, "for a model with a hidden size of 64, and this one has 128"),
        ({"vocab_size": 600}, {}, "for a model with a vocabulary of 600, and this one has 512"),
        ({"eagle_aux_hidden_state_layer_ids": [2, 4, 9]}, {}, "layers [2, 4, 9], and the model has 4 layers"),
        ({"model_type": "kimi_k2"}, {}, "The draft's config.json: model_type 'kimi_k2' is not supported"),
        ({"speculators_model_type": "dflash"}, {}, "is not that of an EAGLE-3 draft"),
        ({"eagle_config": {"parallel_drafting": True}}, {}, "parallel_drafting True is not supported"),
        ({"intermediate_size": 80}, {}, "midlayer.mlp.gate_proj.weight has shape (160, 128), not (80, 128)"),
        ({}, {"layers.1.input_layernorm.weight": torch.ones(128)}, "layers.1.input_layernorm.weight is left over"),
        ({}, {"lm_head.weight": None}, "lm_head.weight is missing"),
        ({}, {"d2t": None}, "needs a tensor d2t of 478 integers"),
        ({}, {"d2t": torch.full([478], 35)}, "needs a tensor d2t of 478 integers"),
    ],
)
def test_a_draft_that_does_not_fit_is_refused(tiny, tmp_path, options, tensors, words):
    rewrite(write_eagle3(tmp_path, tiny.folder, **options), **tensors)
    with pytest.raises(InputError, match=re.escape(words)):
        opened(with_draft(tiny, tmp_path))


def test_a_draft_computes_in_the_type_of_its_model(tiny, tmp_path):
    settings = replace(with_draft(tiny, write_eagle3(tmp_path, tiny.folder, torch_dtype="float16")), device="cuda")
    assert settings.compute_dtype(opened(settings).draft_head.shard.config) == "bfloat16"


def test_a_checkpoint_without_a_head_is_refused_whatever_its_config_says(qwen, tiny, tmp_path):
    def refusal(folder):
        with pytest.raises(InputError, match="Use another method") as error:
            _ = Checkpoint(folder, draft_head="mtp").config
        return str(error.value)

    assert "runs no MTP head for LlamaForCausalLM" in refusal(tiny.folder)
    config = Checkpoint(qwen).read_json("config.json")
    (tmp_path / "config.json").write_text(json.dumps(config | {"mtp_num_hidden_layers": 0}))
    assert "mtp_num_hidden_layers is 0" in refusal(tmp_path)
    (tmp_path / "config.json").write_text(json.dumps(config | {"mtp_num_hidden_layers": 1}))
    assert Checkpoint(tmp_path, draft_head="mtp").config.draft_head
    tensors = load_file(qwen / "model.safetensors")
    save_file({name: each for name, each in tensors.items() if "mtp" not in name}, tmp_path / "model.safetensors")
    assert "lacks mtp.pre_fc_norm_hidden.weight" in refusal(tmp_path)


def test_a_quantised_head_is_read_in_its_format(qwen, tmp_path):
    quantized, plain = (
        ReplicaSettings(str(each.folder), "cpu", speculation=MTP)
        for each in write_quantized(qwen, tmp_path, "fbgemm_fp8")
    )
    np.testing.assert_allclose(head_logits(quantized, TEXT), head_logits(plain, TEXT), atol=1e-4)
    decoder, reader, _ = open_decoder(quantized, quantized.open_checkpoint(), *Layout().ranks(), lambda _: None)
    formats, head = formats_on_gpu(decoder, "bfloat16", None, reader.quantized_format), decoder.draft_head
    assert formats[head.block.mlp.gate_up] == formats[head.block.mixer.qkv.weight] == FP8_PER_ROW
    assert formats[head.projection.weight] == Dense("bfloat16")


def test_a_bundle_in_fp8_keeps_its_head(qwen, tmp_path):
    exact = head_logits(ReplicaSettings(str(qwen), "cpu", speculation=MTP), TEXT)
    for draft_head, dtype in (("mtp", torch.float8_e4m3fn), (None, torch.float32)):
        copy_checkpoint(Checkpoint(qwen, draft_head=draft_head), tmp_path, as_fp8=True, say=lambda _: None)
        assert load_file(tmp_path / "model.safetensors")["mtp.layers.0.self_attn.o_proj.weight"].dtype == dtype
        rounded = head_logits(ReplicaSettings(str(tmp_path), "cpu", speculation=MTP), TEXT)
        assert np.median(np.abs(rounded - exact)) < 0.2 * exact.std()


@pytest.mark.parametrize(
    ("changes", "is_rounded"),
    [
        ({}, True),
        ({"device": "cpu"}, False),
        ({"quantization": "none"}, False),
        ({"tensorrt_only": True}, False),
        ({"speculation": replace(MTP, max_tokens=0)}, False),
    ],
)
def test_a_gpu_rounds_the_logits_of_the_head_and_never_those_of_the_model(qwen, changes, is_rounded):
    settings = replace(ReplicaSettings(str(qwen), "cuda", speculation=MTP), **changes)
    formats = formats_on_gpu(decoder := opened(settings), "bfloat16", settings.quantization)
    assert formats[decoder.head] == Dense("bfloat16")
    assert formats[decoder.draft_head.head] == (FP8_PER_ROW if is_rounded else Dense("bfloat16"))


@pytest.mark.parametrize(
    ("name", "layer", "most_groups"),
    [
        ("Qwen--Qwen3-8B", {"head_dim": 128, "use_sliding_window": True, "sliding_window": 2048}, 1),
        ("moonshotai--Kimi-K2.5", {"head_dim": 512}, 1),
        ("openai--gpt-oss-20b", {"head_dim": 64}, 2),
        ("google--gemma-4-31B-it", {"head_dim": 512}, 19),
    ],
)
def test_the_layer_of_a_draft_adds_little_padding_to_the_cache(name, layer, most_groups):
    config = Checkpoint(shared_data("configs") / name).config
    sizes = {key: getattr(config, key) for key in ("vocab_size", "hidden_size", "intermediate_size")}
    draft = {"draft_vocab_size": 32_000, "num_hidden_layers": 1, "num_attention_heads": 8, **sizes, **layer}
    groups = cache_groups(replace(config, draft_head=read_eagle3(config, draft))).paged
    assert [group.window for group in groups if CacheKey(config.num_layers) in group.caches] == [None]
    assert len(groups) <= most_groups
    room = max(group.elements_per_token for group in groups)
    for filled in (groups, [group for group in groups if group.window is None]):
        assert room * len(filled) <= 1.05 * sum(group.elements_per_token for group in filled)
