"""The C jobs of the operations on images."""

from autoq.engine.ir.native_images import MOST_SPATIAL_AXES, Affine, GroupStatistics, Join, QuantizePlanes, Resample
from autoq.engine.ir.native_ops import Store, StoringOp
from autoq.engine.ir.sizes import product
from autoq.engine.native.jobs import Fields, Job
from autoq.engine.program.jobs import activation_fields, jobs_of, matrix_fields, store_fields


def _stores(op: StoringOp) -> Fields:
    stores = (Store(op.out, 0), *op.also) if op.out else op.also
    return {"each": [store_fields(store) for store in stores]}


@jobs_of.register
def _affine(op: Affine) -> list[Job]:
    fields = {
        "images": op.images,
        "pixels": op.pixels,
        "width": op.x.shape[1],
        "x": matrix_fields(op.x),
        **{name: {"data": view, "image_stride": view.strides[0]} for name, view in op.by_channel.items()},
        "eps": op.eps,
        "other": matrix_fields(op.other) if op.other else None,
        "activation": activation_fields(op.activation),
        "stores": _stores(op),
    }
    return [Job("Affine", fields, 16 * product(op.x.shape))]


@jobs_of.register
def _group_statistics(op: GroupStatistics) -> list[Job]:
    images, width = op.out.shape
    sections = {"images": images, "pixels": op.pixels, "width": width, "section": op.section, "moments": op.moments}
    norm = {"groups": op.groups, "weight": op.weight, "eps": op.eps, "centre": op.out, "gain": op.gain}
    return [
        Job("Moments", sections | {"x": matrix_fields(op.x)}, 8 * product(op.x.shape)),
        Job("FitGroups", sections | norm, 0),
    ]


def _axis(op: Resample, axis: int) -> Fields:
    sampling, window = op.sampling, op.sampling.window
    fields: Fields = {
        "input": op.inputs[axis],
        "output": op.outputs[axis],
        "before": sampling.before[axis] if sampling.before else 0,
        "scale": sampling.factors[axis] if sampling.factors else 0,
    }
    if window is None:
        return fields
    steps = {"kernel": window.size[axis], "stride": window.stride[axis], "dilation": window.dilation[axis]}
    return {**fields, **steps, "before": window.padding[axis]}


@jobs_of.register
def _resample(op: Resample) -> list[Job]:
    sampling, dims, channels = op.sampling, len(op.inputs), op.x.shape[1]
    missing = [{"input": 1, "output": 1}] * (MOST_SPATIAL_AXES - dims)
    fields = {
        "images": op.images,
        "channels": channels,
        "dims": dims,
        "axes": [*missing, *(_axis(op, axis) for axis in range(dims))],
        "sampling": sampling.kind,
        "takes_maximum": sampling.takes_maximum,
        "aligns_corners": sampling.aligns_corners,
        "counts_padding": sampling.counts_padding,
        "divisor": sampling.divisor,
        "fill": sampling.fill,
        "x": matrix_fields(op.x),
        "stores": _stores(op),
    }
    return [Job("Resample", fields, 16 * op.images * (product(op.inputs) + product(op.outputs)) * channels)]


@jobs_of.register
def _quantize_planes(op: QuantizePlanes) -> list[Job]:
    images, channels, pixels = op.x.shape
    sizes = {"images": images, "channels": channels, "pixels": pixels}
    strides = {"image_stride": op.x.strides[0], "plane_stride": op.x.strides[1]}
    return [
        Job("QuantizePlanes", {"x": op.x, **sizes, **strides, "to": matrix_fields(op.out)}, 16 * product(op.x.shape))
    ]


@jobs_of.register
def _join(op: Join) -> list[Job]:
    return []  # its parts' writers do its work
