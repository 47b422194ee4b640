"""Embedding, reranking and scoring: real models in this process for the answers, and scripted ones for the faults."""

import numpy as np
import openai
import pytest
from threadpoolctl import threadpool_limits

from shardline.cluster.api.limits import ApiLimits
from shardline.cluster.api.pooling import TEXTS_UNDER_WAY
from shardline.cluster.batch.local import LocalModel
from shardline.cluster.served_model import Overloaded, Unavailable
from shardline.cluster.topology.spec import ModelSpec
from tests.support.checkpoints.encoders import (
    DOCUMENTS,
    EMBEDDER,
    QUERY,
    RERANKER,
    Reference,
    write_bare,
    write_encoder,
)
from tests.support.checkpoints.text import write_files
from tests.support.server.fake_models import ScriptedModel, serving, wait_until

LONG = " ".join(f"word{number}" for number in range(300))
ASKED = {"model": "reranker", "query": QUERY, "documents": DOCUMENTS}
# "Hello, world!" in the vocabulary of OpenAI's embedding models. Each id is in BERT's range too.
TIKTOKEN_IDS = [9906, 11, 1917, 0]


@pytest.fixture(scope="module")
def shared_api(tiny, tmp_path_factory):
    root = tmp_path_factory.mktemp("encoders")
    prompted = write_files(
        write_encoder(root / "prompted").folder,
        config_sentence_transformers={"prompts": {"query": "Q "}, "default_prompt_name": "query"},
        sentence_bert_config={"do_lower_case": True},
    )
    scripted = {
        "prompted": prompted,
        "bare": write_bare(root / "bare"),
        "sigmoid": write_encoder(root / "sigmoid", "XLMRobertaForSequenceClassification"),
        "decoder": tiny,
    }
    real = [
        LocalModel(ModelSpec(name=name, checkpoint=source, device="cpu"), print)
        for name, source in (("embedder", EMBEDDER), ("reranker", RERANKER))
    ]
    models = [*real, *(ScriptedModel(*each) for each in scripted.items())]
    with threadpool_limits(1), serving(models, ApiLimits()) as server:
        yield server
    for model in real:
        model.close()


@pytest.fixture
def api(shared_api):
    """Whatever a test does, every generation must end up closed."""
    models = [model for model in shared_api.served.values() if isinstance(model, ScriptedModel)]
    for model in models:
        model.reset()
    yield shared_api
    wait_until(lambda: all(generation.closed for model in models for generation in model.generations))


@pytest.fixture(scope="module")
def embedder(shared_api):
    return Reference(shared_api.served["embedder"].checkpoint)


@pytest.fixture(scope="module")
def reranker(shared_api):
    return Reference(shared_api.served["reranker"].checkpoint)


def embed(api, texts, model="embedder", **options):
    answer = api.client.embeddings.create(model=model, input=texts, extra_body=options)
    return np.array([each.embedding for each in answer.data])


def scores_of(answer):
    return [each["relevance_score"] for each in sorted(answer["results"], key=lambda each: each["index"])]


@pytest.mark.parametrize("options", [{}, {"encoding_format": "float"}], ids=["base64", "float"])
def test_embeddings_match_transformers(api, embedder, options):
    expected, count = embedder.of_texts([QUERY, *DOCUMENTS])
    answer = api.client.embeddings.create(model="embedder", input=[QUERY, *DOCUMENTS], user="someone", **options)
    np.testing.assert_allclose([each.embedding for each in answer.data], expected, atol=1e-5)
    assert [each.index for each in answer.data] == [0, 1, 2, 3]
    assert (answer.model, answer.usage.prompt_tokens, answer.usage.total_tokens) == ("embedder", count, count)


def test_fewer_dimensions_are_normalised_again(api):
    [whole], [short] = embed(api, QUERY), embed(api, QUERY, dimensions=32)
    np.testing.assert_allclose(short, whole[:32] / np.linalg.norm(whole[:32]), atol=1e-6)


