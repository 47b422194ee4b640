"""Models that embed or rerank: their kernels against NumPy, and whole models against transformers."""

import numpy as np
import pytest

from shardline.models.checkpoint.pooling import MODES
from shardline.models.hub import fetch_weights
from shardline.models.nn.ops import AttentionWeights
from shardline.models.nn.spec import attention_spec
from shardline.models.position_buckets import NUM_BUCKETS
from shardline.models.quantization.formats import NUMPY_DTYPES
from shardline.models.sharding import Layout, ModelShard
from shardline.models.text.tokenizer import Tokenizer
from shardline.workers.backends.cpu.pooling_runner import pool, whole_text_ops
from shardline.workers.backends.cuda.kernels.pooling.launch import PackedTexts, Pooler
from shardline.workers.pooling.batch import Batch
from shardline.workers.settings import ReplicaSettings
from tests.gpu.kernel_harness import KernelHarness
from tests.support.checkpoints.encoders import (
    DOCUMENTS,
    EMBEDDER,
    MODERNBERT,
    QUERY,
    RERANKER,
    Reference,
    ragged_requests,
    with_logit_score,
    write_bare,
    write_encoder,
    write_modules,
)
from tests.support.checkpoints.families import write_family
from tests.support.engine.in_process import Driver, request
from tests.support.engine.processes import Replica
from tests.support.reference import transformers as reference

# Around the edges of a warp's queries and of a tile, and more texts than the grid has blocks.
LENGTHS = [1, 15, 16, 17, 63, 64, 65, 128, 200, *[2] * 50]
PRECISION = {"bfloat16": 2**-8, "float16": 2**-11}


def harness_for(stream, config, dtype):
    harness = KernelHarness(
        stream, ModelShard.whole(config), dtype, num_slots=len(LENGTHS), max_step_tokens=sum(LENGTHS)
    )
    batch = Batch.of([request([5] * length, 0) for length in LENGTHS], config)
    harness.context.shared(PackedTexts).send(batch)
    return harness, batch


def random_rows(width, dtype):
    """The second text has a NaN in every column, which must stay its own."""
    rows = 2 * np.random.default_rng(0).standard_normal((sum(LENGTHS), width))
    rows[1] = np.nan
    return rows.astype(NUMPY_DTYPES[dtype])


@pytest.mark.parametrize(
    ("architecture", "head_size", "dtype", "options"),
    [
        ("BertModel", 32, "bfloat16", {}),
        ("BertModel", 64, "float16", {}),
        ("MPNetModel", 64, "bfloat16", {}),
        ("ModernBertModel", 64, "float16", MODERNBERT),
        ("Qwen3Model", 128, "bfloat16", {"num_key_value_heads": 1, "head_dim": 128}),
        ("MistralModel", 96, "float16", {"num_key_value_heads": 3, "sliding_window": 70}),
    ],
)
def test_attention_stays_within_each_text(stream, tmp_path, architecture, head_size, dtype, options):
    config = write_bare(tmp_path, architecture, hidden_size=3 * head_size, **options).config
    (harness, batch), spec = harness_for(stream, config, dtype), attention_spec(config, 1)
    qkv = random_rows((3 + 2 * spec.num_kv_heads) * head_size, dtype)
    if config.has_position_buckets:
        name, weights = "bucketed_attention", harness.weight(harness.normal(3, NUM_BUCKETS))
    else:
        scales = (harness.weight(harness.normal(head_size)) for _ in range(2 * (architecture == "Qwen3Model")))
        name, weights = "attention", AttentionWeights(*scales)
    numpy = whole_text_ops(harness.host_weights, harness.shard, batch, None, None)
    expected = getattr(numpy, name)(qkv.astype(np.float32), spec, weights)
    found = harness.run(name, expected.shape, harness.value(qkv), spec, weights)
    np.testing.assert_allclose(found, expected, atol=(32 if spec.rope else 8) * PRECISION[dtype])


@pytest.mark.parametrize("dtype", PRECISION)
def test_every_pooling_mode_agrees_with_numpy(stream, tmp_path, dtype):
    harness, batch = harness_for(stream, write_bare(tmp_path).config, dtype)
    hidden = random_rows(96, dtype)
    found = Pooler(harness.context, MODES).fetch(len(LENGTHS), stream.gpu.upload(hidden))
    np.testing.assert_allclose(found, pool(batch, MODES, hidden.astype(np.float32)), atol=1e-5)


