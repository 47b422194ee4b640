import pytest

from shardline.workers.backends.cuda.runtime.huge_pages import PAGE_BYTES, touched_huge_pages
from shardline.workers.backends.cuda.runtime.signature import LOWEST_ADDRESS


@pytest.mark.parametrize(("num_bytes", "num_pages"), [(1, 1), (PAGE_BYTES, 1), (3 * PAGE_BYTES + 1, 4)])
def test_memory_is_whole_pages_of_zeros_at_an_address_that_a_kernel_takes(num_bytes, num_pages):
    memory = touched_huge_pages(num_bytes)
    assert (memory.nbytes, memory.ctypes.data % PAGE_BYTES, memory.any()) == (num_pages * PAGE_BYTES, 0, False)
    assert memory.ctypes.data >= LOWEST_ADDRESS