@pytest.mark.parametrize(("asked", "length"), [(-1, 256), (7, 7)])
def test_truncation_keeps_the_beginning_and_the_special_tokens(api, embedder, asked, length):
    expected, _ = embedder.of_texts([LONG, "Hi"], truncation=True, max_length=length)
    np.testing.assert_allclose(embed(api, [LONG, "Hi"], truncate_prompt_tokens=asked), expected, atol=1e-5)


def test_token_ids_are_taken_only_from_the_models_own_tokenizer(api):
    own = api.ask("/tokenize", {"model": "embedder", "prompt": QUERY})[1]["tokens"]
    np.testing.assert_array_equal(embed(api, own), embed(api, QUERY))
    np.testing.assert_array_equal(
        embed(api, own[1:-1], add_special_tokens=False), embed(api, QUERY, add_special_tokens=False)
    )
    for model, token_ids in (("embedder", TIKTOKEN_IDS), ("embedder", [own, [101]]), ("bare", [5, 6])):
        with pytest.raises(openai.BadRequestError, match="check_embedding_ctx_length=False"):
            embed(api, token_ids, model)
    assert embed(api, [5, 6], "bare", add_special_tokens=False)[0, :2].tolist() == [2, 3]


def test_a_default_prompt_and_lower_case_are_applied(api):
    embed(api, "Hi", "prompted")
    assert api.served["prompted"].prompt_text == "<s> q h i </s>"


def test_rerank_matches_transformers_and_puts_the_best_first(api, reranker):
    expected, count = reranker.of_texts([QUERY] * 3, DOCUMENTS)
    _, answer = api.ask("/v1/rerank", ASKED)
    np.testing.assert_allclose(scores_of(answer), expected, atol=1e-4)
    assert [each["document"]["text"] for each in answer["results"]] == [DOCUMENTS[index] for index in (1, 0, 2)]
    assert answer["id"].startswith("rerank-") and answer["usage"] == {"prompt_tokens": count, "total_tokens": count}
    _, best = api.ask("/v1/rerank", ASKED | {"top_n": 1, "return_documents": False})
    assert best["results"] == [{"index": 1, "relevance_score": pytest.approx(expected[1], abs=1e-4)}]


@pytest.mark.parametrize("names", [("queries", "documents"), ("text_1", "text_2"), ("queries", "items")])
@pytest.mark.parametrize("queries", [QUERY, [QUERY], [QUERY, "Who purrs?", "How tall is it?"]])
def test_scores_match_transformers_in_the_order_of_the_documents(api, reranker, names, queries):
    expected, count = reranker.of_texts(np.resize(queries, 3).tolist(), DOCUMENTS)
    _, answer = api.ask("/v1/score", {"model": "reranker", **dict(zip(names, (queries, DOCUMENTS), strict=True))})
    np.testing.assert_allclose([each["score"] for each in answer["data"]], expected, atol=1e-4)
    assert [each["index"] for each in answer["data"]] == [0, 1, 2] and answer["usage"]["total_tokens"] == count


def test_a_pair_is_truncated_as_transformers_does(api, reranker):
    documents = [LONG, "Berlin", ""]
    expected, _ = reranker.of_texts([QUERY] * 3, documents, truncation=True, max_length=12)
    _, answer = api.ask("/v1/rerank", ASKED | {"documents": documents, "truncate_prompt_tokens": 12})
    np.testing.assert_allclose(scores_of(answer), expected, atol=1e-4)


def test_scores_pass_through_a_sigmoid_unless_that_is_turned_off(api):
    asked = {"model": "sigmoid", "query": "a", "documents": ["b"]}
    assert scores_of(api.ask("/v1/rerank", asked)[1]) == [pytest.approx(1 / (1 + np.exp(-6)))]
    assert scores_of(api.ask("/v1/rerank", asked | {"use_activation": False})[1]) == [6]
    assert api.served["sigmoid"].prompts[0].second_segment is None


