"""A reranker's routes, /v1/rerank and /v1/score, in vLLM's shapes. Both score pairs of a query and a document."""

import time
import uuid
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import cycle
from typing import Annotated, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import BeforeValidator, Field

from shardline.cluster.api.errors import ApiError
from shardline.cluster.api.params.parameters import Items
from shardline.cluster.api.pooling import EncodingRequest, PooledReply, check_count, fit, templated, tokenize
from shardline.cluster.api.route import ApiCall, ApiRoute
from shardline.cluster.served_model import Prompt
from shardline.models.arrays import Floats

Query = Annotated[str, Field(min_length=1)]
ONE_OR_MORE = BeforeValidator(
    lambda texts: [texts] if isinstance(texts, str) else texts, json_schema_input_type=str | list[str]
)
OTHER_SPELLINGS = {
    **dict.fromkeys(("text_1", "data_1"), "queries"),
    **dict.fromkeys(("text_2", "data_2", "items"), "documents"),
}


class PairsRequest(EncodingRequest):
    documents: Annotated[Items[str], ONE_OR_MORE] = Field(min_length=1)
    use_activation: bool = True

    @property
    def num_choices(self) -> int:
        return len(self.documents)


class RerankRequest(PairsRequest):
    query: Query
    top_n: int = Field(0, ge=0)
    """How many of the best documents to return. 0 returns all."""
    return_documents: bool = True


class ScoreRequest(PairsRequest):
    queries: Annotated[Items[Query], ONE_OR_MORE] = Field(min_length=1)
    """One for all the documents, or one for each."""

    @classmethod
    def read(cls, document: object) -> Self:
        if isinstance(document, dict):
            for spelling, name in OTHER_SPELLINGS.items():
                if spelling in document and name not in document:
                    document[name] = document.pop(spelling)
        return super().read(document)


def rerank(call: ApiCall[RerankRequest]) -> PooledReply:
    return PooledReply(call, _pairs(call, [call.body.query], "query"), "documents", partial(_write_ranking, call))


def score(call: ApiCall[ScoreRequest]) -> PooledReply:
    queries, documents = call.body.queries, call.body.documents
    if len(queries) not in (1, len(documents)):
        message = f"'queries' has {len(queries)} texts and 'documents' {len(documents)}. Give one, or one for each."
        raise ApiError(400, message, param="queries", code="invalid_value")
    return PooledReply(call, _pairs(call, queries, "queries"), "documents", partial(_write_scores, call))


def _pairs(call: ApiCall[PairsRequest], queries: Sequence[str], query_param: str) -> Iterator[Prompt]:
    """Returns a prompt for each document. They are made one by one, so that a refusal spares the rest."""
    check_count(call, "documents")
    documents = {f"documents[{index}]": document for index, document in enumerate(call.body.documents)}
    if call.text.require_pooling().roles:
        pairs = zip(cycle(queries), documents.items())
        return (templated(call, [query, document], param) for query, (param, document) in pairs)
    frame = call.text.require_tokenizer(query_param).frame(2)
    query_ids = cycle(tokenize(call, query, query_param) for query in queries)
    return (
        fit(call, frame, [next(query_ids), tokenize(call, document, "documents", is_first=False)], param)
        for param, document in documents.items()
    )


def _scores(call: ApiCall[PairsRequest], rows: Floats) -> NDArray[np.float64]:
    logits = rows[:, 0].astype(np.float64)
    has_sigmoid = call.body.use_activation and call.text.require_pooling().has_sigmoid
    return np.exp(-np.logaddexp(0, -logits)) if has_sigmoid else logits


def _write_ranking(call: ApiCall[RerankRequest], rows: Floats) -> dict[str, object]:
    body, scores = call.body, _scores(call, rows)
    results = [
        {"index": index, "relevance_score": scores[index]}
        | ({"document": {"text": body.documents[index]}} if body.return_documents else {})
        for index in np.argsort(-rows[:, 0], kind="stable")[: body.top_n or None].tolist()
    ]
    return {"id": f"rerank-{uuid.uuid4().hex}", "results": results}


def _write_scores(call: ApiCall[ScoreRequest], rows: Floats) -> dict[str, object]:
    data = [{"index": index, "object": "score", "score": each} for index, each in enumerate(_scores(call, rows))]
    return {"id": f"score-{uuid.uuid4().hex}", "object": "list", "created": int(time.time()), "data": data}


RERANK = ApiRoute("/v1/rerank", RerankRequest, rerank, task="classify")
SCORE = ApiRoute("/v1/score", ScoreRequest, score, task="classify")
