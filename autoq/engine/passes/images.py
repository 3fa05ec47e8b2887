"""Lowers the operations on images. Each can then write what its readers want, as `stores` arranges."""

from collections.abc import Sequence

from autoq.engine.ir.activations import Activate, PRelu
from autoq.engine.ir.dtypes import FLOAT32, UINT8
from autoq.engine.ir.graph import Graph
from autoq.engine.ir.image_ops import BatchNorm, GroupNorm, Resampling, Sampling, SamplingKind
from autoq.engine.ir.layers import Quantization
from autoq.engine.ir.native_images import (
    MOST_SPATIAL_AXES,
    SECTION_MOMENTS,
    Affine,
    GroupStatistics,
    Join,
    QuantizePlanes,
    Resample,
)
from autoq.engine.ir.native_ops import Codes, matrix_shape
from autoq.engine.ir.ops import Concat, Elementwise, Function, Op, Pad
from autoq.engine.ir.sizes import product
from autoq.engine.ir.views import View, channels_last, views_in
from autoq.engine.passes.emitter import Emitter
from autoq.engine.passes.target import Target

_SECTION_VALUES = 8192  # a group norm reads each section twice, the second time from L1 unless its rows are wide
_LEAST_SECTION = 64  # pixels
_PADDINGS = {
    "zeros": SamplingKind.PAD_CONSTANT,
    "constant": SamplingKind.PAD_CONSTANT,
    "reflect": SamplingKind.PAD_REFLECT,
    "replicate": SamplingKind.PAD_REPLICATE,
    "circular": SamplingKind.PAD_CIRCULAR,
}


def _by_pixel(image: View) -> View:
    return image.permuted(channels_last(image.rank))


def _is_image(out: View) -> bool:
    """Whether a result is floats of [images, channels, *spatial], channels last."""
    if out.dtype != FLOAT32 or out.rank < 3 or not isinstance(out.shape[1], int):
        return False
    return out.shape[1] > 1 and _by_pixel(out).is_flat()


def _as_matrix(x: View) -> View | None:
    """If that takes no copy."""
    matrix = x.reshaped(matrix_shape(x))
    return matrix if matrix and matrix.has_adjacent_columns() else None


def for_each_channel(x: View) -> View | None:
    """As [images, channels], if a view of [images, *spatial, channels] is the same at every pixel."""
    is_repeated = all(size == 1 or stride == 0 for size, stride in zip(x.shape[1:-1], x.strides[1:-1], strict=True))
    return x.permuted([0, x.rank - 1]) if is_repeated and x.has_adjacent_columns() else None


