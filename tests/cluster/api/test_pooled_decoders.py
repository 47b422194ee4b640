"""Decoders that embed and rerank, through the routes and on several ranks, against transformers."""

import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from transformers import AutoModel, AutoTokenizer

from shardline.cluster.api.limits import ApiLimits
from shardline.cluster.batch.local import LocalModel
from shardline.cluster.topology.checks import check_model
from shardline.cluster.topology.spec import ModelSpec
from shardline.models.hub import open_checkpoint
from shardline.models.sharding import Layout
from shardline.workers.settings import ReplicaSettings
from tests.support.checkpoints.encoders import (
    DOCUMENTS,
    MPNET,
    QUERY,
    Reference,
    threaded_encoder,
    with_logit_score,
    write_bare,
    write_modules,
)
from tests.support.checkpoints.families import write_family
from tests.support.checkpoints.recent_families import write_recent_family
from tests.support.checkpoints.text import write_files
from tests.support.engine.in_process import request
from tests.support.reference import transformers as reference
from tests.support.server.fake_models import serving

GUIDE = (Path(__file__).parents[3] / "docs/embeddings.md").read_text()
[TEMPLATE] = re.findall(r"```jinja\n(.*?)```", GUIDE, re.DOTALL)
ENDING = "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"


def write_qwen3(folder, **options):
    """With a real tokenizer, which has Qwen's special tokens and a template for chat."""
    write_family(folder, "qwen3", vocab_size=49152, hidden_size=32, head_dim=16, num_hidden_layers=2, **options)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(open_checkpoint(reference.SMOL).folder / name, folder / name)
    return folder


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("decoders")
    (root / "rerank.jinja").write_text(TEMPLATE)
    plain = write_qwen3(root / "plain", tie_word_embeddings=False)
    AutoModel.from_pretrained(plain).save_pretrained(embedder := write_qwen3(root / "embedder"))
    write_modules(embedder, {"pooling_mode_lasttoken": True}, "Normalize")
    shutil.copytree(embedder, root / "chatting")
    write_files(root / "chatting", sentence_bert_config={"modality_config": {"text": {}, "message": {}}})
    return root


@pytest.fixture(scope="module")
def api(folders):
    reranker = {
        "task": "rerank",
        "chat_template": str(folders / "rerank.jinja"),
        "chat_template_kwargs": {"instruction": "Count"},
    }
    specs = [
        ModelSpec(name="embedder", checkpoint=str(folders / "embedder"), device="cpu"),
        ModelSpec(name="chatting", checkpoint=str(folders / "chatting"), device="cpu"),
        ModelSpec(name="asked", checkpoint=str(folders / "plain"), device="cpu", task="embed"),
        ModelSpec(name="reranker", checkpoint=str(folders / "plain"), device="cpu", max_seq_len=200, **reranker),
        ModelSpec(name="mpnet", checkpoint=MPNET, device="cpu"),
    ]
    assert [problem for spec in specs for problem in check_model(spec)] == []
    models = [LocalModel(spec, print) for spec in specs]
    with serving(models, ApiLimits()) as server:
        yield server
    for model in models:
        model.close()


def embed(api, model, texts):
    return [each.embedding for each in api.client.embeddings.create(model=model, input=texts).data]


def last_hidden_states(model, token_ids):
    with torch.no_grad():
        return model(torch.tensor([list(token_ids)]), output_hidden_states=True).hidden_states[-1][0].numpy()


@pytest.mark.parametrize("name", ["embedder", "asked", "chatting"])
def test_an_embedding_is_the_last_tokens_state_normalised(api, folders, name):
    model, tokenizer = reference.load_model(folders / "plain"), AutoTokenizer.from_pretrained(reference.SMOL)
    chats = tokenizer.apply_chat_template([[{"role": "user", "content": each}] for each in DOCUMENTS], tokenize=False)
    texts = chats if name == "chatting" else DOCUMENTS
    rows = np.stack([last_hidden_states(model, tokenizer(text).input_ids)[-1] for text in texts])
    np.testing.assert_allclose(embed(api, name, DOCUMENTS), rows / np.linalg.norm(rows, axis=1)[:, None], atol=1e-5)
    assert api.client.models.retrieve(name).task == "embed"


