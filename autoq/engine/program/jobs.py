"""The C jobs that each native operation is. A job's work is a rough count of int8 multiplications."""

from functools import singledispatch

from autoq.engine.ir.activations import Activation
from autoq.engine.ir.image_ops import NormParameters
from autoq.engine.ir.native_ops import Codes, Linear, Matrix, NativeOp, Normalize, Store, Sum
from autoq.engine.ir.ops import Op
from autoq.engine.ir.sizes import Int, product
from autoq.engine.ir.views import View
from autoq.engine.native import jobs
from autoq.engine.native.jobs import Fields, Job


def matrix_fields(x: Matrix) -> Fields:
    if isinstance(x, View):
        return {"data": x, "stride": x.strides[0]}
    codes = {"data": x.data, "stride": x.data.strides[0], "scale": x.scale, "zero": x.zero, "group": x.group}
    quantization = x.quantization
    return codes | {
        "factor": quantization.factor,
        "qmax": quantization.qmax,
        "column_zeros": quantization.has_column_zeros,
    }


def result_fields(out: Matrix) -> Fields:
    """It is flat, with any number of axes, or else some columns of a joined matrix."""
    return {"data": out, "stride": out.shape[-1]} if isinstance(out, View) and out.is_flat() else matrix_fields(out)


def store_fields(store: Store) -> Fields:
    return {"to": result_fields(store.to), "first": store.first, "count": store.to.shape[-1]}


def _norm(norm: NormParameters | None) -> Fields | None:
    return norm._asdict() if norm else None


def activation_fields(activation: Activation | None) -> Fields | None:
    if activation is None:
        return None
    shares_slope = activation.slopes is not None and activation.slopes.strides == (0,)
    return activation._asdict() | {"shares_slope": shares_slope}


def reduced_fields(x: View) -> Fields:
    """For a job that reduces the middle of three axes."""
    outer, count, width = x.shape
    sizes = {"outer": outer, "count": count, "width": width}
    return {"x": x, **sizes, "outer_stride": x.strides[0], "stride": x.strides[1]}


def rows_fields(op: NativeOp, count: Int) -> Fields:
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
        "other": matrix_fields(op.other) if op.other else None,
        "gates": op.gates,
        "adds_last": op.adds_last,
        "activation": activation_fields(op.activation),
        "out": result_fields(op.out) if op.out else None,
        "also": [store_fields(store) for store in op.also],
    }
    windows = jobs.product_windows(layer.dimensions, op.shape[1:-1], op.outputs, op.before)
    return [
        jobs.product(layer.dimensions, rows_fields(op, op.rows), matrix_fields(op.x), windows, layer.weights, epilogue)
    ]


@jobs_of.register
def _normalize(op: Normalize) -> list[Job]:
    rows, width = op.x.shape
    x = matrix_fields(op.x)

    def quantization(codes: Codes) -> Fields:
        is_given = op.ranges or codes.quantization.is_static
        range_ = "given" if is_given else "measured"
        settings = {"symmetric": codes.quantization.symmetric, "rotation": codes.quantization.rotation}
        return {"to": matrix_fields(codes), "range": range_, **settings}

    fields = {
        "rows": rows_fields(op, rows),
        "x": x,
        "width": width,
        "kind": op.kind,
        "norm": _norm(op.norm),
        "activation": activation_fields(op.activation),
        "out": op.out,
        "codes": [quantization(codes) for codes in op.codes],
    }
    job = Job("Normalize", fields, 16 * rows * width)
    if not op.ranges:
        return [job]
    (codes,) = op.codes
    return [*jobs.measuring(x, rows, width, quantization(codes), op.ranges), job]


@jobs_of.register
def _sum(op: Sum) -> list[Job]:
    fields = {**reduced_fields(op.x), "averages": op.averages, "sections": op.sections}
    total = Job("Sum", fields | {"out": op.out}, 4 * product(op.x.shape))
    return [Job("Sum", fields, 0), total] if op.sections else [total]
