"""The C jobs of the operations in `ir/native_tensors.py`."""

from typing import Any

from autoq.engine.ir.native_tensors import (
    Attention,
    Lookup,
    Map,
    Mask,
    MatrixProduct,
    Move,
    Piece,
    RowSoftmax,
    Select,
    Span,
    Summarize,
    Take,
)
from autoq.engine.ir.sizes import product
from autoq.engine.ir.views import View
from autoq.engine.native.jobs import Fields, Job
from autoq.engine.program.jobs import activation_fields, jobs_of, reduced_fields, result_fields, rows_fields


def _heads(x: View) -> dict[str, Any]:
    return {"data": x, "batch": x.strides[0], "head": x.strides[1], "row": x.strides[2]}


def _mask(mask: Mask) -> Fields:
    return _heads(mask.values) | {"masking": mask.masking, "fill": mask.fill, "factor": mask.factor}


@jobs_of.register
def _attention(op: Attention) -> list[Job]:
    batch, heads, queries, width = op.q.shape
    _, key_heads, keys, value_width = op.v.shape
    fields = {
        "q": _heads(op.q),
        "k": _heads(op.k),
        "v": _heads(op.v),
        "masks": [_mask(mask) for mask in op.masks],
        "out": result_fields(op.out),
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
        "int8_cache": op.int8_cache,
        "scale": op.scale,
        "blind": op.if_all_masked,
    }
    return [Job("Attention", fields, 8 * product(op.q.shape) * keys)]


@jobs_of.register
def _map(op: Map) -> list[Job]:
    fields = {
        **{name: {"data": view, "stride": view.strides} for name, view in zip("abc", op.operands, strict=False)},
        "rows": rows_fields(op, op.rows),
        "size": op.shape,
        "operation": op.operation,
        "activation": activation_fields(op.activation),
        "out": {"data": op.out, "stride": op.shape[-1]} if isinstance(op.out, View) else result_fields(op.out),
    }
    return [Job("Map", fields, 8 * product(op.shape))]


def _move_job(piece: Piece, place: View) -> Job:
    fields = {
        "from": piece.values,
        "to": place,
        "bytes": place.dtype.itemsize,
        "size": place.shape,
        "from_stride": piece.values.strides,
        "to_stride": place.strides,
        "flips": [axis in piece.flipped for axis in range(place.rank)],
    }
    return Job("Move", fields, 8 * product(place.shape))


@jobs_of.register
def _move(op: Move) -> list[Job]:
    return list(map(_move_job, op.pieces, op.out))


@jobs_of.register
def _take(op: Take) -> list[Job]:
    indices = [
        {"data": values, "type": values.dtype.name, "stride": values.strides, "limit": limit, "step": step}
        for values, limit, step in op.indices
    ]
    fields = {
        "x": op.x,
        "bytes": op.x.dtype.itemsize,
        "size": op.out.shape,
        "stride": op.strides,
        "indices": indices,
        "wraps": op.wraps,
        "out": op.out,
    }
    return [Job("Take", fields, 32 * product(op.out.shape))]


def _matrices(x: View) -> Fields:
    return {"data": x, "batch": x.strides[:-2], "row": x.strides[-2], "column": x.strides[-1]}


@jobs_of.register
def _matrix_product(op: MatrixProduct) -> list[Job]:
    *batch, rows, depth = op.a.shape
    columns = op.b.shape[-1]
    fields = {
        "batch": batch,
        "rows": rows,
        "depth": depth,
        "columns": columns,
        "picked": op.picks.shape[-1] if op.picks else 0,
        "a": _matrices(op.a),
        "b": _matrices(op.b),
        "picks": _matrices(op.picks) if op.picks else None,
        "out": _matrices(op.out),
    }
    return [Job("Matmul", fields, 4 * product(op.a.shape) * columns)]


@jobs_of.register
def _summarize(op: Summarize) -> list[Job]:
    fields = {**reduced_fields(op.x), "summary": op.summary, "out": op.out}
    return [Job("Summarize", fields, 8 * product(op.x.shape))]


@jobs_of.register
def _softmax(op: RowSoftmax) -> list[Job]:
    rows, width = op.x.shape
    fields = {
        "x": op.x,
        "rows": rows,
        "stride": op.x.strides[0],
        "width": width,
        "takes_logarithm": op.takes_logarithm,
        "out": op.out,
    }
    return [Job("Softmax", fields, 64 * rows * width)]


@jobs_of.register
def _lookup(op: Lookup) -> list[Job]:
    indices, table = op.indices, op.table
    rows = product(indices.shape)
    fields = {
        "rows": rows_fields(op, rows),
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
