"""Replaces calls by native steps, and puts in the copies that those need."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from autoq.capture.graph import Call, Graph, Step
from autoq.capture.sizes import Guards, product
from autoq.capture.steps import Map
from autoq.capture.views import View


def in_five_axes(views: Sequence[View], out: View) -> list[View] | None:
    """Views of one shape as a Map takes them, `out` last: in its order, with its tokens or pixels as the rows."""
    axes = [axis for axis in out.order if out.shape[axis] != 1]
    if len(axes) > 5:
        return None
    found = [view.permuted(axes) for view in (*views, out)]
    if not axes:
        found = [view.with_axis(0) for view in found]
    if len(axes) < 2 or (len(axes) < 4 and all(view.strides[-1] in (0, 1) for view in found)):
        found = [view.with_axis(view.rank - 1) for view in found]
    while found[0].rank < 5:
        found = [view.with_axis(0) for view in found]
    return found


class Emitter:
    def __init__(self, graph: Graph) -> None:
        self.graph, self.guards = graph, graph.guards
        self.steps: list[Step] = []

    def lowered(self, rules: Mapping[str, Callable[["Emitter", Call], Step | None]]) -> list[Step]:
        """A call stays as it is if the rule for its operation gives None."""
        for step in self.graph.steps:
            rule = rules.get(step.operation) if isinstance(step, Call) else None
            self.steps.append((rule(self, step) if rule and isinstance(step, Call) else None) or step)
        return self.steps

    def in_torch(self, function: Callable[..., Tensor], x: View, out: View) -> View:
        self.steps.append(Call(function=function, name=function.__name__, args=(x,), out=out))
        return out

    def copy(self, x: View, order: Sequence[int] | None = None) -> View:
        out = View.new(x.dtype, x.shape, order)
        if not (x.dtype is torch.float32 and (views := in_five_axes([x], out))):
            return self.in_torch(Tensor.clone, x, out)
        self.steps.append(Map(operation="copy", operands=(views[0],), out=views[1]))
        return out

    def with_adjacent_columns(self, x: View) -> View:
        return x if x.strides[-1] == 1 or x.shape[-1] == 1 else self.copy(x)

    def matrix(self, x: View, dense: bool = False, native: bool = True) -> View:
        """As [rows, the last axis]. With `dense`, the rows too lie side by side."""
        shape = product(x.shape[:-1]), self.guards.fixed(x.shape[-1])
        found = x.reshaped(shape, self.guards) if x.strides[-1] == 1 or shape[1] == 1 else None
        if found is None or (dense and found.strides[0] != shape[1]):
            copy = self.copy(x) if native else self.in_torch(Tensor.clone, x, View.new(x.dtype, x.shape))
            return View(copy.buffer, shape, (shape[1], 1))
        return found

    def floats(self, value: Any) -> View | None:
        """A number or a view as float32. What is only repeated along an axis is converted once."""
        if isinstance(value, int | float):
            view = View.new(torch.float32, ())
            self.graph.constants[view.buffer] = torch.tensor(value, dtype=torch.float32)  # type: ignore[index]
            return view
        if type(value) is not View:
            return None
        made = self.graph.call_for(value, "", alone=False)
        if made and made.name in ("to", "float", "type_as") and not made.reads[0].dtype.is_floating_point:
            value = made.reads[0]
        if value.dtype is torch.float32:
            return value
        own = value
        for axis, stride in enumerate(value.strides):
            own = own if stride else own.narrowed(axis, 0, 1)
        return self.in_torch(Tensor.float, own, View.new(torch.float32, own.shape)).broadcast(value.shape, Guards())
