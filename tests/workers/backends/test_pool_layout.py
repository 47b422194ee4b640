"""Where each cache lies in a GPU's pool."""

from itertools import pairwise

import pytest

from shardline.models.errors import InputError
from shardline.models.layer_configs import DeltaNet
from shardline.models.sharding import Layout, ModelShard
from shardline.workers.backends.cuda.kv.spans import PoolLayout
from shardline.workers.settings import ReplicaSettings
from tests.support.checkpoints.cache_kinds import CACHE_KINDS, config_of
from tests.support.checkpoints.shapes import shard_of

ON_GPU = ReplicaSettings("", "cuda")


def test_layers_of_one_shape_each_have_a_span():
    assert [place.span for place in PoolLayout(shard_of(), ON_GPU).places.values()] == [
        range(start, start + 8192) for start in (0, 8192, 16384)
    ]


def test_states_leave_gaps_so_that_each_attention_layer_still_has_a_span():
    shard = shard_of(num_layers=8, delta_net=DeltaNet((0, 1, 2, 4, 5, 6), 2, 4, 128, 128, 4))
    layout = PoolLayout(shard, ON_GPU)
    assert layout.spans == [range(8192), range(8192, 16384)]
    assert [layout.places[layer, 0].offset for layer in (0, 1, 2, 4, 5, 6)] == [0, 2688, 5376, 8192, 10880, 13568]


@pytest.mark.parametrize("kind", CACHE_KINDS)
def test_each_cache_lies_within_one_span_and_apart_from_the_others_of_its_group(tmp_path, kind):
    config = config_of(tmp_path, kind)
    for mapping in (*Layout().ranks(), *Layout(2, 2).ranks()):
        layout = PoolLayout(ModelShard.of(config, mapping), ON_GPU)
        assert [byte for span in layout.spans for byte in span] == list(range(layout.block_bytes))
        extents = []
        for section, span, offset in layout.places.values():
            end = offset + section.num_bytes // len(section.keys)
            assert span.start <= offset < end <= span.stop and offset % 16 == len(span) % 16 == 0
            extents.append(((section.group, offset), (section.group, end)))
        assert all(end <= start for (_, end), (start, _) in pairwise(sorted(extents)))


def test_heads_that_are_no_whole_vectors_are_refused():
    with pytest.raises(InputError, match=r"Make kv_cache.block_size 16"):
        PoolLayout(shard_of(head_size=20), ReplicaSettings("", "cuda", block_size=1))