@pytest.mark.parametrize(
    ("route", "changes", "param", "words"),
    [
        ("embeddings", {"input": ["Hi", LONG]}, "input[1]", "is 256 tokens"),
        ("embeddings", {"input": ""}, "input", "empty"),
        ("embeddings", {"input": []}, "input", "empty"),
        ("embeddings", {"input": " ", "add_special_tokens": False}, "input[0]", "empty"),
        ("embeddings", {"input": ["a"] * 2049}, "input", "limit is 2048"),
        ("embeddings", {"input": [101, 30522, 102]}, "input[0]", "0 to 30521"),
        ("embeddings", {"dimensions": 385}, "dimensions", "have 384"),
        ("embeddings", {"encoding_format": "int8"}, "encoding_format", "base64"),
        ("embeddings", {"truncate_prompt_tokens": 257}, "truncate_prompt_tokens", "at most 256"),
        ("embeddings", {"truncate_prompt_tokens": 2}, "truncate_prompt_tokens", "no room"),
        ("embeddings", {"truncate_prompt_tokens": -2}, "truncate_prompt_tokens", "-1"),
        ("embeddings", {"normalize": False}, "normalize", "not supported"),
        ("embeddings", {"model": "bare"}, "input[0]", "no tokenizer.json"),
        ("embeddings", {"model": "decoder"}, "model", "use /v1/chat/completions"),
        ("embeddings", {"model": "reranker"}, "model", "use /v1/rerank"),
        ("rerank", {"model": "embedder"}, "model", "use /v1/embeddings"),
        ("rerank", {"documents": ["Hi", LONG * 2]}, "documents[1]", "with the query"),
        ("rerank", {"documents": []}, "documents", "at least 1"),
        ("rerank", {"documents": [{"image": "x"}]}, "documents[0]", "string"),
        ("rerank", {"chat_template_kwargs": {"instruction": "x"}}, "chat_template_kwargs", "not supported"),
        ("score", {"queries": ["a", "b"]}, "queries", "one for each"),
        ("score", {"queries": ""}, "queries[0]", "at least 1"),
        ("score", {"max_tokens_per_query": 4}, "max_tokens_per_query", "not supported"),
        ("completions", {}, "model", "use /v1/embeddings"),
    ],
)
def test_bad_requests_are_refused_with_the_fix(api, route, changes, param, words):
    scored = {"model": "reranker", "queries": QUERY, "documents": DOCUMENTS}
    usual = {"embeddings": {"input": "Hi"}, "rerank": ASKED, "score": scored, "completions": {"prompt": "Hi"}}[route]
    status, answer = api.ask(f"/v1/{route}", {"model": "embedder"} | usual | changes)
    assert (status, answer["error"]["param"]) == (400, param) and words in answer["error"]["message"]


def test_a_large_request_keeps_its_order(api):
    lengths = np.arange(3 * TEXTS_UNDER_WAY) % 50 + 1
    assert embed(api, ["a" * length for length in lengths], "prompted")[:, 0].tolist() == (lengths + 3).tolist()


def test_a_large_request_goes_in_by_turns_and_is_cancelled_with_its_client(api):
    model = api.served["prompted"]
    model.say([])
    connection = api.send("/v1/embeddings", {"model": "prompted", "input": ["a"] * 2048})
    wait_until(lambda: len(model.generations) >= TEXTS_UNDER_WAY)
    connection.close()
    wait_until(lambda: all(generation.closed for generation in model.generations))
    assert len(model.generations) == TEXTS_UNDER_WAY


def test_a_refusal_or_a_failure_of_one_text_is_the_whole_answer(api):
    model, asked = api.served["prompted"], {"model": "prompted", "input": ["a"] * 5}
    model.say([], refusal=Overloaded("Too many."), refuse_after=3)
    assert api.ask("/v1/embeddings", asked)[0] == 429
    wait_until(lambda: all(generation.closed for generation in model.generations))
    model.say([], error="the output is not finite")
    status, answer = api.ask("/v1/embeddings", asked)
    assert status == 500 and "not finite" in answer["error"]["message"]


def test_models_are_listed_with_their_task_even_if_one_is_not_open(api, monkeypatch):
    class Starting:
        name, max_seq_len = "starting", 0

        @property
        def checkpoint(self):
            raise Unavailable("It is starting.")

    monkeypatch.setattr(api, "served", api.served | {"starting": Starting()})
    tasks = {model.id: model.task for model in api.client.models.list()}
    assert [tasks[name] for name in ("decoder", "embedder", "reranker")] == ["generate", "embed", "classify"]
    assert tasks["starting"] is None
