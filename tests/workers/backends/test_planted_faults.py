"""The GPU's tests plant faults by quoting kernels. This notices, with no GPU, when a kernel has lost such a line."""

import pytest

from shardline.workers.backends.cuda.runtime.nvrtc import KERNELS
from tests.gpu import test_latent_kernels, test_speculation_kernels, test_start


@pytest.mark.parametrize(
    "test",
    [
        test_start.test_a_wrong_kernel_fails_the_start,
        test_latent_kernels.test_the_check_at_start_catches_a_wrong_kernel,
        test_speculation_kernels.test_the_check_at_start_catches_a_wrong_kernel,
    ],
)
def test_every_quoted_line_is_in_its_kernel(test):
    [(names, cases)] = (mark.args for mark in test.pytestmark if mark.name == "parametrize")
    faults = [dict(zip(names, case, strict=True)) for case in cases]
    assert faults
    assert [each for each in faults if each["right"] not in (KERNELS / each["file"]).read_text()] == []