@pytest.mark.parametrize("limit", [None, 90, -1])
def test_a_score_is_the_chance_of_yes_against_no_after_the_guides_template(api, folders, limit):
    model, tokenizer = reference.load_model(folders / "plain"), AutoTokenizer.from_pretrained(reference.SMOL)
    documents = [*DOCUMENTS, *(["Berlin " * 300] if limit else [])]
    answers, ending, expected = tokenizer.convert_tokens_to_ids(["yes", "no"]), tokenizer(ENDING).input_ids, []
    for document in documents:
        opening = TEMPLATE.partition("<Instruct>")[0] + f"<Instruct>: Count\n<Query>: {QUERY}\n<Document>: {document}"
        kept = tokenizer(opening).input_ids[: (90 if limit == 90 else 200) - len(ending)]
        expected.append(torch.tensor(reference.logits_of(model, kept + ending)[-1, answers]).softmax(0)[0].item())
    body = {"model": "reranker", "query": QUERY, "documents": documents, "truncate_prompt_tokens": limit}
    results = sorted(api.client.post("/rerank", body=body, cast_to=object)["results"], key=lambda each: each["index"])
    np.testing.assert_allclose([each["relevance_score"] for each in results], expected, atol=1e-5)


def test_the_real_mpnet_gives_the_normalised_mean_of_transformers_states(api):
    texts = [*DOCUMENTS, " ".join(DOCUMENTS * 4)]
    np.testing.assert_allclose(
        embed(api, "mpnet", texts), Reference(open_checkpoint(MPNET)).of_texts(texts)[0], atol=1e-5
    )


@pytest.mark.parametrize("name", ["qwen3.5", "qwen4-moe", "gemma4-e", "deepseek-v3.2"])
def test_every_kind_of_layer_embeds_long_and_short_texts_together_on_two_ranks(tmp_path, name):
    folder = write_modules(write_recent_family(tmp_path, name), {"pooling_mode": "mean"}).folder
    texts = [np.random.default_rng(length).integers(3, 500, length) for length in (150, 1, 40)]
    model = reference.load_model(folder).model
    with threaded_encoder(ReplicaSettings(str(folder), "cpu", layout=Layout(2), cpu_threads=1)) as replica:
        answers = replica.ask([request(text, 0) for text in texts])
    with torch.no_grad():
        expected = [model(torch.tensor(text[None])).last_hidden_state[0].mean(0).numpy() for text in texts]
    np.testing.assert_allclose([answer.pooled for answer in answers], expected, atol=5e-5)


@pytest.mark.parametrize("no", [500, None])
def test_a_logit_score_module_names_the_tokens_whichever_rank_holds_them(tmp_path, no):
    folder = with_logit_score(write_family(tmp_path, "qwen3"), true_token_id=7, false_token_id=no)
    with threaded_encoder(ReplicaSettings(str(folder), "cpu", layout=Layout(2), cpu_threads=1)) as replica:
        [answer] = replica.ask([request(range(10, 30), 0)])
    logits = reference.logits_of(reference.load_model(folder), range(10, 30))[-1]
    np.testing.assert_allclose(answer.pooled, [logits[7] - (logits[no] if no else 0)], atol=1e-4)


def test_what_cannot_embed_or_rerank_as_asked_is_refused_with_the_fix(folders, tmp_path):
    def problem(folder, **keys):
        return str(check_model(ModelSpec(name="a", checkpoint=str(folder), **{"device": "cpu"} | keys))[0])

    (tmp_path / "chat.jinja").write_text("{{ messages[-1].content }}")
    own_code = {"auto_map": {"AutoModel": "modeling_qwen.Qwen2Model"}}
    assert "roles 'query' and 'document'" in problem(
        folders / "plain", task="rerank", chat_template=str(tmp_path / "chat.jinja")
    )
    assert "code of its own" in problem(folders / "embedder", config_overrides=own_code)
    headless = own_code | {"architectures": ["Qwen3Model"]}
    assert "code of its own" in problem(folders / "plain", config_overrides=headless)
    assert "is_causal false" in problem(folders / "embedder", config_overrides={"is_causal": False})
    assert "Remove chat_template" in problem(folders / "embedder", chat_template=str(folders / "rerank.jinja"))
    assert "whose task is embed, not rerank" in problem(write_bare(tmp_path / "bert").folder, task="rerank")
    shutil.copytree(folders / "plain", unscored := tmp_path / "unscored")
    assert "not in its vocabulary" in problem(with_logit_score(unscored, true_token_id=49152))
    assert (
        ModelSpec(name="a", checkpoint=str(folders / "embedder"), task="generate").open_checkpoint().config.task
        == "generate"
    )


def test_a_model_with_code_of_its_own_embeds_once_the_overrides_remove_it(tmp_path):
    folder = write_family(tmp_path, "qwen3", auto_map={"AutoModel": "modeling_qwen.Qwen3Model"})
    write_modules(folder, {"pooling_mode": "mean"})
    with threaded_encoder(ReplicaSettings(str(folder), "cpu", config_overrides='{"auto_map": null}')) as replica:
        [answer] = replica.ask([request(range(10, 30), 0)])
    expected = last_hidden_states(reference.load_model(folder), range(10, 30)).mean(0)
    np.testing.assert_allclose(answer.pooled, expected, atol=5e-5)
