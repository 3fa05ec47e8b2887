"""Integer kernels, and which of them suits a layer on this CPU."""

from autoq.quant.geometry import Geometry
from autoq.quant.kernels import onednn
from autoq.quant.kernels.avx2 import Avx2
from autoq.quant.kernels.base import Kernel
from autoq.quant.kernels.int_mm import IntMm
from autoq.quant.kernels.portable import Portable

# In order of preference, for when nothing was timed.
KERNELS: dict[str, Kernel] = {kernel.name: kernel for kernel in (Avx2(), onednn.OneDnn(), IntMm(), Portable())}


def candidates(geometry: Geometry) -> list[str]:
    usable = [k for k in KERNELS.values() if k.supports(geometry) and k.is_fast() and not k.why_missing()]
    return [kernel.name for kernel in usable] or [Portable.name]


def pick(geometry: Geometry, wanted: str | None) -> str:
    """`wanted` if it runs here at a fair speed. Every kernel computes the same sums, so any can stand in."""
    usable = candidates(geometry)
    return wanted if wanted is not None and wanted in (*usable, Portable.name) else usable[0]


def safe_range() -> bool | str:
    """The default `reduce_range`. Where a bit must go, taking it from the weights changes fewer predictions."""
    return "weights" if onednn.saturates() else False
