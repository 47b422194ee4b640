"""When a pool grows and shrinks."""

import pytest

from shardline.cluster.control.scaling import Pressure, Scaler
from shardline.cluster.topology.pool import Scaling

BOUNDS = Scaling(min=1, max=6, up_after_s=10, down_after_s=60)
IDLE, QUEUED = Pressure(0, 0, 0.0, 0.0), Pressure(8, 2, 0.3, 1.0)


def changes(size, pressure, seconds=300, bounds=BOUNDS, start_seconds=0):
    """Each new size with its time. `pressure` is that on one replica, given the time and how many serve."""
    scaler, serving, seen, ready_at = Scaler(bounds), size, [], 0
    for now in range(seconds):
        serving = size if now >= ready_at else min(serving, size)
        if (wanted := scaler.size(now, size, [pressure(now, serving)] * serving)) != size:
            size, ready_at = wanted, now + start_seconds
            seen.append((now, size))
    return seen


@pytest.mark.parametrize("pressure", [QUEUED, Pressure(3, 0, 0.9, 0.1)], ids=["a queue", "a full cache"])
def test_lasting_pressure_grows_a_pool_up_to_its_max(pressure):
    seen = changes(1, lambda *_: pressure)
    assert (seen[0], seen[-1][1]) == ((10, 2), 6)


def test_a_long_queue_doubles_a_pool_and_no_more():
    assert changes(2, lambda *_: Pressure(8, 100, 0.3, 1.0)) == [(10, 4), (21, 6)]


def test_a_short_burst_changes_nothing():
    assert changes(1, lambda now, _: QUEUED if now % 30 < 3 else IDLE) == []


def test_it_waits_for_a_new_replica_before_it_adds_another():
    assert changes(1, lambda *_: QUEUED, seconds=150, start_seconds=100) == [(10, 2), (120, 3)]


def test_an_idle_pool_shrinks_by_one_at_a_time_down_to_its_min():
    assert changes(4, lambda *_: IDLE, bounds=BOUNDS.model_copy(update={"min": 2})) == [(60, 3), (121, 2)]


def test_one_busy_moment_puts_off_shrinking():
    assert changes(2, lambda now, _: Pressure(8, 0, 0.6, 0.2) if now == 50 else IDLE) == [(111, 1)]


def test_a_replica_that_never_found_room_is_given_up_once_it_is_not_needed():
    assert changes(1, lambda now, _: QUEUED if now < 100 else IDLE, start_seconds=999) == [(10, 2), (160, 1)]


def test_a_pool_with_no_replica_up_is_left_alone():
    scaler = Scaler(BOUNDS)
    assert {scaler.size(now, 3, []) for now in range(300)} == {3}


@pytest.mark.parametrize("size", [1, 6])
def test_no_steady_demand_makes_it_go_back_and_forth(size):
    for requests in range(0, 60, 3):

        def shared(_, serving, requests=requests):
            running = min(8, requests / serving)
            return Pressure(running, requests / serving - running, running / 8, running / 8)

        sizes = [size, *(each for _, each in changes(size, shared, seconds=200))]
        assert sizes in (sorted(sizes), sorted(sizes, reverse=True))
