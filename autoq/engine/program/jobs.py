"""The C jobs that each native operation is. A job's work is a rough count of int8 multiplications."""

from collections.abc import Sequence
from functools import singledispatch
from typing import Any

from autoq.engine.ir.native_ops import (
    Attention,
    Codes,
    Concatenate,
    Linear,
    Lookup,
    Map,
    MapOperation,
    Mask,
    Matrix,
    NativeOp,
    Normalize,
    Pool,
    Select,
    Span,
    Sum,
)
from autoq.engine.ir.ops import Activation, NormParameters, Op
from autoq.engine.ir.sizes import Int, product
from autoq.engine.ir.views import View
from autoq.engine.native import jobs
from autoq.engine.native.jobs import Fields, Job


def _matrix(x: Matrix) -> Fields:
    if isinstance(x, View):
        return {"data": x, "stride": x.strides[0]}
    codes = {"data": x.data, "stride": x.shape[-1], "scale": x.scale, "zero": x.zero, "group": x.group}
    return codes | {"factor": x.quantization.factor, "qmax": x.quantization.qmax}


def _result(out: Matrix) -> Fields:
    return {"data": out, "stride": out.shape[-1]} if isinstance(out, View) else _matrix(out)


def _heads(x: View) -> dict[str, Any]:
    return {"data": x, "batch": x.strides[0], "head": x.strides[1], "row": x.strides[2]}


def _mask(mask: Mask) -> Fields:
    return _heads(mask.values) | {"masking": mask.masking, "fill": mask.fill}


def _norm(norm: NormParameters | None) -> Fields | None:
    return norm._asdict() if norm else None


def _rows(op: NativeOp, count: Int) -> Fields:
    return {"count": count, "chosen": op.chosen}


@singledispatch
def jobs_of(op: Op) -> list[Job]:
    raise TypeError(f"no job is registered for {type(op).__name__}")


@jobs_of.register
def _linear(op: Linear) -> list[Job]:
    layer = op.layer
    epilogue = {
        "scale": layer.scale,
        "bias": layer.bias,
        "norm": _norm(op.norm),
        "other": _matrix(op.other) if op.other else None,
        "gates": op.gates,
        "activation": op.activation,
        "out": _result(op.out),
    }
    windows = jobs.product_windows(layer.dimensions, op.shape[1:-1], op.outputs, op.before)
    return [jobs.product(layer.dimensions, _rows(op, op.rows), _matrix(op.x), windows, layer.weights, epilogue)]


@jobs_of.register
def _pool(op: Pool) -> list[Job]:
    fields = {
        "images": op.shape[0],
        "channels": op.shape[-1],
        "reduction": op.reduction,
        "x": _matrix(op.x),
        "windows": jobs.windows(op.window, op.shape[1:-1], op.outputs, op.window.padding),
        "then": {"out": _result(op.out)},
    }
    return [Job("Window", fields, 32 * product(op.shape))]


@jobs_of.register
def _normalize(op: Normalize) -> list[Job]:
    rows, width = op.x.shape
    x = _matrix(op.x)

    def quantization(codes: Codes) -> Fields:
        is_given = op.ranges or codes.quantization.is_static
        range_ = "given" if is_given else "measured"
        return {"to": _matrix(codes), "symmetric": codes.quantization.symmetric, "range": range_}

    fields = {
        "rows": _rows(op, rows),
        "x": x,
        "width": width,
        "kind": op.kind,
        "norm": _norm(op.norm),
        "activation": op.activation,
        "out": op.out,
        "codes": [quantization(codes) for codes in op.codes],
    }
    job = Job("Normalize", fields, 16 * rows * width)
    if not op.ranges:
        return [job]
    (codes,) = op.codes
    return [*jobs.measuring(x, rows, width, _matrix(codes), codes.quantization.symmetric, op.ranges), job]


@jobs_of.register
def _attention(op: Attention) -> list[Job]:
    batch, heads, queries, width = op.q.shape
    _, key_heads, keys, value_width = op.v.shape
    fields = {
        "q": _heads(op.q),
        "k": _heads(op.k),
        "v": _heads(op.v),
        "masks": [_mask(mask) for mask in op.masks],
        "out": _result(op.out),
        "query_spans": op.query_spans,
        "key_spans": op.key_spans,
        "batch": batch,
        "heads": heads,
        "shared": heads // key_heads,
        "queries": queries,
        "keys": keys,
        "width": width,
        "value_width": value_width,
        "causal": op.causal,
        "int8": op.int8,
        "scale": op.scale,
        "blind": op.if_all_masked,
    }
    return [Job("Attention", fields, 8 * product(op.q.shape) * keys)]


def _map_job(
    op: NativeOp, operation: MapOperation, operands: Sequence[View], out: View, activation: Activation | None = None
) -> Job:
    views = dict(zip("abc", operands, strict=False)) | {"out": out}
    fields = {
        **{name: {"data": view, "stride": view.strides} for name, view in views.items()},
        "rows": _rows(op, product(out.shape[:3])),
        "size": out.shape,
        "operation": operation,
        "activation": activation,
    }
    return Job("Map", fields, 8 * product(out.shape))


@jobs_of.register
def _map(op: Map) -> list[Job]:
    return [_map_job(op, op.operation, op.operands, op.out, op.activation)]


@jobs_of.register
def _concatenate(op: Concatenate) -> list[Job]:
    return [_map_job(op, MapOperation.COPY, [part], place) for part, place in zip(op.parts, op.out, strict=True)]


@jobs_of.register
def _sum(op: Sum) -> list[Job]:
    outer, count, width = op.x.shape
    fields = {
        "x": op.x,
        "outer": outer,
        "outer_stride": op.x.strides[0],
        "count": count,
        "stride": op.x.strides[1],
        "width": width,
        "averages": op.averages,
        "out": op.out,
    }
    return [Job("Sum", fields, 4 * product(op.x.shape))]


@jobs_of.register
def _lookup(op: Lookup) -> list[Job]:
    indices, table = op.indices, op.table
    rows = product(indices.shape)
    fields = {
        "rows": _rows(op, rows),
        "indices": indices,
        "type": indices.dtype.name,
        "inner": indices.shape[1],
        "outer_stride": indices.strides[0],
        "inner_stride": indices.strides[1],
        "table": table.weights,
        "scale": table.scale,
        "offset": table.offset,
        "width": table.width,
        "out": op.out,
    }
    return [Job("Lookup", fields, 8 * rows * table.width)]


def _demand(demand: Mask | Span) -> Fields:
    if isinstance(demand, Span):
        return demand._asdict()
    _, heads, queries, _ = demand.values.shape
    return {"mask": _mask(demand), "heads": heads, "queries": queries}


@jobs_of.register
def _select(op: Select) -> list[Job]:
    demands = [_demand(demand) for demand in op.demands]
    fields = {"demands": demands, "batch": op.batch, "tokens": op.tokens, "spans": op.spans, "chosen": op.out}
    return [Job("Select", fields, 0)]
