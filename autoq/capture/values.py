"""Between a program's views and the tensors of one run of it."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from autoq.capture.dtypes import torch_dtype
from autoq.capture.errors import Miss
from autoq.engine.ir.nesting import leaves_in
from autoq.engine.ir.ops import Foreign
from autoq.engine.ir.sizes import Int, Size, evaluator
from autoq.engine.ir.views import Buffer, View, Weight, axis_of_each_size
from autoq.quant.kernels.memory import has_memory

Values = dict[Buffer, Tensor]  # each tensor starts where its buffer does
Action = Callable[[Values, list[int]], Any]  # the second argument has the symbols' values
Writer = Callable[[Values, list[int], Sequence[Tensor]], None]


@dataclass(frozen=True)
class Externals:
    """What a program names."""

    weights: Mapping[str, Tensor]
    foreign: Mapping[Foreign, Any]
    layers: Mapping[str, nn.Module]


def _view_reader(view: View, externals: Externals) -> Action:
    buffer = view.buffer
    weight = externals.weights[buffer.name] if isinstance(buffer, Weight) else None
    layout = evaluator((view.shape, view.strides, view.offset))

    def read(values: Values, symbols: list[int]) -> Tensor:
        base = values[buffer] if weight is None else weight
        shape, strides, offset = layout(symbols)
        if not offset and base.shape == shape and base.stride() == strides:
            return base
        return base.as_strided(shape, strides, base.storage_offset() + offset)

    return read


def reader(value: Any, externals: Externals) -> Action:
    """A function that gives any nesting of views, sizes and foreign names as tensors, numbers and objects."""
    if isinstance(value, View):
        return _view_reader(value, externals)
    if isinstance(value, Size):
        evaluate = evaluator(value)
        return lambda _, symbols: evaluate(symbols)
    if isinstance(value, Foreign):
        value = externals.foreign[value]
        return lambda *_: value
    if isinstance(value, Mapping):
        named = {key: reader(item, externals) for key, item in value.items()}
        return lambda values, symbols: {key: read(values, symbols) for key, read in named.items()}
    if not leaves_in(value, View | Size | Foreign):
        return lambda *_: value
    if isinstance(value, slice):
        read_ends = reader((value.start, value.stop, value.step), externals)
        return lambda values, symbols: slice(*read_ends(values, symbols))
    items = [reader(item, externals) for item in value]
    make = list if isinstance(value, list) else getattr(value, "_make", tuple)
    return lambda values, symbols: make([read(values, symbols) for read in items])


def _has_strides(tensor: Tensor, strides: Sequence[int]) -> bool:
    """The stride of an axis of size 1 is never used."""
    axes = zip(tensor.shape, tensor.stride(), strides, strict=True)
    return all(size == 1 or found == wanted for size, found, wanted in axes)


def writer(views: Sequence[View], binds: Iterable[Int], have_memory: bool = False) -> Writer:
    """A function that checks tensors against the views, and stores each in its view's layout.

    It first takes the values of the symbols in `binds` from the tensors' shapes.
    """
    axis_of = axis_of_each_size(views)
    bindings = [(min(size.symbols), *axis_of[size]) for size in set(binds) if isinstance(size, Size)]
    layouts = evaluator(tuple((view.shape, view.strides) for view in views))
    buffers = [view.buffer for view in views]
    dtypes = [torch_dtype(view.dtype) for view in views]

    def write(values: Values, symbols: list[int], tensors: Sequence[Tensor]) -> None:
        if len(tensors) != len(views):
            raise Miss
        try:
            for number, place, axis in bindings:
                symbols[number] = tensors[place].shape[axis]
            wanted = layouts(symbols)
        except (IndexError, ZeroDivisionError):
            raise Miss from None
        for buffer, dtype, tensor, (shape, strides) in zip(buffers, dtypes, tensors, wanted, strict=True):
            if tensor.shape != shape or tensor.dtype is not dtype or not (have_memory or has_memory(tensor)):
                raise Miss
            if tensor.stride() != strides and not _has_strides(tensor, strides):
                tensor = tensor.new_empty_strided(shape, strides).copy_(tensor)
            values[buffer] = tensor

    return write
