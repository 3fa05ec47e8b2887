"""Decides which outputs need a copy, so that the caller gets what the module's own code would give."""

from collections.abc import Collection, Iterable

from torch import Tensor

from autoq.capture.graph_builder import GraphBuilder
from autoq.capture.tensors import Origin, Traced
from autoq.engine.ir.views import Buffer, View


def _has_another_layout(tensor: Tensor, view: View) -> bool:
    """In a way that the caller would notice, by `view` or by writing to it."""
    if tensor.is_contiguous():
        return not view.is_contiguous()
    return view.is_broadcast() and 0 not in tensor.stride()


class Outputs:
    """An output shares memory with another tensor only if it does so on every call of the module's own code."""

    def __init__(
        self, graph: GraphBuilder, existing: Iterable[Traced], borrowed: Collection[Buffer], caches: Collection[View]
    ) -> None:
        """`existing` are the inputs and weights, and `borrowed` the opaque results that are views of an argument."""
        self._graph = graph
        self._owners: dict[Buffer, Origin] = {view.buffer: origin for view, origin in existing}
        self._borrowed = borrowed
        self._caches = caches

    def view_for(self, tensor: Tensor, traced: Traced) -> View:
        view, origin = traced
        if view.is_empty():
            return view
        needs_layout = view not in self._caches and _has_another_layout(tensor, view)
        if needs_layout or view.buffer in self._borrowed or self._owners.setdefault(view.buffer, origin) is not origin:
            return self._graph.copy(view)
        return view
