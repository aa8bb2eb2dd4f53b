import weakref

import numpy as np
import pytest

from assets_pkg.kernels.buffers import MIN_POOLED_ELEMENTS, BufferPool


def test_buffer_is_reused_only_after_release():
    pool = BufferPool()
    with pool.lease_buffer(MIN_POOLED_ELEMENTS + 8) as first:
        pass
    with pool.lease_buffer(MIN_POOLED_ELEMENTS) as second, pool.lease_buffer(MIN_POOLED_ELEMENTS) as third:
        assert second.shape == (MIN_POOLED_ELEMENTS,)
        assert np.shares_memory(first, second)
        assert not np.shares_memory(second, third)


def test_idle_buffers_are_freed_when_none_fits():
    pool = BufferPool()
    with pool.lease_buffer(2 * MIN_POOLED_ELEMENTS) as buffer:
        reference = weakref.ref(buffer)
    del buffer
    assert reference() is not None
    pool.acquire_buffer(MIN_POOLED_ELEMENTS)
    assert reference() is None


def test_interrupted_lease_is_not_reused():
    pool = BufferPool()
    with pytest.raises(KeyboardInterrupt), pool.lease_buffer(MIN_POOLED_ELEMENTS) as buffer:
        raise KeyboardInterrupt
    assert not np.shares_memory(buffer, pool.acquire_buffer(MIN_POOLED_ELEMENTS))
