"""Decides where floats become codes: once for all layers that agree."""

from collections.abc import Sequence
from dataclasses import replace

from autoq.engine.ir.dtypes import FLOAT32, INT32, UINT8
from autoq.engine.ir.graph import Graph
from autoq.engine.ir.layers import Quantization
from autoq.engine.ir.native_ops import MOST_CODES, Codes, Linear, Normalize
from autoq.engine.ir.ops import Op
from autoq.engine.ir.sizes import Int, hint, product
from autoq.engine.ir.views import Buffer, View
from autoq.engine.passes.stores import is_result
from autoq.engine.passes.target import Target

_NARROW = 16  # a row of at most this many values wastes most of the vectors that quantize it


def _quantizer(x: View, quantization: Quantization, group: Int) -> Normalize:
    data = View.new(UINT8, x.shape)
    if quantization.scale and quantization.zero:
        return Normalize(x=x, codes=(Codes(data, quantization.scale, quantization.zero, quantization),), out=None)
    rows = x.shape[0]
    groups = rows // group if group else 1
    codes = Codes(data, View.new(FLOAT32, (groups,)), View.new(INT32, (groups,)), quantization, group)
    ranges = None if group == 1 else View.new(FLOAT32, (rows, 2))
    return Normalize(x=x, codes=(codes,), ranges=ranges, out=None)


def _rows_with_one_range(op: Linear, quantization: Quantization) -> Int:
    """0 stands for all of them."""
    if not quantization.per_token:
        return 0
    return product(op.shape[1:-1]) if op.layer.dimensions.dims else 1


def add_quantizers(graph: Graph, target: Target) -> list[Op]:
    ops: list[Op] = []
    quantizers: dict[tuple[View, Quantization, Int], tuple[int, Codes]] = {}  # with their places among the operations
    for op in graph.ops:
        if isinstance(op, Linear) and isinstance(op.x, View) and (quantization := op.layer.quantization):
            key = op.x, quantization, _rows_with_one_range(op, quantization)
            if key not in quantizers:
                quantizer = replace(_quantizer(*key), in_torch=not target.native)
                quantizers[key] = len(ops), quantizer.codes[0]
                ops.append(quantizer)
            place, codes = quantizers[key]
            ops[place] = replace(ops[place], layers=ops[place].layers + op.layers)
            op = replace(op, x=codes)
        ops.append(op)
    return ops


def _in_wider_rows(op: Normalize) -> Normalize:
    """An image has too few channels to fill a vector, so a whole line of its pixels is quantized as one row."""
    (codes,) = op.codes
    shape = op.x.buffer.shape
    is_image = len(shape) >= 4 and hint(op.x.shape[1]) <= _NARROW and op.x.is_flat()
    if not is_image or not codes.quantization.is_static or codes.quantization.factor:
        return op
    lines = product(shape[:-2]), product(shape[-2:])
    x, data = op.x.reshaped(lines), codes.data.reshaped(lines)
    return replace(op, x=x, codes=(codes._replace(data=data),)) if x and data else op


def merge_quantizers(graph: Graph, target: Target) -> Sequence[Op]:
    """A row is quantized for all its readers in one visit: that of the norm that makes it, if there is one."""
    if not target.native:
        return graph.ops
    ops: list[Op] = []
    visits: dict[Buffer, tuple[int, Normalize]] = {}  # the operation that goes through a buffer's rows, and its place
    for op in graph.ops:
        if isinstance(op, Normalize) and op.out:
            visits[op.out.buffer] = len(ops), op
        elif isinstance(op, Normalize) and not op.ranges:
            op = _in_wider_rows(op)
            place, host = visits.get(op.x.buffer, (0, None))
            same_rows = host and (is_result(op.x, host.out) if host.out else op.x == host.x)
            if host and same_rows and len(host.codes) < MOST_CODES:
                layers = () if host.kind else host.layers + op.layers  # a norm's time is no layer's
                ops[place] = host = replace(host, codes=host.codes + op.codes, layers=layers)
                visits[op.x.buffer] = place, host
                continue
            visits[op.x.buffer] = len(ops), op
        ops.append(op)

    read = {view.buffer for op in ops for view in op.reads} | {view.buffer for view in graph.outputs}
    for place, op in enumerate(ops):
        if isinstance(op, Normalize) and op.out and op.out.buffer not in read:
            ops[place] = replace(op, out=None)
    return ops
