"""Latent attention and the indexers against NumPy."""

from types import SimpleNamespace

import numpy as np
import pytest
from ml_dtypes import finfo

from shardline.models.arrays import cdiv
from shardline.models.errors import ShardlineError
from shardline.models.layer_configs import Indexer, Latent, Rope
from shardline.models.nn.cache_spec import CacheKey
from shardline.models.nn.spec import layer_spec
from shardline.workers.backends.cuda.self_check.bounds import send_with_bounds
from shardline.workers.backends.cuda.self_check.latent import CHECKS, LatentTrial
from shardline.workers.backends.cuda.self_check.step import StepTrial
from tests.gpu.kernel_harness import KernelHarness
from tests.support.checkpoints.shapes import plan_of, shard_of

INTERLEAVED = Rope(10_000.0, is_interleaved=True)
DEEPSEEK = {"head_size": 192, "latent": Latent(None, 512, 64, 128), "rope": INTERLEAVED}
GLM = {"head_size": 256, "latent": Latent(None, 512, 64, 256), "rope": Rope(10_000.0, amplitude=1.2)}
TINY = {"head_size": 32, "latent": Latent(None, 40, 8, 16), "rope": INTERLEAVED}
QWEN = {"head_size": 256}
DEEPSEEK_INDEXER = Indexer(64, 128, 2048)
FP8, FLOAT16 = {"kv_dtype": "fp8"}, {"dtype": "float16"}
# Each is a bucket, and the start and length of each entry.
RAGGED = [
    (1, [(0, 1)]),
    (1, [(1500, 1)]),
    (16, [(15, 1), (16, 1), (0, 5), (333, 6), (63, 1), (64, 1)]),
    (192, [(0, 1), (17, 1), (900, 1), (0, 2), (0, 77), (63, 45), (300, 30), (128, 1)]),
    (160, [(start * 7 % 90, 1) for start in range(150)]),
]


class Case:
    def __init__(self, stream, shape, num_heads=2, indexer=None, **settings):
        shard = shard_of(num_layers=1, num_heads=num_heads, num_kv_heads=num_heads, indexer=indexer, **shape)
        self.harness = KernelHarness(stream, shard, **{"max_step_tokens": 256, "max_seq_len": 2048} | settings)
        self.spec = layer_spec(shard.config, 0).mixer
        self.eps = None if "latent" in shape else 1e-6

    def begin(self, bucket, entries, excess=0):
        counts = [cdiv(start + excess + length, self.harness.block_size) for start, length in entries]
        rows = np.split(self.harness.random.permutation(sum(counts)), np.cumsum(counts)[:-1])
        send_with_bounds(self.harness.context, self.harness.step, plan := plan_of(entries, bucket, rows), excess)
        return LatentTrial(self.harness, plan, np.stack([np.pad(row, (0, max(counts) - len(row))) for row in rows]))

    def check_attention(self, *step):
        trial = self.begin(*step)
        got, expected = (each.reshape(-1, self.spec.value_size) for each in trial.attention(self.spec))
        self.harness.compare("latent attention", got, expected, 2 * self.harness.tolerance)
        assert np.linalg.norm(got - expected) < self.harness.tolerance / 2 * np.linalg.norm(expected)
        self.check_cache(trial, CacheKey(0))

    def check_selection(self, *step):
        trial = self.begin(*step)
        self.harness.compare("indexer", *trial.selection(self.spec.indexer, self.eps), self.harness.tolerance / 2)
        self.check_cache(trial, self.spec.indexer.key)

    def check_cache(self, trial, key):
        """A key that lies between two cells may fall to either, by the last bit of a sine."""
        written, wanted = trial.pool.read_cache(key).astype(np.float32), trial.cells.astype(np.float32)
        np.testing.assert_allclose(written, wanted, atol=0.002, rtol=float(finfo(trial.cells.dtype).eps))


@pytest.mark.parametrize(
    ("each_generation", "shape", "num_heads", "settings"),
    [
        ("this GPU", DEEPSEEK, 16, {}),
        ("this GPU", GLM, 20, FLOAT16 | {"block_size": 48}),
        ("as Ampere", TINY, 3, {}),
    ],
    ids=["deepseek", "glm", "tiny as Ampere"],
    indirect=["each_generation"],
)
def test_latent_attention_at_ragged_sizes(stream, each_generation, shape, num_heads, settings):
    case = Case(stream, shape, num_heads, **settings)
    for step in RAGGED:
        case.check_attention(*step)


@pytest.mark.parametrize("capability", [89, None], ids=["as Ada", "this GPU"])
def test_latent_attention_over_an_fp8_cache(stream, monkeypatch, capability):
    if capability:
        monkeypatch.setattr(stream.gpu, "capability", capability)
        monkeypatch.setattr("shardline.workers.backends.cuda.runtime.nvrtc.OUTPUT", "ptx")
    case = Case(stream, DEEPSEEK, 16, **FP8)
    for step in RAGGED:
        case.check_attention(*step)


@pytest.mark.parametrize("settings", [{}, FP8], ids=["16-bit", "fp8"])
def test_a_block_carries_on_through_many_tiles_and_items(stream, monkeypatch, settings):
    monkeypatch.setattr(stream.gpu, "num_multiprocessors", 3)
    Case(stream, DEEPSEEK, 16, **settings).check_attention(*RAGGED[3])


