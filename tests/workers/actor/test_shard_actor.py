import asyncio
from unittest.mock import Mock

import pytest

from shardline.models.sharding import Layout
from shardline.workers.actor import shard_actor
from shardline.workers.actor.poll_answer import unpack_answer
from shardline.workers.actor.shard_actor import RankFailed, ShardActor, gpu_ordinal
from shardline.workers.requests import EngineStats, Finish, Output
from tests.support.server.fake_replicas import on_a_loop


@pytest.mark.parametrize(
    ("assigned", "visible", "ordinal"),
    [([], None, None), ([3], None, 3), (["5"], "4,5,7", 1), (["0"], "1,0", 1), (["GPU-b"], "GPU-a,GPU-b", 1)],
)
def test_the_gpu_is_counted_among_those_that_cuda_shows(assigned, visible, ordinal):
    assert gpu_ordinal(assigned, visible) == ordinal


@on_a_loop
async def test_housekeeping_goes_on_after_an_unexpected_error(monkeypatch, capsys):
    stand_ins = {
        **dict.fromkeys(("HOUSEKEEPING_SECONDS", "ORPHAN_SECONDS", "FIRST_ORPHAN_SECONDS"), 0),
        "OutputRouter": lambda _: Mock(expire=Mock(side_effect=[KeyError("lease"), [7], *[[]] * 100_000])),
        "is_gone": Mock(side_effect=[KeyError("status"), *[True] * 100_000]),
        "get_current_placement_group": lambda: "group",
        "remove_placement_group": (remove := Mock()),
        "load_rank": lambda *_: (rank, {}),
        "gc": Mock(),
    }
    for name, value in stand_ins.items():
        monkeypatch.setattr(shard_actor, name, value)
    rank, shard = Mock(), ShardActor("application", *Layout().ranks())
    await shard.start(None, None)
    while not (rank.cancel.called and remove.called):
        await asyncio.sleep(0)
    rank.cancel.assert_called_once_with([7])
    assert {"KeyError: 'lease'", "KeyError: 'status'"} <= {*capsys.readouterr().err.splitlines()}


@on_a_loop
async def test_a_ray_without_the_private_log_path_fails_no_start(monkeypatch):
    monkeypatch.setattr(shard_actor, "ray", Mock(_private=None, get_gpu_ids=list))
    assert (await ShardActor("application", *Layout().ranks()).locate()).log_path == ""


@on_a_loop
async def test_the_errors_with_which_a_failed_rank_ends_its_requests_are_not_pushed(monkeypatch):
    rank, answers = Mock(failure=None, load=EngineStats), []
    for name, value in {"load_rank": lambda *_: (rank, {}), "gc": Mock(), "POLL_SECONDS": 0}.items():
        monkeypatch.setattr(shard_actor, name, value)
    shard = ShardActor("application", *Layout().ranks())
    await shard.start(None, None)
    while not rank.start.called:
        await asyncio.sleep(0)
    (deliver,), (session, _) = rank.start.call_args.args, await shard.open_session()
    await shard.poll(session, 0, answers.append)
    deliver(Output.of_finishes(stop := Finish(0, "stop")))
    rank.failure = "A bug."
    deliver(Output.of_finishes(Finish(1, "error")))
    answer, refusal = answers
    result, _ = unpack_answer(answer)
    assert result.output.finishes == (stop,) and isinstance(refusal, RankFailed)
