"""Moves what follows an operation into it, so that its values are finished while they are in the cache."""

from dataclasses import replace

from autoq.engine.ir.activations import IN_EVERY_KERNEL, Activate, PRelu
from autoq.engine.ir.graph import Graph
from autoq.engine.ir.image_ops import BatchNorm, NormParameters
from autoq.engine.ir.native_images import Affine
from autoq.engine.ir.native_ops import Linear, Normalize, matrix_shape
from autoq.engine.ir.native_tensors import Map
from autoq.engine.ir.ops import Elementwise, Function, Op
from autoq.engine.ir.views import View, channels_last
from autoq.engine.passes.images import for_each_channel
from autoq.engine.passes.lowering import are_vectors
from autoq.engine.passes.target import Target

Host = Linear | Normalize | Affine | Map


def _keeps_places(result: View, follower: Op) -> bool:
    """Whether each value of the follower's goes to the place in memory that it came from in the result."""
    views = [view for view in follower.reads if view.buffer is result.buffer]
    if len(views) != 1 or views[0].shape != follower.out.shape:
        return False
    return views[0].permuted(follower.out.order).is_flat()


def _other_operand(graph: Graph, result: View, follower: Elementwise) -> View | None:
    """As a matrix of the result's shape."""
    others = [view for view in follower.reads if view.buffer is not result.buffer]
    if not others:
        return None
    in_order = others[0].broadcast(follower.out.shape, graph.guards).permuted(follower.out.order)
    matrix = in_order.reshaped(matrix_shape(result))
    return matrix if matrix and matrix.has_adjacent_columns() else None


def _with_batch_norm(host: Linear, follower: BatchNorm) -> Linear | None:
    by_channel = follower.out.permuted(channels_last(follower.out.rank))
    fits = by_channel.is_flat() and by_channel.shape[-1] == host.layer.dimensions.outputs
    if host.norm or host.other or not (fits and are_vectors(follower.parameters)):
        return None
    return replace(host, norm=follower.parameters)


def _with_operand(host: Linear | Normalize, other: View, multiplies: bool) -> Host | None:
    if isinstance(host, Linear):
        if host.other or (multiplies and host.in_torch):
            return None
        # A gain for each column takes a norm's place, and leaves `other` for a residual.
        if multiplies and not host.norm and other.strides[0] == 0:
            return replace(host, norm=NormParameters(eps=0, weight=other.without(0)))
        return replace(host, other=other, gates=multiplies)
    # A norm takes a weight and then a bias, which all rows share.
    norm = host.norm
    if norm is None or norm.bias or other.strides[0] != 0:
        return None
    if not multiplies:
        return replace(host, norm=norm._replace(bias=other.without(0)))
    return None if norm.weight else replace(host, norm=norm._replace(weight=other.without(0)))


def _with_term(graph: Graph, host: Affine, result: View, follower: Elementwise) -> Affine | None:
    others = [view for view in follower.reads if view.buffer is not result.buffer]
    if host.other or not others or follower.function is not Function.ADD:
        return None
    in_order = others[0].broadcast(follower.out.shape, graph.guards).permuted(follower.out.order)
    shift = for_each_channel(in_order) if in_order.shape == result.shape else None
    if shift and not host.shift and shift.shape[0] == host.images:
        return replace(host, shift=shift)
    other = _other_operand(graph, result, follower)
    return replace(host, other=other) if other else None


def _adding_last(graph: Graph, host: Linear, result: View, follower: Op) -> Linear | None:
    if host.other or host.in_torch or not (isinstance(follower, Elementwise) and follower.function is Function.ADD):
        return None
    other = _other_operand(graph, result, follower)
    return replace(host, other=other, adds_last=True) if other else None


def _merged(graph: Graph, host: Host, result: View, follower: Op) -> Host | None:
    """The host with the follower's work added, still writing its own result."""
    if not isinstance(follower, Activate | PRelu | BatchNorm | Elementwise) or follower.in_torch:
        return None
    if not _keeps_places(result, follower):
        return None
    if host.activation:
        return _adding_last(graph, host, result, follower) if isinstance(host, Linear) else None
    if isinstance(follower, Activate):
        is_known = not host.in_torch or follower.activation.kind in IN_EVERY_KERNEL
        return replace(host, activation=follower.activation) if is_known else None
    if isinstance(follower, PRelu):
        by_column = follower.out.is_flat() and follower.out.shape[-1] == result.shape[-1]
        if host.in_torch or isinstance(host, Map) or not by_column or follower.x.buffer is not result.buffer:
            return None
        return replace(host, activation=follower.activation)
    if isinstance(follower, BatchNorm):
        return _with_batch_norm(host, follower) if isinstance(host, Linear) else None
    if isinstance(host, Affine):
        return _with_term(graph, host, result, follower)
    if isinstance(host, Map) or follower.function not in (Function.ADD, Function.MULTIPLY):
        return None
    other = _other_operand(graph, result, follower)
    return _with_operand(host, other, follower.function is Function.MULTIPLY) if other else None


def fold_epilogues(graph: Graph, target: Target) -> list[Op]:
    """A host moves down to the last operation that it takes in. Of two hosts that could take one, the later does."""
    at: dict[Op, Op | None] = {op: op for op in graph.ops}  # what stands in each operation's place
    for place in reversed(graph.ops):
        host = place
        while isinstance(host, Host) and isinstance(result := host.out, View):
            follower, *other_readers = graph.readers[result.buffer]
            if other_readers or follower is None or at[follower] is not follower:
                break
            if not (merged := _merged(graph, host, result, follower)):
                break
            host = replace(merged, out=replace(result, buffer=follower.out.buffer))
            at[place], at[follower] = None, host
            place = follower
    return [op for op in at.values() if op]
