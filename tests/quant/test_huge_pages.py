import mmap
import weakref

import pytest

from autoq.quant.kernels import huge_pages

pytestmark = pytest.mark.skipif(not hasattr(mmap, "MADV_HUGEPAGE"), reason="only Linux has them")


def test_freeing_a_piece_gives_its_pages_back_and_leaves_its_neighbours():
    slabs, size = huge_pages._Slabs(), 100_001
    before, middle, after = (slabs.take(size) for _ in range(3))
    before[:], middle[:], after[:] = 1, 2, 3
    slab, start = slabs._latest(), middle.ctypes.data - before.ctypes.data
    assert slab[start] == 2
    del middle
    assert slab[start : start + size] == bytes(size)
    assert (before == 1).all() and (after == 3).all()


def test_a_slab_goes_with_its_last_piece():
    slabs = huge_pages._Slabs()
    piece = slabs.take(100_000)
    slab = weakref.ref(slabs._latest())
    del piece
    assert slab() is None


@pytest.mark.parametrize("size", [100, 100_000, 40_000_000])
def test_a_tensor_and_its_views_keep_their_own_bytes(size):
    whole = huge_pages.empty_bytes(size)
    assert whole.untyped_storage().nbytes() == size and whole.data_ptr() % 64 == 0
    end = whole[-50:].fill_(7)
    del whole
    assert end.tolist() == [7] * 50
