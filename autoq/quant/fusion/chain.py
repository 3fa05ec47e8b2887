"""Runs neighbouring steps of a program on the AVX2 kernel in one call.

Each multiply leaves the caches cold, and going back to Python after it costs as much as a small layer does.
"""

import math
import operator
import struct
from array import array
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from autoq.quant.fusion.capture import Step
from autoq.quant.kernels import avx2
from autoq.quant.kernels.native import library as native
from autoq.quant.layers.int8 import Int8Linear
from autoq.quant.quantizer import QuantizedTensor, Quantizer

_QUANTIZE, _PAD, _MULTIPLY = range(3)  # as in c/chain.c
_BASE = 1 << 56
_MOST_SCRATCH = 16 << 20  # beyond this, Python's share is small, and fresh memory on every call costs more
_MOST_SHAPES = 32


class Link(NamedTuple):
    step: Step
    layer: Int8Linear
    norm: nn.Module | None
    taker: Int8Linear | None  # in whose codes the result is written


class _Value(NamedTuple):
    """A channels-last tensor. Without a `scale` it is float."""

    shape: tuple[int, ...]
    data: int
    scale: int = 0
    zero: int = 0
    per_token: bool = False


def can_link(layer: Any) -> bool:
    if not isinstance(layer, Int8Linear) or layer.kernel != "avx2":
        return False
    return layer.geometry.pads_plainly and not (layer.geometry.dims and layer.choice.per_token)


class _Script:
    """The calls for one set of input shapes. Base 1 is the scratch memory; the inputs' and outputs' tensors follow."""

    def __init__(self, threads: int) -> None:
        self.threads, self.calls, self.scratch = threads, 0, 0
        self.words = array("q")
        self.outputs: list[tuple[str, tuple[int, ...], Quantizer | None]] = []
        self.kept: list[Any] = []  # what `words` points into
        self._bases, self._used = 1, dict[int, int]()

    def outside(self) -> int:
        self._bases += 1
        return self._bases * _BASE

    def take(self, size: int) -> int:
        """The lowest free stretch of scratch memory, which is the likeliest to be in a cache."""
        start, size = 0, math.ceil(size / 64) * 64
        for other in sorted(self._used):
            if other - start < size:
                start = self._used[other]
        self._used[start], self.scratch = start + size, max(self.scratch, start + size)
        return _BASE + start

    def free_all_but(self, values: Collection[_Value]) -> None:
        self._used = {start: end for start, end in self._used.items() if any(v.data == _BASE + start for v in values)}

    def _call(self, kind: int, *words: int) -> None:
        self.words.extend((kind, len(words), *words))
        self.calls += 1

    def encode(self, x: _Value, quantizer: Quantizer) -> _Value:
        size, width = math.prod(x.shape), x.shape[-1]
        rows, data, scale, zero = (
            size // width,
            self.take(size),
            *map(native.address, (quantizer.scale, quantizer.zero)),
        )
        if not scale:
            scale, zero = self.take(4 * rows), self.take(4 * rows)
        settings = quantizer.mode, quantizer.qmax, quantizer.symmetric, self.threads
        self._call(_QUANTIZE, x.data, data, rows, width, native.address(quantizer.factor), scale, zero, *settings)
        return _Value(x.shape, data, scale, zero, quantizer.per_token)

    def multiply(self, link: Link, x: _Value, residual: _Value | None, leaves: bool) -> _Value:
        _, packed, scale, bias = ready = link.layer.ready(link.norm)
        g, quantizer = link.layer.geometry, link.taker.quantizer if link.taker else None
        shape, data, windows = g.output_shape(x.shape), x.data, avx2.windows(g, x.shape) if g.dims else None
        if windows and any(g.padding):
            data, axes = self.take(windows.padded_bytes), struct.unpack("6q", windows.size + windows.margin)
            self._call(_PAD, x.data, data, shape[0], x.zero, self.threads, *axes)
        out = self.outside() if leaves else self.take(math.prod(shape) * (1 if quantizer else 4))
        added = (residual.data, residual.scale, residual.zero) if residual else (0, 0, 0)
        job = avx2.job(
            packed, windows, (data, x.scale, x.zero, *added, out), scale, bias, math.prod(shape[:-1]), x.per_token,
            link.step.activation, quantizer, self.threads,
        )  # fmt: skip
        self._call(_MULTIPLY, *array("q", packed.header + job))
        self.kept += ready, windows, quantizer, link.layer.quantizer
        self.outputs += [(link.step.name, shape, quantizer)] * leaves
        if quantizer is None:
            return _Value(shape, out)
        return _Value(shape, out, native.address(quantizer.scale), native.address(quantizer.zero))