@pytest.mark.parametrize("num_heads", [72, 128])
def test_a_token_may_have_more_heads_than_an_item_has_rows(stream, num_heads):
    Case(stream, DEEPSEEK, num_heads).check_attention(*RAGGED[2])


@pytest.mark.parametrize(
    ("shape", "num_heads", "indexer", "settings"),
    [(DEEPSEEK, 16, None, FP8), (GLM, 20, None, {}), (DEEPSEEK, 16, Indexer(2, 64, 130), {})],
    ids=["one-job", "two-jobs", "sparse"],
)
def test_guesses_attend_from_their_true_positions(stream, shape, num_heads, indexer, settings):
    """The lists are written for later starts, and the cache holds NaN from each true start on."""
    case = Case(stream, shape, num_heads, indexer, **settings)
    for excess in (3, 200):
        case.check_attention(16, [(0, 4), (61, 4), (126, 4), (700, 4)], excess)
    case.check_attention(64, [(125, 1), (60, 11), (5, 30)], 6)


@pytest.mark.parametrize(("shape", "indexer"), [(DEEPSEEK, Indexer(64, 128, 40)), (QWEN, Indexer(4, 256, 64, 4))])
def test_an_indexer_chooses_among_the_keys_of_the_true_context(stream, shape, indexer):
    Case(stream, shape, indexer=indexer).check_selection(32, [(0, 4), (37, 4), (63, 7), (250, 4), (700, 1)], 45)


@pytest.mark.parametrize(("num_heads", "budget", "settings"), [(16, 130, {}), (72, 21, FP8)])
def test_latent_attention_sees_only_the_selected_tokens(stream, num_heads, budget, settings):
    case = Case(stream, DEEPSEEK, num_heads, Indexer(2, 64, budget), **settings)
    case.check_attention(1, [(1500, 1)])
    case.check_attention(64, [(budget - 1, 1), (budget, 1), (0, 9), (budget - 20, 37), (700, 3)])


@pytest.mark.parametrize(
    ("shape", "indexer", "settings"),
    [
        (DEEPSEEK, Indexer(64, 128, 40), {}),
        (DEEPSEEK, Indexer(20, 128, 130), FP8),
        (TINY, Indexer(3, 24, 17), FLOAT16),
        (QWEN, Indexer(4, 256, 64, 4), {}),
        ({"head_size": 64}, Indexer(1, 128, 30, 4), FP8),
        ({"head_size": 32}, Indexer(16, 40, 16, 2), FLOAT16),
    ],
    ids=["tokens", "tokens-fp8", "tokens-tiny", "blocks", "blocks-fp8", "blocks-tiny"],
)
def test_an_indexer_chooses_the_best_keys(stream, shape, indexer, settings):
    case = Case(stream, shape, indexer=indexer, **settings)
    for step in RAGGED:
        case.check_selection(*step)


@pytest.mark.parametrize(("shape", "indexer"), [(DEEPSEEK, Indexer(8, 64, 2048)), (QWEN, Indexer(4, 256, 2048, 4))])
def test_an_indexer_takes_a_long_context_in_passes(stream, monkeypatch, shape, indexer):
    monkeypatch.setattr("shardline.workers.backends.cuda.step.indexer_work.MAX_SCORES", 100_000 // indexer.block_size)
    case = Case(stream, shape, indexer=indexer, max_seq_len=20_000)
    assert case.harness.context.step.layout.indexer.num_passes(32) == 7
    case.check_selection(32, [(19_000, 1), (5, 6), (2040, 17), (4500, 3)])


def test_of_equal_scores_the_first_wins(stream, monkeypatch):
    case = Case(stream, DEEPSEEK, indexer=Indexer(8, 64, 50), max_seq_len=6000)
    monkeypatch.setattr(case.harness, "normal", lambda *shape: np.zeros(shape, np.float32))
    trial = case.begin(4, [(5000, 2)])
    trial.selection(case.spec.indexer, None)
    assert trial.selected.tolist() == [[*range(50), -1, -1]] * 2


@pytest.mark.parametrize(
    ("name", "file", "right", "wrong"),
    [
        ("latent_attention", "latent/merge.cu", "? log_totals[i] :", "? 0 :"),
        ("select_tokens", "indexer/score.cu", "fmaxf(c[i / 4][i % 4], 0)", "c[i / 4][i % 4]"),
        ("select_blocks", "indexer/top_k.cu", "+ i <= position", "+ i < position"),
    ],
)
def test_the_check_at_start_catches_a_wrong_kernel(stream, plant, name, file, right, wrong):
    def check():
        shape, indexer = (QWEN, Indexer(4, 256, 2048, 4)) if name == "select_blocks" else (DEEPSEEK, DEEPSEEK_INDEXER)
        context = Case(stream, shape, 16, indexer).harness.context
        CHECKS[name](StepTrial(context), SimpleNamespace(name=name, arguments=(None, None, None, 1e-6)))

    check()
    plant(file, right, wrong)
    with pytest.raises(ShardlineError, match="disagrees with NumPy"):
        check()
