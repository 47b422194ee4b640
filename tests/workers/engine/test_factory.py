"""What runs beside the making of a rank."""

from unittest.mock import Mock

import pytest

from shardline.models.sharding import Layout
from shardline.workers.engine import factory
from shardline.workers.settings import RankPlacement


@pytest.mark.parametrize(("rendezvous", "started"), [(None, [3]), (("127.0.0.1", 1), [])], ids=["alone", "with peers"])
def test_the_driver_never_starts_while_mpi_changes_the_environment(monkeypatch, rendezvous, started):
    monkeypatch.setattr(factory, "start_context", (ordinals := []).append)
    for name in ("check_gpu_support", "Rank", "EncoderRank"):
        monkeypatch.setattr(factory, name, Mock())
    factory.make_rank(Mock(device="cuda"), Layout().ranks()[0], RankPlacement(rendezvous=rendezvous, gpu=3), print)
    assert ordinals == started
