import json
from pathlib import Path

import numpy as np

from shardline.workers.backends.cpu import experts
from shardline.workers.settings import ReplicaSettings
from tests.support.engine.in_process import Driver, request

CONFIG = Path(__file__).parents[3] / "benchmarks/qwen3-30b-a3b/config.json"


def test_the_tokens_of_a_sequence_spread_over_the_experts(tmp_path, monkeypatch):
    """Otherwise a benchmark would read fewer experts than a real model does. It takes a real width to go wrong."""
    smaller = {"num_hidden_layers": 2, "vocab_size": 1024, "moe_intermediate_size": 8, "eos_token_id": 1}
    (tmp_path / "config.json").write_text(json.dumps(json.loads(CONFIG.read_text()) | smaller))
    route, routed = experts.route, []
    monkeypatch.setattr(experts, "route", lambda *given: routed.append(route(*given)) or routed[-1])
    with Driver(ReplicaSettings(str(tmp_path), "cpu", cpu_threads=1, max_seq_len=256, random_weights=True)) as driver:
        driver.ask([request(np.random.default_rng(0).integers(1024, size=128), 1)])
    chosen, _ = routed[-1]
    assert chosen.shape == (128, 8) and len(np.unique(chosen)) > 120
