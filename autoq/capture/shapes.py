"""Gives symbolic shapes to the tensors that no rule describes: the inputs, and the results of opaque operations."""

from collections.abc import Collection, Sequence
from typing import Any

from torch import Tensor

from autoq.capture.dtypes import ir_dtype
from autoq.capture.graph_builder import GraphBuilder
from autoq.capture.rules.reshaping import TOKENS_FIRST
from autoq.engine.ir.nesting import leaves_in
from autoq.engine.ir.sizes import Int, Size, hint
from autoq.engine.ir.views import View, order_of


def _order(tensor: Tensor) -> Sequence[int] | None:
    return None if tensor.is_contiguous() or 0 in tensor.stride() else order_of(tensor.stride())


def input_views(graph: GraphBuilder, tensors: Sequence[Tensor], widths: Collection[tuple[int, int]]) -> list[View]:
    """First axes of one size share a symbol, and so do later axes of one size.

    `widths` are the axes and sizes at which layers take their channels. Those stay fixed, as do later axes of size 1.
    """
    symbols: dict[tuple[bool, int], Size] = {}

    def size_of(tensor: Tensor, axis: int) -> Int:
        size = tensor.shape[axis]
        is_width = tensor.is_floating_point() and ((axis, size) in widths or (axis - tensor.dim(), size) in widths)
        if size == 0 or (axis > 0 and (size == 1 or is_width)):
            return size
        key = axis == 0, size
        if key not in symbols:
            symbols[key] = graph.symbol(size)
        return symbols[key]

    views = []
    for tensor in tensors:
        order = _order(tensor)
        if order and tensor.dim() == 4 and tensor.permute(TOKENS_FIRST).is_contiguous():
            order = TOKENS_FIRST  # with a batch of one, a cache's strides leave that open
        views.append(View.new(ir_dtype(tensor.dtype), [size_of(tensor, axis) for axis in range(tensor.dim())], order))
    return views


def predicted_view(graph: GraphBuilder, result: Tensor, arguments: Any, binds: list[Size]) -> View:
    """Each axis is taken to be a size of the arguments that has its value now, or else a new symbol in `binds`.

    A wrong prediction costs another capture and never a wrong answer, since the program checks it on every call.
    """
    leaves = leaves_in(arguments)
    shapes = [leaf.shape for leaf in leaves if isinstance(leaf, View)]
    given = [leaf for leaf in leaves if isinstance(leaf, Size)]
    everywhere: list[Int] = []
    for leaf in leaves:
        if isinstance(leaf, View):
            everywhere += leaf.shape
        elif type(leaf) in (int, Size):
            everywhere.append(leaf)

    shape: list[Int] = []
    for axis, size in enumerate(result.shape):
        same_axis = [other[axis] for other in shapes if len(other) == result.dim()]
        candidates = [*same_axis, *given]
        # A size of 1 is usually just that, unless it is a batch that the arguments show nowhere else.
        if size > 1 or (axis == 0 and not same_axis):
            candidates += everywhere
        matching = [candidate for candidate in candidates if hint(candidate) == size and candidate != 1]
        if not matching and size > 1 and any(isinstance(other, Size) for other in everywhere):
            binds.append(graph.symbol(size))
            matching = [binds[-1]]
        shape.append(matching[0] if matching else size)
    return View.new(ir_dtype(result.dtype), shape, _order(result))
