"""Lays the parts of each Join out in its result, so that nothing is copied.

A graph has one writer for each buffer. From here on, a joined buffer has one for each part.
"""

from collections.abc import Sequence
from dataclasses import replace

from autoq.engine.ir.graph import Graph
from autoq.engine.ir.image_ops import Sampling, SamplingKind
from autoq.engine.ir.native_images import Join, Resample
from autoq.engine.ir.native_ops import Codes, Matrix, StoringOp, matrix_shape
from autoq.engine.ir.ops import Op
from autoq.engine.ir.sizes import Int
from autoq.engine.ir.views import Buffer, View


def _values(x: Matrix) -> View:
    return x.data if isinstance(x, Codes) else x


def _at(x: Matrix, place: View) -> Matrix:
    return x._replace(data=place) if isinstance(x, Codes) else place


def _copy(x: Matrix, place: View) -> Resample:
    rows = x.shape[:1]
    each_row = Sampling(SamplingKind.BY_BINS, takes_maximum=True)  # of bins that hold one row
    return Resample(x=x, sampling=each_row, images=1, inputs=rows, outputs=rows, out=_at(x, place))


def joined_in_place(graph: Graph, ops: Sequence[Op]) -> list[Op]:
    """The operations of one native call, without their Joins. A part that it does not make for a Join is copied."""
    storing = [op for op in ops if isinstance(op, StoringOp | Join)]
    widths = {view.buffer: view.shape[-1] for op in storing for view in op.results}  # as each is written
    places: dict[Buffer, View] = {}

    def moved(x: Matrix) -> Matrix:
        place = places.get(_values(x).buffer)
        return _at(x, place) if place else x

    def is_only_for(join: Join, part: View) -> bool:
        uses = sum(view.buffer is part.buffer for view in join.reads)
        is_whole = part.is_flat() and part.shape[1] == widths.get(part.buffer)
        return is_whole and uses == 1 and graph.readers[part.buffer] == [join]

    last_first: list[Op] = []
    for op in reversed(ops):
        if isinstance(op, Join):
            whole = _values(moved(op.out))
            stride = whole.strides[0] if whole.rank == 2 and not whole.is_flat() else whole.shape[-1]
            start: Int = 0
            for part in op.parts:
                place = View(whole.buffer, matrix_shape(part), (stride, 1), whole.offset + start)
                start += part.shape[1]
                if is_only_for(op, _values(part)):
                    places[_values(part).buffer] = place
                else:
                    last_first.append(_copy(part, place))
        elif isinstance(op, StoringOp) and not places.keys().isdisjoint(op.writes):
            also = tuple(store._replace(to=moved(store.to)) for store in op.also)
            last_first.append(replace(op, out=op.out and moved(op.out), also=also))
        else:
            last_first.append(op)
    return last_first[::-1]
