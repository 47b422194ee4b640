"""MTP heads and EAGLE-3 drafts give the logits of their references, on one rank and on several."""

from dataclasses import replace
from unittest import mock

import numpy as np
import pytest

from shardline.cluster.topology.spec import ModelSpec
from shardline.models.sharding import Layout
from shardline.workers.kv_transfer.routes import plan_routes
from shardline.workers.settings import ReplicaSettings, SpeculationSettings
from tests.support.checkpoints.draft_heads import add_mtp, write_eagle3
from tests.support.checkpoints.families import write_family
from tests.support.checkpoints.recent_families import write_recent_family
from tests.support.engine.heads import head_logits
from tests.support.engine.pairs import paired
from tests.support.engine.threads import ThreadReplica

TEXT = np.random.default_rng(0).integers(3, 500, 45)
TAPS = "eagle_aux_hidden_state_layer_ids"


def assert_logits_match(expected, folder, speculation, *layouts):
    for layout in (Layout(), Layout(2), *layouts):
        settings = ReplicaSettings(str(folder), "cpu", layout=layout, speculation=speculation)
        np.testing.assert_allclose(head_logits(settings, TEXT), expected, atol=2e-4, err_msg=str(layout))


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        ("qwen3.5", Layout(1, 2)),
        ("qwen3.5-moe", Layout(2, expert_parallel=True)),
        ("qwen3-next", Layout(3)),
        ("qwen4", Layout(1, 3)),
        ("qwen4-moe", Layout(2, 2)),
        ("deepseek-v3", Layout(2, 2, expert_parallel=True)),
        ("deepseek-v3.2", Layout(1, 3)),
        ("glm-4.7-flash", Layout(4)),
    ],
)
def test_an_mtp_head_has_the_logits_of_transformers(tmp_path, name, layout):
    from tests.support.reference.draft_heads import mtp_logits

    folder = add_mtp(write_recent_family(tmp_path, name))
    assert_logits_match(mtp_logits(folder, TEXT), folder, SpeculationSettings(head="mtp"), layout)


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    """It has enough layers for the usual taps to be three different ones."""
    return write_family(tmp_path_factory.mktemp("base"), "qwen3", num_hidden_layers=8, head_dim=32)


@pytest.mark.parametrize(
    ("written", "taps", "options"),
    [
        pytest.param({"form": "torch"}, (2, 4, 5), {}, id="original"),
        pytest.param({"eagle_config": {TAPS: [1, 2, 6]}}, (2, 3, 7), {}, id="taps-as-outputs"),
        pytest.param({"eagle_config": {TAPS: [3, 6, 8], "norm_before_fc": True}}, (3, 6, 8), {}, id="taps-as-inputs"),
        pytest.param({"eagle_config": {"use_aux_hidden_state": False}, "draft_vocab_size": 509}, (), {}, id="no-taps"),
        pytest.param({"layer": {"use_sliding_window": True, "sliding_window": 9}}, (2, 4, 5), {}, id="window"),
        pytest.param({"form": "speculators", TAPS: [1, 4, 5]}, (1, 4, 5), {"normed_residual": True}, id="speculators"),
        pytest.param(
            {
                "form": "speculators",
                "layer": {"model_type": "qwen3", "hidden_size": 96, "num_attention_heads": 6, "num_key_value_heads": 3},
                "target_hidden_size": 128,
                "norm_before_residual": False,
                "fc_norm": True,
                "norm_output": True,
            },
            (2, 4, 5),
            {"normed_output": True},
            id="a-shape-of-its-own",
        ),
    ],
)
def test_an_eagle3_draft_has_the_logits_of_the_paper(tmp_path, base, written, taps, options):
    from tests.support.reference.draft_heads import eagle3_logits

    draft = write_eagle3(tmp_path, base, **written)
    speculation = SpeculationSettings(head="eagle3", draft=str(draft))
    assert_logits_match(eagle3_logits(draft, base, TEXT, taps, **options), base, speculation, Layout(1, 4))


def test_the_precheck_covers_a_draft_between_pools_of_unequal_layouts(tmp_path, base):
    """The draft's three KV heads are dealt to ranks in another way than the model's two."""
    drafts = [
        write_eagle3(tmp_path / name, base, layer={"num_attention_heads": 6, "num_key_value_heads": 3}, **options)
        for name, options in (("draft", {}), ("other", {TAPS: [2, 3, 5]}))
    ]

    def replica(role, draft):
        speculation, pools = {"method": "eagle3", "draft": str(draft)}, {"prefill": {"tp": 2}, "decode": {"pp": 2}}
        spec = ModelSpec(name="m", checkpoint=str(base), speculation=speculation, **pools)
        settings = replace(spec.replica_settings(role, "cpu"), max_kv_tokens=1024, loads_weights=False)
        return ThreadReplica(settings, role)

    with paired(replica("prefill", drafts[0]), replica("decode", drafts[0])) as pair:
        assert pair.precheck().verdict == "PASS"
        with mock.patch("shardline.cluster.precheck.pair.plan_routes", routes_without_the_head):
            assert "wrong values: layer 8, K of head 0" in pair.precheck().detail
    with paired(replica("prefill", drafts[0]), replica("decode", drafts[1])) as pair:
        assert "the config's draft_head" in pair.precheck().detail


def routes_without_the_head(config, *layouts):
    return plan_routes(replace(config, draft_head=None), *layouts)
