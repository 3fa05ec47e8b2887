"""Runs the steps that are not native: calls of torch, and layers on another kernel."""

import time
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, nn

from autoq.capture.graph import Call, Step, leaves_in, views_in
from autoq.capture.script import TIMES, note_time
from autoq.capture.sizes import Size, evaluator, symbols_in
from autoq.capture.steps import Linear, Normalize, Quantized
from autoq.capture.views import Buffer, View
from autoq.engine.native.jobs import has_memory
from autoq.quant.kernels.base import Epilogue
from autoq.quant.kernels.registry import KERNELS
from autoq.quant.layers.int8 import Int8Linear
from autoq.quant.quantizer import QuantizedTensor

Values = dict[Buffer, Tensor]
Action = Callable[[Values, list[int]], Any]


class Miss(Exception):
    """This call is not of the kind that was captured."""


def reader(value: Any, constants: Mapping[Buffer, Tensor]) -> Action:
    """A function that gives any nesting of views and sizes as real tensors and numbers."""
    if type(value) is View:
        buffer, layout, constant = (
            value.buffer,
            evaluator((value.shape, value.strides, value.offset)),
            constants.get(value.buffer),
        )

        def tensor(values: Values, symbols: list[int]) -> Tensor:
            base, (shape, strides, offset) = values[buffer] if constant is None else constant, layout(symbols)
            whole = not offset and base.shape == shape and base.stride() == strides
            return base if whole else base.as_strided(shape, strides, base.storage_offset() + offset)

        return tensor
    if type(value) is Size:
        size = evaluator(value)
        return lambda _, symbols: size(symbols)
    if isinstance(value, Mapping):
        named = {key: reader(item, constants) for key, item in value.items()}
        return lambda values, symbols: {key: read(values, symbols) for key, read in named.items()}
    if isinstance(value, slice):
        ends = reader((value.start, value.stop, value.step), constants)
        return lambda values, symbols: slice(*ends(values, symbols))
    if isinstance(value, tuple | list):
        items = [reader(item, constants) for item in value]
        make = list if isinstance(value, list) else getattr(value, "_make", tuple)
        return lambda values, symbols: make([read(values, symbols) for read in items])
    return lambda *_: value


def writer(
    views: list[View], binds: Mapping[int, tuple[int, int]], checked: bool = False
) -> Callable[[Values, list[int], list[Any]], None]:
    """A function that checks tensors against what the graph expects, and keeps them in the layout that it expects.

    `binds` says which tensor's which axis gives a symbol its value. `checked` tensors are known to have memory.
    """
    layouts, orders = evaluator(tuple((view.shape, view.strides) for view in views)), [view.order for view in views]

    def write(values: Values, symbols: list[int], tensors: list[Any]) -> None:
        if len(tensors) != len(views):
            raise Miss
        for number, (place, axis) in binds.items():
            symbols[number] = tensors[place].shape[axis]
        for view, tensor, (shape, strides), order in zip(views, tensors, layouts(symbols), orders, strict=True):
            if tensor.shape != shape or tensor.dtype is not view.buffer.dtype or not (checked or has_memory(tensor)):
                raise Miss
            if tensor.stride() != strides and not tensor.permute(order).is_contiguous():
                tensor = tensor.new_empty_strided(shape, strides).copy_(tensor)
            values[view.buffer] = tensor

    return write


def places_of(symbols: Any, views: list[View]) -> dict[int, tuple[int, int]]:
    axes = {size: (place, axis) for place, view in enumerate(views) for axis, size in enumerate(view.shape)}
    return {min(symbols_in(symbol)): axes[symbol] for symbol in symbols}


def _call(call: Call, layers: Mapping[str, nn.Module], constants: Mapping[Buffer, Tensor]) -> Action:
    function, views = call.function or layers[call.layers[0]].forward, views_in(call.out)
    read, write = reader((call.args, call.kwargs), constants), writer(views, places_of(call.binds, views))

    def run(values: Values, symbols: list[int]) -> None:
        args, kwargs = read(values, symbols)
        if call.in_place:
            function(result := args[0].clone(), *args[1:], **kwargs)
        else:
            result = function(*args, **kwargs)
        if views:
            write(values, symbols, leaves_in(result, Tensor))
        elif result != call.expected:
            raise Miss

    return run


def _matrix(x: View | Quantized | None, shape: Any, constants: Mapping[Buffer, Tensor]) -> Action:
    if not isinstance(x, Quantized):
        read = reader((x, shape), constants)
        return lambda values, symbols: x and Tensor.reshape(*read(values, symbols))
    data, ends = _matrix(x.data, shape, constants), reader((x.scale, x.zero), constants)
    return lambda values, symbols: QuantizedTensor(data(values, symbols), *ends(values, symbols))


def _linear(step: Linear, constants: Mapping[Buffer, Tensor]) -> Action:
    layer, out = step.layer, step.out
    assert isinstance(layer, Int8Linear)
    x, other = (
        _matrix(step.x, step.shape, constants),
        _matrix(step.other, step.geometry.output_shape(step.shape), constants),
    )
    norm, quantizer = reader(step.norm, constants), out.quantizer if isinstance(out, Quantized) else None

    def run(values: Values, symbols: list[int]) -> None:
        scale, bias = layer.scale, layer.offset
        if own := norm(values, symbols):
            gain = (own["variance"] + own["eps"]).rsqrt_()
            gain = gain if own["weight"] is None else gain.mul_(own["weight"])
            scale, bias = scale * gain, (bias - own["mean"]).mul_(gain).add_(0 if own["bias"] is None else own["bias"])
        epilogue = Epilogue(other(values, symbols), step.activation, quantizer)
        y = KERNELS[layer.kernel].run(layer.packed, x(values, symbols), scale, bias, epilogue)
        values[step.writes[0]] = (y.values if isinstance(y, QuantizedTensor) else y).contiguous()

    return run


def _quantize(step: Normalize, constants: Mapping[Buffer, Tensor]) -> Action:
    x, (to,) = reader(step.x, constants), step.codes
    return lambda values, symbols: values.update(zip(step.writes, to.quantizer(x(values, symbols)), strict=False))


def action_for(step: Step, layers: Mapping[str, nn.Module], constants: Mapping[Buffer, Tensor]) -> Action:
    if isinstance(step, Call):
        run = _call(step, layers, constants)
    else:
        run = _linear(step, constants) if isinstance(step, Linear) else _quantize(step, constants)  # type: ignore[arg-type]

    def timed(values: Values, symbols: list[int]) -> None:
        if (times := TIMES.get()) is None:
            return run(values, symbols)
        start = time.perf_counter()
        run(values, symbols)
        note_time(times, step.layers, "torch", time.perf_counter() - start)

    return timed if step.layers else run
