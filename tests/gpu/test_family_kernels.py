"""The kernels that only some families use, against NumPy."""

from tests.gpu.kernel_harness import KernelHarness
from tests.support.checkpoints.shapes import plan_of, shard_of


def test_look_ups_follow_positions(stream):
    harness = KernelHarness(stream, shard_of(pp=2))
    table = harness.normal(20, 1048)
    harness.begin(plan_of([(17, 3), (0, 1), (5, 2)]))
    got = harness.run("look_up", (8, 1048), harness.weight(table), "position")
    assert (got[:6] == table[[17, 18, 19, 0, 5, 6]]).all()
    assert (got[6:] == 0).all()
