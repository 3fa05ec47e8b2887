"""The C jobs of the operations in `ir/native_tensors.py`."""

from typing import Any

from autoq.engine.ir.native_tensors import Attention, Lookup, Map, Mask, Select, Span
from autoq.engine.ir.sizes import product
from autoq.engine.ir.views import View
from autoq.engine.native.jobs import Fields, Job
from autoq.engine.program.jobs import activation_fields, jobs_of, result_fields, rows_fields


def _heads(x: View) -> dict[str, Any]:
    return {"data": x, "batch": x.strides[0], "head": x.strides[1], "row": x.strides[2]}


def _mask(mask: Mask) -> Fields:
    return _heads(mask.values) | {"masking": mask.masking, "fill": mask.fill}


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
        "scale": op.scale,
        "blind": op.if_all_masked,
    }
    return [Job("Attention", fields, 8 * product(op.q.shape) * keys)]


@jobs_of.register
def _map(op: Map) -> list[Job]:
    out = op.out
    views = dict(zip("abc", op.operands, strict=False)) | {"out": out}
    fields = {
        **{name: {"data": view, "stride": view.strides} for name, view in views.items()},
        "rows": rows_fields(op, product(out.shape[:3])),
        "size": out.shape,
        "operation": op.operation,
        "activation": activation_fields(op.activation),
    }
    return [Job("Map", fields, 8 * product(out.shape))]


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
