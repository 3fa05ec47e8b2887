"""Plans a native call's arena: buffers that are never in use together share a slot of it."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from autoq.engine.ir.native_tensors import Select
from autoq.engine.ir.ops import Op
from autoq.engine.ir.sizes import Int, hint
from autoq.engine.ir.views import Buffer


@dataclass
class _Slot:
    buffers: list[Buffer] = field(default_factory=list)
    size: int = 0  # in bytes, for the hints
    busy_until: int = 0  # a phase


def bytes_of(buffer: Buffer) -> Int:
    return buffer.size * buffer.dtype.itemsize


def _best_fit(free: Sequence[_Slot], size: int) -> _Slot:
    """One that is large enough, then the nearest in size, then the last used, which is likeliest to be in the cache."""
    return min(free, key=lambda slot: (slot.size < size, abs(slot.size - size), -slot.busy_until))


def slots(phases: Sequence[Sequence[Op]], outputs: Collection[Buffer]) -> list[list[Buffer]]:
    """The buffers of each slot. The call's outputs have memory of their own."""
    last_read = {view.buffer: number for number, phase in enumerate(phases) for op in phase for view in op.reads}
    planned: list[_Slot] = []
    has_memory = set(outputs)  # a joined buffer has several writers
    for number, phase in enumerate(phases):
        for op in phase:
            for buffer in op.writes:
                if buffer in has_memory:
                    continue
                has_memory.add(buffer)
                size = hint(bytes_of(buffer))
                if free := [slot for slot in planned if slot.busy_until < number]:
                    slot = _best_fit(free, size)
                else:
                    planned.append(slot := _Slot())
                slot.buffers.append(buffer)
                slot.size = max(slot.size, size)
                # A thread that lags behind still counts a finished job's rows, so what a Select wrote must last.
                slot.busy_until = len(phases) if isinstance(op, Select) else last_read.get(buffer, number)
    return [slot.buffers for slot in planned]
