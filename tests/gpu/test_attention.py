"""Paged attention against NumPy."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from ml_dtypes import finfo

from shardline.models.errors import ShardlineError
from shardline.models.layer_configs import Indexer, Rope, Window
from shardline.models.media_tokens import MediaTokens
from shardline.models.nn.cache_spec import CacheKey
from shardline.models.nn.spec import attention_spec
from shardline.models.quantization.kv_scales import KvScales
from shardline.workers.backends.cuda.graph.launch import LaunchContext
from shardline.workers.backends.cuda.runtime import nvrtc
from shardline.workers.backends.cuda.self_check.attention import AttentionTrial, check_attention
from shardline.workers.backends.cuda.self_check.step import StepTrial
from shardline.workers.backends.cuda.step.attention_work import MASKED_BUDGETS
from shardline.workers.settings import ReplicaSettings, SpeculationSettings
from tests.support.checkpoints.shapes import shard_of


class AttentionHarness(AttentionTrial):
    """The one layer of a model with `heads`, which are the query heads, the KV heads and their size."""

    def __init__(
        self, stream, heads, dtype="bfloat16", block_size=16, window=None, kv_dtype=None, indexer=None, **options
    ):
        has_norms, has_sinks = options.pop("has_norms", False), options.pop("has_sinks", False)
        sizes = dict(zip(("num_heads", "num_kv_heads", "head_size"), heads, strict=True))
        media = MediaTokens(256, sees_ahead="everywhere") if options.pop("sees_ahead", False) else None
        of_config = {"window": window and Window(window, (0,)), "rope": options.pop("rope", Rope(500_000.0))}
        shard = shard_of(num_layers=1, indexer=indexer, media=media, **of_config, **sizes)
        settings = ReplicaSettings("", "cuda", dtype=dtype, block_size=block_size, kv_dtype=kv_dtype)
        settings = replace(settings, speculation=options.pop("speculation", None))
        context = LaunchContext(stream, shard, replace(settings, max_running=256, max_step_tokens=2048))
        context.kv_scales = {CacheKey(0): KvScales(0.5, 1.3)} if kv_dtype else {}
        super().__init__(context, replace(attention_spec(shard.config, 0), **options), has_norms, has_sinks)
        # For an FP8 product a query is the sum of two e4m3 numbers, which hold fewer bits than float16.
        self.tolerance = 0.012 if dtype == "bfloat16" else 0.004 if kv_dtype else 0.002

    def check_ragged(self):
        self.check([(64, 1)], 1)
        self.check([(1500, 1)], 1)
        self.check([(15, 1), (16, 1), (0, 5), (333, 6), (64, 1), (60, 17)], 32)
        self.check([(0, 1), (17, 1), (3000, 1), (0, 2), (0, 257), (63, 65), (700, 130), (128, 1), (31, 33)], 512)
        self.check([(2600, 40), (1100, 3)], 64)
        self.check([(int(start), 1 + index % 2) for index, start in enumerate(self.random.integers(0, 150, 160))], 256)

    def check(self, entries, bucket, **options):
        """Each step finds what the last one left in the counters of splits."""
        arguments, expected, expected_cache = self.begin(entries, bucket, **options)
        got = self.run("attention", (bucket, expected.shape[1]), *arguments)[: len(expected)]
        errors = np.linalg.norm(got - expected, axis=1) / np.linalg.norm(expected, axis=1)
        assert errors.max() < self.tolerance, (entries[:9], errors.max(), np.flatnonzero(~(errors < self.tolerance)))
        if "first_block" not in options:
            written, wanted = (
                each.astype(np.float32) for each in (self.context.pool.read_cache(self.key), expected_cache)
            )
            # A key that lies between two cells may fall to either, by the last bit of a sine.
            np.testing.assert_allclose(written, wanted, atol=0.002, rtol=float(finfo(expected_cache.dtype).eps))
            assert np.mean((written != wanted) & ~np.isnan(wanted)) < 0.01


@pytest.mark.parametrize(
    ("heads", "options"),
    [
        ((16, 4, 128), {}),
        ((3, 3, 128), {"dtype": "float16", "block_size": 32, "window": 200, "sees_ahead": True}),
        ((18, 2, 64), {"window": 128, "has_sinks": True}),
        ((6, 1, 256), {"has_norms": True, "is_gated": True, "rope": Rope(1e7, size=64, axes=(0, 1, 2) * 10 + (0, 1))}),
        ((8, 1, 512), {"has_norms": True, "norms_values": True, "rope": Rope(1e6, "proportional", size=128)}),
    ],
)
def test_attention_at_ragged_lengths(each_generation, stream, heads, options):
    AttentionHarness(stream, heads, **options).check_ragged()


@pytest.mark.parametrize(
    ("heads", "options"),
    [
        ((20, 2, 64), {"dtype": "float16", "block_size": 128, "window": 1, "rope": None}),
        ((3, 3, 96), {"dtype": "float16", "window": 2047, "has_norms": True, "is_gated": True}),
        ((16, 1, 128), {"rope": Rope(1e4, amplitude=1.2, size=96, is_interleaved=True), "block_size": 48}),
        ((4, 2, 256), {"window": 17, "has_norms": True, "shares_kv": True, "sees_ahead": True}),
    ],
)
def test_attention_with_rarer_options(stream, heads, options):
    AttentionHarness(stream, heads, **options).check_ragged()


@pytest.mark.parametrize(
    ("heads", "options"),
    [
        ((4, 2, 128), {}),
        ((9, 1, 64), {"dtype": "float16", "block_size": 32, "window": 200}),
        ((2, 2, 96), {"block_size": 64, "window": 17}),
        ((2, 1, 256), {}),
        ((4, 2, 512), {"has_sinks": True, "is_gated": True}),
    ],
)
def test_attention_over_an_fp8_cache(stream, heads, options):
    harness = AttentionHarness(stream, heads, kv_dtype="fp8", **options)
    harness.check_ragged()
    qkv = harness.qkv(41)
    qkv[:, -heads[1] * heads[2] :] *= 1024  # Most of these values saturate.
    harness.check([(20, 1), (3, 40)], 64, qkv=qkv)


@pytest.mark.parametrize(
    ("heads", "options"),
    [
        ((8, 2, 128), {}),
        ((9, 3, 64), {"dtype": "float16", "window": 40, "sees_ahead": True}),
        ((18, 2, 64), {"window": 700, "has_sinks": True, "kv_dtype": "fp8"}),
        ((8, 1, 256), {"has_norms": True, "is_gated": True, "rope": Rope(1e7, size=64, axes=(0, 1, 2) * 10 + (0, 1))}),
        ((2, 1, 512), {"has_norms": True, "shares_kv": True, "block_size": 48}),
        ((1, 1, 96), {}),
        ((4, 2, 64), {"indexer": Indexer(1, 256, 160, 4)}),
    ],
    ids=["llama", "window", "fp8", "axes", "widest", "one-head", "sparse"],
)
def test_guesses_attend_from_their_true_positions(stream, heads, options):
    """The lists are written for later starts, and the cache holds NaN from each true start on."""
    harness = AttentionHarness(stream, heads, speculation=SpeculationSettings(15), **options)
    harness.check([(63, 1)], 1, excess=900)
    harness.check([(0, 4), (157, 6), (700, 3), (15, 1), (30, 18)], 32, excess=(800, 9, 2, 1, 0))
    harness.check([(2500, 11), (0, 2)], 192, excess=(30, 1500))
    guesses = [(int(start), 1 + index) for index, start in enumerate(harness.random.integers(0, 300, 16))]
    harness.check([(70, 60), *guesses, (0, 17)], 256, excess=(0, *range(16), 0))


def test_guesses_share_a_long_context_among_all_multiprocessors(stream):
    harness = AttentionHarness(stream, (8, 1, 128), speculation=SpeculationSettings(3))
    for bucket in (4, 192):
        harness.check([(70_000, 4)], bucket, excess=3)


@pytest.mark.parametrize(
    ("file", "right", "wrong"),
    [
        ("attention/decode_items.cuh", "min(seen.end, whole.end)", "whole.end"),
        ("attention/decode.cu", "HEADS_PER_BLOCK << band_bits", "HEADS_PER_BLOCK"),
    ],
    ids=["mask", "bands"],
)
def test_the_check_at_start_catches_wrong_attention_for_guesses(stream, plant, file, right, wrong):
    def check():
        harness = AttentionHarness(stream, (4, 1, 64), speculation=SpeculationSettings(3))
        operation = SimpleNamespace(arguments=(None, harness.spec, harness.weights, None))
        check_attention(StepTrial(harness.context), operation)

    check()
    plant(file, right, wrong)
    with pytest.raises(ShardlineError, match="disagrees with NumPy"):
        check()


def test_attention_over_an_fp8_cache_as_ada(stream, monkeypatch):
    monkeypatch.setattr(stream.gpu, "capability", 89)
    monkeypatch.setattr(nvrtc, "OUTPUT", "ptx")
    AttentionHarness(stream, (2, 1, 256), kv_dtype="fp8").check([(70, 1), (0, 70), (1100, 40)], 128)


def test_queries_deep_in_a_prompt_lose_no_more_than_their_rounding_to_fp8(stream):
    harness = AttentionHarness(stream, (4, 2, 128), kv_dtype="fp8")
    harness.tolerance = 0.05
    harness.check([(4000, 200)], 256)


@pytest.mark.parametrize(("heads", "kv_dtype"), [((16, 2, 256), None), ((4, 2, 64), "fp8")])
def test_sparse_attention_sees_only_what_was_selected(stream, heads, kv_dtype):
    harness = AttentionHarness(stream, heads, kv_dtype=kv_dtype, indexer=Indexer(1, 256, 160, 4))
    harness.check_ragged()
    harness.check([(MASKED_BUDGETS * 160 - 30, 60)], 64)


def test_sparse_attention_masks_a_long_context(stream):
    AttentionHarness(stream, (4, 2, 64), kv_dtype="fp8", indexer=Indexer(1, 256, 4096, 4)).check([(32750, 40)], 64)


def test_scores_may_rise_steeply_along_a_prompt(stream):
    """Each tile of keys outweighs all before it, by more or by less than what makes the kernel rescale its sums."""
    harness = AttentionHarness(stream, (2, 1, 128), "float16", rope=None)
    heads = harness.qkv(600).reshape(600, 4, 128)
    heads[:, :2, 0], heads[:, 2, 0] = (2, 32), np.arange(600) / 4
    harness.check([(0, 600)], 640, qkv=heads.reshape(600, -1))


def test_attention_over_128k_tokens_in_blocks_past_32_bit_offsets(stream):
    harness, elements_per_block = AttentionHarness(stream, (4, 2, 128), kv_dtype="fp8"), 2 * 2 * 16 * 128
    harness.tolerance = 0.05
    harness.check([((1 << 17) - 1, 1), ((1 << 17) - 40, 40)], 64, first_block=(1 << 32) // elements_per_block - 100)
