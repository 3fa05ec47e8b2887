"""The integer kernels, and which of them suits a layer on this CPU."""

from collections.abc import Iterator

import torch

from autoq.engine.native.instruction_sets import INSTRUCTION_SETS
from autoq.quant.geometry import Geometry
from autoq.quant.kernels import onednn
from autoq.quant.kernels.base import Kernel
from autoq.quant.kernels.engine import engine, shares_threads, why_slower
from autoq.quant.kernels.int_mm import IntMm
from autoq.quant.kernels.native import Native
from autoq.quant.kernels.portable import Portable

# In order of preference, for when nothing was timed.
KERNELS: dict[str, Kernel] = {k.name: k for k in (*map(Native, INSTRUCTION_SETS), onednn.OneDnn(), IntMm(), Portable())}


def _usable(geometry: Geometry) -> Iterator[str]:
    """One at a time, since asking oneDNN starts it up."""
    return (k.name for k in KERNELS.values() if k.supports(geometry) and k.is_fast() and not k.why_missing())


def candidates(geometry: Geometry) -> list[str]:
    return list(_usable(geometry)) or [Portable.name]


def pick(geometry: Geometry, wanted: str | None) -> str:
    """`wanted` if it runs here at a fair speed. Every kernel computes the same sums, so any can stand in."""
    if wanted is not None and (wanted == Portable.name or wanted in _usable(geometry)):
        return wanted
    return next(_usable(geometry), Portable.name)


def safe_range() -> bool | str:
    """The default `reduce_range`. Where a bit must go, taking it from the weights changes fewer predictions."""
    narrow = library.name in ("avx2", "avx512") if (library := engine()) else onednn.saturates()
    return "weights" if narrow else False


def slow_here() -> str | None:
    """What the torch runtime lacks on this machine."""
    if candidates(Geometry(768, 768)) == [Portable.name]:
        return (
            f"This machine has no fast int8 kernel for the torch runtime ({why_slower()}), so no plan will beat float."
        )
    if why := why_slower():
        return f"autoq's engine for this CPU is not in use, so models will be slower: {why}."
    if torch.get_num_threads() > 1 and not shares_threads():
        return "This build of torch has no OpenMP threads to share, so autoq's engine runs on one."
    return None
