"""Lowers layers, norms, pools, sums and joins: the operations that no epilogue can take in."""

from collections.abc import Mapping

from autoq.engine.ir.dtypes import FLOAT32, INT32, INT64
from autoq.engine.ir.graph import Graph
from autoq.engine.ir.image_ops import GroupNorm, Norm, NormParameters, Resampling
from autoq.engine.ir.layers import Product, Table
from autoq.engine.ir.native_ops import SUM_SECTION, Linear, Normalize, Sum
from autoq.engine.ir.native_tensors import Lookup
from autoq.engine.ir.ops import ApplyLayer, Concat, Op, Pad, Reduce
from autoq.engine.ir.sizes import Int, product
from autoq.engine.ir.views import Shape, View, channels_last, views_in
from autoq.engine.passes.emitter import Emitter, Rule
from autoq.engine.passes.images import lower_group_norm, lower_join, lower_pad, lower_resampling, quantized_planes
from autoq.engine.passes.target import Target


def is_float32(op: Op) -> bool:
    return all(view.dtype == FLOAT32 for view in (*op.reads, *op.results))


def are_vectors(parameters: NormParameters) -> bool:
    return all(view.dtype == FLOAT32 and view.has_adjacent_columns() for view in views_in(parameters))


def _padded(emit: Emitter, x: View, layer: Product) -> tuple[View, Shape]:
    """A convolution's input, and the zeros that its kernel is to put before each spatial axis."""
    dimensions = layer.dimensions
    if not dimensions.pads_plainly and (layer.torch_kernel or dimensions.padding_mode != "zeros"):
        padded = View.new(x.dtype, (*x.shape[:2], *dimensions.padded_size(x.shape[2:])), channels_last(x.rank))
        widen = Pad(x=x, before=dimensions.before, after=dimensions.after, mode=dimensions.padding_mode, out=padded)
        emit.add((emit.target.native and lower_pad(emit, widen)) or widen)
        return padded, dimensions.padding
    pad = emit.graph.private_source(x, Pad)
    if pad and not layer.torch_kernel and pad.mode == "zeros" and len(pad.before) <= dimensions.dims:
        zeros: list[Int] = [0] * (dimensions.dims - len(pad.before))
        return pad.x, tuple(a + b for a, b in zip(dimensions.before, (*zeros, *pad.before), strict=True))
    return x, dimensions.before


def _product(emit: Emitter, op: ApplyLayer, layer: Product) -> Linear | None:
    if not is_float32(op):
        return None
    x, out, dimensions = op.x, op.out, layer.dimensions
    before: Shape = ()
    codes = None
    if dimensions.dims:
        x, before = _padded(emit, x, layer)
        codes = quantized_planes(emit, x, layer.quantization)
        x, out = (view.permuted(channels_last(view.rank)) for view in (x, out))
    return Linear(
        x=codes or emit.matrix(x),
        layer=layer,
        shape=(*x.shape[:-1], dimensions.inputs),
        before=before,
        outputs=out.shape[1:-1] if dimensions.dims else (),
        layers=op.layers,
        in_torch=layer.torch_kernel is not None,
        out=out,
    )


def _lookup(op: ApplyLayer, table: Table) -> Lookup | None:
    indices = op.x.reshaped((product(op.x.shape[:-1]), product(op.x.shape[-1:])))
    if indices is None or indices.dtype not in (INT32, INT64):
        return None
    if op.out.dtype != FLOAT32 or op.out.shape[-1] != table.width:
        return None
    return Lookup(indices=indices, table=table, layers=op.layers, out=op.out)


def _layer(emit: Emitter, op: ApplyLayer) -> Op | None:
    layer = emit.target.layers.get(op.layers[0])
    if isinstance(layer, Table):
        return _lookup(op, layer)
    return _product(emit, op, layer) if layer else None


def _norm(emit: Emitter, op: Norm) -> Normalize | None:
    last = op.x.rank - 1
    axes = [*(axis for axis in op.out.order if axis != last), last]  # it takes the rows in the order of its result's
    out = op.out.permuted(axes)
    if not (is_float32(op) and are_vectors(op.parameters) and out.is_flat()):
        return None
    return Normalize(kind=op.kind, x=emit.matrix(op.x.permuted(axes)), norm=op.parameters, out=out)


def _sum(emit: Emitter, op: Reduce) -> Sum | None:
    """The reduced axes must be neighbours in memory, and not the innermost."""
    order = op.x.order
    places = sorted(map(order.index, op.axes))
    start, stop = places[0], places[-1] + 1
    if not is_float32(op) or op.kind == "variance" or stop - start != len(places) or stop == op.x.rank:
        return None
    shape = op.x.permuted(order).shape
    outer, count, width = product(shape[:start]), product(shape[start:stop]), product(shape[stop:])
    x = op.x.permuted(order).reshaped((outer, count, width))
    out = op.out.permuted(order).reshaped((outer, width))
    if x is None or out is None or x.strides[2] != 1 or not out.is_flat():
        return None
    is_short = isinstance(count, int) and count <= SUM_SECTION
    sections = None if is_short else View.new(FLOAT32, (outer, (count + SUM_SECTION - 1) // SUM_SECTION, width))
    return Sum(x=x, sections=sections, averages=op.kind == "mean", out=out)


RULES: Mapping[type[Op], Rule] = {
    ApplyLayer: _layer,
    Norm: _norm,
    GroupNorm: lower_group_norm,
    Resampling: lower_resampling,
    Pad: lower_pad,
    Reduce: _sum,
    Concat: lower_join,
}


def lower_layers(graph: Graph, target: Target) -> list[Op]:
    return Emitter(graph, target).lowered(RULES if target.native else {ApplyLayer: _layer})