def errors_against_float32(checkpoint, dtype, requests, answers):
    """Ours, and that of transformers in the same 16-bit type."""
    exact, rounded = Reference(checkpoint), Reference(checkpoint, dtype)
    expected = np.stack([exact.of_request(each) for each in requests])
    theirs = np.stack([rounded.of_request(each) for each in requests])
    return np.linalg.norm(np.stack([answer.pooled for answer in answers]) - expected), np.linalg.norm(theirs - expected)


@pytest.mark.parametrize(
    ("architecture", "num_heads", "dtype", "tp"),
    [
        ("BertModel", 6, "bfloat16", 1),
        ("XLMRobertaModel", 3, "float16", 1),
        ("BertForSequenceClassification", 6, "float16", 1),
        ("XLMRobertaModel", 3, "bfloat16", 2),
        ("MPNetModel", 3, "bfloat16", 1),
        ("ModernBertForSequenceClassification", 3, "bfloat16", 1),
    ],
)
def test_small_models_are_within_twice_transformers_own_error(tmp_path, num_gpus, architecture, num_heads, dtype, tp):
    options = MODERNBERT | {"classifier_pooling": "mean"} if architecture.startswith("ModernBert") else {}
    checkpoint = write_encoder(tmp_path, architecture, hidden_size=192, num_attention_heads=num_heads, **options)
    settings = ReplicaSettings(str(tmp_path), "cuda", dtype=dtype, layout=Layout(tp), max_step_tokens=256)
    together, alone = ragged_requests(checkpoint.config), ragged_requests(checkpoint.config)
    with Driver(settings) if tp == 1 else Replica(settings, num_gpus=num_gpus) as replica:
        answers = replica.ask(together) + [replica.ask([each])[0] for each in alone]
    ours, theirs = errors_against_float32(checkpoint, dtype, together + alone, answers)
    assert ours < 2 * theirs


@pytest.mark.parametrize("family", ["qwen3", "mistral"])
def test_decoders_that_embed_are_within_twice_transformers_own_error(tmp_path, family):
    checkpoint = write_modules(write_family(tmp_path, family), {"pooling_mode": "mean"})
    requests = ragged_requests(checkpoint.config)
    with Driver(ReplicaSettings(str(tmp_path), "cuda", max_step_tokens=512)) as driver:
        ours, theirs = errors_against_float32(checkpoint, "bfloat16", requests, driver.ask(requests))
    assert ours < 2 * theirs


def test_a_decoder_that_reranks_gives_the_difference_of_two_logits(tmp_path):
    folder = with_logit_score(write_family(tmp_path, "qwen3"), true_token_id=7, false_token_id=500)
    texts = [range(10, 10 + length) for length in range(1, 100, 7)]
    with Driver(ReplicaSettings(str(folder), "cuda", max_step_tokens=512)) as driver:
        ours = [answer.pooled[0] for answer in driver.ask([request(text, 0) for text in texts])]
    exact, theirs = (
        np.array([reference.logits_of(model, text)[-1, [7, 500]] @ [1, -1] for text in texts])
        for model in (reference.load_model(folder, dtype) for dtype in ("float32", "bfloat16"))
    )
    assert np.linalg.norm(ours - exact) < 2 * np.linalg.norm(theirs - exact)


@pytest.mark.parametrize("source", [EMBEDDER, RERANKER])
def test_real_models_are_within_twice_transformers_own_error(source):
    checkpoint = fetch_weights(source, None, set(), print)
    encode = Tokenizer(checkpoint).encode
    requests = [request(encode(text, add_special_tokens=True), 0) for text in (QUERY, *DOCUMENTS, " ".join(DOCUMENTS))]
    with Driver(ReplicaSettings(source, "cuda", max_seq_len=128, max_step_tokens=128)) as driver:
        answers = driver.ask(requests)
    ours, theirs = errors_against_float32(checkpoint, "bfloat16", requests, answers)
    assert ours < 2 * theirs