def lower_group_norm(emit: Emitter, op: GroupNorm) -> Affine:
    x = emit.matrix(_by_pixel(op.x))
    images, pixels, width = op.x.shape[0], product(op.x.shape[2:]), x.shape[1]
    weight, bias = (view and emit.with_adjacent_columns(view) for view in (op.parameters.weight, op.parameters.bias))
    section = max(_LEAST_SECTION, _SECTION_VALUES // emit.guards.fixed(width))
    statistics = GroupStatistics(
        x=x,
        pixels=pixels,
        section=section,
        groups=op.groups,
        weight=weight,
        eps=op.parameters.eps,
        out=View.new(FLOAT32, (images, width)),
        gain=View.new(FLOAT32, (images, width)),
        moments=View.new(FLOAT32, (images, (pixels + section - 1) // section, SECTION_MOMENTS, width)),
    )
    emit.add(statistics)
    shift = bias and View(bias.buffer, (images, width), (0, 1), bias.offset)
    return Affine(x=x, images=images, centre=statistics.out, gain=statistics.gain, shift=shift, out=_by_pixel(op.out))


def _resample(emit: Emitter, x: View, sampling: Sampling, out: View) -> Resample:
    matrix, images = emit.matrix(_by_pixel(x)), x.shape[0]
    return Resample(
        x=matrix, sampling=sampling, images=images, inputs=x.shape[2:], outputs=out.shape[2:], out=_by_pixel(out)
    )


def lower_resampling(emit: Emitter, op: Resampling) -> Resample:
    return _resample(emit, op.x, op.sampling, op.out)


def lower_pad(emit: Emitter, op: Pad) -> Resample | None:
    """Of the spatial axes of an image."""
    dims = op.x.rank - 2
    if not (_is_image(op.out) and len(op.before) <= dims <= MOST_SPATIAL_AXES and _as_matrix(_by_pixel(op.x))):
        return None
    if not op.has_enough_values(emit.guards):
        return None
    before = (0,) * (dims - len(op.before)) + op.before
    return _resample(emit, op.x, Sampling(_PADDINGS[op.mode], before=before, fill=op.value), op.out)


def lower_join(emit: Emitter, op: Concat) -> Join | None:
    """Of the channels of images."""
    if op.axis != 1 or not _is_image(op.out):
        return None
    return Join(parts=tuple(emit.matrix(_by_pixel(part)) for part in op.parts), out=_by_pixel(op.out))


def quantized_planes(emit: Emitter, x: View, quantization: Quantization | None) -> Codes | None:
    """The codes of a convolution's input, if that has a plane for each channel, as pictures and sound come."""
    if not (emit.target.native and quantization and quantization.scale and quantization.zero):
        return None
    images, channels, pixels = x.shape[0], emit.guards.fixed(x.shape[1]), product(x.shape[2:])
    planes = x.reshaped((images, x.shape[1], pixels))
    is_written_by_pixel = x.buffer in emit.graph.after_layers if channels == 1 else x.strides[1] == 1
    if not planes or planes.strides[2] != 1 or is_written_by_pixel or quantization.has_column_zeros:
        return None
    codes = Codes(View.new(UINT8, (images * pixels, channels)), quantization.scale, quantization.zero, quantization)
    emit.add(QuantizePlanes(x=planes, out=codes))
    return codes


def _channelwise(emit: Emitter, op: Elementwise) -> Affine | None:
    operands = views_in(op.operands)
    if op.function not in (Function.ADD, Function.MULTIPLY) or len(operands) != 2 or not _is_image(op.out):
        return None
    out = _by_pixel(op.out)
    first, second = (_by_pixel(view.broadcast(op.out.shape, emit.guards)) for view in operands)
    for whole, rest in (first, second), (second, first):
        if whole.is_broadcast() or not (x := _as_matrix(whole)):
            continue
        if op.function is Function.MULTIPLY and (gain := for_each_channel(rest)):
            return Affine(x=x, images=out.shape[0], gain=gain, out=out)
        if op.function is Function.ADD and (shift := for_each_channel(rest)):
            return Affine(x=x, images=out.shape[0], shift=shift, out=out)
        if op.function is Function.ADD and (other := _as_matrix(rest)):
            return Affine(x=x, images=out.shape[0], other=other, out=out)
    return None


def _batch_norm(emit: Emitter, op: BatchNorm) -> Affine:
    norm = op.parameters
    vectors = norm.mean, norm.weight, norm.bias, norm.variance
    centre, gain, shift, variance = (view and emit.with_adjacent_columns(view).with_axis(0) for view in vectors)
    x, out = emit.matrix(_by_pixel(op.x)), _by_pixel(op.out)
    return Affine(x=x, centre=centre, gain=gain, shift=shift, variance=variance, eps=norm.eps, out=out)


def lower_channelwise(graph: Graph, target: Target) -> Sequence[Op]:
    """Batch norms, sums of images and their products with a gate. A sum is left for such a product to take in."""
    products: set[Op | None] = set()

    def lowered(emit: Emitter, op: BatchNorm | Elementwise) -> Affine | None:
        is_sum = isinstance(op, Elementwise) and op.function is Function.ADD
        if is_sum and any(graph.private_source(x, Op) in products for x in op.reads):  # type: ignore[type-abstract]
            return None
        affine = _batch_norm(emit, op) if isinstance(op, BatchNorm) else _channelwise(emit, op)
        if affine and not is_sum:
            products.add(op)
        return affine

    return Emitter(graph, target).lowered({BatchNorm: lowered, Elementwise: lowered}) if target.native else graph.ops


def _activate(emit: Emitter, op: Activate) -> Affine | None:
    x = _as_matrix(_by_pixel(op.x)) if _is_image(op.out) else None
    return Affine(x=x, activation=op.activation, out=_by_pixel(op.out)) if x else None


def _prelu(emit: Emitter, op: PRelu) -> Affine:
    return Affine(x=emit.matrix(op.x), activation=op.activation, out=op.out)


def lower_image_activations(graph: Graph, target: Target) -> Sequence[Op]:
    return Emitter(graph, target).lowered({Activate: _activate, PRelu: _prelu}) if target.native else graph.ops