class Chain:
    """Links whose layers have the same number of spatial dimensions. `wanted` names what is read after them."""

    def __init__(self, links: Sequence[Link], wanted: Collection[str]) -> None:
        self.links, self.wanted, self.dims = links, wanted, links[0].layer.geometry.dims
        made = {link.step.name for link in links}
        self.inputs = list(dict.fromkeys(name for link in links for name in link.step.reads if name not in made))
        self._state: list[Any] = [None]
        self._scripts: dict[Any, _Script | None] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Chain, (self.links, self.wanted)

    def _write(self, shapes: Sequence[tuple[tuple[int, ...], bool]], threads: int) -> _Script | None:
        script = _Script(threads)
        values = {
            name: _Value(shape, *(script.outside() for _ in range(3 if coded else 1)))  # type: ignore[arg-type]
            for name, (shape, coded) in zip(self.inputs, shapes, strict=True)
        }
        for place, link in enumerate(self.links):
            (x, *added), g = (values[name] for name in link.step.reads), link.layer.geometry
            fits = x.shape[-1] == g.inputs and all(other.shape == g.output_shape(x.shape) for other in added)
            if not (fits and 0 not in x.shape and can_link(link.layer)):
                return None
            x = x if x.scale else script.encode(x, link.layer.quantizer)
            values[link.step.name] = script.multiply(link, x, next(iter(added), None), link.step.name in self.wanted)
            later = {name for other in self.links[place + 1 :] for name in other.step.reads}
            script.free_all_but([value for name, value in values.items() if name in later])
        return script if script.scratch <= _MOST_SCRATCH else None

    def run(self, values: dict[str, Any]) -> bool:
        """Adds the wanted results to `values`. False if this call does not fit, and must go step by step."""
        tensors: list[Tensor] = []
        shapes = []
        for x in map(values.get, self.inputs):
            if isinstance(x, QuantizedTensor) and x.values.is_cpu:
                tensors += x.values.contiguous(), x.scale, x.zero
                shapes.append((x.values.shape, True))
            elif (
                type(x) is Tensor
                and x.is_cpu
                and x.dtype is torch.float32
                and x.dim()
                and self.dims in (0, x.dim() - 2)
            ):
                tensors.append((x.movedim(1, -1) if self.dims else x).contiguous())
                shapes.append((tensors[-1].shape, False))
            else:
                return False
        state = [link.layer.derived for link in self.links]  # a layer replaces this when its tensors change
        if len(self._scripts) > _MOST_SHAPES or not all(map(operator.is_, state, self._state)):
            self._state, self._scripts = state, {}
        scripts, key = self._scripts, (tuple(shapes), torch.get_num_threads())
        if key not in scripts:
            scripts[key] = self._write(*key)
        script, library, like = scripts[key], native.library(), tensors[0]
        if script is None or library is None:
            return False
        outputs = [like.new_empty(shape, dtype=torch.uint8 if e else torch.float32) for _, shape, e in script.outputs]
        held = like.new_empty(script.scratch, dtype=torch.uint8), *tensors, *outputs
        bases = array("q", [0, *map(Tensor.data_ptr, held)])
        if not library.run_chain(script.words.buffer_info()[0], script.calls, bases.buffer_info()[0]):
            raise MemoryError
        for (name, _, quantizer), y in zip(script.outputs, outputs, strict=True):
            if quantizer and quantizer.scale is not None and quantizer.zero is not None:
                values[name] = QuantizedTensor(y, quantizer.scale, quantizer.zero)
            else:
                y = y.movedim(-1, 1) if self.dims else y
                values[name] = y if self.links[0].layer.channels_last else y.contiguous()
        return True
