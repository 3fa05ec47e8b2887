"""One call of native code: its jobs as words, with the sizes and addresses still to be filled in."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from autoq.engine.ir.ops import Op
from autoq.engine.ir.sizes import Int, Size
from autoq.engine.ir.views import CONSTANTS, Buffer
from autoq.engine.native.jobs import Declarations, Pointer
from autoq.engine.program import memory, schedule
from autoq.engine.program.jobs import jobs_of

ARENA = 1  # among a call's addresses, which are 0, the arena's, the inputs' and the outputs'


class Relocation(NamedTuple):
    """What is added to a word for each call. Each is an index, and index 0 adds nothing."""

    word: int
    size: int = 0
    slot: int = 0  # where that starts in the arena
    address: int = 0


@dataclass(frozen=True, eq=False)
class NativeCall:
    ops: tuple[Op, ...]
    inputs: tuple[Buffer, ...]
    outputs: tuple[Buffer, ...]
    words: np.ndarray
    constants: tuple[tuple[int, Buffer], ...]  # the words to which a weight's or a scalar's address is added
    relocations: np.ndarray  # with a row for each Relocation
    sizes: tuple[Int, ...]
    slots: tuple[tuple[Int, ...], ...]  # the sizes in bytes of the buffers in each
    job_ops: tuple[Op, ...]  # the operation that each job belongs to
    work: Int


def native_call(ops: Sequence[Op], wanted: Collection[Buffer], declarations: Declarations) -> NativeCall:
    """`wanted` are the buffers that something reads after it."""
    phases = schedule.phases(ops)
    written = dict.fromkeys(buffer for op in ops for buffer in op.writes)
    outputs = [buffer for buffer in written if buffer in wanted]
    read = dict.fromkeys(view.buffer for op in ops for view in op.reads if not isinstance(view.buffer, CONSTANTS))
    inputs = [buffer for buffer in read if buffer not in written]
    slots = memory.slots(phases, set(outputs))

    words: list[Any] = []
    job_ops = []
    work: Int = 0
    for phase in phases:
        jobs = [(op, job) for op in phase for job in jobs_of(op)]
        for (op, job), following in zip(jobs, [*jobs[1:], None], strict=True):
            # An operation's own jobs need each other.
            words += declarations.job_words(job, waits=following is None or following[0] is op)
            job_ops.append(op)
            work += job.work

    linker = _Linker(inputs + outputs, slots)
    numbers = [word if type(word) is int else linker.number_for(place, word) for place, word in enumerate(words)]
    return NativeCall(
        ops=tuple(ops),
        inputs=tuple(inputs),
        outputs=tuple(outputs),
        words=np.array(numbers, np.int64),
        constants=tuple(linker.constants),
        relocations=np.array(linker.relocations, np.int64).reshape(-1, len(Relocation._fields)),
        sizes=tuple(linker.sizes),
        slots=tuple(tuple(dict.fromkeys(map(memory.bytes_of, slot))) for slot in slots),
        job_ops=tuple(job_ops),
        work=work,
    )


class _Linker:
    """Splits each word into the number that is known now and what must be added later."""

    def __init__(self, arguments: Sequence[Buffer], slots: Sequence[Sequence[Buffer]]) -> None:
        self._address_of = {buffer: index for index, buffer in enumerate(arguments, ARENA + 1)}
        self._slot_of = {buffer: index for index, slot in enumerate(slots, 1) for buffer in slot}
        self.sizes: dict[Int, int] = {0: 0}
        self.constants: list[tuple[int, Buffer]] = []
        self.relocations: list[Relocation] = []

    def number_for(self, place: int, word: Any) -> int:
        size = slot = address = 0
        if isinstance(word, Pointer):
            buffer = word.target.buffer
            word = word.target.offset * buffer.dtype.itemsize
            if isinstance(buffer, CONSTANTS):
                self.constants.append((place, buffer))
            elif buffer in self._slot_of:
                slot, address = self._slot_of[buffer], ARENA
            else:
                address = self._address_of[buffer]
        if isinstance(word, Size):
            size = self.sizes.setdefault(word, len(self.sizes))
            word = 0
        if size or address:
            self.relocations.append(Relocation(place, size, slot, address))
        return int(word)
