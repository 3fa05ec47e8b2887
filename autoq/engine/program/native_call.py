"""One call of native code: its jobs as words, with the sizes and addresses still to be filled in."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from autoq.engine.ir.ops import Op
from autoq.engine.ir.sizes import Condition, Int
from autoq.engine.ir.views import CONSTANTS, Buffer
from autoq.engine.native.jobs import Declarations, Pointer
from autoq.engine.program import memory, schedule
from autoq.engine.program.jobs import jobs_of


class Relocation(NamedTuple):
    """A word that is a size, plus the address of a buffer if there is one."""

    word: int
    size: Int
    buffer: Buffer | None


@dataclass(frozen=True, eq=False)
class NativeCall:
    ops: tuple[Op, ...]
    guards: tuple[Condition, ...]
    inputs: tuple[Buffer, ...]
    outputs: tuple[Buffer, ...]
    slots: tuple[tuple[Buffer, ...], ...]  # of the arena
    words: np.ndarray  # with a zero for each relocation
    relocations: tuple[Relocation, ...]
    job_ops: tuple[Op, ...]  # the operation that each job belongs to
    job_starts: tuple[tuple[str, int], ...]  # each job's struct, and its first word after the header
    work: Int


def native_call(
    ops: Sequence[Op], guards: Sequence[Condition], wanted: Collection[Buffer], declarations: Declarations
) -> NativeCall:
    """`wanted` are the buffers that something reads after it."""
    phases = schedule.phases(ops)
    written = dict.fromkeys(buffer for op in ops for buffer in op.writes)
    outputs = [buffer for buffer in written if buffer in wanted]
    read = dict.fromkeys(view.buffer for op in ops for view in op.reads if not isinstance(view.buffer, CONSTANTS))
    header_words = len(declarations.words("Header", {}))

    words: list[Any] = []
    job_ops, job_starts = [], []
    work: Int = 0
    for phase in phases:
        jobs = [(op, job) for op in phase for job in jobs_of(op)]
        for (op, job), following in zip(jobs, [*jobs[1:], None], strict=True):
            job_starts.append((job.struct, len(words) + header_words))
            # An operation's own jobs need each other.
            words += declarations.job_words(job, waits=following is None or following[0] is op)
            job_ops.append(op)
            work += job.work

    return NativeCall(
        ops=tuple(ops),
        guards=tuple(guards),
        inputs=tuple(buffer for buffer in read if buffer not in written),
        outputs=tuple(outputs),
        slots=tuple(map(tuple, memory.slots(phases, set(outputs)))),
        words=np.array([word if isinstance(word, int) else 0 for word in words], np.int64),
        relocations=tuple(_relocation(place, word) for place, word in enumerate(words) if not isinstance(word, int)),
        job_ops=tuple(job_ops),
        job_starts=tuple(job_starts),
        work=work,
    )


def _relocation(place: int, word: Pointer | Int) -> Relocation:
    if isinstance(word, Pointer):
        view = word.target
        return Relocation(place, view.offset * view.dtype.itemsize, view.buffer)
    return Relocation(place, word, None)
