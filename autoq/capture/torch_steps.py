"""Runs the operations that are not native: calls of torch, and layers on another kernel."""

import time
from typing import Any

import torch
from torch import Tensor

from autoq.capture import torch_image_calls  # noqa: F401  (it registers its calls)
from autoq.capture.errors import Miss
from autoq.capture.times import TIMES, note_time
from autoq.capture.torch_calls import torch_call
from autoq.capture.values import Action, Externals, Values, reader, writer
from autoq.engine.ir.image_ops import NormParameters
from autoq.engine.ir.layers import Quantization
from autoq.engine.ir.native_ops import Codes, Linear, Matrix, Normalize
from autoq.engine.ir.nesting import leaves_in
from autoq.engine.ir.ops import Op, Opaque
from autoq.engine.ir.views import Shape, View
from autoq.quant.kernels.base import Epilogue
from autoq.quant.kernels.quantizer import QuantizedTensor, Quantizer
from autoq.quant.kernels.registry import KERNELS
from autoq.quant.layers.int8 import Int8Linear


def _in_a_layout_it_takes(function: Any, args: Any, kwargs: Any) -> Any:
    """A program lays tensors out as suits it, and a few of torch's kernels refuse channels last at some ranks."""
    try:
        return function(*args, **kwargs)
    except RuntimeError as error:
        if "Unsupported memory format" not in str(error):
            raise
    copies = [x.clone(memory_format=torch.contiguous_format) if isinstance(x, Tensor) else x for x in args]
    return function(*copies, **kwargs)


def _call(op: Op, externals: Externals) -> Action:
    function, args, kwargs = torch_call(op, externals)
    read_args, read_kwargs = reader(args, externals), reader(kwargs, externals)
    write = writer(op.results, op.binds if isinstance(op, Opaque) else ())

    def run(values: Values, symbols: list[int]) -> None:
        result = _in_a_layout_it_takes(function, read_args(values, symbols), read_kwargs(values, symbols))
        write(values, symbols, (result,) if isinstance(result, Tensor) else leaves_in(result, Tensor))

    def compare(values: Values, symbols: list[int]) -> None:
        assert isinstance(op, Opaque)
        if function(*read_args(values, symbols), **read_kwargs(values, symbols)) != op.expected:
            raise Miss

    return run if op.results else compare


def _matrix_reader(x: Matrix | None, shape: Shape, externals: Externals) -> Action:
    """It gives the matrix this shape, in which a kernel takes it."""
    if x is None:
        return lambda *_: None
    if isinstance(x, View):
        read = reader((x, shape), externals)
        return lambda values, symbols: Tensor.reshape(*read(values, symbols))
    read_data, read_range = _matrix_reader(x.data, shape, externals), reader((x.scale, x.zero), externals)
    return lambda values, symbols: QuantizedTensor(read_data(values, symbols), *read_range(values, symbols))


def _quantizer(quantization: Quantization, externals: Externals) -> Quantizer:
    factor, scale, zero = reader((quantization.factor, quantization.scale, quantization.zero), externals)({}, [])
    settings = quantization.qmax, quantization.symmetric, quantization.per_token
    return Quantizer(*settings, factor, scale, zero, quantization.rotation)


def _with_batch_norm(scale: Tensor, bias: Tensor, norm: Any) -> tuple[Tensor, Tensor]:
    gain = (norm.variance + norm.eps).rsqrt_()
    if norm.weight is not None:
        gain *= norm.weight
    bias = (bias - norm.mean).mul_(gain)
    if norm.bias is not None:
        bias += norm.bias
    return scale * gain, bias


def _linear(op: Linear, externals: Externals) -> Action:
    layer = externals.layers[op.layers[0]]
    assert isinstance(layer, Int8Linear)
    read_x = _matrix_reader(op.x, op.shape, externals)
    read_other = _matrix_reader(op.other, op.layer.dimensions.output_shape(op.shape), externals)
    read_norm = reader(op.norm, externals)
    quantizer = _quantizer(op.out.quantization, externals) if isinstance(op.out, Codes) else None
    (buffer,) = op.writes

    def run(values: Values, symbols: list[int]) -> None:
        scale, bias = layer.scale, layer.offset
        norm: NormParameters | None = read_norm(values, symbols)
        if norm:
            scale, bias = _with_batch_norm(scale, bias, norm)
        epilogue = Epilogue(read_other(values, symbols), op.activation.kind if op.activation else None, quantizer)
        y = KERNELS[layer.kernel].run(layer.packed, read_x(values, symbols), scale, bias, epilogue)
        values[buffer] = (y.values if isinstance(y, QuantizedTensor) else y).contiguous()

    return run


def _quantize(op: Normalize, externals: Externals) -> Action:
    (codes,) = op.codes
    read, quantizer = reader(op.x, externals), _quantizer(codes.quantization, externals)

    def run(values: Values, symbols: list[int]) -> None:
        quantized = quantizer(read(values, symbols))
        values[codes.data.buffer] = quantized.values.contiguous()
        if not codes.quantization.is_static:
            values[codes.scale.buffer] = quantized.scale
            values[codes.zero.buffer] = quantized.zero

    return run


def torch_step(op: Op, externals: Externals) -> Action:
    if isinstance(op, Linear):
        run = _linear(op, externals)
    elif isinstance(op, Normalize):
        run = _quantize(op, externals)
    else:
        run = _call(op, externals)

    def timed(values: Values, symbols: list[int]) -> None:
        start = time.perf_counter()
        run(values, symbols)
        if (times := TIMES.get()) is not None:
            note_time(times, op.layers, "torch", time.perf_counter() - start)

    return timed if op.layers else run
